"""The one evaluator that scores every contender's saved model, by the stock forward pass in fp32."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import transformers

from benchmarks.common import Workload
from benchmarks.peer import IGNORED, collator
from sm_launch.entry_points.data.examples import Example


class Evaluator:
    def __init__(self, workload: Workload, examples: Sequence[Example], device: str) -> None:
        self.workload, self.device = workload, device
        pairs = zip(examples, workload.encode(examples), strict=True)
        self.pairs = sorted(pairs, key=lambda pair: len(pair[1]["input_ids"]))
        collate = collator(workload.task, transformers.AutoTokenizer.from_pretrained(workload.model))
        names = ("input_ids", "token_type_ids", "labels")
        rows = [{name: row[name] for name in names if name in row} for _, row in self.pairs]
        size = 32 if workload.labels else 2  # a language model's logits are large
        torch.manual_seed(0)  # for the masks
        self.batches = [collate(rows[start : start + size]) for start in range(0, len(rows), size)]

    @torch.no_grad()
    def _outputs(self, model: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each example's logits and labels, at its labelled positions."""
        model.to(self.device).eval()
        for batch in self.batches:
            inputs = {name: tensor.to(self.device) for name, tensor in batch.items()}
            labels = inputs.pop("labels")
            logits = model(**inputs).logits
            if labels.is_floating_point():
                yield from zip(logits, labels, strict=True)
                continue
            if self.workload.task == "sft":
                logits, labels = logits[:, :-1], labels[:, 1:]
            elif self.workload.task == "classification":
                logits, labels = logits[:, None], labels[:, None]
            for scores, targets in zip(logits, labels, strict=True):
                yield scores[targets != IGNORED], targets[targets != IGNORED]

    def loss(self, model: Any) -> float:
        total, count = 0.0, 0
        for logits, labels in self._outputs(model):
            total += F.cross_entropy(logits, labels, reduction="sum").item()
            count += len(labels)
        return total / count

    def _names(self, model: Any) -> Iterator[list[str]]:
        # By the model's own names, as a user would read its predictions.
        for logits, _ in self._outputs(model):
            yield [model.config.id2label[index] for index in logits.argmax(-1).tolist()]

    def accuracy(self, model: Any) -> float:
        answers = zip(self.pairs, self._names(model), strict=True)
        return sum(names == [example.label] for (example, _), names in answers) / len(self.pairs)

    def pearson(self, model: Any) -> float:
        numbers = torch.tensor([(given.item(), wanted.item()) for given, wanted in self._outputs(model)])
        return torch.corrcoef(numbers.T)[0, 1].item()

    def micro_f1(self, model: Any) -> float:
        found = met = 0
        for (example, _), (logits, _) in zip(self.pairs, self._outputs(model), strict=True):
            given = {model.config.id2label[index] for index, logit in enumerate(logits) if logit > 0}
            found, met = found + len(given & set(example.classes)), met + len(given) + len(example.classes)
        return 2 * found / met

    def entity_f1(self, model: Any) -> float:
        from seqeval.metrics import f1_score  # slow to import, and only this needs it

        predicted = []
        for (example, row), names in zip(self.pairs, self._names(model), strict=True):
            # A word that has no token, or was cut off, counts as predicted outside any entity.
            tags = dict(zip(row["words"], names, strict=True))
            predicted.append([tags.get(word, "O") for word in range(len(example.words))])
        return float(f1_score([list(example.tags) for example, _ in self.pairs], predicted, zero_division=0))
