"""Which kernels a model gets, with stand-ins for the libraries. tests/gpu runs the real ones."""

import sys

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from sm_launch.entry_points.hf.fast import attention, cpu_ops
from sm_launch.entry_points.hf.fast.decoder import Decoder
from sm_launch.entry_points.hf.fast.ends import Logits
from sm_launch.entry_points.hf.kernels import cross_entropy, flash, rotary, swaps
from sm_launch.entry_points.hf.model import adapters, padded_forward
from sm_launch.entry_points.hf.options.parsing import Options
from tests.entry_points.hf.kernels import stand_ins

CPU = torch.device("cpu")
LAYERS = swaps.Wanted(attention=False, loss=False)
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}


@pytest.fixture(autouse=True)
def install(monkeypatch):
    stand_ins.install(monkeypatch)
    monkeypatch.setattr(cross_entropy, "in_use", set())

    def run(model, wanted=LAYERS, dtype=torch.bfloat16):
        for namespace in rotary.namespaces(model):
            monkeypatch.setitem(namespace, rotary.FUNCTION, namespace[rotary.FUNCTION])
        installed = swaps.install(model, CPU, dtype, wanted)
        stand_ins.calls.clear()
        return "\n".join(installed.lines)

    yield run
    flash.choose.cache_clear()


def make_model(family, **settings):
    torch.manual_seed(0)
    tokens = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    config = AutoConfig.for_model(family, num_hidden_layers=2, **{**SIZES, **tokens, **settings})
    model = AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        weight.data.add_(torch.randn_like(weight), alpha=0.1)
    return model.train()


def gradients(model, autocast=False):
    ids = torch.arange(2, 20).view(2, 9)
    model.zero_grad()
    with torch.autocast("cpu", enabled=autocast):
        loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


def assert_near(found, expected, tolerance):
    assert (found.float() - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize(
    ("family", "calls"),
    [
        ("qwen2", {"norm": 5, "gate": 2, "rotary": 2}),  # Its projections have biases.
        ("qwen3", {"norm": 9, "gate": 2, "rotary": 2}),
        ("gemma2", {"norm": 9, "gate": 2, "rotary": 2}),  # Its norms add 1 to the weight, and its gate is GELU.
        ("phi3", {"norm": 5, "gate": 2, "rotary": 2}),  # One projection gives both halves of the gate.
        ("gpt_neox", {"rotary": 2}),  # It rotates a quarter of each head.
        ("mixtral", {"norm": 5, "rotary": 2}),
    ],
)
def test_a_model_gets_the_kernels_for_what_it_computes(install, family, calls):
    model = make_model(family, num_local_experts=2)  # With more experts than a token gets, rounding would reroute it.
    expected, names = gradients(model), list(model.state_dict())
    assert "left out" not in install(model)
    assert_near(gradients(model), expected, 1e-4)
    assert stand_ins.calls == calls
    assert_near(gradients(model, autocast=True), expected, 0.1)
    assert list(model.state_dict()) == names


def test_the_fast_path_with_every_kernel_keeps_the_stock_gradients(install, monkeypatch):
    model = make_model("gemma2", sliding_window=3, attn_logit_softcapping=2.0, attn_implementation="eager")
    ids, mask = torch.arange(2, 20).view(2, 9), (torch.arange(9) < torch.tensor([[9], [5]])).long()
    batch = (ids, mask, ids.masked_fill((mask == 0) | (ids % 9 == 2), -100), 0.1, 0.0)

    def gradients_of(loss):
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])

    expected = gradients_of(padded_forward.forward(model, *batch)[0])
    fast = Decoder(model, "vocabulary", logits=Logits(cap=model.config.final_logit_softcapping))
    monkeypatch.setattr(attention, "method_for", lambda _: attention.VariableLength)
    monkeypatch.setattr(flash, "kernel_for", lambda *case: flash.choose(*case).kernel)
    monkeypatch.setattr(cpu_ops, "quicken", lambda _: None)
    assert "left out" not in install(model, swaps.Wanted())
    with torch.autocast("cpu"):
        fast.forward(*batch)  # A layer without a window has its kernel checked at its first call.
        stand_ins.calls.clear()
        loss, _ = fast.forward(*batch)
    assert stand_ins.calls == {"attention": 2, "loss": 1, "norm": 9, "gate": 2, "rotary": 2}
    assert_near(gradients_of(loss), expected, 0.05)


