"""Regular checkpoints on spot instances, and the one to resume from."""

from __future__ import annotations

import math
from pathlib import Path

from transformers import TrainingArguments

from sm_launch.entry_points.hf import hardware

DEFAULTS = {"save_strategy": "steps", "save_total_limit": 3}


def save_steps(total_steps: int) -> int:
    return min(math.ceil(total_steps / 10), 500)


def resume_point(args: TrainingArguments, spot: bool, total_steps: int) -> str | None:
    """The job's own newest checkpoint on spot or when asked for with `true`; otherwise the one that the user named."""
    named = args.resume_from_checkpoint or "false"
    newest = _newest_checkpoint(args, total_steps) if spot or named.lower() == "true" else None
    return newest or (None if named.lower() in ("true", "false") else named)


def _newest_checkpoint(args: TrainingArguments, total_steps: int) -> str | None:
    """The newest checkpoint that every host has reached."""
    folder = Path(args.output_dir)
    # The state file is written after the weights and the optimizer.
    names = (state.parent.name.partition("-")[2] for state in folder.glob("checkpoint-*/trainer_state.json"))
    # Resumed at its last step, the Trainer would take one step too many.
    steps = [int(name) for name in names if name.isdigit() and int(name) < total_steps]
    newest = [0] * args.world_size
    newest[args.process_index] = max(steps, default=0)
    step = int(min(hardware.add_up(newest, args)))
    return str(folder / f"checkpoint-{step}") if step else None
