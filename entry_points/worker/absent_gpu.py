"""For `sm-launch rehearse`: a script that asks for CUDA and NCCL, which its job will have, gets the CPU and gloo."""

from __future__ import annotations

import functools
from typing import Any, Callable

_OF_A_GPU = ("device_id", "device_ids", "output_device")


def stand_in(on_use: Callable[[str], None], torch: Any) -> None:
    def here(value: object, is_device: bool) -> object:
        is_named = isinstance(value, (str, torch.device)) and str(value).partition(":")[0] in ("cuda", "nccl")
        if not (is_named or (is_device and type(value) is int)):
            return value
        on_use("The CPU and gloo stand in where the script asks for CUDA and NCCL.")
        return "gloo" if value == "nccl" else "cpu"

    def call(function: Any, *arguments: object, **keywords: object) -> object:
        kept = {name: here(value, name == "device") for name, value in keywords.items() if name not in _OF_A_GPU}
        return function(*(here(each, function.__name__ in ("to", "_parse_to")) for each in arguments), **kept)

    class OnTheCpu(getattr(torch.overrides, "TorchFunctionMode", object)):  # type: ignore[misc]
        def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
            # A device keeps its name, so that the script's own tests of it come out as they would in the job.
            return (
                function(*args, **kwargs or {}) if function is torch.device else call(function, *args, **kwargs or {})
            )

    if torch.cuda.device_count() or not hasattr(OnTheCpu, "__enter__"):
        return
    OnTheCpu().__enter__()
    torch.Tensor.cuda = lambda tensor, *arguments, **keywords: tensor.to("cuda")
    # Dynamo tells these two apart by identity.
    torch.cuda.set_device, torch.cuda.synchronize = lambda device: None, lambda device=None: None
    torch.cuda.get_device_capability = lambda device=None: (8, 0)
    group, ddp = torch.distributed, torch.nn.parallel.DistributedDataParallel
    for owner, name in ((group, "init_process_group"), (group, "barrier"), (ddp, "__init__"), (torch, "load")):
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(lambda *a, _original=original, **k: call(_original, *a, **k)))
