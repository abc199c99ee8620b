"""TensorBoard's event files, the same on every release, with the evaluations before and after training too."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any, Mapping

from transformers import TrainerCallback

from sm_launch.entry_points.hf.trainer_log import Report


class Board(TrainerCallback):
    """Writes nothing where `folder` is None."""

    def __init__(self, folder: Path | None, report: Report) -> None:
        self._writer: Any = _writer(folder) if folder else None
        if folder and not self._writer:
            report.say("No TensorBoard logs: neither tensorboard nor tensorboardX is installed.")

    def write(self, values: Mapping[str, Any], step: int) -> None:
        for name, value in values.items() if self._writer else ():
            if isinstance(value, (int, float)):
                tag = name.replace("_", "/", 1) if name.startswith("eval_") else f"train/{name}"
                self._writer.add_scalar(tag, value, step)

    def on_log(self, args: Any, state: Any, control: Any, logs: Mapping[str, Any], **_: Any) -> None:
        self.write(logs, state.global_step)

    def close(self) -> None:
        if self._writer:
            self._writer.close()


def _writer(folder: Path) -> Any:
    for module in ("torch.utils.tensorboard", "tensorboardX"):
        try:
            summary_writer = importlib.import_module(module).SummaryWriter
        except (ImportError, AttributeError, TypeError):  # the last two: built for another setuptools or protobuf
            continue
        return summary_writer(str(folder), flush_secs=10)
    return None
