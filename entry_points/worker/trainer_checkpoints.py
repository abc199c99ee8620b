"""The checkpoints of one call of a user's `Trainer.train`: whose they are, where they go, and when they are due."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import shutil
import signal
import time
from pathlib import Path
from typing import Any, Callable, NamedTuple

from ..checkpoints import seals
from ..checkpoints.collectives import Ranks
from ..checkpoints.provenance import ALLOW_VARIABLE
from ..checkpoints.saving import OTHER_SECONDS, SPOT_SECONDS, Checkpoints
from ..shared.failure_reasons import shorten
from ..shared.socket_messages import BYTES_A_SECOND
from ..shared.write_errors import MAKE_ROOM, cause
from .trainer_identity import lone_host, name_of

NOTE = "sm-launch-trainer.json"
# The timer gives saving and uploading a fiftieth of the time, and never runs for less than this.
_SHARE, _LEAST_SECONDS = 50, 5
# This process's earlier trainers.
_earlier: list[TrainerCheckpoints] = []


class Note(NamedTuple):
    """What a checkpoint holds besides the Trainer's own files."""

    trainer: str
    # Whether the script saved this one itself, and so counts it towards `save_total_limit`.
    is_scripts: bool
    # `max_steps` and `num_train_epochs`, once training is over.
    finished: list[float] | None
    best_step: int | None
    loss_sum: float
    weights: dict[str, int]
    epoch: int
    # The step at which that epoch began, and each rank's random state then.
    epoch_step: int
    epoch_random: list[str]


def read_note(checkpoint: Path) -> Note | None:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return Note(**json.loads((checkpoint / NOTE).read_text()))
    return None


