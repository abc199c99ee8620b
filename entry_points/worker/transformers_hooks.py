"""Mending faults of Transformers, which would silently change a job's model or give its secrets away."""

from __future__ import annotations

import copy
import functools
import os
import sys
from types import ModuleType
from typing import Any, Callable

from ..shared.secret_values import is_secret, secret_values

_OLD_NAMES = {"LayerNorm.gamma", "LayerNorm.beta"}


def changes() -> dict[str, Callable[[ModuleType], None]]:
    """What to do to each module, by its name."""
    return {"transformers.modeling_utils": _keep_weights_names, "transformers.trainer": _mend_trainer}


def _keep_weights_names(module: Any) -> None:
    """5.3 saves LayerNorm's weights as gamma and beta, which its Trainer passes over when it loads a checkpoint."""
    revert = getattr(module, "revert_weight_conversion", None)
    if revert is None:
        return

    @functools.wraps(revert)
    def without_old_names(model: Any, *arguments: object, **keywords: object) -> object:
        if conversions := getattr(model, "_weight_conversions", None):
            model._weight_conversions = [each for each in conversions if _OLD_NAMES.isdisjoint(each.source_patterns)]
        return revert(model, *arguments, **keywords)

    module.revert_weight_conversion = without_old_names


def _mend_trainer(module: ModuleType) -> None:
    _divide_loss_once(module)
    _save_no_secrets(module)


def _divide_loss_once(module: ModuleType) -> None:
    """The Trainer divides the loss by the accumulation steps, and has Accelerate divide it again."""
    if not getattr(sys.modules["transformers"], "__version__", "").startswith("5.3."):
        return
    create = module.Trainer.create_accelerator_and_postprocess

    @functools.wraps(create)
    def without_accumulation(trainer: Any) -> None:
        create(trainer)
        trainer.accelerator.gradient_accumulation_steps = 1

    module.Trainer.create_accelerator_and_postprocess = without_accumulation


def _save_no_secrets(module: ModuleType) -> None:
    """The Trainer pickles its arguments, with `hub_token`, into each checkpoint and into what it pushes to the hub."""
    save = module.torch.save

    @functools.wraps(save)
    def without_secrets(obj: object, *arguments: object, **keywords: object) -> object:
        if isinstance(obj, module.TrainingArguments):
            obj = copy.copy(obj)
            vars(obj).update(_public(vars(obj), secret_values(os.environ)))
        return save(obj, *arguments, **keywords)

    module.torch.save = without_secrets


def _public(settings: dict[str, object], secrets: set[str]) -> dict[str, object]:
    """A secret becomes None, so that whoever loads these arguments falls back on their own login."""
    public = copy.copy(settings)
    for name, value in settings.items():
        if isinstance(value, dict):
            public[name] = _public(value, secrets)
        elif isinstance(value, str) and (value in secrets or is_secret(str(name), value)):
            public[name] = None
    return public
