"""Copying a checkpoint's tensors aside, so that they can be written while training changes the originals.

Every release of the Trainer, and DeepSpeed, ends in the same two functions, so those are where the copy is taken.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import io
import json
import os
import pickle
import re
from pathlib import Path
from typing import Callable, Iterator

import torch
from transformers import modeling_utils

_SAFETENSORS_TYPES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.bool: "BOOL",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8",
}  # fmt: skip
# For each version of cgroups: its line in /proc/self/cgroup, its folder, and its names of the limit and the use.
_CGROUPS = (
    (r"^0::/(.*)", "", "memory.max", "memory.current"),
    (r"^\d+:memory:/(.*)", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
)


class Buffers:
    """The copies of one save, in memory that the save before has used: new pages take ten times as long to fill."""

    def __init__(self, before: Buffers | None = None) -> None:
        """The files of `before` have to be written by now."""
        self._spare: dict[object, list[torch.Tensor]] = before._used if before else {}
        self._used: dict[object, list[torch.Tensor]] = {}
        self.bytes = 0

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        kind = tensor.dtype, tensor.shape, tensor.stride()
        spare = self._spare.get(kind)
        copied = spare.pop().copy_(tensor.detach()) if spare else tensor.detach().to("cpu", copy=True)
        self._used.setdefault(kind, []).append(copied)
        self.bytes += copied.numel() * copied.element_size()
        return copied

    def free_spare(self) -> None:
        self._spare = {}


@contextlib.contextmanager
def instead_of_writing(
    folder: Path, room: int, later: Callable[[Path, Callable[[], object]], None], buffers: Buffers | None = None
) -> Iterator[None]:
    """Hand `later` each file of tensors that is saved in the folder, as long as they fit into `room` bytes."""
    copies = buffers or Buffers()

    def deferring(now: Callable[..., object], then: Callable[..., object]) -> Callable[..., None]:
        def save(state: object, f: object, *arguments: object, **keywords: object) -> None:
            nonlocal room
            is_ours = isinstance(f, (str, os.PathLike)) and folder in Path(f).parents
            taken = _snapshot(state, room, copies) if is_ours and room > 0 else None
            if taken is None:
                now(state, f, *arguments, **keywords)
            else:
                room -= taken[1]
                later(Path(str(f)), functools.partial(then, taken[0], f, *arguments, **keywords))

        return save

    with contextlib.ExitStack() as stack:
        for module, name, then in ((torch, "save", torch.save), (modeling_utils, "safe_save_file", _write_safetensors)):
            if now := getattr(module, name, None):
                stack.callback(setattr, module, name, now)
                setattr(module, name, deferring(now, then))
        yield
    copies.free_spare()


def save_weights(weights: dict[str, torch.Tensor], file: Path) -> None:
    """Write a safetensors file as `save_pretrained` does, and so within `instead_of_writing` too."""
    modeling_utils.safe_save_file(weights, str(file), metadata={"format": "pt"})


def room(workers: int, on_cpu: bool) -> int:
    """The bytes that each of a host's workers may take: together, half of the memory that training leaves free."""
    if not os.path.exists("/proc/meminfo"):
        return 0
    free = min([_bytes_in("meminfo", "MemAvailable"), *_free_in_cgroups()]) // workers
    if on_cpu:
        # The next step needs its activations again.
        free -= _bytes_in("self/status", "VmHWM") - _bytes_in("self/status", "VmRSS")
    return free // 2


def _bytes_in(file: str, name: str) -> int:
    found = re.search(rf"^{name}:\s*(\d+) kB", Path("/proc", file).read_text(), re.MULTILINE)
    return 1024 * int(found[1]) if found else 0


def _free_in_cgroups(own: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> Iterator[int]:
    """What is left under the limits of a container or a Slurm job, which the host's figures do not show."""
    for line, top, limit, use in _CGROUPS if own.exists() else ():
        if found := re.search(line, own.read_text(), re.MULTILINE):
            for group in (Path(found[1]), *Path(found[1]).parents):
                folder = root / top / group
                with contextlib.suppress(OSError, ValueError):  # It has no limit, or lies outside the container.
                    stats = dict(each.split() for each in (folder / "memory.stat").read_text().splitlines())
                    cache = sum(int(stats.get(f"total_{n}", stats.get(n, 0))) for n in ("active_file", "inactive_file"))
                    yield int((folder / limit).read_text()) - int((folder / use).read_text()) + cache


def _snapshot(state: object, room: int, buffers: Buffers) -> tuple[object, int] | None:
    """A copy of the state in the host's memory, and its bytes. None if it is too large, or has no plain tensors."""
    tensors: list[torch.Tensor] = []

    class Finder(pickle.Pickler):
        def persistent_id(self, each: object) -> int | None:
            if not isinstance(each, torch.Tensor):
                return None
            tensors.append(each)
            return len(tensors)

    Finder(io.BytesIO()).dump(state)
    if not (tensors and all(map(_is_plain, tensors))):
        return None
    # Tied weights are two tensors with one memory, and stay so in the file.
    places = [(each.device, each.data_ptr(), each.dtype, each.shape, each.stride()) for each in tensors]
    distinct = dict(zip(places, tensors))
    size = sum(each.numel() * each.element_size() for each in distinct.values())
    if size > room:
        return None
    try:
        copies = {place: buffers.copy(each) for place, each in distinct.items()}
    except RuntimeError:  # The allocator has refused, as under `ulimit -v`. Any other fault shows again in the write.
        return None
    return copy.deepcopy(state, {id(each): copies[place] for each, place in zip(tensors, places)}), size


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_dense and tensor.dtype in _SAFETENSORS_TYPES and tensor.device.type in ("cpu", "cuda")


def _write_safetensors(weights: dict[str, torch.Tensor], file: str, metadata: dict[str, str] | None = None) -> None:
    """The library's own writer, before 0.8, copies all weights again and holds the GIL, which would stop training."""
    # With the widest types first, each tensor is aligned.
    names = sorted(weights, key=lambda name: (-weights[name].element_size(), name))
    header: dict[str, object] = {"__metadata__": metadata or {}}
    end = 0
    for name in names:
        weight = weights[name]
        start, end = end, end + weight.numel() * weight.element_size()
        header[name] = {"dtype": _SAFETENSORS_TYPES[weight.dtype], "shape": weight.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with open(file, "wb") as opened:
        opened.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            if weights[name].numel():
                opened.write(weights[name].reshape(-1).view(torch.uint8).numpy())
