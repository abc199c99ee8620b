"""A resumed job trains as its own options say. The stock Trainer takes these from the checkpoint, without a word."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from sm_launch.entry_points.hf.options.renames import STEP_INTERVALS

_SETTINGS = ("initial_lr", "weight_decay", "betas", "eps")


class Retuning(TrainerCallback):
    def __init__(self, trainer: Trainer) -> None:
        # Transformers 4.49 gives its callbacks no scheduler.
        self._trainer = trainer

    def note(self, optimizer: Optimizer) -> None:
        """Called with the new optimizer, before the checkpoint's state is loaded over it."""
        for group in optimizer.param_groups:
            group.setdefault("initial_lr", group["lr"])
        self._groups = [{name: group[name] for name in _SETTINGS if name in group} for group in optimizer.param_groups]

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if not state.global_step:
            return
        for name in STEP_INTERVALS:
            if hasattr(state, name) and getattr(args, name):
                setattr(state, name, getattr(args, name))
        scheduler = self._trainer.lr_scheduler
        groups = scheduler.optimizer.param_groups
        for group, wanted in zip(groups, self._groups):
            # A schedule that follows the validation loss keeps the share of the rate that it has come down to.
            if group.get("initial_lr"):
                group["lr"] *= wanted["initial_lr"] / group["initial_lr"]
            group.update(wanted)
        if isinstance(scheduler, LambdaLR):
            scheduler.base_lrs = [group["initial_lr"] for group in groups]
            # The saved rate is 0 where the checkpoint's schedule had ended, and this job has more steps.
            for group, share in zip(groups, scheduler.lr_lambdas):
                group["lr"] = group["initial_lr"] * share(scheduler.last_epoch)
        scheduler._last_lr = [group["lr"] for group in groups]
