"""What a head learns of a whole example: one class, a set of labels, or a number."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

# These are Transformers' names, which go into the model's configuration.
ONE_LABEL, SEVERAL_LABELS, REGRESSION = "single_label_classification", "multi_label_classification", "regression"


class Objective(NamedTuple):
    problem_type: str = ONE_LABEL
    # The number of the head's outputs.
    width: int = 0
    # A number is learnt as (number - mean) / spread. The saved head gives the number itself.
    mean: float = 0.0
    spread: float = 1.0

    @classmethod
    def of_numbers(cls, numbers: np.ndarray, has_bias: bool) -> Objective:
        """A new head gives numbers near 0, and would not reach prices or years. Others are learnt as they are."""
        if np.abs(numbers).max() <= 10 and not 0 < numbers.std() < 0.1:
            return cls(REGRESSION, 1)
        mean = float(numbers.mean()) if has_bias else 0.0
        return cls(REGRESSION, 1, mean, float(np.sqrt(np.mean((numbers - mean) ** 2))) or 1.0)

    @property
    def has_targets(self) -> bool:
        """Whether each output has a target of its own, rather than the example one class."""
        return self.problem_type != ONE_LABEL

    @property
    def is_scaled(self) -> bool:
        return (self.mean, self.spread) != (0, 1)

    def restored(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.astype(np.float64) * self.spread + self.mean