@pytest.mark.parametrize(
    ("options", "layers", "linear"),
    [
        ({}, True, True),
        ({"use_liger_kernel": False}, False, True),
        ({"fast_path": "off"}, False, False),
        ({"fast_path": "off", "use_liger_kernel": True}, True, False),
        ({"torch_compile": True}, False, False),
    ],
)
def test_the_options_decide_what_is_wanted(options, layers, linear):
    wanted = swaps.Wanted.by(Options(**options), packs=True, has_own_loss=True, smoothing=0.0)
    assert (wanted.layers, wanted.linear) == (layers, linear)
    assert wanted.loss == (layers or "torch_compile" in options)


def test_what_only_looks_alike_stays_stock(install):
    # Cohere's norm subtracts the mean, and its rotation pairs neighbours.
    model = make_model("cohere", hidden_act="relu")
    expected, said = gradients(model), install(model)
    for what in ("RMSNorm for CohereLayerNorm", "gated activation for CohereMLP", "rotary embedding"):
        assert f"{what}, since its output differs from the stock code's by" in said
    assert torch.equal(gradients(model), expected)


def test_a_clamp_or_a_dropout_in_one_layer_keeps_that_layer_stock(install):
    class Odd(type(make_model("llama").model.layers[0].mlp)):
        def forward(self, x):
            return self.drop(self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=self.limit)) * self.up_proj(x)))

    model = make_model("llama")
    model.odd = torch.nn.ModuleList(Odd(model.config) for _ in range(3))
    for mlp, (limit, probability) in zip(model.odd, [(torch.inf, 0.0), (7.0, 0.0), (torch.inf, 1e-4)], strict=True):
        mlp.limit, mlp.drop = limit, torch.nn.Dropout(probability)
    install(model.eval())
    assert ["forward" in vars(mlp) for mlp in model.odd] == [True, False, False]


