"""What the stock Trainer lacks: LAMB, a cosine with a floor, a shifted warm-up, other lengths, sound steps."""

from __future__ import annotations

import math
from importlib import metadata
from typing import Any

import torch
from transformers import Trainer

from sm_launch.entry_points.hf import devices
from sm_launch.entry_points.hf.callbacks.skipped_steps import SkippedSteps
from sm_launch.entry_points.hf.dataset.batches import Schedule
from sm_launch.entry_points.hf.loop.resumed_options import Retuning
from sm_launch.entry_points.hf.options.parsing import Options
from sm_launch.entry_points.hf.releases import release
from sm_launch.entry_points.hf.trainer_log import Report
from sm_launch.entry_points.hf.usage_error import UsageError


class RecipeTrainer(Trainer):
    schedule: Schedule
    optimizer: Any
    lr_scheduler: Any
    _recipe = Options()

    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self._retuning = Retuning(self)
        self.add_callback(self._retuning)

    def follow(self, options: Options, report: Report) -> None:
        """Called once `self.schedule` exists, and before anything reads the number of steps."""
        self._recipe, args = options, self.args
        model: Any = self.model
        if options.max_tokens or options.warmup_tokens:
            report.say(tokens_to_steps(options, args, self.schedule))
        if options.max_samples_termination and not (args.max_steps > 0 or options.epochs_given):
            args.max_steps = self.schedule.steps_for(options.max_samples_termination)
        recomputes = any(getattr(args, f"{kind}_checkpointing", False) for kind in ("activation", "gradient"))
        if recomputes and not model.get_input_embeddings().weight.requires_grad:
            model.enable_input_require_grads()  # or a reentrant checkpoint would pass no gradient to the adapters
        self.add_callback(SkippedSteps(self, report, needs_a_model=not options.throughput_run))

    def create_optimizer(self, *args: Any, **keywords: Any) -> Any:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*args, **keywords)
        if self._recipe.lamb and is_new:  # the stock one says which weights decay
            optimizer = self.optimizer = lamb(optimizer.param_groups, self.args)
        # Accelerate, in the later releases, averages once and before clipping by itself.
        if is_new and not hasattr(self, "accelerator") and self.args.parallel_mode.name == "TPU":
            devices.average_before_clipping(optimizer, self.args, self.do_grad_scaling)
        return optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        self._retuning.note(optimizer or self.optimizer)
        floor, start = self._recipe.min_lr_ratio, self._recipe.start_warmup_step
        is_shifted = start is not None and self.args.lr_scheduler_type == "linear"
        if (floor or is_shifted) and self.lr_scheduler is None:
            lengths = self.args.get_warmup_steps(num_training_steps), num_training_steps
            self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(
                optimizer or self.optimizer,
                lambda step: cosine(step, *lengths, floor) if floor else linear(step, *lengths, start or 0),
            )
            self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)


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


def tokens_to_steps(options: Options, args: Any, schedule: Schedule) -> str:
    """Set the run's steps in `args`, and return a line that says them."""
    lengths, epoch = schedule.examples.lengths, schedule.steps_per_epoch
    per_step = float(lengths.mean() * schedule.step_size if schedule.drop_last else lengths.sum() / epoch)
    stock = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * epoch)
    whole = math.ceil(options.max_tokens / per_step) if options.max_tokens else stock
    end = min(whole, stock) if args.max_steps > 0 or options.epochs_given else whole
    line = f"A step has {per_step:,.0f} tokens on average: the run ends at step {end:,}"
    if options.max_tokens:
        args.max_steps = end
        line += f", before --max_tokens would (step {whole:,})" * (end < whole)
    if options.warmup_tokens:
        warmup = math.ceil(options.warmup_tokens / per_step)
        args.warmup_steps = round(warmup * end / whole)
        line += f", and the warm-up at step {args.warmup_steps:,}"
    return f"{line}."


def lamb(groups: list[dict[str, Any]], args: Any) -> Any:
    try:
        from pytorch_optimizer import Lamb
    except ImportError as error:
        raise UsageError(
            f"--optim lamb needs pytorch-optimizer, which cannot be imported ({error}). "
            "Run: pip install pytorch-optimizer"
        ) from error

    # In the paper the decay is part of the update that the trust ratio scales. The library's default keeps it apart,
    # and its older releases would drop it if told otherwise.
    apart = release(metadata.version("pytorch_optimizer")) < (4, 1)
    return Lamb(
        [{"params": group["params"], "weight_decay": group["weight_decay"]} for group in groups if group["params"]],
        lr=args.learning_rate,
        betas=(args.adam_beta1, args.adam_beta2),
        eps=args.adam_epsilon,
        weight_decouple=apart,
        adam_debias=True,  # without it the rate is divided by 1 - beta1 ** step: ten times too high at first
    )
