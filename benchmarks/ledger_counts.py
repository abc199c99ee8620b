"""Counts what each operation on meta tensors would cost a GPU, and prices that by an H100's roofline."""

from __future__ import annotations

import math
import sys
import weakref
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
# What an H100 sustains: FLOPs a second in 16 bits and in fp32, bytes a second, and seconds between two kernels.
HALF_FLOPS, FLOAT_FLOPS, BANDWIDTH, LAUNCH = 650e12, 50e12, 2.8e12, 3e-6
# A launch over lists of tensors takes 320 blocks of 65,536 numbers, and this many tensors from each of 1 to 4 lists.
_NUMBERS_A_LAUNCH, _TENSORS_A_LAUNCH = 320 << 16, (110, 64, 48, 36)
# The caching allocator rounds each request up to this.
_GRAIN = 512
_PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_", "mv", "addmv", "addmv_"}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FILLS = {"copy_", "fill_", "zero_", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_GATHERS = {"embedding", "index", "index_select", "gather", "nll_loss_forward"}
_SCATTERS = {"index_put_", "_index_put_impl_", "index_add_", "index_copy_", "scatter_", "scatter_add_"}
# The host has to learn the size of their results.
_SIZED_BY_VALUES = {"nonzero", "masked_select", "_unique2", "unique_consecutive", "bincount", "repeat_interleave"}


@dataclass
class Entry:
    kernels: int = 0
    flops: float = 0
    moved: float = 0
    seconds: float = 0


@dataclass
class Page:
    """The costs since the page was turned, by operation, and the lines of code at which the host waited."""

    entries: dict[str, Entry] = field(default_factory=lambda: defaultdict(Entry))
    waits: Counter[str] = field(default_factory=Counter)
    peak: int = 0


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [tensor for part in value for tensor in tensors_in(part)] if isinstance(value, (list, tuple)) else []


