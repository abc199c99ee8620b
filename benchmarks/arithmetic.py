"""The multiply-adds that training needs, and the rate at which this machine can do them."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from benchmarks.common import Machine, Workload
from benchmarks.peer import IGNORED, MLM_PROBABILITY, Features

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Rows, inputs and outputs: the models' own layers, and a square, which libraries are tuned for.
SHAPES = {
    "cpu": [(1024, 768, 768), (1024, 768, 3072), (1024, 3072, 768), (2048, 2048, 2048)],
    "cuda": [(16384, 768, 3072), (16384, 3072, 768), (8192, 8192, 8192)],
}


def needed_multiply_adds(workload: Workload, config: Any, rows: Sequence[Features], lora_rank: int) -> float:
    """Of one epoch, with no padding, and with the head and most of the last layer on labelled positions only."""
    width, layers, heads = config.hidden_size, config.num_hidden_layers, config.num_attention_heads
    sizes = (getattr(config, name, None) for name in ("intermediate_size", "hidden_dim", "n_inner"))
    inner, matrices = next(filter(None, sizes), 4 * width), 3 if hasattr(config, "rms_norm_eps") else 2
    queries = heads * (getattr(config, "head_dim", None) or width // heads)
    keys = queries // heads * getattr(config, "num_key_value_heads", heads)
    keys_and_values = 2 * width * keys
    rest_of_layer = 2 * width * queries + matrices * width * inner
    head = width * (len(workload.labels) or config.vocab_size) + (0 if workload.task == "sft" else width * width)
    dense = attention = 0.0
    for row in rows:
        tokens = len(row["input_ids"])
        if workload.task == "sft":
            tokens -= 1  # the last predicts nothing
            reach = [place for place, label in enumerate(row["labels"]) if place and label != IGNORED]
            labelled, pairs, last_pairs = len(reach), tokens * (tokens + 1) / 2, sum(reach)
        else:
            labelled = MLM_PROBABILITY * (tokens - 2) if workload.task == "mlm" else 1
            pairs, last_pairs = tokens * tokens, labelled * tokens
        dense += (layers - 1) * tokens * (keys_and_values + rest_of_layer)
        dense += tokens * keys_and_values + labelled * (rest_of_layer + head)
        attention += 2 * queries * ((layers - 1) * pairs + last_pairs)
    # The backward pass has two products for each, but only one for a frozen weight. Adapters count as nothing.
    return (2 if lora_rank else 3) * dense + 3 * attention


def best_rate(machine: Machine, tiny: bool) -> float:
    """Multiply-adds a second in the quickest of several products, by the quickest library."""
    best = 0.0
    for rows, inputs, outputs in [(256, 32, 128)] if tiny else SHAPES[machine.device]:
        kind = {"device": machine.device, "dtype": DTYPES[machine.precision]}
        left, weight = torch.randn(rows, inputs, **kind), torch.randn(outputs, inputs, **kind)
        product = torch.empty(rows, outputs, **kind)
        ways = [partial(torch.mm, left, right, out=product) for right in (weight.T, weight.T.contiguous())]
        if machine.device == "cpu" and torch.backends.mkldnn.is_available():
            ways.append(partial(torch.ops.mkldnn._linear_pointwise, left, weight, None, "none", [], ""))
        best = max(best, rows * inputs * outputs / min(_seconds(way, machine.device) for way in ways for _ in range(3)))
    return best


def _seconds(multiply: Callable[[], object], device: str) -> float:
    # A GPU's product is so short that starting and awaiting a single one would show.
    repeats, wait = (20, torch.cuda.synchronize) if device == "cuda" else (1, torch.cpu.synchronize)
    wait()
    began = time.perf_counter()
    for _ in range(repeats):
        multiply()
    wait()
    return (time.perf_counter() - began) / repeats
