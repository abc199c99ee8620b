"""Mending two faults of Transformers 5.3, the release in AWS's image, which would silently change a job's model."""

from __future__ import annotations

import functools
import sys
from types import ModuleType
from typing import Any, Callable

_OLD_NAMES = {"LayerNorm.gamma", "LayerNorm.beta"}


def changes() -> dict[str, Callable[[ModuleType], None]]:
    """What to do to each module, by its name."""
    return {"transformers.modeling_utils": _keep_weights_names, "transformers.trainer": _divide_loss_once}


def _keep_weights_names(module: Any) -> None:
    """LayerNorm's weights are saved as gamma and beta, which the Trainer passes over when it loads a checkpoint."""
    revert = getattr(module, "revert_weight_conversion", None)
    if revert is None:
        return

    @functools.wraps(revert)
    def without_old_names(model: Any, *arguments: object, **keywords: object) -> object:
        if conversions := getattr(model, "_weight_conversions", None):
            model._weight_conversions = [each for each in conversions if _OLD_NAMES.isdisjoint(each.source_patterns)]
        return revert(model, *arguments, **keywords)

    module.revert_weight_conversion = without_old_names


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
