"""What a user's script gets from us when it trains with Transformers' Trainer, or a subclass of it."""

from __future__ import annotations

import functools
import os
from types import ModuleType
from typing import Any, Callable

# The job key `auto_checkpoints`: 0 for off, or the timer's seconds.
VARIABLE = "SM_LAUNCH_AUTO_CHECKPOINTS"


def changes() -> dict[str, Callable[[ModuleType], None]]:
    """What to do to each module, by its name."""
    is_on = os.environ.get("SM_LAUNCH_CHECKPOINT_DIR") and os.environ.get(VARIABLE) != "0"
    return {"transformers.trainer": _extend} if is_on else {}


def _extend(module: Any) -> None:
    from .trainer_progress import Progress, say
    from .trainer_run import Run, obstacle

    train = module.Trainer.train

    @functools.wraps(train)
    def surviving(trainer: Any, resume_from_checkpoint: object = None, *rest: object, **keywords: object) -> object:
        # A bar that redraws itself would run into every other line of a log.
        if trainer.pop_callback(module.ProgressCallback):
            trainer.add_callback(module.PrinterCallback)
        if reason := obstacle(module, trainer):
            say(trainer.state, f"sm-launch: added no checkpoints to {type(trainer).__name__}: {reason}.")
            return train(trainer, resume_from_checkpoint, *rest, **keywords)
        run = Run(module, trainer, resume_from_checkpoint, float(os.environ.get(VARIABLE) or 0))
        return run.train(lambda checkpoint: train(trainer, checkpoint, *rest, **keywords))

    module.Trainer.train = surviving
    module.DEFAULT_CALLBACKS.append(Progress)
