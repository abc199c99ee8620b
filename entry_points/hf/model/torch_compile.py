"""torch.compile, with shapes that are symbolic from the start, so that a new batch size is no new compilation."""

from __future__ import annotations

import os
import shutil
from typing import Any, Callable

import torch

from sm_launch.entry_points.hf.options.parsing import Options
from sm_launch.entry_points.hf.trainer_log import Report
from sm_launch.entry_points.hf.usage_error import UsageError


def compiler(options: Options, device: torch.device, static_shapes: bool, report: Report) -> Callable[[Any], Any]:
    """What to wrap a function in: the identity unless the job asks to compile."""
    backend, mode = options.torch_compile_backend, options.torch_compile_mode
    if not (options.torch_compile or backend or mode):
        return lambda function: function
    if not hasattr(torch, "compile") or device.type == "xla":
        report.say("torch.compile is off: it needs torch 2, and no XLA.")
        return lambda function: function
    backend = backend or "inductor"
    if device.type == "cpu" and backend == "inductor" and not shutil.which(os.environ.get("CXX", "g++")):
        report.say("torch.compile is off: on a CPU it needs g++, or CXX naming another C++ compiler.")
        return lambda function: function
    if mode in ("reduce-overhead", "max-autotune") and not static_shapes:
        report.say(f"torch.compile leaves out the CUDA graphs of {mode}: each new shape would record another.")
        mode = "max-autotune-no-cudagraphs" if mode == "max-autotune" else None

    def wrap(function: Any) -> Any:
        try:
            return torch.compile(function, backend=backend, mode=mode, dynamic=not static_shapes)
        except RuntimeError as error:
            cause = str(error).splitlines()[0].rstrip(".")
            raise UsageError(f"torch.compile cannot start: {cause}. Correct that, or leave out --compile.") from error

    return wrap
