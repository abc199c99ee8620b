"""What a command that wants a model may be given: a run, a sweep, a folder, or an archive here or in S3."""

import contextlib
import os
from collections.abc import Iterator

from sm_launch import control
from sm_launch.console import Console
from sm_launch.errors import refusal
from sm_launch.runs import records
from sm_launch.runs.records import Record
from sm_launch.sweeps import sweep_record


@contextlib.contextmanager
def opened(name: str, console: Console, as_recorded: bool = False) -> Iterator[Record]:
    """The run that has the model. One that stands in for a folder or an archive has no bundle, task or options."""
    is_place = "/" in name or os.path.exists(name)
    is_run = name in records.all_names()
    if is_run or sweep_record.exists(name) or not is_place:
        yield records.load(name) if is_run and as_recorded else run_named(name, console)
        return
    if not (name.startswith("s3://") or os.path.exists(os.path.expanduser(name))):
        raise refusal(f"there is no folder or archive at {name}.", "Correct the path, or give a run's name.")
    from sm_launch.serving import loose_models

    with loose_models.as_run(name, console) as record:
        yield record


def run_named(name: str, console: Console) -> Record:
    """A sweep stands for the run that its report marks as the best."""
    if name in records.all_names() or not sweep_record.exists(name):
        return control.current(name)
    from sm_launch.reports import rows

    found = rows.gather([name], console)
    best = next((row for row in found if row.rank == 1 or len(found) == 1), None)
    if not best:
        why = next((row.obstacle for row in found if row.obstacle), "none has finished with a score")
        fix = f"Name one of its runs, which `sm-launch report {name}` lists."
        raise refusal(f"the sweep {name} has no best run: {why}.", fix)
    so_far = " so far" if any(row.status in ("In progress", "Not started") for row in found) else ""
    console.say(f"The best run of the sweep {name}{so_far} is {best.run}.")
    return control.current(best.run)
