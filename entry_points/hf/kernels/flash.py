"""Flash attention over examples that lie end to end: flash-attn's kernel, or else the one inside torch."""

from __future__ import annotations

import functools
from typing import Callable, NamedTuple

import torch
from torch import Tensor

from sm_launch.entry_points.hf.kernels import agreement

_LENGTHS = (4, 19, 1, 8)


class Needs(NamedTuple):
    window: bool = False
    cap: bool = False
    dropout: bool = False


class Settings(NamedTuple):
    causal: bool = True
    scale: float | None = None
    # How many keys a query sees on one side, itself included.
    window: int | None = None
    cap: float | None = None
    dropout: float = 0.0

    @property
    def needs(self) -> Needs:
        return Needs(bool(self.window), bool(self.cap), bool(self.dropout))


# It takes queries, keys and values of (rows, heads, head size), the examples' starts in int32, and the longest's
# length. Keys and values may have fewer heads than the queries.
Kernel = Callable[[Tensor, Tensor, Tensor, Tensor, int, Settings], Tensor]


class Choice(NamedTuple):
    kernel: Kernel | None
    # Whose kernel it is, or why there is none.
    remark: str


def kernel_for(device: torch.device, dtype: torch.dtype, head_size: int, needs: Needs) -> Kernel | None:
    return None if device.type == "cpu" else choose(device, dtype, head_size, needs).kernel


@functools.lru_cache(maxsize=None)
def choose(device: torch.device, dtype: torch.dtype, head_size: int, needs: Needs) -> Choice:
    if dtype not in (torch.bfloat16, torch.float16):
        return Choice(None, "it needs --bf16 or --fp16")
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return Choice(None, "it needs an A10G, an A100 or a later GPU")
    faults = []
    for name, kernel in (("flash-attn", _flash_attn), ("torch", _torch)):
        fault = _fault(kernel, device, dtype, head_size, needs)
        if not fault:
            return Choice(kernel, name)
        faults.append(f"{name}: {fault}")
    return Choice(None, "; ".join(faults))


def _flash_attn(query: Tensor, key: Tensor, value: Tensor, starts: Tensor, longest: int, settings: Settings) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    # Older releases have neither keyword.
    keywords: dict[str, object] = {"softcap": settings.cap} if settings.cap else {}
    if settings.window:
        keywords["window_size"] = _reach(settings.window, settings.causal)
    rows = (query.to(value.dtype), key.to(value.dtype), value, starts, starts, longest, longest)
    return flash_attn_varlen_func(
        *rows, dropout_p=settings.dropout, softmax_scale=settings.scale, causal=settings.causal, **keywords
    )


def _torch(query: Tensor, key: Tensor, value: Tensor, starts: Tensor, longest: int, settings: Settings) -> Tensor:
    """The operator behind `varlen_attn`. That function is newer than the images' torch, and has no dropout."""
    if settings.cap:
        raise NotImplementedError("it cannot cap the scores")
    keywords: dict[str, object] = {"scale": settings.scale}
    if settings.window:
        keywords["window_size_left"], keywords["window_size_right"] = _reach(settings.window, settings.causal)
    rows = (query.to(value.dtype), key.to(value.dtype), value, starts, starts, longest, longest)
    return torch.ops.aten._flash_attention_forward(*rows, settings.dropout, settings.causal, False, **keywords)[0]


def _reach(window: int, causal: bool) -> tuple[int, int]:
    return window - 1, 0 if causal else window - 1


def _fault(kernel: Kernel, device: torch.device, dtype: torch.dtype, head_size: int, needs: Needs) -> str | None:
    starts = torch.tensor([0, *_LENGTHS]).cumsum(0).to(device, torch.int32)
    inputs = [
        agreement.numbers(sum(_LENGTHS), heads, head_size, device=device, dtype=dtype, seed=seed)
        for seed, heads in enumerate((4, 2, 2))
    ]

    def attend(settings: Settings, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return kernel(query, key, value, starts, max(_LENGTHS), settings)

    for causal in (True, False):
        # The cap is low enough to bite. A build without dropout refuses any rate, and this one leaves 1 whole in fp32.
        # The kernels would round a larger one up to 1 in 256, which fails the comparison.
        settings = Settings(
            causal,
            scale=0.7 * head_size**-0.5,
            window=3 if needs.window else None,
            cap=1.0 if needs.cap else None,
            dropout=1e-9 if needs.dropout else 0.0,
        )
        ours, stock = functools.partial(attend, settings), functools.partial(_written_out, settings)
        if fault := agreement.fault(ours, stock, inputs):
            return fault
    return None


def _written_out(settings: Settings, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    examples = torch.repeat_interleave(torch.tensor(_LENGTHS))
    behind = torch.arange(len(examples))[:, None] - torch.arange(len(examples))
    hidden = (examples[:, None] != examples) | (behind.abs() >= (settings.window or len(examples)))
    if settings.causal:
        hidden |= behind < 0
    key, value = (rows.float().repeat_interleave(query.shape[1] // rows.shape[1], 1) for rows in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.float(), key) * settings.scale
    if settings.cap:
        scores = (scores / settings.cap).tanh() * settings.cap
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden.to(query.device), -torch.inf).softmax(-1), value)
