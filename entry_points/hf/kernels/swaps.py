"""Give a model each kernel that passes its check, and say what is in use and what is left out."""

from __future__ import annotations

import types
from typing import Callable, Iterator, NamedTuple

import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from sm_launch.entry_points.hf.kernels import agreement, cross_entropy, flash, modules, projections, rotary
from sm_launch.entry_points.hf.options.parsing import Options


class Wanted(NamedTuple):
    """The kernels that a job has a use for."""

    attention: bool = True
    loss: bool = True
    # Norms, gated MLPs and the rotary embedding.
    layers: bool = True
    # LoRA's adapters and the other linear layers, which need no Liger.
    linear: bool = True
    smoothing: float = 0.0

    @classmethod
    def by(cls, options: Options, packs: bool, has_own_loss: bool, smoothing: float) -> Wanted:
        tuned = options.fast_path != "off"
        liger = tuned if options.use_liger_kernel is None else options.use_liger_kernel
        # The compiler fuses a layer's operations itself, and across modules.
        eager = not (options.torch_compile or options.torch_compile_backend or options.torch_compile_mode)
        return cls(packs, liger and has_own_loss, liger and eager, tuned and eager, smoothing)


class Installed:
    """What was done to one model. Its class, its weights and what it saves stay stock."""

    def __init__(self) -> None:
        self._used: dict[str, None] = {}
        self._left_out: dict[str, dict[str, None]] = {}

    def record(self, what: str, fault: str | None) -> None:
        (self._left_out.setdefault(fault, {}) if fault else self._used)[what] = None

    @property
    def lines(self) -> list[str]:
        used = [f"Kernels checked on this GPU: {', '.join(self._used)}."] if self._used else []
        return used + [f"Kernels left out: {', '.join(what)}, since {why}." for why, what in self._left_out.items()]


def install(model: PreTrainedModel, device: torch.device, dtype: torch.dtype, wanted: Wanted) -> Installed:
    """The passes will run in `dtype` on `device`. The model's weights need not be there yet.

    The rotary function and the loss are then the whole process's.
    """
    installed, config = Installed(), model.config.get_text_config()
    no_triton = agreement.triton_fault(device)
    if wanted.attention:
        # The attention function asks for its kernel itself. Asked here first, the answer can be told.
        kernel, remark = flash.choose(device, dtype, _head_size(config), _needs(config))
        padded = f"{remark}. Attention alone is padded"
        installed.record(f"flash attention ({remark})" if kernel else "flash attention", None if kernel else padded)
    if wanted.loss:
        cap = getattr(config, "final_logit_softcapping", None)
        # In fp16 most of the logits' slopes would round to zero, since the kernel runs before the loss is scaled.
        fault = no_triton or (None if dtype == torch.bfloat16 else "it needs --bf16")
        fault = fault or cross_entropy.fault(device, config.vocab_size, wanted.smoothing, cap)
        if not fault:
            cross_entropy.in_use.add(device.type)
        installed.record("Liger's cross-entropy", fault)
    # A model that is not packed keeps those, and they would undo ours at each change between training and evaluation.
    hubs = "Transformers runs the hub's kernels there" if getattr(model, "use_kernels", False) else None
    if wanted.layers and (no_triton or hubs):
        installed.record("Liger's layers", no_triton or hubs)
    elif wanted.layers:
        _swap_modules(installed, "Liger's RMSNorm", modules.norm_forms, model, device, dtype)
        _swap_modules(installed, "Liger's gated activation", modules.mlp_forms, model, device, dtype)
        _swap_rotary(installed, model, device, dtype, _head_size(config))
    if wanted.linear:
        _swap_modules(installed, "LoRA in place", modules.adapter_forms, model, device, dtype)
    if wanted.linear and dtype == torch.bfloat16:
        _swap_projections(installed, model, device)
    return installed


def _head_size(config: PretrainedConfig) -> int:
    heads = getattr(config, "num_attention_heads", None)
    return getattr(config, "head_dim", None) or (config.hidden_size // heads if heads else 64)


def _needs(config: PretrainedConfig) -> flash.Needs:
    dropouts = ("attention_dropout", "attn_pdrop", "attention_probs_dropout_prob")
    return flash.Needs(
        window=bool(getattr(config, "sliding_window", None)),
        cap=bool(getattr(config, "attn_logit_softcapping", None)),
        dropout=any(getattr(config, name, 0) for name in dropouts),
    )


def _swap_modules(
    installed: Installed,
    name: str,
    forms_of: Callable[[nn.Module], Iterator[modules.Form]],
    model: nn.Module,
    device: torch.device,
    dtype: torch.dtype,
) -> None:
    verdicts: dict[str, tuple[modules.Form | None, str | None]] = {}
    for module in model.modules():
        forms = [] if "forward" in vars(module) else list(forms_of(module))
        if not forms:
            continue
        # Modules of one class can differ from layer to layer, in their parts or in a plain setting.
        settings = {key: value for key, value in vars(module).items() if isinstance(value, (int, float, str))}
        settings.pop("layer_idx", None)
        kind = f"{type(module)} {module!r} {settings}"
        if kind not in verdicts:
            verdicts[kind] = _first_that_agrees(forms, module, device, dtype)
        form, fault = verdicts[kind]
        if form:
            module.forward = types.MethodType(form.forward, module)
        what = name if form else f"{name} for {type(module).__name__}"
        installed.record(what, fault)


def _first_that_agrees(
    forms: list[modules.Form], module: nn.Module, device: torch.device, dtype: torch.dtype
) -> tuple[modules.Form | None, str | None]:
    faults = []
    for form in forms:
        fault = form.fault(module, device, dtype)
        if not fault:
            return form, None
        faults.append(fault)
    # A form that is simply not the module's differs in its output, so any other fault says more.
    return None, min(faults, key=lambda fault: fault.startswith("its output"))


def _swap_projections(installed: Installed, model: nn.Module, device: torch.device) -> None:
    candidates, shared = projections.candidates(model), projections.Projections()
    fault = projections.fault(device) if candidates else None
    for module in candidates:
        if not fault:
            module.forward = types.MethodType(shared.forward, module)
        installed.record("gradients straight into fp32", fault)


def _swap_rotary(installed: Installed, model: nn.Module, device: torch.device, dtype: torch.dtype, size: int) -> None:
    for namespace in rotary.namespaces(model):
        stock = namespace[rotary.FUNCTION]
        fault = rotary.fault(stock, device, dtype, size, turned=size)
        if not fault:
            in_part = not rotary.fault(stock, device, dtype, size, turned=size // 4 * 2)
            namespace[rotary.FUNCTION] = rotary.replacement(stock, device, in_part)
        installed.record("Liger's rotary embedding", fault)
