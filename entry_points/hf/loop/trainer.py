"""The Hugging Face `Trainer`, with our batches, our loss and an evaluation that counts each example once."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from pathlib import Path
from typing import Callable, ContextManager, Iterator

import numpy as np
import torch
import transformers
from transformers import PreTrainedModel, TrainerControl, TrainerState, TrainingArguments

from sm_launch.entry_points.hf import devices
from sm_launch.entry_points.hf.callbacks.non_finite import DivergenceGuard, SkippedSteps
from sm_launch.entry_points.hf.dataset.batches import Batch, Batches, Examples, Schedule, Share, train_loader
from sm_launch.entry_points.hf.loop.forward import ForwardPass
from sm_launch.entry_points.hf.loop.optimization import clip_in_step, tokens_to_steps
from sm_launch.entry_points.hf.loop.saved_state import SavingTrainer
from sm_launch.entry_points.hf.loop.testing import Exam
from sm_launch.entry_points.hf.options.parsing import Options
from sm_launch.entry_points.hf.preparation import Prepared
from sm_launch.entry_points.hf.releases import FAST_PATH_SINCE, release
from sm_launch.entry_points.hf.trainer_log import Metrics, Report
from sm_launch.entry_points.hf.usage_error import UsageError
from sm_launch.entry_points.shared.tasks import TASKS

_PASSES_BETWEEN_LOOKS = 8


class _Signalled(Exception):
    pass


class BuiltinTrainer(SavingTrainer):
    # Whoever runs the trainer sets these. A throughput run neither evaluates nor saves, and sets only the guard.
    guard: DivergenceGuard
    before_evaluation: Callable[[TrainerState], None]

    def __init__(
        self,
        model: PreTrainedModel,
        args: TrainingArguments,
        options: Options,
        data: Prepared,
        forward: ForwardPass,
        report: Report,
        static_shapes: bool,
    ) -> None:
        head = TASKS[options.task].head
        train, validation = data.train, data.validation

        def batches(examples: Examples, rows: int) -> Batches:
            # Tensor cores want a multiple of 8.
            length = min(math.ceil(examples.lengths.max() / 8) * 8, data.max_length)
            return Batches(examples, (rows, length) if static_shapes else None)

        super().__init__(
            model=model,
            args=args,
            train_dataset=batches(train, args.per_device_train_batch_size),
            eval_dataset=batches(validation, args.per_device_eval_batch_size),
        )
        self.options, self.data, self.report, self._batches = options, data, report, batches
        self.remove_callback(transformers.PrinterCallback)
        self.remove_callback(transformers.ProgressCallback)
        # With this, every release divides the loss by the accumulation steps and by nothing else.
        self.model_accepts_loss_kwargs = False
        self._forward, self.validation = forward, Exam(validation, head, data.objective, data.label_names, data.pieced)
        self._has_stepped = False
        self._evaluated: tuple[int, Metrics] = (-1, {})
        group = {"workers": args.world_size, "rank": args.process_index, "padded": not forward.packs}
        self.eval_schedule = Schedule(validation, args.per_device_eval_batch_size, strategy="group_by_length", **group)
        self.schedule = Schedule(
            train,
            args.per_device_train_batch_size,
            args.gradient_accumulation_steps,
            seed=data_seed(args),
            strategy=options.train_sampling_strategy,
            drop_last=args.dataloader_drop_last,
            **group,
        )
        if not self.schedule.steps_per_epoch:
            raise UsageError(
                f"{len(train.lengths)} examples do not fill one step of {self.schedule.step_size}. "
                "Leave out --dataloader_drop_last, or lower the batch size."
            )
        if options.max_tokens or options.warmup_tokens:
            report.say(tokens_to_steps(options, args, self.schedule))
        if options.max_samples_termination and not (args.max_steps > 0 or options.epochs_given):
            args.max_steps = self.schedule.steps_for(options.max_samples_termination)
        recomputes = any(getattr(args, f"{kind}_checkpointing", False) for kind in ("activation", "gradient"))
        if recomputes and not model.get_input_embeddings().weight.requires_grad:
            model.enable_input_require_grads()  # Otherwise a reentrant checkpoint passes no gradient to the adapters.
        self.add_callback(SkippedSteps(self, report, needs_a_model=not options.throughput_run))
        self._last_finite_loss: torch.Tensor | None = None
        if args.device.type == "cuda":
            self._install_kernels(head)

    def _install_kernels(self, head: str) -> None:
        if release(transformers.__version__) < FAST_PATH_SINCE:
            return
        from sm_launch.entry_points.hf.kernels import swaps

        args, has_own_loss = self.args, head == "vocabulary" and bool(self._forward.unpadded)
        wanted = swaps.Wanted.by(self.options, self._forward.packs, has_own_loss, args.label_smoothing_factor)
        dtype = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else torch.float32
        self.report.say(*swaps.install(self.model, args.device, dtype, wanted).lines)

    @property
    def total_steps(self) -> int:
        if self.args.max_steps > 0:
            return self.args.max_steps
        return math.ceil(self.args.num_train_epochs * self.schedule.steps_per_epoch)

    @property
    def last_step(self) -> int:
        """The rate decays over `total_steps`, but a limit in samples may end the run before."""
        most = self.options.max_samples_termination
        return min(self.total_steps, self.schedule.steps_for(most)) if most else self.total_steps

    def start(self) -> None:
        """Called once the arguments are settled, before the first evaluation."""

    def check_resumable(self, checkpoint: Path) -> None:
        if any(checkpoint.glob("global_step*")):
            raise UsageError(
                f"{checkpoint.name} was saved with --zero. Resume it as it was started, or start a new run."
            )

    def whole_model(self, starting_model: Callable[[], PreTrainedModel]) -> PreTrainedModel:
        """On rank 0, the model to save. Every rank calls this."""
        return self.model

    def zero_metrics(self) -> dict[str, int]:
        return {}

    def create_optimizer(self, *args: object, **keywords: object) -> torch.optim.Optimizer:
        optimizer = super().create_optimizer(*args, **keywords)
        unpadded = self._forward.unpadded
        is_fused = type(optimizer) is torch.optim.AdamW and optimizer.defaults.get("fused")
        if unpadded and is_fused and self.args.device.type == "cpu":
            from sm_launch.entry_points.hf.fast.cpu_step import LeanAdamW

            optimizer = self.optimizer = LeanAdamW(optimizer.param_groups, fused=True)
            self.accelerator.clip_grad_norm_ = optimizer.clip
            unpadded.sparse_words = self.args.world_size == 1  # DDP sends dense gradients
        elif (
            is_fused and self.args.device.type == "cuda" and not self.args.fp16
        ):  # A loss scaler sets the same divisor.
            self.accelerator.clip_grad_norm_ = functools.partial(clip_in_step, optimizer)
        return optimizer

    def get_train_dataloader(self) -> torch.utils.data.DataLoader:
        has_accelerate = hasattr(self, "accelerator")
        return train_loader(
            self.train_dataset, self.schedule, self.args, lambda: self.state.global_step, has_accelerate
        )

    def _wrap_model(self, *args: object, **keywords: object) -> torch.nn.Module:
        # DDP would send these constant masks at every pass, and on torch 2.0 it cannot send their type over gloo.
        masks = [name for name, buffer in self.model.named_buffers() if buffer.dtype == torch.bool]
        self.model._ddp_params_and_buffers_to_ignore = masks
        model = super()._wrap_model(*args, **keywords)
        # Releases make DDP's settings at different places, and all by now.
        if settings := getattr(getattr(self, "accelerator", None), "ddp_handler", None):
            settings.gradient_as_bucket_view = True  # Otherwise each gradient is kept twice, and copied back.
        return model

    def _prepare_input(self, data: object) -> object:
        """The Trainer would wait for each copy, and under DeepSpeed cast the loss's scale to the weights' 16 bits."""
        if isinstance(data, torch.Tensor):
            return data.to(self.args.device, non_blocking=self.args.device.type == "cuda")
        return super()._prepare_input(data)

    def floating_point_ops(self, inputs: dict[str, torch.Tensor]) -> int:
        """The Trainer would walk through all modules at each batch, for a figure that we do not report."""
        return 0

    def training_step(self, *args: object, **keywords: object) -> torch.Tensor:
        loss = super().training_step(*args, **keywords)
        if self.args.fp16:  # The scaler skips a batch that overflows, so the logged mean should outlive it too.
            before = torch.zeros_like(loss) if self._last_finite_loss is None else self._last_finite_loss
            loss = self._last_finite_loss = torch.where(loss.isfinite(), loss, before)
        return loss

    def compute_loss(
        self, model: torch.nn.Module, inputs: dict[str, torch.Tensor], *_: object, **__: object
    ) -> torch.Tensor:
        if self.options.allreduce_16bit and not self._has_stepped and self.args.world_size > 1:
            # Releases wrap the model in DDP at different places, and all before this.
            took = devices.exchange_in_16_bits(model, self.args)
            why_not = "--allreduce_16bit does nothing here: it needs DDP on GPUs, with fp16 or bf16."
            self.report.say("Gradients are all-reduced in 16 bits." if took else why_not)
        self._has_stepped = True
        loss = self._forward.loss(model, inputs, self.args.label_smoothing_factor)
        self.guard.add_loss(loss)
        return loss

    def validate(self) -> Metrics:
        """The task's metrics on the validation examples, whose labels are the same at every call."""
        return self._scores(self.validation)

    def test(self, exam: Exam, is_signalled: Callable[[], bool]) -> Metrics:
        """Every worker calls this. The model is not saved yet, so the test gives way to a stop or to the deadline."""
        try:
            metrics = self._scores(exam, is_signalled)
        except _Signalled:
            self.report.say("warning: no time was left for the test channel. Score it with `sm-launch evaluate`.")
            return {}
        return {name.replace("eval_", "test_", 1): value for name, value in metrics.items()}

    def _scores(self, exam: Exam, is_signalled: Callable[[], bool] | None = None) -> Metrics:
        batches = self._batches(exam.examples, self.args.per_device_eval_batch_size)
        add_up = functools.partial(devices.sum_over_workers, args=self.args)

        def passes() -> Iterator[tuple[Share, Batch]]:
            for number, share in enumerate(dataclasses.replace(self.eval_schedule, examples=exam.examples).shares(0)):
                if is_signalled and number % _PASSES_BETWEEN_LOOKS == 0 and add_up([is_signalled()])[0]:
                    raise _Signalled
                yield share, batches[share]

        self.model.eval()
        return exam.scores(passes(), self.predict_batch, add_up)

    def predict_batch(self, batch: Batch) -> tuple[float, np.ndarray]:
        """The summed loss, and a prediction for each label."""
        with torch.no_grad(), self._evaluation_precision():
            loss, predictions = self._forward.predict(self.model, self._prepare_inputs(dict(batch)))
        devices.end_graph(self.args.device)
        return loss.item(), self._forward.at_labels(predictions.cpu(), batch["labels"]).numpy()

    def evaluate(self, *_: object, **__: object) -> Metrics:
        if self._evaluated[0] == self.state.global_step:  # The step and the epoch's end both ask for it.
            self.control.should_evaluate = False
        else:
            self.before_evaluation(self.state)
            metrics = self.validate()
            self._evaluated = self.state.global_step, metrics
            self.log(dict(metrics))
            self.control: TrainerControl = self.callback_handler.on_evaluate(
                self.args, self.state, self.control, metrics
            )
        return self._evaluated[1]

    def last_validation(self) -> Metrics:
        """`validate`, unless this step has been evaluated already."""
        step, metrics = self._evaluated
        return dict(metrics) if step == self.state.global_step else self.validate()

    def mean_train_loss(self) -> float:
        """The mean over all logged steps, also those before a resume, which releases count in different ways."""
        total, step = 0.0, 0
        for entry in self.state.log_history:
            if "loss" in entry:
                total += entry["loss"] * (entry["step"] - step)
                step = entry["step"]
        return total / step if step else math.nan

    def _evaluation_precision(self) -> ContextManager[None]:
        # Accelerate adds autocast to the model only when training starts; before and after must compare.
        if hasattr(self, "accelerator"):
            return self.accelerator.autocast() if self.args.fp16 or self.args.bf16 else contextlib.nullcontext()
        return self.autocast_smart_context_manager()


def data_seed(args: TrainingArguments) -> int:
    return args.seed if args.data_seed is None else args.data_seed
