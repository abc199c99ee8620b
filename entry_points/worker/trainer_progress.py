"""A user's Trainer prints the built-in trainer's lines, from which `status`, SageMaker and the report read."""

from __future__ import annotations

import contextlib
import json
import numbers
import time
from typing import Any, Callable

from ..shared import folders
from ..shared.saved_releases import read_config
from ..shared.wording import ProgressLines, metric_line, printable

_LOG_SECONDS, _QUIET_SECONDS = 1.0, 15.0


class Callback:
    """Stands in for TrainerCallback, which cannot be imported before the script has chosen to."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda *_, **__: None


class Progress(Callback):
    _printed = 0.0

    def on_train_begin(self, args: object, state: Any, control: object, **_: object) -> None:
        self._lines, self._printed = ProgressLines(), time.monotonic()
        say(state, f"training starts at step {state.global_step}")

    def on_step_end(self, args: object, state: Any, control: Any, **_: object) -> None:
        is_due = time.monotonic() - self._printed > _QUIET_SECONDS or state.global_step >= state.max_steps
        if is_due and not control.should_log:
            self._progress(state, None)

    def on_log(self, args: object, state: Any, control: object, logs: dict[str, Any], **_: object) -> None:
        if "loss" in logs and (time.monotonic() - self._printed > _LOG_SECONDS or state.global_step >= state.max_steps):
            self._progress(state, logs["loss"])

    def on_evaluate(self, args: object, state: Any, control: object, metrics: dict[str, Any], **_: object) -> None:
        if not state.is_hyper_param_search:
            say_metrics(state, metrics)

    def _progress(self, state: Any, loss: float | None) -> None:
        self._printed = time.monotonic()
        say(state, self._lines.line(state.global_step, max(state.max_steps, state.global_step, 1), loss))


def say_metrics(state: Any, metrics: dict[str, Any]) -> None:
    """Print them, and keep the newest of each in metrics.json, unless the script has written its own."""
    found = {}
    for name, value in metrics.items():
        if isinstance(value, numbers.Real) and name != "epoch":
            found[name] = value if isinstance(value, int) else float(value)
            say(state, metric_line(name, found[name]))
    output, data = folders.output(), folders.output_data()
    if output and data and state.is_world_process_zero:
        # A shell script may start one process after another, so a copy tells whether the file is ours.
        file, copy = data / "metrics.json", output / ".sm-launch-metrics"
        with contextlib.suppress(OSError, ValueError):
            if not file.exists() or file.read_text() == copy.read_text():
                file.write_text(json.dumps({**read_config(file), **found}))
                copy.write_text(file.read_text())


def say(state: Any, line: str) -> None:
    if state.is_world_process_zero:
        print(printable(line), flush=True)
