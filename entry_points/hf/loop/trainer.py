"""The Hugging Face `Trainer`, with our batches, our loss and an evaluation that counts each example once."""

from __future__ import annotations

import contextlib
import functools
import math
from pathlib import Path
from typing import Any, Callable

import torch
from transformers import PrinterCallback, ProgressCallback, TrainerState, TrainingArguments

from sm_launch.entry_points.hf import devices
from sm_launch.entry_points.hf.callbacks.best_model import Best
from sm_launch.entry_points.hf.callbacks.divergence import Watch
from sm_launch.entry_points.hf.callbacks.time_to_target import Goal
from sm_launch.entry_points.hf.dataset.batches import IGNORED, Batches, Examples, Schedule, train_loader
from sm_launch.entry_points.hf.dataset.scores import Scores
from sm_launch.entry_points.hf.fast.families import FAMILIES
from sm_launch.entry_points.hf.loop.checkpointing import Saver
from sm_launch.entry_points.hf.loop.forward import Passes
from sm_launch.entry_points.hf.loop.optimization import RecipeTrainer
from sm_launch.entry_points.hf.preparation import Prepared
from sm_launch.entry_points.hf.trainer_log import Report
from sm_launch.entry_points.hf.usage_error import UsageError


class TokenTrainer(RecipeTrainer):
    def __init__(
        self,
        model: Any,
        args: TrainingArguments,
        data: Prepared,
        head: str,
        passes: Passes,
        *,
        strategy: str,
        static_shapes: bool,
    ) -> None:
        train, validation = data.train, data.validation

        def batches(examples: Examples, rows: int) -> Batches:
            # Tensor cores want a multiple of 8.
            length = min(math.ceil(examples.lengths.max() / 8) * 8, data.max_length)
            return Batches(examples, (rows, length) if static_shapes else None)

        # An untied BERT keeps a bias that nothing reads.
        config, family = model.config, FAMILIES.get(model.config.model_type)
        spare = family and head == "vocabulary" and not (family.causal or config.tie_word_embeddings)
        drops_layers = getattr(config, "layerdrop", 0)
        if family and not (spare or drops_layers) and args.ddp_find_unused_parameters is None:
            args.ddp_find_unused_parameters = False  # the search costs time at each step
        super().__init__(
            model=model,
            args=args,
            train_dataset=batches(train, args.per_device_train_batch_size),
            eval_dataset=batches(validation, args.per_device_eval_batch_size),
        )
        self.data = data
        self.remove_callback(PrinterCallback)
        self.remove_callback(ProgressCallback)
        # With this, every release divides the loss by the accumulation steps and by nothing else.
        self.model_accepts_loss_kwargs = False
        self._passes, self._scores = passes, functools.partial(Scores, head, data.label_names, data.pieced)
        self._has_stepped = False
        self._evaluated: tuple[int, dict[str, float]] = (-1, {})
        group = {"workers": args.world_size, "rank": args.process_index}
        self.eval_schedule = Schedule(validation, args.per_device_eval_batch_size, strategy="group_by_length", **group)
        self.schedule = Schedule(
            train,
            args.per_device_train_batch_size,
            args.gradient_accumulation_steps,
            seed=data_seed(args),
            strategy=strategy,
            drop_last=args.dataloader_drop_last,
            **group,
        )
        if not self.schedule.steps_per_epoch:
            raise UsageError(
                f"{len(train.lengths)} examples do not fill one step of {self.schedule.step_size}. "
                "Leave out --dataloader_drop_last, or lower the batch size."
            )

    @property
    def total_steps(self) -> int:
        if self.args.max_steps > 0:
            return self.args.max_steps
        return math.ceil(self.args.num_train_epochs * self.schedule.steps_per_epoch)

    @property
    def last_step(self) -> int:
        """The rate decays over `total_steps`, but a limit in samples may end the run before."""
        most = self._recipe.max_samples_termination
        return min(self.total_steps, self.schedule.steps_for(most)) if most else self.total_steps

    def start(self, report: Report) -> None:
        """Called once the arguments are settled, before the first evaluation."""
        self._report = report

    def run(self, saver: Saver, best: Best, goal: Goal, watch: Watch, checkpoint: Path | None) -> float:
        """Train from the checkpoint to the end, and return the seconds that it took. Raises `Diverged`."""
        self._saver, self._goal = saver, goal
        for callback in (best, saver):
            self.add_callback(callback)
        if checkpoint and (checkpoint / "trainer_state.json").is_file():
            self.state: Any = TrainerState.load_from_json(str(checkpoint / "trainer_state.json"))
        if goal.is_over(self.state) or best.out_of_patience(self.state):
            # Resumed at its last step, the Trainer would take one step too many.
            assert checkpoint
            self.restore(checkpoint)
            return 0.0
        return self.take_steps(watch, checkpoint)

    def take_steps(self, watch: Watch, checkpoint: Path | None = None) -> float:
        self._watch, watch.weights = watch, self.trained_weights
        self.add_callback(watch)
        return self.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None).metrics["train_runtime"]

    def check_resumable(self, checkpoint: Path) -> None:
        if any(checkpoint.glob("global_step*")):
            raise UsageError(
                f"{checkpoint.name} was saved with --zero. Resume it as it was started, or start a new run."
            )

    def restore(self, checkpoint: Path) -> None:
        """Take the weights from a checkpoint that every host has."""
        self._load_from_checkpoint(str(checkpoint))

    def load_checkpoint_weights(self, folder: Path) -> None:
        """Give every rank the weights of a checkpoint that only rank 0 needs to have."""
        if self.args.process_index == 0:
            self._load_from_checkpoint(str(folder))
        devices.copy_from_first(self.model, self.args)

    def load_weights(self, read: Callable[[], dict[str, torch.Tensor]]) -> None:
        """Give every rank the weights that rank 0 reads."""
        if self.args.process_index == 0:
            self.model.load_state_dict(read())
        devices.copy_from_first(self.model, self.args)

    def trained_weights(self) -> dict[str, torch.Tensor]:
        """On rank 0, what `load_weights` needs to bring back the present model. Every rank calls this."""
        weights = self.model.state_dict() if self.args.process_index == 0 else {}
        return {name: weight.cpu() for name, weight in weights.items()}

    def whole_model(self, starting_model: Callable[[], Any]) -> Any:
        """On rank 0, the model to save. Every rank calls this."""
        return self.model

    def state_metrics(self) -> dict[str, int]:
        return {}

    def create_optimizer(self, *args: Any, **keywords: Any) -> Any:
        optimizer = super().create_optimizer(*args, **keywords)
        unpadded = self._passes.unpadded
        is_fused = type(optimizer) is torch.optim.AdamW and optimizer.defaults.get("fused")
        if unpadded and is_fused and self.args.device.type == "cpu":
            from sm_launch.entry_points.hf.fast.cpu_step import LeanAdamW

            optimizer = self.optimizer = LeanAdamW(optimizer.param_groups, fused=True)
            self.accelerator.clip_grad_norm_ = optimizer.clip
            unpadded.sparse_words = self.args.world_size == 1  # DDP sends dense gradients
        return optimizer

    def _save_checkpoint(self, *args: Any, **keywords: Any) -> None:
        self._saver.save(self.state, functools.partial(super()._save_checkpoint, *args, **keywords))

    def get_train_dataloader(self) -> Any:
        has_accelerate = hasattr(self, "accelerator")
        return train_loader(
            self.train_dataset, self.schedule, self.args, lambda: self.state.global_step, has_accelerate
        )

    def compute_loss(self, model: Any, inputs: dict[str, torch.Tensor], *_: Any, **__: Any) -> torch.Tensor:
        if self._recipe.allreduce_16bit and not self._has_stepped and self.args.world_size > 1:
            # Releases wrap the model in DDP at different places, and all before this.
            took = devices.exchange_in_16_bits(model, self.args)
            why_not = "--allreduce_16bit does nothing here: it needs DDP on GPUs, with fp16 or bf16."
            self._report.say("Gradients are all-reduced in 16 bits." if took else why_not)
        self._has_stepped = True
        loss = self._passes.loss(model, inputs, self.args.label_smoothing_factor)
        self._watch.note(loss)
        return loss

    def measure(self) -> dict[str, float]:
        """The task's metrics on the validation examples, whose labels are the same at every call."""
        self.model.eval()
        scores = self._scores()
        for share in self.eval_schedule.shares(epoch=0):
            batch = self.eval_dataset[share]
            with torch.no_grad(), self._evaluation_precision():
                loss, predictions = self._passes.predict(self.model, self._prepare_inputs(dict(batch)))
            devices.end_graph(self.args.device)
            labels, wanted = batch["labels"], batch["labels"] != IGNORED
            predictions = self._passes.of_labels(predictions.cpu(), labels)
            scores.add(loss.item(), predictions.numpy(), labels[wanted].numpy(), wanted.sum(1).numpy(), share.indices)
        return scores.metrics(devices.add_up(scores.counts(), self.args))

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        if self._evaluated[0] == self.state.global_step:  # asked for by the step, and again by the epoch's end
            self.control.should_evaluate = False
        else:
            self._goal.before_evaluation(self.state)
            metrics = self.measure()
            self._evaluated = self.state.global_step, metrics
            self.log(dict(metrics))
            self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return self._evaluated[1]

    def last_measure(self) -> dict[str, float]:
        """`measure`, unless this step has been evaluated already."""
        step, metrics = self._evaluated
        return dict(metrics) if step == self.state.global_step else self.measure()

    def mean_train_loss(self) -> float:
        """The mean over all logged steps, also those before a resume, which releases count in different ways."""
        total, step = 0.0, 0
        for entry in self.state.log_history:
            if "loss" in entry:
                total += entry["loss"] * (entry["step"] - step)
                step = entry["step"]
        return total / step if step else math.nan

    def _evaluation_precision(self) -> Any:
        # Accelerate adds autocast to the model only when training starts; before and after must compare.
        if hasattr(self, "accelerator"):
            return self.accelerator.autocast() if self.args.fp16 or self.args.bf16 else contextlib.nullcontext()
        return self.autocast_smart_context_manager()


def data_seed(args: TrainingArguments) -> int:
    return args.seed if args.data_seed is None else args.data_seed
