"""Having a resumed Trainer go on at the example where it stopped, which by itself it often does not."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import math
from typing import Any, Callable, Iterator
from unittest import mock

from .trainer_checkpoints import Note
from .trainer_progress import Callback


def release(module: Any) -> tuple[int, ...]:
    return tuple(map(int, module.__version__.split(".")[:2]))


class Position(Callback):
    def __init__(self, module: Any, trainer: Any, checkpoint: object, note: Note | None, is_over: bool) -> None:
        self._module, self._trainer, self._checkpoint, self._is_over = module, trainer, checkpoint, is_over
        self._torch = importlib.import_module("torch")
        # It is dropped once the first epoch has begun.
        self._note = None if trainer.args.ignore_data_skip else note
        self.epoch, self.epoch_step, self.epoch_random = -1, 0, ""
        self._steps_per_epoch = self._skipped_steps = 0
        self._miscounts = (4, 52) <= release(module) < (4, 57)
        self._short_epoch = contextlib.ExitStack()

    def install(self, patches: contextlib.ExitStack) -> None:
        trainer, make_loader = self._trainer, self._trainer.get_train_dataloader
        skip = getattr(self._module, "skip_first_batches", None)

        def loader() -> object:
            if not trainer.args.auto_find_batch_size:
                # Older releases go back to the checkpoint's batch size, and pair it with this job's accumulation.
                trainer._train_batch_size = trainer.args.train_batch_size
            made = make_loader()
            if self._is_over:
                # The Trainer would take one step more.
                return _Loader(made, lambda: iter(()))
            if self._module.has_length(made):
                self._steps_per_epoch = math.ceil(len(made) / trainer.args.gradient_accumulation_steps)
            elif skip:
                return _Loader(made, lambda: self._stream(made))
            return made

        def skip_in_this_epoch(whole: Any, batches: int) -> object:
            if isinstance(whole, _Loader) or not skip:
                return whole
            rest = skip(whole, batches)
            # Older releases of Accelerate would shuffle the rest as they did the first epoch.
            rest.iteration = self.epoch
            return rest

        if self._checkpoint and getattr(trainer, "precompute_ref_log_probs", False):
            # TRL scores its reference as it makes the first loader, by when the model would have the trained weights.
            make_loader()
        if self._note or self._is_over:
            patches.enter_context(mock.patch.object(trainer, "get_train_dataloader", loader))
            patches.enter_context(self._short_epoch)
            if skip:
                patches.enter_context(mock.patch.object(self._module, "skip_first_batches", skip_in_this_epoch))

    def on_train_begin(self, args: Any, state: Any, control: object, train_dataloader: Any, **_: object) -> None:
        if not self._note or self._is_over:
            return
        self.epoch, self._skipped_steps = self._note.epoch, state.global_step - self._note.epoch_step
        if self._steps_per_epoch:
            self.epoch, self._skipped_steps = divmod(state.global_step, self._steps_per_epoch)
            # They also leave it to a sampler that several workers share to count the epochs itself.
            sampler = getattr(getattr(train_dataloader, "batch_sampler", None), "batch_sampler", None)
            if type(getattr(sampler, "sampler", None)).__name__ == "SeedableRandomSampler":
                sampler.sampler.set_epoch(self.epoch)  # type: ignore[union-attr]
        if self._steps_per_epoch and self._miscounts:
            # These count batches from where they resume, and so miss the epoch's last step if that has fewer batches.
            left = len(train_dataloader) - self._skipped_steps * args.gradient_accumulation_steps
            short = mock.patch.object(self._module, "len", lambda each: left if each is train_dataloader else len(each))
            self._short_epoch.enter_context(short)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: object) -> None:
        self._short_epoch.close()
        control.should_training_stop |= self._is_over
        note, self._note = self._note, None
        if not note:
            self.epoch, self._skipped_steps = self.epoch + 1, 0
        elif self._skipped_steps:
            # `group_by_length` draws the epoch's order from this. The Trainer loads the later state after that.
            random = bytearray.fromhex(note.epoch_random[args.process_index % len(note.epoch_random)])
            self._torch.set_rng_state(self._torch.tensor(list(random), dtype=self._torch.uint8, device="cpu"))
        else:
            self._trainer._load_rng_state(self._checkpoint)
        self._mark(state.global_step - self._skipped_steps)

    def on_step_end(self, args: object, state: Any, control: object, **_: object) -> None:
        if self._steps_per_epoch and self._skipped_steps and self._miscounts:
            state.epoch = state.global_step / self._steps_per_epoch

    def _mark(self, step: int) -> None:
        self.epoch_step, self.epoch_random = step, bytes(self._torch.get_rng_state().tolist()).hex()

    def _stream(self, loader: Any) -> Iterator[object]:
        """The Trainer would skip all earlier epochs' batches in this one, find none left, and end training."""
        skipped = self._skipped_steps * self._trainer.args.gradient_accumulation_steps
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(self.epoch)
        rest = itertools.islice(loader, skipped, None)
        first = list(itertools.islice(rest, 1))
        if first or not skipped:
            return itertools.chain(first, rest)
        self._trainer._load_rng_state(self._checkpoint)
        self.epoch, self._skipped_steps = self.epoch + 1, 0
        self._mark(self._trainer.state.global_step)
        batches = self._stream(loader)
        # The Trainer's own loading, after the first batch, would undo what beginning an epoch has drawn.
        self._short_epoch.enter_context(mock.patch.object(self._trainer, "_load_rng_state", lambda _: None))
        return batches


class _Loader:
    """A data loader that gives other batches."""

    def __init__(self, loader: Any, batches: Callable[[], Iterator[object]]) -> None:
        self._loader, self._batches = loader, batches

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[object]:
        return self._batches()
