import copy
import tarfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModel

from sm_launch.entry_points.hf.dataset import tokenizing
from sm_launch.entry_points.hf.dataset.batches import Schedule
from sm_launch.entry_points.hf.loop import optimization
from sm_launch.entry_points.hf.model import adapters, pretrained, starting_model, weights
from sm_launch.entry_points.hf.options import extra_packages, parsing
from sm_launch.entry_points.hf.options.parsing import Options
from sm_launch.entry_points.hf.usage_error import UsageError
from tests.entry_points.hf.fast.models import FAMILIES, make_model


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--num_layers 2", "cannot change a pretrained model"),
        ("--lora_alpha 2", "does nothing without adapters"),
        ("--lora_r -1", "0 or more"),
        ("--lora_r 2 --from_scratch", "would freeze the random weights"),
        ("--from_scratch --hidden_size 10 --num_heads 4", "cannot be divided"),
        ("--from_scratch --num_layers 2 --freeze_below 3", "from 0 to 2"),
        ("--warmup_tokens 9 --warmup_ratio 0.1", "both set the warm-up"),
        ("--warmup_tokens 9 --max_tokens 8", "is more than"),
        ("--min_lr_ratio 0.1 --lr_scheduler_type linear", "floor of a cosine"),
        ("--dropout 1", "below 1"),
        ("--lamb true", "has no option"),
    ],
)
def test_contradictions_are_refused(line, message):
    with pytest.raises(UsageError, match=message):
        parsing.parse(line.split())


def test_only_the_options_that_need_a_package_ask_for_it():
    assert extra_packages.modules({"lora_r": "0", "optim": "sgd"}) == []
    both = {"lora_r": "8", "optim": "lamb"}
    assert extra_packages.modules(both) == ["peft", "pytorch_optimizer"]
    assert extra_packages.requirements(both, "1.11.0") == ["pytorch-optimizer==2.12.0"]


def adapted(variant, head, **settings):
    model = make_model(variant, head)
    adapters.restrict(model, Options(lora_r=2, **settings), head, [])
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.3)
    return model.double().eval()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_target_modules": ["lm_head"]}, "Choose from attn.c_attn"),
        ({"freeze_below": 3}, "leaves no layer"),
        ({"freeze_below": 4}, "from 0 to 3"),
    ],
)
def test_parts_that_the_model_lacks_are_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        adapted("gpt2", "vocabulary", **settings)


def test_joined_lines_fill_each_context_and_lose_no_token():
    lines = [range(3), range(3, 14), range(14, 16)]
    contexts = list(tokenizing.joined((tokenizing.Encoded(line[:-1], line[-1:], 0, False) for line in lines), 4))
    assert [len(context.ids) for context in contexts] == [context.count for context in contexts] == [4, 4, 4, 3]
    assert [token for context in contexts for token in [*context.ids[1:], *context.labels]] == list(range(1, 16))


@pytest.mark.parametrize(
    ("max_steps", "epochs_given", "steps"),
    [(-1, False, (100, 20)), (500, False, (100, 20)), (10, False, (10, 2)), (-1, True, (30, 6))],
)
def test_tokens_become_steps_and_the_sooner_end_wins(max_steps, epochs_given, steps):
    args = SimpleNamespace(max_steps=max_steps, num_train_epochs=3)
    schedule = Schedule(SimpleNamespace(lengths=np.array([2, 8] * 40)), batch_size=2, accumulation=2, workers=2)
    optimization.tokens_to_steps(Options(max_tokens=4000, warmup_tokens=800, epochs_given=epochs_given), args, schedule)
    assert (args.max_steps, args.warmup_steps) == steps


def test_lamb_takes_the_papers_step():
    weight, slope = torch.nn.Parameter(torch.tensor([3.0, -4.0])), torch.tensor([0.5, 2.0])
    update = 0.1 * slope / ((0.001 * slope**2).sqrt() + 1e-6) + 0.2 * weight.detach()
    expected = weight.detach() - 0.01 * 5 * update / update.norm()
    args = SimpleNamespace(learning_rate=0.01, adam_beta1=0.9, adam_beta2=0.999, adam_epsilon=1e-6)
    weight.grad = slope
    optimization.lamb([{"params": [weight], "weight_decay": 0.2}], args).step()
    torch.testing.assert_close(weight.detach(), expected)


def write_checkpoint(model, kind, folder):
    state, file = model.state_dict(), folder / "start"
    if kind == "headless":
        save_file(model.base_model.state_dict(), file)
    elif kind == "wrapped":
        torch.save({"step": 3, "model": {f"module.{name}": value for name, value in state.items()}}, file)
    else:
        model.save_pretrained(folder / "saved", max_shard_size="20KB")
        if kind == "folder":
            return folder / "saved"
        with tarfile.open(file, "w:gz") as archive:
            archive.add(folder / "saved", "saved")
    return file


@pytest.mark.parametrize("kind", ["headless", "wrapped", "folder", "archive"])
def test_each_kind_of_checkpoint_sets_every_weight(tmp_path, kind):
    trained = make_model("gpt2", "vocabulary")
    model = copy.deepcopy(trained)
    for weight in model.parameters():
        weight.data.zero_()
    filled, unused = weights.load_into(model, write_checkpoint(trained, kind, tmp_path))
    assert (filled, unused) == (set(dict(model.named_parameters())), [])
    torch.testing.assert_close(model.state_dict(), trained.state_dict())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"other": torch.zeros(1)}, "no weight in the checkpoint"),
        ({"wte.weight": torch.zeros(1)}, r"has the shape \[1\], and the model's has \[40, 16\]"),
        ({"h.0.mlp.c_fc.lora_A.default.weight": torch.zeros(1)}, "unmerged adapters"),
        (SimpleNamespace(), "objects other than tensors"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "start.pt")
    with pytest.raises(UsageError, match=message):
        weights.load_into(make_model("gpt2", "vocabulary"), tmp_path / "start.pt")


def test_verification_names_what_is_wrong_with_a_saved_model(tmp_path, tokenizer):
    model = make_model("gpt2", "vocabulary")
    tokenizer.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    with pytest.raises(UsageError, match=r"ln_f\.bias is not the trained one"):
        starting_model.verify(type(model), tmp_path, {"transformer.ln_f.bias": torch.zeros(16)})
    model.save_pretrained(tmp_path, state_dict={k: v for k, v in model.state_dict().items() if "ln_f.bias" not in k})
    with pytest.raises(UsageError, match=r"lacks 1 weights: transformer\.ln_f\.bias"):
        starting_model.verify(type(model), tmp_path, {})
    (tmp_path / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(UsageError, match="loading it raised"):
        starting_model.verify(type(model), tmp_path, {})


@pytest.mark.parametrize("family", FAMILIES)
def test_dropout_sets_every_rate_that_the_model_reads(family):
    config = make_model(family, "vocabulary").config
    pretrained.reshape(SimpleNamespace(config=config), Options(dropout=0.25))
    model = AutoModel.from_config(config).train()
    rates = {module.p for module in model.modules() if isinstance(module, torch.nn.Dropout)}
    numbers = (getattr(module, name, None) for module in model.modules() for name in ("dropout", "attention_dropout"))
    assert rates | {rate for rate in numbers if isinstance(rate, float)} == {0.25}
