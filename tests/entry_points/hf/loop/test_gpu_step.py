"""What the trainer does differently on a GPU, as far as a CPU can show it."""

import math
import os
from types import SimpleNamespace

import pytest
import torch
from transformers import TrainerControl

from sm_launch.entry_points.hf import devices
from sm_launch.entry_points.hf.callbacks.non_finite import Diverged, DivergenceGuard
from sm_launch.entry_points.hf.job_environment import JobEnvironment
from sm_launch.entry_points.hf.loop.optimization import clip_in_step
from sm_launch.entry_points.hf.options import parsing, trainer_arguments


@pytest.mark.parametrize("max_norm", [1.0, math.inf])
def test_clipping_in_the_step_is_the_stock_clipping(max_norm):
    outcomes = []
    for ours in (True, False):
        torch.manual_seed(0)
        weights = [torch.randn(size).requires_grad_() for size in (5, 7, 2)]
        optimizer, norms = torch.optim.AdamW(weights, lr=0.1, fused=True), []
        for size in (10, 0.01, 3):
            for weight in weights[:2]:
                weight.grad = torch.randn_like(weight) * size
            norms.append(
                clip_in_step(optimizer, weights, max_norm)
                if ours
                else torch.nn.utils.clip_grad_norm_(weights, max_norm)
            )
            optimizer.step()
        outcomes.append([*weights, *norms])
    torch.testing.assert_close(*outcomes)


@pytest.mark.parametrize(("pause", "last"), [("should_save", 7), ("should_log", 7), ("epoch", 7), (None, 100)])
def test_a_gpus_losses_are_read_only_at_a_pause(pause, last):
    guard, args = (
        DivergenceGuard(None, dict, None),
        SimpleNamespace(device=torch.device("cuda"), world_size=1, fp16=False),
    )

    def take(step):
        guard.add_loss(torch.tensor(math.inf if step == 3 else 1.0))
        state, control = SimpleNamespace(global_step=step), TrainerControl()
        if step == 7 and pause in vars(control):
            setattr(control, pause, True)
        guard.on_step_end(args, state, control)
        if step == 7 and pause == "epoch":
            guard.on_epoch_end(args, state, control)

    for step in range(1, last):
        take(step)
    with pytest.raises(Diverged, match="inf at step 3"):
        take(last)


@pytest.mark.parametrize(("workers", "zero", "local_rank"), [(1, False, -1), (1, True, 0), (2, False, 0)])
def test_one_gpu_joins_no_group(monkeypatch, workers, zero, local_rank):
    monkeypatch.setattr(os, "environ", {**os.environ, "WORLD_SIZE": str(workers), "LOCAL_RANK": "0"})
    assert devices.join_group("cuda", zero) == {"local_rank": local_rank}
    assert int(os.environ.get("LOCAL_RANK", -1)) == local_rank


def test_what_the_trainer_is_told_on_a_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {**os.environ, "SM_CHANNEL_TRAIN": "x", "SM_LAUNCH_STALL_TIMEOUT": "3600"})
    monkeypatch.setattr(devices, "device_kind", lambda **_: "cuda")
    monkeypatch.chdir(tmp_path)
    options, given, _ = parsing.parse(["--bf16", "false", "--bf16_full_eval", "--use_liger_kernel", "--use_cpu"])
    args, notes = trainer_arguments.build(given, options, JobEnvironment.from_environment())
    assert notes == ["--bf16_full_eval is ignored: evaluation runs in the precision of training."]
    assert (options.use_liger_kernel, args.use_liger_kernel, args.bf16_full_eval) == (True, False, False)
    assert args.ddp_timeout == 4200
