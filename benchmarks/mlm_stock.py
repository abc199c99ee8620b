"""The peer in `benchmarks.mlm`: the stock model, collator and `Trainer`. Only the untimed evaluation is ours."""

from __future__ import annotations

import argparse
import json
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.data import SequentialSampler
from transformers import (
    AutoModelForMaskedLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

from sm_launch.entry_points.data.text import read_lines
from sm_launch.entry_points.hf.batches import IGNORED, Batches, Share
from sm_launch.entry_points.hf.corpus import tokenize
from sm_launch.entry_points.hf.job import Job
from sm_launch.entry_points.hf.mlm import MaskedExamples


class GroupedTrainer(Trainer):
    """The file holds batches that the Trainer's length grouping made from the whole corpus: keep them."""

    def _get_train_sampler(self, *_: Any) -> SequentialSampler:
        return SequentialSampler(self.train_dataset)


@torch.no_grad()
def evaluate(model: Any, batches: Batches) -> float:
    model.eval()
    total, count = 0.0, 0
    for index in range(len(batches)):
        batch = batches[Share([index])]
        total += F.cross_entropy(model(batch["input_ids"]).logits[0], batch["labels"][0], reduction="sum").item()
        count += int((batch["labels"] != IGNORED).sum())
    return total / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--max_seq_length", type=int, required=True)
    parser.add_argument("--per_device_train_batch_size", type=int, required=True)
    parser.add_argument("--num_train_epochs", type=float, required=True)
    parser.add_argument("--optim", required=True)
    parser.add_argument("--use_cpu", action="store_true")
    parser.add_argument("--grouped", action="store_true")
    values = vars(parser.parse_args())
    name, length, grouped = values.pop("model"), values.pop("max_seq_length"), values.pop("grouped")
    job = Job.from_environment()
    assert job.validation

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForMaskedLM.from_pretrained(name)
    args = TrainingArguments(str(job.checkpoint_dir), save_strategy="no", report_to="none", disable_tqdm=True, **values)
    encoded = tokenizer(list(read_lines(job.train)), truncation=True, max_length=length).input_ids
    trainer = (GroupedTrainer if grouped else Trainer)(
        model=model,
        args=args,
        train_dataset=[{"input_ids": ids} for ids in encoded],
        data_collator=DataCollatorForLanguageModeling(tokenizer),
    )
    corpus, _ = tokenize(read_lines(job.validation), tokenizer, length)
    validation = Batches(MaskedExamples(corpus, tokenizer, 0.15, args.seed))

    metrics = {"eval_loss_before": evaluate(model, validation)}
    metrics["train_runtime"] = trainer.train().metrics["train_runtime"]
    metrics["eval_loss"] = evaluate(model, validation)
    (job.output_dir / "metrics.json").write_text(json.dumps(metrics))


if __name__ == "__main__":
    main()
