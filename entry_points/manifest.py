"""What a bundle tells its launcher."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .shared.arguments import Declared, Value
from .shared.failure_reasons import LaunchError

VERSION = 1
LAUNCHERS = {"ddp": "ddp_launcher.py", "smtc": "smtc_launcher.py"}
# Our part of a bundle. The underscore hides it from setuptools' search for the user's packages.
OURS = "_sm_launch"
PACKAGE = f"{OURS}/sm_launch/entry_points"
MANIFEST = f"{OURS}/manifest.json"
DATA_ROOT = "/opt/ml/input/data"

JOIN_TIMEOUT = 900.0
STALL_TIMEOUT = 3600.0
# SageMaker kills a container 120 s after asking it to stop.
STOP_TIMEOUT = 110.0


@dataclass
class TrialSet:
    stamp: str
    seeds: list[int]
    seed_option: str | None = None
    clears_caches: bool = False


@dataclass
class Manifest:
    script: str = "train.py"
    options: dict[str, Value] = field(default_factory=dict)
    declared: dict[str, Declared] = field(default_factory=dict)
    # The script's command line, if the job gave one.
    as_typed: list[str] = field(default_factory=list)
    # The options whose value is a path under DATA_ROOT, which is elsewhere in a rehearsal.
    inputs: list[str] = field(default_factory=list)
    workers: int | None = None
    # The one worker of each host is started without a spawner, and gets no rank.
    ungrouped: bool = False
    xla_spawner: str | None = None
    # The user's values for variables that AWS's toolkit overwrites before a launcher starts.
    environment: dict[str, str] = field(default_factory=dict)
    # What an endpoint needs: each file's name in the model's code/, and its name in the bundle.
    serving_files: dict[str, str] = field(default_factory=dict)
    join_timeout: float = JOIN_TIMEOUT
    stall_timeout: float = STALL_TIMEOUT
    stop_timeout: float = STOP_TIMEOUT
    # The job's time limit, for when SageMaker cannot be asked.
    max_run: int | None = None
    trials: TrialSet | None = None
    # Each variable's id in Secrets Manager, and the region in which an id that is no ARN is looked up.
    secrets: dict[str, str] = field(default_factory=dict)
    region: str | None = None
    # An endpoint takes over the job's VPC, where it may have no route to a package index.
    has_closed_network: bool = False
    # The ! lines of .smignore, which let a file of credentials stay in the model's folder too.
    brought_back: list[str] = field(default_factory=list)
    # By channel, the credentials that the built-in trainer must not take for data on Slurm, where nothing is copied.
    left_out: dict[str, list[str]] = field(default_factory=dict)

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)}, indent=1)


def input_channel(option: str) -> str:
    return f"input_{option}"


def read_manifest(code: Path) -> Manifest | None:
    path = code / MANIFEST
    if not path.exists():
        return None
    try:
        data = json.loads(path.read_text(encoding="utf-8"))
        if data.pop("version") != VERSION:
            raise ValueError("it is of another format version")
        data["declared"] = {key: Declared(*row) for key, row in data["declared"].items()}
        data["trials"] = data.get("trials") and TrialSet(**data["trials"])
        return Manifest(**data)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise LaunchError(f"{path} cannot be read: {error}. Submit the job again to build a new bundle.") from None
