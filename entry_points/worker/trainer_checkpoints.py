"""The checkpoints of one call of a user's `Trainer.train`: whose they are, where they go, and when they are due."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import re
import shutil
import signal
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import Any, Callable, NamedTuple

from ..checkpoints import seals
from ..checkpoints.collectives import Ranks
from ..checkpoints.saving import Checkpoints
from ..shared.socket_messages import BYTES_A_SECOND
from ..shared.write_errors import MAKE_ROOM

NOTE = "sm-launch-trainer.json"
# The timer gives saving and uploading a fiftieth of the time, within these bounds.
_SHARE, _LEAST_SECONDS, _SPOT_SECONDS, _OTHER_SECONDS = 50, 5, 300, 1800
# Training arguments that may change when a job is resumed, or that differ between its workers.
_INCIDENTAL = re.compile(
    r"^_|^do_|max.steps|epochs|accumulation|batch|local.rank|eval|log(ging|_|-)|save|loader|tqdm|hub|ddp|resume|overwrite"
    r"|f(p)?16|tf32|cpu|cuda|checkpointing|output.dir|run.name|report.to|token$|deepspeed"
)
_CODE = (os.getcwd() + os.sep, os.path.dirname(os.path.abspath(sys.argv[0])) + os.sep)
_SETTINGS = (".yaml", ".yml", ".json", ".jinja")
# This process's earlier trainers.
_earlier: list[TrainerCheckpoints] = []


class Note(NamedTuple):
    """What a checkpoint holds besides the Trainer's own files."""

    trainer: str
    examples: int | None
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
        self.kind = _kind(trainer, counts)
        name = f"{self.kind}-{1 + sum(each.kind == self.kind for each in _earlier)}"
        output = _within(root, Path(args.output_dir).absolute())
        # Only rank 0 is sure to see every trainer's files.
        ranks = Ranks()
        self.name, place, self.is_in_place = ranks.gather(None if ranks.rank else _place(root, name, output, args))[0]
        super().__init__(root / place, every_seconds=seconds or None)
        self.folder, self.ranks, self._fixed_seconds = self._folder, self._ranks, seconds
        self._scripts_limit: int = args.save_total_limit or 0
        self._signalled = self._signalled or any(each._signalled for each in _earlier)
        _earlier.append(self)
        # Adam keeps two more numbers for each weight that is trained.
        self._state_bytes = sum(12 * count for count, is_trained in counts if is_trained)
        self._written: int | None = None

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
        most = _SPOT_SECONDS if os.environ.get("SM_LAUNCH_SPOT") == "1" else _OTHER_SECONDS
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
        """The Trainer is about to write this checkpoint for the script, and `saving` is to keep what it writes."""
        super()._begin(step)
        self._written = step

    def save(self, step: int, note: Note, write: Callable[[], None]) -> None:
        # An epoch of a stream is known to be over only after its last step, which is then saved again.
        self._good.discard(step)
        self._spared = note.best_step
        with self.saving(step) as folder:
            write()
            if self._keeps_folder:
                (folder / NOTE).write_text(json.dumps(note._asdict()))

    def _begin(self, step: int) -> None:
        if step != self._written:
            super()._begin(step)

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


def _kind(trainer: Any, counts: list[tuple[int, bool]]) -> str:
    """What tells trainers apart. Their order alone would not, since a restarted script may skip those that are done."""
    arguments = vars(trainer.args).items()
    numbers = {
        key: value for key, value in arguments if isinstance(value, (int, float)) and not _INCIDENTAL.search(key)
    }
    model = os.path.basename(str(getattr(trainer.model, "name_or_path", "")))
    # Hosts that each train alone still share the synced folder.
    is_alone = trainer.args.world_size == 1 and "," in os.environ.get("SM_HOSTS", "")
    facts = [_script(), sorted(numbers.items()), model, counts, os.environ.get("SM_CURRENT_HOST") if is_alone else None]
    return f"{type(trainer).__name__}-{hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:8]}"


@functools.lru_cache(maxsize=None)
def _script() -> list[str]:
    """The user's code and options, so that a mended job does not take an earlier job's result for its own."""
    words, is_kept = [], True
    for word in sys.argv[1:]:
        is_kept = not _INCIDENTAL.search(word[2:].partition("=")[0]) if word.startswith("--") else is_kept
        words += [word] if is_kept else []
    modules = [each for name, each in list(sys.modules.items()) if not name.startswith(("_sm_launch", "sm_launch"))]
    loaded = [vars(each).get("__file__") for each in modules if type(each) is ModuleType]
    named = [os.path.abspath(word.rpartition("=")[2]) for word in words if word.endswith(_SETTINGS)]
    files = sorted({file for file in (*loaded, *named) if str(file).startswith(_CODE) and os.path.isfile(str(file))})
    texts = [*words, *(Path(str(file)).read_text(errors="replace") for file in files)]
    # Off SageMaker, the host's folder may be written into both, and it is another at each start.
    return [text.replace(os.environ.get("SAGEMAKER_BASE_DIR") or "/opt/ml", "/opt/ml") for text in texts]


def _within(root: Path, folder: Path) -> Path | None:
    """The folder's path from the root, which may be mounted or linked under another name."""
    tops = (each for each in (folder, *folder.parents) if each.exists() and root.exists() and each.samefile(root))
    return next((folder.relative_to(top) for top in tops), None)


def _place(root: Path, name: str, output: Path | None, args: Any) -> tuple[str, str, bool]:
    """The trainer's name, its folder from the root, and whether that is the script's own `output_dir`."""
    notes = ((file.parents[1].relative_to(root), read_note(file.parent)) for file in sorted(root.rglob(NOTE)))
    owners = {folder: note.trainer for folder, note in notes if note}
    is_free = output is not None and output not in owners and not getattr(args, "save_only_model", False)
    place = next((folder for folder, owner in owners.items() if owner == name), output if is_free else Path(name))
    if owners and name not in owners.values() and not _earlier:
        others = ", ".join(map(str, owners))
        print(f"warning: the checkpoints in {others} are of other code, options or models than {name}", flush=True)
    return name, str(place), place == output
