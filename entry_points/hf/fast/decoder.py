"""Any decoder's own forward pass, on one row of packed examples, with our attention function and our loss head."""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass
from typing import Callable

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from sm_launch.entry_points.hf.dataset.batches import PackedRows
from sm_launch.entry_points.hf.fast import attention, cpu_ops
from sm_launch.entry_points.hf.fast.ends import FastForward, Logits, Targets, class_loss
from sm_launch.entry_points.hf.kernels.flash import Settings
from sm_launch.entry_points.hf.model import padded_forward

_NAME = "sm_launch_packed"
# The usual names of the parts of a layer whose result for one row no other row of that layer reads.
_READ_ROW_BY_ROW = ("mlp", "self_attn.q_proj", "self_attn.o_proj", "attn.c_proj")


class Unpackable(Exception):
    """Its text says why the model's examples cannot lie end to end."""


@dataclass
class _Pass:
    """What the layers have to know of the batch. It outlasts the forward pass, for layers that are recomputed."""

    attend: Callable[..., Tensor]
    # The rows whose outputs are read, or None for all.
    outputs: Tensor | None
    # Attention for those rows alone. On a GPU the kernel needs them all.
    attend_outputs: Callable[..., Tensor] | None


class Decoder(FastForward):
    """Its first pass changes the model's modules for good. Without `packs` the batch stays padded, up to the head."""

    def __init__(
        self,
        model: PreTrainedModel,
        head: str,
        wrap: Callable[[Callable], Callable] = lambda function: function,
        logits: Logits = Logits(),  # noqa: B008
        packs: bool = True,
    ) -> None:
        super().__init__(model, head, logits)
        sources = {sys.modules[type(module).__module__] for module in model.modules()}
        if packs and not any("ALL_ATTENTION_FUNCTIONS" in vars(source) for source in sources):
            raise Unpackable("it has no attention that can be replaced")
        self._wrap, self._packs, self._is_fitted = wrap, packs, False
        linear = [module for module in model.children() if isinstance(module, nn.Linear)]
        self._last = linear[-1] if self._projection is None else self._projection
        # Older code builds a mask of every row against every other, unless it is handed one of four dimensions.
        self._builds_masks = any(hasattr(module, "_update_causal_mask") for module in model.modules())
        self._pass: _Pass

    def _run(
        self, input_ids: Tensor, attention_mask: Tensor, rows: PackedRows, targets: Targets, token_types: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        model, chosen, results = self._model, rows.outputs if self._packs else rows.labelled.places, []
        if not self._is_fitted:  # Only now are the weights where they stay, and perhaps in shards.
            self._fit(input_ids.device)
        inputs = (
            self._packed(input_ids, rows) if self._packs else {"input_ids": input_ids, "attention_mask": attention_mask}
        )
        inputs.update(padded_forward.other_inputs(model, inputs["input_ids"]))

        def keep(module: nn.Module, _: object, result: Tensor) -> Tensor | None:
            results.append(result)
            return None if self._projection is None else result.new_zeros(1, 1, 1)

        # Being the last hook, this gets the result through which ZeRO 3 learns that the backward pass has come.
        with self._last.register_forward_hook(keep):
            if self._projection is None:
                outputs = type(model).forward(model, **inputs, use_cache=False, return_dict=True)
                loss, predictions = class_loss(results[0].flatten(0, 1).index_select(0, chosen), targets)
            else:
                with self._projecting_to_loss(targets, chosen):
                    outputs = type(model).forward(model, **inputs, use_cache=False, return_dict=True)
                (loss,), predictions = results, self._predictions
        balancing = padded_forward.balancing_loss(model, outputs)
        return loss if balancing is None else loss + balancing * len(chosen) * targets.scale, predictions

    def _packed(self, input_ids: Tensor, rows: PackedRows) -> dict[str, Tensor]:
        tokens, ids = rows.tokens, rows.tokens.pack(input_ids)[None]
        is_narrower = 0 < len(rows.outputs) < len(tokens.places)
        method = attention.method_for(ids.device)
        of_outputs = method(rows.labelled, tokens) if is_narrower and method is attention.InBlocks else None
        self._pass = _Pass(method(tokens, tokens), rows.outputs if is_narrower else None, of_outputs)
        # Without a mask, the stock code would wait for the device to learn where the examples end.
        mask = torch.ones_like(ids)
        if self._builds_masks and not getattr(self._model.config, "output_router_logits", False):
            mask = mask[None, None].float()
        return {"input_ids": ids, "position_ids": tokens.columns[None], "attention_mask": mask}

    def _fit(self, device: torch.device) -> None:
        model, layers, self._is_fitted = self._model, _layers(self._model), True
        compiled: set[nn.Module] = set()
        for part in (part for layer in layers for part in layer.children()):
            # Attention's shapes never repeat, so it stays outside the compiler.
            attends = any("Attention" in type(module).__name__ for module in part.modules())
            if not attends and (forward := self._wrap(stock := part.forward)) is not stock:
                part.forward = forward
                compiled.update(part.modules())
        for module in set(model.modules()) - compiled:
            if device.type == "cpu" and not self._is_sharded:
                cpu_ops.quicken(module)
            elif type(module).__name__ == "NewGELUActivation":  # The stock module takes eight passes over memory.
                module.forward = functools.partial(nn.functional.gelu, approximate="tanh")
        if not self._packs:
            return
        last = dict(layers[-1].named_modules()) if layers else {}
        # Experts have to see every row as it is, for the loss that balances them.
        has_experts = any("expert" in name for name in last)
        for module in model.modules():
            if hasattr(module, "config"):
                module.config._attn_implementation = _NAME
                module.attend_packed = functools.partial(self._attend, module in last.values() and not has_experts)
        for name, part in last.items():
            if name in _READ_ROW_BY_ROW and not has_experts:
                part.forward = functools.partial(self._on_outputs, part.forward)

    def _on_outputs(self, forward: Callable[..., Tensor], hidden: Tensor, *more: object, **keywords: object) -> Tensor:
        """A part of the last layer, with zeros for the rows that nothing reads."""
        rows = self._pass.outputs
        if rows is None or more or keywords:
            return forward(hidden, *more, **keywords)
        result = forward(hidden.index_select(-2, rows))
        return result.new_zeros(*hidden.shape[:-1], result.shape[-1]).index_copy_(-2, rows, result)

    def _attend(
        self,
        is_last: bool,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | int | None,
        dropout: float = 0.0,
        scaling: float | None = None,
        sliding_window: int | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **_: object,
    ) -> tuple[Tensor, None]:
        if s_aux is not None:
            raise Unpackable("its attention has sinks")
        if isinstance(attention_mask, Tensor) and attention_mask.shape[-2] > 1 and not self._builds_masks:
            raise Unpackable("its attention makes a mask of its own")
        window = attention_mask if isinstance(attention_mask, int) else sliding_window
        settings = Settings(causal=True, scale=scaling, window=window, cap=softcap, dropout=dropout)
        # Under autocast, rotating leaves queries and keys in fp32.
        query, key, value = (each.squeeze(0).transpose(0, 1).to(value.dtype) for each in (query, key, value))
        if is_last and (attend := self._pass.attend_outputs):
            context = attend(query.index_select(0, self._pass.outputs), key, value, settings)
            return context.new_zeros(1, len(query), *context.shape[1:]).index_copy_(
                1, self._pass.outputs, context[None]
            ), None
        return self._pass.attend(query, key, value, settings)[None], None


def _layers(model: PreTrainedModel) -> list[nn.Module]:
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module) == count]
    inner = {module for each in lists for layer in each for module in layer.modules()}
    return list(next((each for each in reversed(lists) if each not in inner), ()))


def _attention(module: nn.Module, *tensors: Tensor, **settings: object) -> tuple[Tensor, None]:
    return module.attend_packed(*tensors, **settings)


def _window_for_a_mask(*_: object, local_size: int | None = None, **__: object) -> int | None:
    """Some families tell attention of their window only through its mask."""
    return local_size


ALL_ATTENTION_FUNCTIONS[_NAME] = _attention
if hasattr(ALL_ATTENTION_FUNCTIONS, "register"):  # Some families have a registry of their own, which shares only this.
    ALL_ATTENTION_FUNCTIONS.register(_NAME, _attention)
if hasattr(transformers, "AttentionMaskInterface"):
    transformers.AttentionMaskInterface.register(_NAME, _window_for_a_mask)
