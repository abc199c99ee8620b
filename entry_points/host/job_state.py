"""What SageMaker says of the job: when its time is up, and whether it is being stopped.

AWS's toolkit passes no signal on, so the job has to ask. This file runs as a process of its own that keeps the answer
in a file, so that a slow network never holds up the supervisor. A rehearsal writes the same file.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import select
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

# Names the file, where someone else keeps it.
STATE_VARIABLE = "SM_LAUNCH_JOB_STATE"
# SageMaker kills a container this long after its limit or a stop.
GRACE_SECONDS = 120
_ASK_SECONDS = 5.0
_ASK_AGAIN_SECONDS = 300.0
_NOT_RUNNING = ("Interrupted", "Starting", "Pending")


class JobState(NamedTuple):
    # In seconds since 1970, or None if SageMaker has not said.
    ends: float | None = None
    stopping: bool = False
    warning: str = ""

    def write(self, path: Path) -> None:
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(self._asdict()))
        os.replace(partial, path)


def read_state(path: Path) -> JobState:
    try:
        return JobState(**json.loads(path.read_text()))
    except (OSError, ValueError):
        return JobState()


def stop_note(bundle_uri: str, job: str) -> tuple[str, str]:
    """The bucket and key at which `sm-launch stop` tells a job that cannot ask SageMaker. Any job can read there."""
    bucket, _, key = bundle_uri[len("s3://") :].partition("/")
    return bucket, f"{key}.{job}.stop"


def end_of(job: dict[str, Any]) -> float | None:
    """From DescribeTrainingJob's answer. Waiting for new spot instances counts only against the longest wait."""
    limits = job["StoppingCondition"]
    if not (job.get("TrainingStartTime") and limits.get("MaxRuntimeInSeconds")):
        return None
    start = job["TrainingStartTime"].timestamp()
    ran_before = waited = 0.0
    for stage in job.get("SecondaryStatusTransitions", ()):
        began, ended = stage["StartTime"].timestamp(), stage.get("EndTime", stage["StartTime"]).timestamp()
        if stage["Status"] in _NOT_RUNNING:
            waited += max(0.0, ended - max(began, start))
        else:
            # AWS does not say whether a restart moves TrainingStartTime.
            ran_before += max(0.0, min(ended, start) - began)
    by_wait = job["CreationTime"].timestamp() + limits.get("MaxWaitTimeInSeconds", math.inf)
    return float(min(start + limits["MaxRuntimeInSeconds"] + waited - ran_before, by_wait))


def watch(path: Path, job: str, region: str, bundle_uri: str) -> None:
    """Keep the file up to date until standard input closes. A line on it has the job stop itself."""
    try:
        import boto3
        from botocore import config, exceptions
    except ImportError:
        JobState(warning=_unheard("this image has no boto3", hears_notes=False)).write(path)
        return
    failures = exceptions.BotoCoreError, exceptions.ClientError
    patience = config.Config(connect_timeout=2, read_timeout=3, retries={"mode": "standard", "total_max_attempts": 1})
    sagemaker, s3 = (boto3.client(name, region_name=region, config=patience) for name in ("sagemaker", "s3"))
    bucket, key = stop_note(bundle_uri, job)
    state, cause, ask_at = JobState(), "", 0.0
    while not state.stopping:
        answer = None
        try:
            if time.monotonic() >= ask_at:
                answer = sagemaker.describe_training_job(TrainingJobName=job)
                state = JobState(end_of(answer), answer["TrainingJobStatus"] == "Stopping")
        except failures as error:
            if state.ends is None and "Throttling" not in str(error):
                cause, ask_at = str(error).rstrip("."), time.monotonic() + _ASK_AGAIN_SECONDS
        if not answer:
            hears_notes = bundle_uri.startswith("s3://")
            try:
                if hears_notes:
                    s3.head_object(Bucket=bucket, Key=key)
                    state = state._replace(stopping=True)
            except failures as error:
                hears_notes = isinstance(error, exceptions.ClientError)
            if cause and state.ends is None:
                state = state._replace(warning=_unheard(cause, hears_notes))
        state.write(path)
        if select.select([0], [], [], _ASK_SECONDS)[0]:
            if not os.read(0, 64):
                return
            with contextlib.suppress(*failures):
                sagemaker.stop_training_job(TrainingJobName=job)
                state._replace(stopping=True).write(path)
                return


def _unheard(cause: str, hears_notes: bool) -> str:
    stops = "`sm-launch stop` still lets it save, but any other stop" if hears_notes else "A stop"
    return (
        f"the job cannot ask SageMaker about itself ({cause}), so it estimates when its time limit comes. "
        f"{stops} keeps only the latest checkpoint. Allow the execution role sagemaker:DescribeTrainingJob and "
        "sagemaker:StopTrainingJob, and give a VPC an endpoint for SageMaker's API."
    )


if __name__ == "__main__":
    watch(Path(sys.argv[1]), *sys.argv[2:])
