"""Slurm's own commands."""

import os
import shutil
import subprocess
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

from sm_launch.backends import Unreachable
from sm_launch.errors import Finding, refusal

_PATIENCE_SECONDS = 120
_ENDED = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED TIMEOUT".split()
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
# These would outrank the batch script. The others, such as SBATCH_ACCOUNT, are the user's defaults.
_OUTRANKING = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE", "requeue": "NO_REQUEUE", "no-requeue": "REQUEUE"}
_NEVER = "ARRAY_INX CLUSTERS ERROR EXPORT GET_USER_ENV INPUT OPEN_MODE OUTPUT WAIT".split()


class State(NamedTuple):
    name: str
    # Why it waits, or its nodes.
    detail: str = ""

    @property
    def has_ended(self) -> bool:
        return self.name in _ENDED


def refuse_absent() -> None:
    if missing := [name for name in ("sbatch", "squeue", "scancel", "srun") if not shutil.which(name)]:
        fix = "Run sm-launch on the cluster's login node, or see the batch script with --dry-run."
        raise refusal(f"Slurm's {missing[0]} is not on PATH.", fix)


def has_pyxis() -> bool:
    return "--container-image" in _ask("srun", "--help")


def submit(script: Path, options: Collection[str], secrets: Mapping[str, str], answer: Path, lock: BinaryIO) -> None:
    """sbatch writes the job's id into ``answer`` itself, and holds the lock, so that killing us loses no job."""
    names = [*_NEVER, *(name.upper().replace("-", "_") for name in options), *map(_OUTRANKING.get, options)]
    dropped = {f"SBATCH_{name}" for name in names}
    with open(answer, "wb") as file:
        told = subprocess.run(
            ["sbatch", "--parsable", script.name],
            cwd=script.parent,
            env={**{k: v for k, v in _environment().items() if k not in dropped}, **secrets},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.PIPE,
            pass_fds=[lock.fileno()],
            start_new_session=True,
            errors="replace",
        )
    if told.returncode:
        # The batch script reads this, should Slurm start it after all.
        answer.write_text("refused\n")
        fix = "Check the job keys under slurm against `sinfo` and the cluster's limits."
        if "timed out" in told.stderr or "Unable to contact" in told.stderr:
            fix = "Run the command again when `sinfo` answers."
        raise refusal(f"Slurm did not take the job: {_complaint(told)}.", fix)


def state(job: str, folder: Path) -> State | None:
    """None if Slurm has forgotten the job, as it does minutes after its end where accounting is off."""
    answer = _ask("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T|%R|%Z", unless="Invalid job id")
    name, _, rest = answer.partition("|")
    detail, _, place = rest.removesuffix("\n").partition("|")
    # A cluster that was set up anew gives out old ids again.
    if name and os.path.realpath(place) == os.path.realpath(folder):
        return State(name, detail)
    if name or not shutil.which("sacct"):
        return None
    told = _run("sacct", "--noheader", "--parsable2", "--allocations", f"--jobs={job}", "--format=State")
    words = told.stdout.split()
    return State(words[0]) if words and words[0] in _ENDED else None


def cancel(job: str) -> None:
    _ask("scancel", "--quiet", job)


def _ask(*words: str, unless: str | None = None) -> str:
    """The command's output. If it fails, Slurm is unreachable, ``unless`` it complains in these words."""
    told = _run(*words)
    if told.returncode and not (unless and unless in told.stderr):
        message = f"Slurm cannot be asked: {_complaint(told)}."
        raise Unreachable(Finding("error", message, "Try again on the cluster's login node."))
    return told.stdout


def _run(*words: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            words,
            env=_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="surrogateescape",
            timeout=_PATIENCE_SECONDS,
        )
    except OSError as error:
        return subprocess.CompletedProcess(words, 1, "", f"{words[0]}: {error.strerror}")
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(words, 1, "", f"{words[0]} gave no answer in {_PATIENCE_SECONDS} s")


def _environment() -> dict[str, str]:
    """Leave out the filters of the user's own queries, and the settings of an allocation that this runs in."""
    foreign = ("SLURM_", "SRUN_", "SQUEUE_", "SCANCEL_", "SACCT_", "SINFO_")
    return {name: value for name, value in os.environ.items() if not name.startswith(foreign) or name in _KEPT}


def _complaint(told: subprocess.CompletedProcess[str]) -> str:
    lines = [line.rpartition("error: ")[2].strip(" .") for line in told.stderr.splitlines() if line.strip()]
    return "; ".join(lines[-4:])[:600] or f"{told.args[0]} exited with status {told.returncode}"
