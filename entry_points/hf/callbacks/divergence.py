"""Stop when the loss is no longer a number, and find the best model that there was until then."""

from __future__ import annotations

import functools
import math
from pathlib import Path
from typing import Any, Callable

import torch
from transformers import TrainerCallback, TrainerState

from sm_launch.entry_points.hf import devices
from sm_launch.entry_points.hf.callbacks.best_model import Best


class Diverged(Exception):
    """Every worker raises it at the same step."""

    def __init__(self, step: int, loss: float) -> None:
        super().__init__(f"the loss became {loss} at step {step}")
        self.step = step


class Watch(TrainerCallback):
    """Must be the last callback, to know whether the step will be saved."""

    weights: Callable[[], dict[str, torch.Tensor]]

    def __init__(self, best: Best, scratch: Path, copies_best: bool = True) -> None:
        self._best, self._copy, self._copies_best = best, scratch / "best.pt", copies_best
        self._copied_step: int | None = None
        self._this_step: Any = 0
        self._unread: list[tuple[int, torch.Tensor]] = []

    def note(self, loss: torch.Tensor) -> None:
        self._this_step = self._this_step + loss.detach()

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self._unread.append((state.global_step, self._this_step))
        self._this_step = 0
        # XLA records a step while it runs the one before, so there a loss is read one step late if it can be.
        pauses = control.should_log or control.should_save or control.should_evaluate or control.should_training_stop
        late = args.device.type == "xla" and not pauses
        if not late:
            devices.end_graph(args.device)
        while len(self._unread) > late:
            step, loss = self._unread.pop(0)
            (total,) = devices.add_up([loss.item()], args)
            if not math.isfinite(total):
                raise Diverged(step, total)

    def on_evaluate(self, args: Any, state: TrainerState, control: Any, **given: Any) -> None:
        if not math.isfinite(given["metrics"]["eval_loss"]):
            raise Diverged(state.global_step, given["metrics"]["eval_loss"])
        # With load_best_model_at_end each best is a checkpoint. Otherwise its weights alone are put aside.
        is_new_best = self._copies_best and self._best.step(state) == state.global_step
        if is_new_best and not self._best.wanted and 0 < state.global_step < state.max_steps:
            self._copied_step = state.global_step
            weights = self.weights()
            if args.process_index == 0:
                torch.save(weights, self._copy)

    def rescue(self, trainer: Any, checkpoints: dict[int, Path], starting_model: Callable[[], Any]) -> int:
        """Evaluate every state that is left, put the best into each worker's model, and return its step."""
        loaders: dict[int, Callable[[], Any]] = {
            step: functools.partial(trainer.load_checkpoint_weights, folder) for step, folder in checkpoints.items()
        }
        loaders[0] = lambda: trainer.load_weights(lambda: starting_model().state_dict())
        if self._copied_step:
            loaders[self._copied_step] = lambda: trainer.load_weights(lambda: torch.load(self._copy))

        def badness(step: int) -> float:
            loaders[step]()
            return self._best.badness(trainer.measure())

        best = min(sorted(loaders), key=badness)
        loaders[best]()
        return best
