"""Mending faults of Accelerate and PEFT, by which a script that resumes under FSDP would silently lose its state."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import os
import sys
from types import ModuleType
from typing import Any, Callable


def changes() -> dict[str, Callable[[ModuleType], None]]:
    """What to do to each module, by its name."""
    return {"accelerate.utils.fsdp_utils": _resume_whole}


def _resume_whole(module: Any) -> None:
    """Accelerate's own faults came with FSDP 2, as these options did."""
    if hasattr(module, "_prepare_sd_options"):
        module.load_fsdp_optimizer = _loading_moments(module.load_fsdp_optimizer)
        module._get_model_state_dict = _gathering_adapters(module._get_model_state_dict, ignore_frozen_params=True)
        module._set_model_state_dict = _gathering_adapters(module._set_model_state_dict, strict=False)
    if hasattr(module, "_set_model_state_dict"):
        module._set_model_state_dict = _finding_adapters(module._set_model_state_dict)


def _loading_moments(load: Callable[..., None]) -> Callable[..., None]:
    """From shards, Accelerate loads only the state that the optimizer has already, and a new one has none."""

    @functools.wraps(load)
    def with_moments(*arguments: object, **keywords: object) -> None:
        given = inspect.signature(load).bind(*arguments, **keywords).arguments
        optimizer, model = given["optimizer"], given["model"]
        shards = os.path.join(given["input_dir"], f"optimizer_{given.get('optimizer_index', 0)}")
        if not os.path.isdir(shards):
            load(*arguments, **keywords)
            return
        files = importlib.import_module("torch.distributed.checkpoint")
        states = importlib.import_module("torch.distributed.checkpoint.state_dict")
        while type(optimizer).__name__ == "AcceleratedOptimizer":
            optimizer = optimizer.optimizer
        state = {"optimizer": states.get_optimizer_state_dict(model, optimizer)}
        # A weight that has never had a gradient has no state to load.
        files.load(state, checkpoint_id=shards, planner=files.DefaultLoadPlanner(allow_partial_load=True))
        states.set_optimizer_state_dict(model, optimizer, state["optimizer"])

    return with_moments


def _gathering_adapters(move: Callable[..., object], **options: bool) -> Callable[..., object]:
    """Under FSDP 2, a full state dict of adapters holds only rank 0's shards."""

    @functools.wraps(move)
    def whole(model: object, *state: object, adapter_only: bool = False, sd_options: Any = None) -> object:
        if adapter_only and hasattr(model, "peft_config") and sd_options and sd_options.full_state_dict:
            adapter_only, sd_options = False, dataclasses.replace(sd_options, **options)
        return move(model, *state, adapter_only=adapter_only, sd_options=sd_options)

    return whole


def _finding_adapters(load: Callable[..., object]) -> Callable[..., object]:
    """PEFT 0.22 loads only names that it finds in the model. FSDP 1 prefixes them, or shows them to rank 0 alone."""

    @functools.wraps(load)
    def with_plain_names(model: Any, *arguments: object, **keywords: object) -> object:
        if not (hasattr(model, "peft_config") and hasattr(model, "_fsdp_wrapped_module")):
            return load(model, *arguments, **keywords)

        def names() -> dict[str, None]:
            found = [list(type(model).state_dict(model))]
            sys.modules["torch.distributed"].broadcast_object_list(found)
            return dict.fromkeys(found[0])

        model.named_parameters, model.state_dict = model.module.named_parameters, names
        try:
            return load(model, *arguments, **keywords)
        finally:
            del model.named_parameters, model.state_dict

    return with_plain_names