def size(*values: Any) -> int:
    """In bytes. What is broadcast is read once."""
    return sum(
        tensor.element_size() * math.prod(n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
        for tensor in tensors_in(values)
    )


def _mapped(change: Any, value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return tuple(_mapped(change, part) for part in value)
    return change(value)


def _outline(value: Any) -> Any:
    return (value.shape, value.stride(), value.dtype, value.is_meta) if isinstance(value, Tensor) else repr(value)


class Ledger(TorchDispatchMode):
    """Meta tensors stand for the GPU's. Those computed from the host's numbers alone keep their values on the side,
    so that code which branches on a mask or a length goes the way that it would go on a GPU.
    """

    def __init__(self) -> None:
        super().__init__()
        self.page, self.live = Page(), 0
        self._values: dict[int, torch.UntypedStorage | None] = {}
        self._results: dict[Any, Any] = {}

    def turn_page(self) -> Page:
        page, self.page = self.page, Page(peak=self.live)
        return page

    def charge(self, name: str, moved: float, flops: float = 0, kernels: int = 1, rate: float = HALF_FLOPS) -> None:
        entry = self.page.entries[name]
        entry.kernels += kernels
        entry.flops += flops
        entry.moved += moved
        entry.seconds += max(flops / rate, moved / BANDWIDTH) + kernels * LAUNCH

    def wait(self) -> None:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch", "benchmarks.ledger")):
            frame = frame.f_back
        self.page.waits[f"{'/'.join(Path(frame.f_code.co_filename).parts[-2:])}:{frame.f_lineno}"] += 1

    def value_of(self, tensor: Any) -> Any:
        """The tensor on the host, or None if its numbers are not known."""
        if not (isinstance(tensor, Tensor) and tensor.is_meta):
            return torch.device("cpu") if isinstance(tensor, torch.device) else tensor
        storage = self._values.get(id(tensor.untyped_storage()))
        if storage is None:
            return None
        return torch.empty(0, dtype=tensor.dtype).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._run(func, args, kwargs or {})

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, inputs, target = (
            func.overloadpacket.__name__,
            tensors_in((args, [*kwargs.values()])),
            kwargs.get("device"),
        )
        on_device = any(tensor.is_meta for tensor in inputs) or (target and target.type == "meta")
        if not on_device or func.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if name in ("_local_scalar_dense", "equal", "allclose"):
            self.wait()
            return func(*_mapped(self._read, args), **kwargs)
        if name in ("_to_copy", "copy_"):
            source, ends_on_device = args[name == "copy_"], (target or args[0].device).type == "meta"
            if source.is_meta != ends_on_device and not (kwargs.get("non_blocking") or args[2:] == (True,)):
                self.wait()
            if not ends_on_device:
                return func(*_mapped(self._read, args), **kwargs)
        if name in ("index", "index_put", "index_put_", "_index_put_impl_"):
            args = (args[0], self._positions(args[1]), *args[2:])
        is_sized = name in _SIZED_BY_VALUES and kwargs.get("output_size") is None
        if is_sized or name == "masked_scatter_backward":
            self.wait()
        written = self._written(func, args, kwargs)
        if is_sized:
            on_host = func(*_mapped(self._read, args), **kwargs)
            result = _mapped(lambda part: torch.empty_like(part, device="meta"), on_host)
        elif func._schema.is_mutable:
            result = written[0] if func._schema.returns else None
        else:
            result = self._result(func, args, kwargs)
        outputs = written or tensors_in(result)
        # Autograd adds two gradients in place, except under a dispatch mode.
        in_place = name == "add" and torch._C._current_autograd_node() is not None and not torch.is_grad_enabled()
        for tensor in outputs:
            self._allocate(tensor, counts=not in_place)
        if name not in _ALLOCATIONS:
            self._follow_values(func, args, kwargs, inputs, outputs)
            self._price(name, args, inputs, outputs, kwargs.get("out"), kwargs.get("grad_scale"))
        return result

    def _read(self, tensor: Any) -> Any:
        """Numbers that depend on weights read as 1."""
        value = self.value_of(tensor)
        return torch.ones(tensor.shape, dtype=tensor.dtype) if value is None and tensor is not None else value

    def _positions(self, indices: list[Tensor | None]) -> list[Tensor | None]:
        """As torch does, a mask is turned into positions, and those on the host are copied to the device."""
        positions: list[Tensor | None] = []
        for index in indices:
            is_mask = index is not None and index.dtype == torch.bool
            parts = self._run(aten.nonzero.default, (index,), {}).unbind(1) if is_mask else [index]
            if index is not None and not index.is_meta:
                parts = [self._run(aten._to_copy.default, (part,), {"device": torch.device("meta")}) for part in parts]
            positions += parts
        return positions

    def _written(self, func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        names = [each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write]
        return tensors_in([given.get(name) for name in names])

    def _result(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Layers repeat each other, and torch works out most shapes slowly, in Python."""
        key = func, _mapped(_outline, (args, [*kwargs.items()]))
        if key not in self._results:
            result = func(*args, **kwargs)
            self._results[key] = result
        return _mapped(self._fresh, self._results[key])

    @staticmethod
    def _fresh(like: Any) -> Any:
        if not isinstance(like, Tensor):
            return like
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)

    def _allocate(self, tensor: Tensor, counts: bool) -> None:
        storage = tensor.untyped_storage()
        if tensor.is_meta and id(storage) not in self._values:
            taken = math.ceil(storage.nbytes() / _GRAIN) * _GRAIN
            self._values[id(storage)] = None
            weakref.finalize(storage, self._free, id(storage), taken)
            self.live += taken
        if counts:
            self.page.peak = max(self.page.peak, self.live)

    def _free(self, key: int, taken: int) -> None:
        del self._values[key]
        self.live -= taken

    def _follow_values(self, func: Any, args: Any, kwargs: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        outputs = [tensor for tensor in outputs if tensor.is_meta]
        small = all(tensor.numel() <= (16 if tensor.is_floating_point() else 1 << 26) for tensor in outputs)
        unknown = (tensor.is_meta and self._values.get(id(tensor.untyped_storage())) is None for tensor in inputs)
        if not small or any(unknown):
            self._values.update({id(tensor.untyped_storage()): None for tensor in outputs})
            return
        result = func(*_mapped(self.value_of, args), **{key: self.value_of(value) for key, value in kwargs.items()})
        if not func._schema.is_mutable:
            for tensor, value in zip(outputs, tensors_in(result), strict=True):
                self._values[id(tensor.untyped_storage())] = torch.UntypedStorage(tensor.untyped_storage().nbytes())
                self.value_of(tensor).copy_(value)

    def _price(
        self, name: str, args: Any, inputs: list[Tensor], outputs: list[Tensor], out: Any, grad_scale: Any
    ) -> None:
        read = size(inputs) - size(out)
        moved = read + size(outputs)
        if name in _PRODUCTS:
            left, right = tensors_in(args)[-2:]
            flops = 2 * left.numel() * (right.shape[-1] if right.dim() > 1 else 1)
            self.charge("products", moved, flops, rate=HALF_FLOPS if left.element_size() == 2 else FLOAT_FLOPS)
        elif name.startswith("_scaled_dot_product"):
            is_backward = name.endswith("backward")
            query, key = args[is_backward : is_backward + 2]
            flops = 4 * query.numel() * key.shape[-2] / (2 if "flash" in name else 1) * (2.5 if is_backward else 1)
            self.charge("attention", moved, flops, kernels=3 if is_backward else 1)
        elif name.startswith(("_foreach", "_fused_adam", "_amp_foreach")):
            lists = [each for each in args if isinstance(each, list) and tensors_in(each)][:4]
            numbers = sum(tensor.numel() for tensor in lists[0])
            kernels = max(numbers / _NUMBERS_A_LAUNCH, len(lists[0]) / _TENSORS_A_LAUNCH[len(lists) - 1])
            # Adam writes the gradients back only when it has scaled them.
            unwritten = size(args[1]) if name.startswith("_fused_adam") and grad_scale is None else 0
            self.charge(name, moved - unwritten * (name[-1] == "_"), kernels=math.ceil(kernels))
        elif name in _FILLS:
            self.charge(name, moved - size(args[0]))
        elif name in _GATHERS:
            self.charge(name, moved - size(args[0]) + size(outputs))
        elif name in _SCATTERS:
            self.charge(name, read - size(args[0]) + 2 * size(inputs[-1]))
        else:
            self.charge("casts" if name == "_to_copy" else name, moved)
