"""What a checkpoint was trained on: a file within it, which its seal covers like any other."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from pathlib import Path
from typing import Any

from ..shared import fingerprints
from ..shared.cluster import SLURM_VARIABLE
from ..shared.fingerprints import Fingerprints

VERSION = 1
FILE = "sm-launch-trained-on.json"
# Set to 1, it lets a job go on from a checkpoint although its channels' files have changed.
ALLOW_VARIABLE = "SM_LAUNCH_ALLOW_CHANGED_DATA"
# When the launcher first started workers, in seconds since 1970.
STARTED_VARIABLE = "SM_LAUNCH_STARTED"
_CHANNEL = "SM_CHANNEL_"


@dataclasses.dataclass(frozen=True)
class Provenance:
    # By the channel's name, in lower case.
    channels: dict[str, Fingerprints]
    # What the built-in trainer made of them. A user's script has none.
    training: dict[str, Any] | None = None

    def write(self, checkpoint: Path) -> None:
        (checkpoint / FILE).write_text(json.dumps({"version": VERSION, **dataclasses.asdict(self)}, sort_keys=True))

    def changes(self, channels: dict[str, Fingerprints], new_files_count: bool = True) -> list[str]:
        """A phrase for each file that differs, in the channels that both jobs have."""
        return [
            f"{change.name} in the channel {name} {change.kind}"
            for name in sorted(self.channels.keys() & channels.keys())
            for change in fingerprints.changes(self.channels[name], channels[name])
            if new_files_count or change.kind != fingerprints.NEW
        ]


def read(checkpoint: Path) -> Provenance | None:
    """Returns None for a checkpoint that has no such file."""
    return parse((checkpoint / FILE).read_bytes(), str(checkpoint)) if (checkpoint / FILE).is_file() else None


def parse(content: bytes, checkpoint: str) -> Provenance:
    try:
        found = json.loads(content)
        if found["version"] > VERSION:
            raise RuntimeError(f"{checkpoint} was saved by a newer sm-launch. Upgrade it to resume.")
        return Provenance(dict(found["channels"]), found["training"])
    except (ValueError, KeyError, TypeError) as error:
        raise RuntimeError(f"{FILE} in {checkpoint} is damaged. Copy the checkpoint again.") from error


def own_channels() -> dict[str, Fingerprints]:
    """This job's channels, without those that are streamed or that each host has only a share of."""
    configs = {name.lower(): each for name, each in json.loads(os.environ.get("SM_INPUT_DATA_CONFIG") or "{}").items()}
    channels = {}
    for variable, place in os.environ.items():
        name = variable[len(_CHANNEL) :].lower()
        config = configs.get(name, {})
        is_partial = config.get("S3DistributionType") == "ShardedByS3Key"
        is_streamed = config.get("TrainingInputMode") in ("Pipe", "FastFile")
        if variable.startswith(_CHANNEL) and os.path.exists(place) and not (is_partial or is_streamed):
            channels[name] = _as_given(fingerprints.files_in(Path(place)))
    return channels


def other_data(checkpoint: Path, channels: dict[str, Fingerprints]) -> str | None:
    """Why a user's script may not go on from the checkpoint with these channels."""
    saved = read(checkpoint)
    if saved is None or os.environ.get(ALLOW_VARIABLE) == "1":
        return None
    # On Slurm a channel is the user's own folder, where an earlier attempt may have left its caches.
    changes = saved.changes(channels, new_files_count=SLURM_VARIABLE not in os.environ)
    if not changes:
        return None
    return (
        f"{checkpoint.name} was trained on other data: {fingerprints.told(changes)}. Give the job that data again, "
        "or start a new run with a checkpoint folder of its own. To go on regardless, use "
        f"`sm-launch resume RUN --allow-changed-data`, or set {ALLOW_VARIABLE}=1 for the job."
    )


def _as_given(files: dict[str, Path]) -> Fingerprints:
    """Scripts unpack archives and keep caches beside their data, and those differ from one attempt to the next."""
    started = float(os.environ.get(STARTED_VARIABLE) or math.inf)
    # A copy does not show whether a log was being written. Logs are data where there is nothing else.
    logs = {name for name in files if fingerprints.is_log(name)}
    own = {name for name, path in files.items() if not _is_older(path, started)}
    return fingerprints.take(files, own if len(logs) == len(files) else own | logs)


def _is_older(path: Path, moment: float) -> bool:
    try:
        return path.stat().st_ctime < moment
    except FileNotFoundError:  # It was another worker's temporary file.
        return False
