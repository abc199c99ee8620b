"""A batch script's last step: record how the job ended, and put its results in their places."""

import os
import sys

from sm_launch.backends.slurm.job_notes import Notes
from sm_launch.runs import records

record = records.load(sys.argv[1])
record.hold(patience=30)
notes = Notes(record)
if record.run.status == "InProgress" and notes.job == os.environ["SLURM_JOB_ID"]:
    notes.conclude(None)
