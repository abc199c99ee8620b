"""Has a process take the meta device for an H100, so that every library goes the way that it would go on one."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from benchmarks.ledger_counts import Ledger

_CUDA, _META = torch.device("cuda", 0), torch.device("meta")
_H100 = types.SimpleNamespace(name="H100", major=9, minor=0, multi_processor_count=132, total_memory=80 << 30)
# CUDA's autocast passes over meta tensors. These are its rules for the operations that the models use.
_IN_16_BITS = {"linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "scaled_dot_product_attention"}
_IN_FP32 = set("pow __pow__ rsqrt exp log softplus softmax log_softmax sum cumsum layer_norm cross_entropy".split())


def _to_meta(value: Any) -> Any:
    is_cuda = value.type == "cuda" if isinstance(value, torch.device) else isinstance(value, str) and "cuda" in value
    return _META if is_cuda else value


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **_: object,
) -> Tensor:
    """The fused kernels that CUDA chooses. On the meta device torch would write out the scores."""
    if attn_mask is None:
        return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal)[0]
    bias = attn_mask.to(query.dtype).expand(*query.shape[:-1], key.shape[-2])
    return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, bias, True, dropout_p)[0]


class _AsCuda(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        # Autocast casts each trained weight once, and keeps the copy until its outermost block ends.
        self.casts: dict[Tensor, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        on_device = bool(args) and isinstance(args[0], Tensor) and args[0].is_meta
        if name == "__get__":
            answers = {"device": _CUDA, "is_cuda": True, "is_meta": False}
            asked = getattr(func.__self__, "__name__", "")
            return answers[asked] if on_device and asked in answers else func(*args)
        if name == "pin_memory":
            return args[0]
        kwargs.pop("pin_memory", None)
        if "device" in kwargs:
            kwargs["device"] = _to_meta(kwargs["device"])
        if name == "to":
            args = [_to_meta(value) for value in args]
        elif name in ("tensor", "as_tensor") and kwargs.get("device") == _META and not on_device:
            return func(*args, **kwargs | {"device": "cpu"}).to(_META)
        if not on_device:
            return func(*args, **kwargs)
        if name in ("tolist", "__format__"):
            return func(args[0].cpu(), *args[1:])
        if torch.is_autocast_enabled("cuda") and not {"out", "dtype", "out_dtype"} & kwargs.keys():
            if name in _IN_16_BITS:
                args = [self._cast(value, torch.get_autocast_dtype("cuda")) for value in args]
            elif name in _IN_FP32:
                args = [self._cast(value, torch.float32) for value in args]
        if func is F.dropout and kwargs["training"] and kwargs["p"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        return (_attention if name == "scaled_dot_product_attention" else func)(*args, **kwargs)

    def _cast(self, value: Any, dtype: torch.dtype) -> Any:
        if not (isinstance(value, Tensor) and value.is_floating_point()) or value.dtype in (dtype, torch.float64):
            return value
        if not (value.is_leaf and value.requires_grad and value.dtype == torch.float32 and torch.is_grad_enabled()):
            return value.to(dtype)
        if value not in self.casts:
            self.casts[value] = value.to(dtype)
        return self.casts[value]


@contextlib.contextmanager
def h100(ledger: Ledger) -> Iterator[None]:
    mode, backward = _AsCuda(), torch.autograd._engine_run_backward
    group = torch._C._group_tensors_by_device_and_dtype

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        with mode:  # A mode is off within a call that it has handled, and backward passes run Python too.
            return backward(*args, **kwargs)

    def by_device(*args: Any) -> dict[Any, Any]:
        return {(_CUDA if at == _META else at, dtype): lists for (at, dtype), lists in group(*args).items()}

    def event(*_: object, **__: object) -> types.SimpleNamespace:
        # The host is taken to be ahead of the device, so an event that it waits for has not happened yet.
        return types.SimpleNamespace(record=lambda *_: None, query=lambda: True, synchronize=ledger.wait)

    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "set_device": None,
        "get_device_name": _H100.name,
        "get_device_capability": (_H100.major, _H100.minor),
        "get_device_properties": _H100,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "set_rng_state": None,
    }
    cuda = {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()}
    cuda |= {"synchronize": lambda *_: ledger.wait(), "Event": event}
    stream = types.SimpleNamespace(is_capturing=lambda: False)
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.multiple(torch.accelerator, current_accelerator=lambda **_: _CUDA, current_stream=lambda: stream),
        mock.patch.multiple(torch.cuda.device, __enter__=lambda _: None, __exit__=lambda *_: False),
        mock.patch.object(torch, "clear_autocast_cache", mode.casts.clear),
        mock.patch.object(torch.autograd, "_engine_run_backward", run_backward),
        mock.patch.object(torch._C, "_group_tensors_by_device_and_dtype", by_device),
        # A recomputed layer is compared with the first, and within an operation a tensor still says that it is meta.
        mock.patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=Tensor.size),
        mode,
        ledger,
    ):
        yield
