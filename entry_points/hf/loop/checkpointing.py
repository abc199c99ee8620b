"""The trainer's checkpoints: when to save, what to resume from, and which ones hold whole weights.

Rank 0 alone writes whole weights, and hosts share no disk while they run, so nothing here expects another host's file.
"""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
import time
from pathlib import Path
from typing import Callable, ContextManager, Iterator

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from sm_launch.entry_points.checkpoints import seals
from sm_launch.entry_points.checkpoints.background import BackgroundCheckpoints
from sm_launch.entry_points.checkpoints.saving import OTHER_SECONDS, SPOT_SECONDS
from sm_launch.entry_points.hf.loop import snapshots, trained_on
from sm_launch.entry_points.hf.options.renames import eval_strategy
from sm_launch.entry_points.hf.usage_error import UsageError
from sm_launch.entry_points.shared import write_errors
from sm_launch.entry_points.shared.socket_messages import BYTES_A_SECOND

_KEPT = 3
# A model that is cut short is evaluated only if that is this quick, since a stop leaves two minutes for everything.
_QUICK_EVALUATION_SECONDS = 20.0
_WEIGHTS = (".safetensors", "pytorch_model.bin", ".index.json", "config.json")


@contextlib.contextmanager
def _explaining(what: str, folder: Path) -> Iterator[None]:
    """Turn a failure to write in the folder into its cause and its fix."""
    try:
        yield
    except Exception as error:
        cause = write_errors.cause(error, [folder])
        if cause is None or cause.errno is None:
            raise
        place = cause.filename or folder
        raise UsageError(
            f"{what} cannot be written: {cause.strerror} ({place}). {write_errors.ADVICE[cause.errno]}"
        ) from error


@contextlib.contextmanager
def whole_or_nothing(folder: Path) -> Iterator[None]:
    """Remove what was written if saving the finished model fails, so that half a model never passes for one."""
    before = set(folder.glob("*"))
    try:
        with _explaining("the model", folder):
            yield
    except BaseException:
        for path in set(folder.glob("*")) - before:
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()
        raise


class Stopped(Exception):
    """The job is being stopped, and has saved a checkpoint. Every worker raises it at the same step."""