def test_adapters_keep_their_gradients_under_activation_checkpointing(install):
    model = make_model("qwen2")
    adapters.inject(model, ["self_attn.q_proj", "mlp.gate_proj", "mlp.down_proj"], 0, rank=2, alpha=6, dropout=0.0)
    for name, weight in model.named_parameters():
        if ".lora_B." in name:
            torch.nn.init.normal_(weight, std=0.1)
    expected, state = gradients(model), torch.get_rng_state()
    said = install(model)
    assert said.endswith("Liger's gated activation, Liger's rotary embedding, LoRA in place.")
    assert torch.equal(torch.get_rng_state(), state)
    model.activation_checkpointing_enable({"use_reentrant": False})
    assert_near(gradients(model), expected, 1e-4)
    assert_near(gradients(model, autocast=True), expected, 0.1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_projections_that_share_an_input_survive_recomputing(install, reentrant):
    model = make_model("starcoder2")  # Its norms stay in fp32, so its projections share a cast too.
    expected = gradients(model)
    assert "gradients straight into fp32" in install(model)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    for _ in range(2):
        assert_near(gradients(model, autocast=True), expected, 0.03)


def test_without_liger_one_line_says_so(install, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("liger_kernel")]:
        monkeypatch.setitem(sys.modules, name, None)
    used, left_out = install(make_model("llama"), swaps.Wanted()).splitlines()
    assert used == "Kernels checked on this GPU: flash attention (flash-attn), gradients straight into fp32."
    assert left_out.startswith("Kernels left out: Liger's cross-entropy, Liger's RMSNorm for LlamaRMSNorm, ")
    assert left_out.endswith("since liger_kernel is not installed.")
    assert not cross_entropy.in_use


def test_layers_that_the_hubs_kernels_would_take_back_are_not_said_to_be_ligers(install):
    model = make_model("llama")
    model._use_kernels = True
    said = install(model)
    assert "Kernels left out: Liger's layers, since Transformers runs the hub's kernels there." in said
    assert "RMSNorm" not in said


def test_a_kernel_with_a_wrong_gradient_is_left_out(install, monkeypatch):
    monkeypatch.setattr(stand_ins.LigerStridedRopeFunction, "backward", lambda _, *slopes: (*slopes, *[None] * 4))
    model = make_model("llama")
    assert "rotary embedding, since its gradient differs" in install(model)
    gradients(model)
    assert stand_ins.calls == {"norm": 5, "gate": 2}


def test_on_a_t4_nothing_is_tried_and_the_log_says_that_attention_is_padded(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    attention, liger = swaps.install(make_model("llama"), torch.device("cuda"), torch.float16, swaps.Wanted()).lines
    assert attention.endswith("since it needs an A10G, an A100 or a later GPU. Attention alone is padded.")
    assert liger.endswith("since Triton needs an A10G, an A100 or a later GPU.")


@pytest.mark.parametrize(("smoothing", "cap", "rows", "chunks"), [(0.0, None, 11, 1), (0.1, 3.0, 19, 5)])
def test_the_loss_in_chunks(monkeypatch, smoothing, cap, rows, chunks):
    assert cross_entropy.fault(CPU, 40_000, smoothing, cap) is None
    monkeypatch.setattr(cross_entropy, "CHUNK", 200)
    torch.manual_seed(0)
    hidden, table, labels = (
        torch.randn(rows, 8).requires_grad_(),
        torch.randn(50, 8).requires_grad_(),
        torch.arange(rows),
    )
    logits = hidden @ table.T
    stock = F.cross_entropy((logits / cap).tanh() * cap if cap else logits, labels, label_smoothing=smoothing)
    stand_ins.calls.clear()
    ours = cross_entropy.loss(hidden, table, None, labels, torch.tensor(1 / rows), smoothing, cap)
    assert stand_ins.calls == {"loss": chunks}
    assert_near(ours, stock, 0.01)
    for found, expected in zip(
        *(torch.autograd.grad(loss / 4, [hidden, table]) for loss in (ours, stock)), strict=True
    ):
        assert_near(found, expected, 0.02)


@pytest.mark.parametrize("needs", [flash.Needs(), flash.Needs(window=True, cap=True)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_flash_attn_is_the_first_choice(needs, dtype):
    assert flash.choose(CPU, dtype, 64, needs).remark == "flash-attn"


@pytest.mark.parametrize("seed", range(5))
def test_a_model_with_dropout_gets_flash_attention_whatever_the_seed(seed):
    torch.manual_seed(seed)
    assert flash.choose(CPU, torch.bfloat16, 64, flash.Needs(dropout=True)).remark == "flash-attn"


@pytest.mark.parametrize(("ignored", "needs"), [("window_size", "window"), ("softcap", "cap"), ("causal", "dropout")])
def test_an_attention_kernel_that_ignores_a_setting_is_left_out(monkeypatch, ignored, needs):
    def careless(*rows, **keywords):
        del keywords[ignored]
        return stand_ins.flash_attn_varlen_func(*rows, **keywords)

    monkeypatch.setattr(sys.modules["flash_attn"], "flash_attn_varlen_func", careless)
    kernel, remark = flash.choose(CPU, torch.bfloat16, 64, flash.Needs(**{needs: True}))
    assert kernel is None
    assert remark.startswith("flash-attn: its output differs")


def test_without_flash_attn_torchs_kernel_serves_but_for_a_cap(monkeypatch):
    real = torch.ops.aten._flash_attention_forward

    def operator(*given, **keywords):
        real(*(each.to("meta") if torch.is_tensor(each) else each for each in given), **keywords)
        window = keywords["window_size_left"], keywords["window_size_right"]
        return [stand_ins.flash_attn_varlen_func(*given[:8], keywords["scale"], given[8], window)]

    monkeypatch.setitem(sys.modules, "flash_attn", None)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", operator)
    assert flash.choose(CPU, torch.bfloat16, 64, flash.Needs(window=True)).remark == "torch"
    assert flash.choose(CPU, torch.bfloat16, 64, flash.Needs(cap=True)).remark.endswith("it cannot cap the scores")
