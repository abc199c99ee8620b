"""Stand-ins for Triton and flash-attn, the same for every contender.

The Python around a Triton kernel is the library's own, with its allocations, copies and waits. Only the launch is
replaced, by a charge for the tensors that it is given.
"""

from __future__ import annotations

import contextlib
import importlib.machinery
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.ledger_counts import Ledger, size
from sm_launch.entry_points.hf.fast.verdict import Verdict

# The releases of the default training image.
_RELEASES = {"triton": "3.5.0", "flash_attn": "2.8.3"}
# A kernel passes once over each tensor, but for these, by the loads and stores of Liger 0.8.7 and TRL 1.20.
_PASSES: dict[str, dict[str, int]] = {
    "_rms_norm_forward_kernel": {},
    "_rms_norm_backward_kernel": {},
    "_block_rms_norm_forward_kernel": {},
    "_block_rms_norm_backward_kernel": {},
    "_swiglu_forward_kernel": {},
    "_swiglu_backward_kernel": {"a_ptr": 2, "b_ptr": 2},
    "_geglu_tanh_forward_kernel": {},
    "_geglu_tanh_backward_kernel": {"a": 2, "b": 2},
    "_triton_rope": {"q_ptr": 2, "k_ptr": 2},
    "_triton_rope_strided": {},
    "liger_cross_entropy_kernel": {"X_ptr": 3},
    "element_mul_kernel": {"X_ptr": 2},
    "_forward_kernel": {},
    "_backward_kernel": {"mm_ptr": 2},
}


def install(ledger: Ledger, folder: Path) -> None:
    """Put both packages in the place of any that are installed, for the rest of this process."""

    class Kernel:
        def __init__(self, function: Callable) -> None:
            self.fn = function

        def __getitem__(self, grid: object) -> Callable:
            return self._launch

        def _launch(self, *args: Any, **kwargs: Any) -> None:
            name = self.fn.__name__
            if name not in _PASSES:
                raise LookupError(f"the Triton kernel {name} has no price. Add its row to {__file__}.")
            given = dict(zip(inspect.signature(self.fn).parameters, args, strict=False)) | kwargs
            ledger.charge(name, sum(size(value) * _PASSES[name].get(key, 1) for key, value in given.items()))

    def jit(function: Callable | None = None, **_: object) -> Any:
        return Kernel(function) if function else Kernel

    class Constant(int):
        value = property(int)

    def flash_attn_varlen_func(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        max_seqlen_q: int,
        max_seqlen_k: int,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: tuple[int, int] = (-1, -1),
        softcap: float = 0.0,
        deterministic: bool = False,
    ) -> Tensor:
        if q.element_size() != 2 or not q.dtype == k.dtype == v.dtype:
            raise RuntimeError("FlashAttention only supports fp16 and bf16, the same for queries, keys and values")
        int(max_seqlen_q)  # A length that is still on the device is waited for.
        with torch._C.DisableTorchFunction():
            queries, keys = (ledger.value_of(starts).diff().long() for starts in (cu_seqlens_q, cu_seqlens_k))
        pairs = int((queries * keys).sum()) / (2 if causal else 1)
        return _Flash.apply(q, k, v, ledger, 4 * pairs * q.shape[1] * q.shape[2])

    def unchanged(*_: object, **__: object) -> Callable:
        return lambda kernel: kernel

    triton = {"jit": jit, "autotune": unchanged, "heuristics": unchanged, "cdiv": lambda a, b: -(-a // b)}
    triton["next_power_of_2"] = lambda n: 1 << (n - 1).bit_length()
    _package("triton", triton)
    _package("triton.language", {"constexpr": Constant})
    for name in ("language.extra", "language.extra.libdevice", "language.math", "runtime", "runtime.jit"):
        _package(f"triton.{name}", {})
    _package("flash_attn", {"flash_attn_varlen_func": flash_attn_varlen_func})
    _package("flash_attn.bert_padding", {})
    for name, release in _RELEASES.items():
        sys.modules[name].__version__ = release
        record = folder / f"{name}-{release}.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Name: {name}\nVersion: {release}\n")
        (record / "top_level.txt").write_text(name)
    sys.path.insert(0, str(folder))


def _package(name: str, members: dict[str, Any]) -> None:
    def anything(member: str) -> mock.MagicMock:
        if member.startswith("__"):
            raise AttributeError(member)
        return mock.MagicMock(name=member)

    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(members, __getattr__=anything, __path__=[], __spec__=importlib.machinery.ModuleSpec(name, None))
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)


class _Flash(torch.autograd.Function):
    """The tensors and kernels of flash-attn 2's `mha_varlen_fwd` and `mha_varlen_bwd`."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, ledger: Ledger, flops: float) -> Tensor:
        out, sums = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
        ledger.charge("attention", size(q, k, v, out, sums), flops)
        ctx.save_for_backward(q, k, v, out, sums)
        ctx.ledger, ctx.flops = ledger, flops
        return out

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, sums = ctx.saved_tensors
        dq, dq_in_fp32 = torch.empty_like(q), torch.empty_like(q, dtype=torch.float32)
        dk, dv = q.new_empty(len(k), *q.shape[1:]), q.new_empty(len(k), *q.shape[1:])
        ctx.ledger.charge("attention", size(slope, out, sums, dq_in_fp32))
        ctx.ledger.charge("attention", size(slope, q, k, v, sums, dq_in_fp32, dk, dv), 2.5 * ctx.flops)
        ctx.ledger.charge("attention", size(dq_in_fp32, dq))
        if k.shape[1] != q.shape[1]:  # Each head has made its own gradient for the keys and values that it shares.
            dk, dv = (each.unflatten(1, (k.shape[1], -1)).sum(2) for each in (dk, dv))
        return dq, dk, dv, None, None


@contextlib.contextmanager
def checks_passed() -> Iterator[None]:
    """Our trainer compares numbers at start-up, and meta tensors have none."""
    with (
        mock.patch("sm_launch.entry_points.hf.fast.twin_check.verdict", return_value=Verdict(uses_every_weight=True)),
        mock.patch("sm_launch.entry_points.hf.kernels.agreement.fault", return_value=None),
    ):
        yield