class TrainerCheckpoints(BackgroundCheckpoints, TrainerCallback):
    """Made before the data is read, so that a checkpoint that cannot be resumed costs little."""

    def __init__(self, args: TrainingArguments, seconds: float | None, spot: bool, saves: bool) -> None:
        if not seconds and (spot or saves):
            seconds = SPOT_SECONDS if spot else OTHER_SECONDS
        super().__init__(args.output_dir, every_seconds=seconds, keep=args.save_total_limit or _KEPT)
        # The Trainer's own pruning would count a half-written checkpoint as one to keep.
        args.save_total_limit = None
        self._named = str(args.resume_from_checkpoint or "false")
        self._on_cpu = args.device.type == "cpu"
        self._workers_here = self._ranks.gather(self._host).count(self._host)
        self._buffers = snapshots.Buffers()
        self.was_stopped = False

    def resume_point(self) -> Path | None:
        """The job's own newest checkpoint, or else the one that the user named."""
        own, named = self._newest(), self._named
        if own or named.lower() in ("true", "false"):
            return own
        if not any(file.name.endswith(_WEIGHTS) for file in Path(named).glob("*")):
            raise UsageError(f"{named} holds no checkpoint. Give --resume_from_checkpoint a checkpoint-<step> folder.")
        return Path(named)

    def record_training(self, describe: Callable[[], trained_on.TrainingRecord], checkpoint: Path | None) -> None:
        """Have each checkpoint record this job's training, and refuse to go on from one of another."""
        refusal = None
        if self._provenance and self._ranks.rank == 0:
            training = describe()
            self._provenance = dataclasses.replace(self._provenance, training=dataclasses.asdict(training))
            refusal = trained_on.refusal(checkpoint, training) if checkpoint else None
        else:
            # The other hosts get this file as they get the weights.
            self._provenance = None
        if refusal := self._ranks.gather(refusal)[0]:
            raise UsageError(refusal)

    def expect(self, model: torch.nn.Module, evaluation_seconds: float) -> None:
        """Take in what a stop's length depends on."""
        # Under ZeRO 3 a weight's own count is that of its shard.
        counts = [(getattr(each, "ds_numel", each.numel()), each.requires_grad) for each in model.parameters()]
        self._model_bytes = 4 * sum(count for count, _ in counts)
        # Adam keeps two more numbers for each weight that is trained.
        self._state_bytes = 12 * sum(count for count, is_trained in counts if is_trained)
        self._evaluation_seconds = max(self._ranks.gather(evaluation_seconds))

    @property
    def evaluates_quickly(self) -> bool:
        return bool(self._evaluation_seconds <= _QUICK_EVALUATION_SECONDS)

    @property
    def is_signalled(self) -> bool:
        """Whether this worker has been told to stop, which after the last step the others may not know."""
        return self._signalled or self.was_stopped

    def begin(self, steps_per_epoch: int, last_step: int) -> None:
        """Training starts, and with it the timer."""
        self._steps_per_epoch, self._last_step = steps_per_epoch, last_step
        super()._defer_sigterm()
        self._saved = self._agreed = time.monotonic()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        control.should_save |= self.due(state.global_step, self._last_step)
        if control.should_save:
            # A resumed run would lack the losses since the last log, and the evaluation that ends this epoch.
            control.should_log = True
            by_epoch = eval_strategy(args) == "epoch"
            control.should_evaluate |= by_epoch and state.global_step % self._steps_per_epoch == 0

    def save_once(self, step: int, best: int | None, write: Callable[[], None]) -> None:
        """Returns once the state is copied aside. The files are written while training goes on."""
        if step in self._good or step == self.unsealed_step:
            return
        # The checkpoint before still needs the best one of its own time.
        self.finish()
        self._spared = best
        room = self._room(step)
        self._buffers = snapshots.Buffers(self._buffers if room else None)
        aside = snapshots.instead_of_writing(self._path(step), room, self.write_later, self._buffers)
        with self._explained(step), self.saving(step), aside:
            write()

    def _room(self, step: int) -> int:
        """The bytes that this rank may copy aside. A copy gains nothing when no step follows."""
        if self._stopping or step >= self._last_step:
            return 0
        # The last save's copy counts as free memory, of which half may be taken.
        return snapshots.room(self._workers_here, self._on_cpu) + self._buffers.bytes // 2

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self._buffers = snapshots.Buffers()  # Saving the model needs the memory.

    def _explained(self, step: int) -> ContextManager[None]:
        return _explaining(f"checkpoint-{step}", self._path(step))

    def exit_if_stopped(self) -> None:
        if self.was_stopped:
            self._exit()

    def _stop(self) -> None:
        # After the last step, finishing takes no longer than stopping.
        if self._step < self._last_step:
            self._say(f"saved checkpoint-{self._step}, and stopping as asked")
            self.was_stopped = True
            raise Stopped

    def _estimate(self) -> tuple[float, int]:
        return self._state_bytes / BYTES_A_SECOND, self._state_bytes

    def _seconds_after(self, checkpoint_seconds: float) -> float:
        """The model is written, and read again to verify it. An earlier checkpoint may still be under way, too."""
        return float(checkpoint_seconds + self._evaluation_seconds + 2 * self._model_bytes / BYTES_A_SECOND)

    def _defer_sigterm(self) -> None:
        """Until `begin` there is nothing to save, and SIGTERM ends the process at once."""

    def fault_of_weights(self, step: int) -> str | None:
        """What is wrong with rank 0's copy of a checkpoint's weights."""
        fault = seals.fault(self._path(step), only=_WEIGHTS) if self._ranks.rank == 0 else None
        return self._ranks.gather(fault)[0]

    def with_whole_weights(self) -> dict[int, Path]:
        steps = self._ranks.gather(sorted(self._steps()))[0]
        return {step: self._path(step) for step in steps if not self.fault_of_weights(step)}
