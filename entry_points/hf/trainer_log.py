"""What the trainer prints. The command line and SageMaker read the metrics from these lines."""

from __future__ import annotations

import warnings
from typing import Dict

import huggingface_hub.utils
import transformers

from sm_launch.entry_points.shared.wording import metric_line, printable

Metrics = Dict[str, float]


def silence_libraries() -> None:
    transformers.logging.set_verbosity_error()
    transformers.utils.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    huggingface_hub.utils.logging.set_verbosity_error()
    huggingface_hub.utils.disable_progress_bars()


class Report:
    """Prints on rank 0 and is silent elsewhere."""

    def __init__(self, speaks: bool) -> None:
        self.speaks = speaks

    def say(self, *lines: str) -> None:
        if self.speaks:
            for line in lines:
                print(printable(line), flush=True)

    def metric(self, name: str, value: float) -> None:
        self.say(metric_line(name, value))
