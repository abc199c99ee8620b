"""The entry point for PyTorch DDP: starts ``torch.distributed.launch`` on this host, one worker a GPU.

Run, it trains. Imported, as an endpoint does, it offers the handlers of ``inference.py`` and starts nothing.
It has to find the rest of sm-launch before it can import any, which is why both launchers carry the same few lines.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))
_OURS = {"launch.py", "manifest.py", "supervisor.py"}
_HANDLERS = {"model_fn", "input_fn", "predict_fn", "output_fn", "transform_fn", "pre_model_fn", "model_warmup_fn"}


def _load(module: str) -> ModuleType:
    """A module of ours, from a bundle, a folder ``entry_points`` beside this file, or this file's own folder."""
    places = [os.path.join(_HERE, name) for name in ("_sm_launch/sm_launch/entry_points", "entry_points", "")]
    places = [place for place in places if os.path.isdir(place) and _OURS.issubset(os.listdir(place))]
    if not places:
        if importlib.util.find_spec("sm_launch"):
            return importlib.import_module(f"sm_launch.entry_points.{module}")
        raise SystemExit(f"{__file__} needs sm-launch's entry_points folder beside it. Add it to dependencies=[...].")
    package = sys.modules.setdefault("_sm_launch_entry_points", ModuleType("_sm_launch_entry_points"))
    package.__path__ = places[:1]
    return importlib.import_module(f"{package.__name__}.{module}")


def __getattr__(name: str) -> object:
    if name not in _HANDLERS:
        raise AttributeError(name)
    if __package__ or not os.path.isfile(os.path.join(_HERE, "inference.py")):
        return getattr(_load("inference"), name)
    if _HERE not in sys.path:
        sys.path.insert(0, _HERE)
    try:
        handlers = importlib.import_module("inference")
    except AttributeError as error:
        # A toolkit would take it to mean that there is no such handler, and use its own.
        raise ImportError(f"inference.py cannot be imported: {error}") from error
    return getattr(handlers, name)


if __name__ == "__main__":
    sys.exit(_load("launch").main("ddp", os.path.abspath(__file__)))
