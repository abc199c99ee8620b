"""A job as it was typed."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sm_launch.config.layers import combine, split_pair
from sm_launch.spec import JobSpec


@dataclass(frozen=True)
class Given:
    file: Path | None
    presets: tuple[str, ...]
    # The texts of --set.
    settings: tuple[str, ...]
    # Job keys. None is a flag that was not given.
    flags: dict[str, Any]

    @classmethod
    def from_flags(cls, typed: dict[str, Any]) -> Given:
        flags = dict(typed)
        repeated = ("preset", "settings", "data", "inputs", "hp", "env", "secret", "skip_check")
        presets, settings, data, inputs, hp, env, secrets, skipped = (flags.pop(key) or [] for key in repeated)
        channels = [t if re.match(r"[^/=]+=", t) and not os.path.exists(t) else f"train={t}" for t in data]
        collections = {
            "data": dict(split_pair(text, "--data", "CHANNEL=PATH") for text in channels),
            "inputs": dict(split_pair(text, "--input", "OPTION=PATH") for text in inputs),
            "hyperparameters": dict(split_pair(text, "--hp", "KEY=VALUE") for text in hp),
            "environment": dict(split_pair(text, "--env", "KEY=VALUE") for text in env),
            "secrets": dict(split_pair(text, "--secret", "KEY=SECRET_ID") for text in secrets),
            "skip_checks": skipped,
        }
        file = flags.pop("file")
        return cls(file, tuple(presets), tuple(settings), flags | {k: v for k, v in collections.items() if v})

    def with_row(self, row: Mapping[str, Any]) -> Given:
        """The job with a sweep's values, by dotted job key, in place of its own flags."""
        presets, settings, flags = list(self.presets), list(self.settings), dict(self.flags)
        for key, value in row.items():
            head, _, name = key.partition(".")
            if key == "preset":
                presets += map(str, value) if isinstance(value, list) else [value] * bool(value)
            elif name:
                flags[head] = {**(flags.get(head) or {}), name: value}
            else:
                flags[key] = value
                settings += [f"{key}=null"] * (value is None)
        return Given(self.file, tuple(presets), tuple(settings), flags)

    def spec(self) -> JobSpec:
        return combine(self.file, self.flags, self.settings, self.presets)
