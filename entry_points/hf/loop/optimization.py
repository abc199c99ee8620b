"""What the stock Trainer lacks: LAMB, a cosine with a floor, a shifted warm-up, and lengths in tokens or samples."""

from __future__ import annotations

import math
from importlib import metadata
from typing import Any, Iterable

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from sm_launch.entry_points.hf import devices
from sm_launch.entry_points.hf.dataset.batches import Schedule
from sm_launch.entry_points.hf.options.parsing import Options
from sm_launch.entry_points.hf.options.renames import STEP_INTERVALS
from sm_launch.entry_points.hf.releases import release
from sm_launch.entry_points.hf.usage_error import import_for


class OptimizingTrainer(Trainer):
    optimizer: Optimizer
    lr_scheduler: LambdaLR
    options = Options()

    def __init__(self, *args: object, **keywords: object) -> None:
        super().__init__(*args, **keywords)
        self._resumed_options = _ResumedOptions(self)
        self.add_callback(self._resumed_options)

    def create_optimizer(self, *args: object, **keywords: object) -> Optimizer:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*args, **keywords)
        if self.options.lamb and is_new:  # The stock optimizer's groups say which weights decay.
            optimizer = self.optimizer = lamb(optimizer.param_groups, self.args)
        # Accelerate, in the later releases, averages once and before clipping by itself.
        if is_new and not hasattr(self, "accelerator") and self.args.parallel_mode.name == "TPU":
            devices.average_before_clipping(optimizer, self.args, self.do_grad_scaling)
        return optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Optimizer | None = None) -> LambdaLR:
        self._resumed_options.remember(optimizer or self.optimizer)
        floor, start = self.options.min_lr_ratio, self.options.start_warmup_step
        is_shifted = start is not None and self.args.lr_scheduler_type == "linear"
        if (floor or is_shifted) and self.lr_scheduler is None:
            lengths = self.args.get_warmup_steps(num_training_steps), num_training_steps
            self.lr_scheduler = LambdaLR(
                optimizer or self.optimizer,
                lambda step: cosine(step, *lengths, floor) if floor else linear(step, *lengths, start or 0),
            )
            self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)


class _ResumedOptions(TrainerCallback):
    """Makes a resumed job train as its own options say. The Trainer would silently take the checkpoint's."""

    def __init__(self, trainer: Trainer) -> None:
        # Transformers 4.49 gives its callbacks no scheduler.
        self._trainer = trainer

    def remember(self, optimizer: Optimizer) -> None:
        """Called with the new optimizer, before the checkpoint's state is loaded over it."""
        for group in optimizer.param_groups:
            group.setdefault("initial_lr", group["lr"])
        names = ("initial_lr", "weight_decay", "betas", "eps")
        self._groups = [{name: group[name] for name in names if name in group} for group in optimizer.param_groups]

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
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


def clip_in_step(optimizer: Optimizer, weights: Iterable[torch.Tensor], max_norm: float) -> torch.Tensor:
    """`clip_grad_norm_` for a fused optimizer, which can divide the gradients as it reads them."""
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    norm = torch.stack(torch._foreach_norm(gradients)).float().norm()
    optimizer.grad_scale = ((norm + 1e-6) / max_norm).clamp(min=1) if max_norm < math.inf else None
    return norm


def cosine(step: int, warmup: int, total: int, floor: float) -> float:
    if step < warmup:
        return step / warmup
    progress = min((step - warmup) / max(total - warmup, 1), 1)
    return floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2


def linear(step: int, warmup: int, total: int, start: int) -> float:
    """As in MLPerf's BERT: the decay counts from step 0, and the warm-up takes its place until that ends."""
    if warmup and step - start < warmup:
        return max(step - start, 0) / warmup
    return max(1 - step / total, 0.0)


def tokens_to_steps(options: Options, args: TrainingArguments, schedule: Schedule) -> str:
    """Set the run's steps in `args`, and return a line that says them."""
    lengths, epoch = schedule.examples.lengths, schedule.steps_per_epoch
    per_step = float(lengths.mean() * schedule.step_size if schedule.drop_last else lengths.sum() / epoch)
    stock = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * epoch)
    whole = math.ceil(options.max_tokens / per_step) if options.max_tokens else stock
    end = min(whole, stock) if args.max_steps > 0 or options.epochs_given else whole
    line = f"A step has {per_step:,.0f} tokens on average: the run ends at step {end:,}"
    if options.max_tokens:
        args.max_steps = end
        if end < whole:
            line += f", before --max_tokens would (step {whole:,})"
    if options.warmup_tokens:
        warmup = math.ceil(options.warmup_tokens / per_step)
        args.warmup_steps = round(warmup * end / whole)
        line += f", and the warm-up at step {args.warmup_steps:,}"
    return f"{line}."


def lamb(groups: list[dict[str, Any]], args: TrainingArguments) -> Optimizer:
    library = import_for("--optim lamb", "pytorch_optimizer", "pytorch-optimizer")
    # In the paper the decay is part of the update that the trust ratio scales. The library's default keeps it apart,
    # and its older releases would drop it if told otherwise.
    apart = release(metadata.version("pytorch_optimizer")) < (4, 1)
    return library.Lamb(
        [{"params": group["params"], "weight_decay": group["weight_decay"]} for group in groups if group["params"]],
        lr=args.learning_rate,
        betas=(args.adam_beta1, args.adam_beta2),
        eps=args.adam_epsilon,
        weight_decouple=apart,
        adam_debias=True,  # Without it the rate is divided by 1 - beta1 ** step, and is ten times too high at first.
    )