class TrainerCheckpoints(Checkpoints):
    def __init__(self, trainer: Any, seconds: float) -> None:
        args, root = trainer.args, Path(os.environ["SM_LAUNCH_CHECKPOINT_DIR"])
        # Under ZeRO 3 a weight's own count is that of its shard.
        counts = [(getattr(each, "ds_numel", each.numel()), each.requires_grad) for each in trainer.model.parameters()]
        output = None if lone_host(args) else _within(root, Path(args.output_dir).absolute())
        # Only rank 0 is sure to see every trainer's files.
        ranks = Ranks()
        found = None if ranks.rank else _place(root, name_of(trainer, counts), output, args)
        self.name, place, self.is_in_place = ranks.gather(found)[0]
        super().__init__(root / place, every_seconds=seconds or None)
        self.folder, self.ranks, self._fixed_seconds = self._folder, self._ranks, seconds
        self.is_sharded = bool(args.deepspeed or getattr(trainer, "is_fsdp_enabled", False))
        self._scripts_limit: int = args.save_total_limit or 0
        self._signalled = self._signalled or any(each._signalled for each in _earlier)
        _earlier.append(self)
        # Adam keeps two more numbers for each weight that is trained.
        self._state_bytes = sum(12 * count for count, is_trained in counts if is_trained)

    def resume_point(self, named: object) -> tuple[object, Note | None]:
        """The newest whole checkpoint of this trainer, or else what the script named, which is where it first began."""
        path = Path(named).absolute() if isinstance(named, (str, os.PathLike)) and named else None
        is_here = self.is_in_place and (named is True or bool(path and _within(self.folder, path.parent) == Path()))
        last = self._path(max(self._steps(), default=0))
        # To name any but the last is to go back on purpose. The last is what `get_last_checkpoint` finds, whole or not.
        if self.ranks.gather(is_here and path is not None and path.name != last.name)[0]:
            return named, None
        if self.ranks.gather(any(self.folder.glob(f"checkpoint-*/{seals.BEGUN}")))[0] and (own := self.latest()):
            return str(own), read_note(own)
        is_torn = is_here and ((last / seals.BEGUN).exists() or not last.exists())
        return (None if self.ranks.gather(is_torn)[0] else named), None

    def start_timer(self) -> float:
        seconds, size = self._measured or self._estimate()
        most = SPOT_SECONDS if os.environ.get("SM_LAUNCH_SPOT") == "1" else OTHER_SECONDS
        self._every = self._fixed_seconds or min(most, max(_LEAST_SECONDS, _SHARE * (seconds + size / BYTES_A_SECOND)))
        self._saved = time.monotonic()
        return self._every

    @property
    def is_stopping(self) -> bool:
        return self._stopping

    def exit(self) -> None:
        self._exit()

    def end(self, step: int) -> None:
        """The launcher lets a job that has taken its last step run on to its limit."""
        self._step = self._last_step = step
        self._tell()

    def has_room(self) -> bool:
        """A checkpoint that the script never asked for must not fill the disk and so fail the job."""
        self.folder.mkdir(parents=True, exist_ok=True)
        # A third more is left for the model.
        needed = (self._measured or self._estimate())[1] * 4 / 3
        if min(self.ranks.gather(shutil.disk_usage(self.folder).free)) > needed:
            return True
        self._say(f"warning: the disk has no room for a checkpoint of {needed / 1e9:,.1f} GB. {MAKE_ROOM}")
        return False

    def bring_back(self, step: int, output: Path) -> bool:
        """Put a checkpoint where the script had saved it. Returns whether it is whole."""
        if any(fault for _, fault in self._on_each_host(seals.fault, self._path(step))):
            return False
        if not self.is_in_place:
            source, ours = self._path(step), shutil.ignore_patterns("sm-launch-*")
            copy = functools.partial(shutil.copytree, ignore=ours, dirs_exist_ok=True)
            self._on_each_host(copy, source, str(output / source.name))
        return True

    def make_way(self, step: int) -> None:
        """The Trainer is about to write this checkpoint."""
        self._began = time.monotonic()
        super()._begin(step)

    def save(self, step: int, note: Note, write: Callable[[], None] | None) -> None:
        """Seal the checkpoint, which ``write`` first writes unless the script has had that done."""
        # An epoch of a stream is known to be over only after its last step, which is then saved again.
        self._good.discard(step)
        if write:
            self.make_way(step)
            if not self.attempt(f"checkpoint-{step}", write):
                self._on_each_host(shutil.rmtree, self._path(step), True)
                return
        self._spared = note.best_step
        with self.saving(step) as folder:
            if self._keeps_folder:
                (folder / NOTE).write_text(json.dumps(note._asdict()))

    def attempt(self, what: str, write: Callable[[], None]) -> bool:
        """A save that the script never asked for must not fail its job. Returns whether every rank has succeeded."""
        problem = None
        try:
            write()
        except Exception as error:
            # The other workers have their own disks, and would wait for ever to write their shards with this one.
            if self.is_sharded and cause(error, [self.folder]):
                raise
            problem = shorten(f"{type(error).__name__}: {error}")
        if problem := next(filter(None, self.ranks.gather(problem)), None):
            self._say(f"warning: the Trainer could not save {what}: {problem}")
        return not problem

    def _begin(self, step: int) -> None:
        """`make_way` has done this."""

    def _complete(self, step: int, began: float) -> None:
        super()._complete(step, self._began)

    def _outdated(self) -> list[Path]:
        notes = {step: read_note(self._path(step)) for step in sorted(self._steps())}
        scripts = [self._path(step) for step, note in notes.items() if note and note.is_scripts]
        return [folder for folder in super()._outdated() if folder not in scripts[-self._scripts_limit :]]

    def _estimate(self) -> tuple[float, int]:
        return self._state_bytes / BYTES_A_SECOND, self._state_bytes

    def _seconds_after(self, checkpoint_seconds: float) -> float:
        """The end of training has a checkpoint too, besides the model."""
        return 2 * checkpoint_seconds

    def _stop(self) -> None:
        """It is for the caller to stop, since after the last step finishing takes no longer."""

    def _defer_sigterm(self) -> None:
        handler = signal.getsignal(signal.SIGTERM)
        # A script that handles the signal has its own plan for a stop.
        if not callable(handler) or getattr(handler, "__self__", None) in _earlier:
            super()._defer_sigterm()


def _within(root: Path, folder: Path) -> Path | None:
    """The folder's path from the root, which may be mounted or linked under another name."""
    tops = (each for each in (folder, *folder.parents) if each.exists() and root.exists() and each.samefile(root))
    return next((folder.relative_to(top) for top in tops), None)


def _place(root: Path, name: str, output: Path | None, args: Any) -> tuple[str, str, bool]:
    """The trainer's name, its folder from the root, and whether that is the script's own `output_dir`."""
    notes = ((file.parents[1].relative_to(root), read_note(file.parent)) for file in sorted(root.rglob(NOTE)))
    owners = {folder: note.trainer for folder, note in notes if note}
    alike = [owner for owner in owners.values() if owner.split("-")[:2] == name.split("-")[:2]]
    if os.environ.get(ALLOW_VARIABLE) == "1" and len(alike) == 1 and not _earlier and name.endswith("-1"):
        name = alike[0]
    is_free = output is not None and output not in owners and not getattr(args, "save_only_model", False)
    place = next((folder for folder, owner in owners.items() if owner == name), output if is_free else Path(name))
    if owners and name not in owners.values() and not (_earlier or lone_host(args)):
        others = ", ".join(str(root / folder) for folder in owners)
        print(f"warning: the checkpoints in {others} are of other code, options, data or models", flush=True)
    return name, str(place), place == output
