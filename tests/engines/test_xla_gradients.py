"""The step of the compiler image's real Trainer, with a stand-in for XLA that plays a second worker."""

import json
import subprocess

import pytest

from tests.engines.environments import python_for

# This worker's gradient is (6, 0) and the other's (0, 8), so their mean is (3, 4), of length 5.
STEPS = """
import json, sys, types, torch, transformers
from transformers import trainer as stock
from sm_launch.entry_points.hf.loop.optimization import OptimizingTrainer

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(2))
    def forward(self, x):
        return {"loss": (self.weight * x).sum()}

class Arguments(transformers.TrainingArguments):
    world_size, parallel_mode = 2, transformers.training_args.ParallelMode.TPU

def fetch(optimizer):
    return [weight.grad for group in optimizer.param_groups for weight in group["params"]]

def all_reduce(kind, gradients, scale):
    reductions.append(kind)
    for gradient in gradients:
        gradient.add_(torch.tensor([0.0, 8.0])).mul_(scale)

def optimizer_step(optimizer):
    all_reduce("sum", fetch(optimizer), 0.5)
    optimizer.step()

stock.xm = types.SimpleNamespace(
    _fetch_gradients=fetch, all_reduce=all_reduce, optimizer_step=optimizer_step, xrt_world_size=lambda: 2
)
found = {}
for kind in (transformers.Trainer, OptimizingTrainer):
    for scaled in (False, True):
        for most in (0, 1):
            reductions = []
            args = Arguments(
                sys.argv[1], no_cuda=True, optim="sgd", learning_rate=1, lr_scheduler_type="constant", max_steps=2,
                max_grad_norm=most, report_to="none", disable_tqdm=True, gradient_accumulation_steps=2,
            )
            trainer = kind(Model(), args, train_dataset=range(4))
            trainer.get_train_dataloader = lambda: [{"x": torch.tensor([6.0, 0.0])}] * 4
            trainer.do_grad_scaling, trainer.scaler = scaled, torch.cuda.amp.GradScaler(enabled=False)
            # Only from the end of the backward pass to the end of the step does the Trainer take itself to be on XLA.
            on_xla = []
            stock.is_torch_tpu_available = lambda **_: bool(on_xla)
            trainer.model.weight.register_hook(on_xla.append)
            trainer.callback_handler.on_step_end = lambda *given, end=trainer.callback_handler.on_step_end: (
                on_xla.clear() or end(*given)
            )
            trainer.train()
            found[f"{kind.__name__} {scaled} {most}"] = [len(reductions), *(trainer.model.weight / -2).tolist()]
print(json.dumps(found))
"""


def test_gradients_are_averaged_once_and_then_clipped_with_and_without_a_loss_scale(tmp_path):
    done = subprocess.run([python_for("transformers-4.21.1"), "-c", STEPS, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    for scaled in (False, True):
        assert found[f"OptimizingTrainer {scaled} 0"] == pytest.approx([2, 3, 4], abs=1e-5)
        assert found[f"OptimizingTrainer {scaled} 1"] == pytest.approx([2, 0.6, 0.8], abs=1e-5)
    # The stock Trainer shows both faults here, so the stand-in would too.
    assert found["Trainer True 0"] == [0, 6, 0]
    assert found["Trainer False 1"] == pytest.approx([2, 0.5, 4], abs=1e-5)
