"""The default handlers of an endpoint, for a Transformers model or a TorchScript ``model.pt``."""

from typing import TYPE_CHECKING

# An endpoint imports this file as a module of its own, beside the folder.
if TYPE_CHECKING or __package__:
    from .default_handlers.loading import model_fn, predict_fn
    from .default_handlers.payloads import input_fn, output_fn
else:
    from default_handlers.loading import model_fn, predict_fn
    from default_handlers.payloads import input_fn, output_fn

__all__ = ["input_fn", "model_fn", "output_fn", "predict_fn"]
