"""The Hugging Face `Trainer`, with our batches, our loss and an evaluation that counts each example once."""

from __future__ import annotations

import contextlib
import functools
import math
from pathlib import Path
from typing import Any, Callable, Iterator

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerState, TrainingArguments

from sm_launch.entry_points.hf import hardware
from sm_launch.entry_points.hf.batches import IGNORED, Batches, Examples, Schedule, Share
from sm_launch.entry_points.hf.errors import UsageError
from sm_launch.entry_points.hf.families import FAMILIES
from sm_launch.entry_points.hf.saving import Saver


class TokenTrainer(Trainer):
    def __init__(
        self,
        model: Any,
        args: TrainingArguments,
        train: Examples,
        validation: Examples,
        *,
        strategy: str,
        static_length: int | None,
        fast: bool,
    ) -> None:
        def batches(examples: Examples, rows: int) -> Batches:
            return Batches(examples, (rows, static_length) if static_length else None)

        # An untied BERT keeps a bias that nothing reads.
        uses_every_weight = model.config.model_type in FAMILIES and model.config.tie_word_embeddings
        if uses_every_weight and args.ddp_find_unused_parameters is None:
            args.ddp_find_unused_parameters = False  # the search costs time at each step
        super().__init__(
            model=model,
            args=args,
            train_dataset=batches(train, args.per_device_train_batch_size),
            eval_dataset=batches(validation, args.per_device_eval_batch_size),
        )
        self.remove_callback(PrinterCallback)
        self.remove_callback(ProgressCallback)
        # With this, every release divides the loss by the accumulation steps and by nothing else.
        self.model_accepts_loss_kwargs = False
        self.fast = fast
        group = {"workers": args.world_size, "rank": args.process_index}
        self.eval_schedule = Schedule(validation, args.per_device_eval_batch_size, **group)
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

    def run(self, saver: Saver, checkpoint: Path | None) -> float:
        """Train from the checkpoint to the end, and return the seconds that it took."""
        self._saver = saver
        self.add_callback(saver)
        if checkpoint and (checkpoint / "trainer_state.json").is_file():
            self.state: Any = TrainerState.load_from_json(str(checkpoint / "trainer_state.json"))
        if self.state.global_step >= self.total_steps:
            # Resumed at its last step, the Trainer would take one step too many.
            self._load_from_checkpoint(str(checkpoint))
            return 0.0
        return self.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None).metrics["train_runtime"]

    def _save_checkpoint(self, *args: Any, **keywords: Any) -> None:
        self._saver.save(self.state, functools.partial(super()._save_checkpoint, *args, **keywords))

    def get_train_dataloader(self) -> Any:
        args = self.args
        workers = {"num_workers": args.dataloader_num_workers}
        for name in ("persistent_workers", "prefetch_factor"):
            if args.dataloader_num_workers and getattr(args, f"dataloader_{name}", None):
                workers[name] = getattr(args, f"dataloader_{name}")
        loader = DataLoader(
            self.train_dataset,
            batch_sampler=_CurrentEpoch(self.schedule, lambda: self.state.global_step),
            collate_fn=_only,
            pin_memory=args.dataloader_pin_memory and args.device.type == "cuda",
            generator=torch.Generator(),  # or each epoch's start would draw from dropout's generator
            **workers,
        )
        if args.device.type == "xla" and hasattr(self, "accelerator"):
            from accelerate.data_loader import prepare_data_loader

            # XLA's loader ends each step's graph (4.21 adds it itself). The batches are already this worker's.
            return prepare_data_loader(loader, args.device, num_processes=1, process_index=0, put_on_device=True)
        return loader

    def compute_loss(self, model: Any, inputs: dict[str, torch.Tensor], *_: Any, **__: Any) -> torch.Tensor:
        logits, labels = self._predict(model, inputs)
        smoothing = self.args.label_smoothing_factor
        # A sum is zero for a batch with no labelled token, where a mean is NaN.
        loss = F.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)
        return loss * inputs["loss_scale"][0]

    def measure(self) -> dict[str, float]:
        """Loss and accuracy on the validation examples' labelled tokens, which are the same at every call."""
        self.model.eval()
        sums = torch.zeros(3, device=self.args.device)
        for share in self.eval_schedule.shares(epoch=0):
            with torch.no_grad(), self._evaluation_precision():
                logits, labels = self._predict(self.model, self._prepare_inputs(self.eval_dataset[share]))
                loss = F.cross_entropy(logits, labels, reduction="sum")
                sums += torch.stack(
                    [loss, (logits.argmax(-1) == labels).float().sum(), (labels != IGNORED).float().sum()]
                )
            hardware.end_graph(self.args.device)
        loss_sum, correct, count = hardware.add_up(sums.tolist(), self.args)
        return {"eval_loss": loss_sum / count, "eval_accuracy": correct / count}

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        metrics = self.measure()
        self.log(dict(metrics))
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def mean_train_loss(self) -> float:
        """The mean over all steps, also those before a resume, which releases count in different ways."""
        total, step = 0.0, 0
        for entry in self.state.log_history:
            if "loss" in entry:
                total += entry["loss"] * (entry["step"] - step)
                step = entry["step"]
        return total / step

    def _predict(self, model: Any, inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """Logits and labels, one row a token."""
        tokens = {"input_ids": inputs["input_ids"], "attention_mask": inputs["attention_mask"]}
        labels = inputs["labels"]
        if self.fast:
            wanted = labels != IGNORED
            return model(**tokens, wanted=wanted).float(), labels[wanted]
        return model(**tokens, return_dict=True)["logits"].flatten(0, 1).float(), labels.flatten()

    def _evaluation_precision(self) -> Any:
        # Accelerate adds autocast to the model only when training starts; before and after must compare.
        if hasattr(self, "accelerator"):
            return self.accelerator.autocast() if self.args.fp16 or self.args.bf16 else contextlib.nullcontext()
        return self.autocast_smart_context_manager()


def data_seed(args: TrainingArguments) -> int:
    return args.seed if args.data_seed is None else args.data_seed


class _CurrentEpoch:
    """A batch sampler that reads the epoch off the step count, as releases announce it in different ways."""

    def __init__(self, schedule: Schedule, steps_done: Callable[[], int]) -> None:
        self._schedule = schedule
        self._steps_done = steps_done

    def __len__(self) -> int:
        return self._schedule.steps_per_epoch * self._schedule.accumulation

    def __iter__(self) -> Iterator[list[Share]]:
        for share in self._schedule.shares(self._steps_done() // self._schedule.steps_per_epoch):
            yield [share]


def _only(batches: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    return batches[0]
