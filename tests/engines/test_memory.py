"""The estimate of weights, gradients and optimizer state, against the tensors of real training steps."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from sm_launch.catalog.model_shapes import shape_of
from sm_launch.planning.memory_estimate import Step, estimate
from tests.support import free_port

COMMON = {"num_attention_heads": 4, "vocab_size": 1000, "max_position_embeddings": 64}
MODELS = {
    "opt": {"hidden_size": 128, "num_hidden_layers": 2, "ffn_dim": 512, "word_embed_proj_dim": 128},
    "llama": {"hidden_size": 320, "num_hidden_layers": 2, "intermediate_size": 864, "num_key_value_heads": 2},
}
# The stage, half precision, and LoRA's rank.
WAYS = [(None, True, 0), (0, True, 0), (1, True, 0), (2, True, 0), (3, True, 0), (3, False, 0)]
WAYS += [(None, True, 8), (3, True, 8)]
CASES = [(kind, *way) for kind in MODELS for way in WAYS]
RANKS = 2


def config(kind):
    return {"model_type": kind, **COMMON, **MODELS[kind]}


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    path = tmp_path_factory.mktemp("memory") / "cases.json"
    cases = [{"config": config(kind), "stage": stage, "half": half, "lora_r": r} for kind, stage, half, r in CASES]
    path.write_text(json.dumps(cases))
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", "--master-addr=127.0.0.1"]
    command += [f"--master-port={free_port()}", Path(__file__).with_name("measure_memory.py"), path]
    variables = {**os.environ, "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr[-4000:]
    ranks = [json.loads(path.with_name(f"rank-{rank}.json").read_text()) for rank in range(RANKS)]
    return dict(zip(CASES, map(max, *ranks), strict=True))


@pytest.mark.parametrize(("kind", "stage", "half", "lora_r"), CASES)
def test_the_estimate_is_within_15_percent(measured, kind, stage, half, lora_r):
    step = Step(0, precision="bf16" if half else "fp32", lora_r=lora_r, world=RANKS, stage=stage)
    expected, real = estimate(shape_of(config(kind)), step).state, measured[kind, stage, half, lora_r]
    print(
        f"\n{kind} stage={stage} half={half} r={lora_r}: {expected / 1e6:.2f} MB estimated, {real / 1e6:.2f} measured"
    )
    assert expected == pytest.approx(real, rel=0.15)
