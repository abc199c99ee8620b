"""The two ways to run the trainer: a whole training that leaves the model to keep, and a short throughput run."""

from __future__ import annotations

import math
import time
from pathlib import Path
from typing import Callable

import torch
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from sm_launch.entry_points.hf import devices
from sm_launch.entry_points.hf.callbacks.best_model import BestModel
from sm_launch.entry_points.hf.callbacks.non_finite import Diverged, DivergenceGuard
from sm_launch.entry_points.hf.callbacks.time_to_target import TimeToTarget
from sm_launch.entry_points.hf.loop.checkpointing import Stopped, TrainerCheckpoints
from sm_launch.entry_points.hf.loop.trainer import BuiltinTrainer
from sm_launch.entry_points.hf.trainer_log import Metrics
from sm_launch.entry_points.hf.usage_error import UsageError

_ADVICE = "Lower --learning_rate, or add --warmup_steps."


def fit(
    trainer: BuiltinTrainer,
    checkpoints: TrainerCheckpoints,
    resume_from: Path | None,
    best: BestModel,
    timer: TimeToTarget,
    starting_model: Callable[[], PreTrainedModel],
    scratch: Path,
) -> tuple[Metrics, str | None]:
    """Train, and leave the model to keep in the trainer. Returns its metrics, and why the job fails if it does."""
    args, report, best_copy = trainer.args, trainer.report, scratch / "best.pt"
    checkpoints.begin(trainer.schedule.steps_per_epoch, trainer.last_step)
    # In a run with a target, writing a copy of the best weights would count towards its time.
    trainer.guard = DivergenceGuard(best, trainer.trained_weights, None if timer.target else best_copy)
    trainer.before_evaluation = timer.before_evaluation
    trainer.save_with = lambda write: checkpoints.save_once(
        trainer.state.global_step, best.step(trainer.state) if best.load_at_end else None, write
    )
    for callback in (best, checkpoints, trainer.guard):
        trainer.add_callback(callback)
    report.say(
        f"Training for {'at most ' if timer.target else ''}{trainer.last_step:,} steps "
        f"of {trainer.schedule.step_size} examples on {args.world_size} x {args.device.type}."
    )
    if resume_from and (resume_from / "trainer_state.json").is_file():
        trainer.state = TrainerState.load_from_json(str(resume_from / "trainer_state.json"))
    first_step, started, runtime, failure = trainer.state.global_step, time.monotonic(), 0.0, None
    try:
        if resume_from and (timer.is_over(trainer.state) or best.out_of_patience(trainer.state)):
            trainer.restore(resume_from)  # Resumed at its last step, the Trainer would take one step too many.
        else:
            with checkpoints.finishing(shared=Diverged):
                done = trainer.train(resume_from_checkpoint=resume_from and str(resume_from))
            runtime = done.metrics["train_runtime"]
        timer.stop_clock(trainer.state)
        if best.load_at_end:
            _load_best(trainer, checkpoints, best)
        metrics = trainer.validate() if best.load_at_end else trainer.last_validation()
        if not math.isfinite(metrics["eval_loss"]):
            raise Diverged(trainer.state.global_step, metrics["eval_loss"])
        if not timer.is_over(trainer.state):
            report.say(f"Stopped early at step {trainer.state.global_step}: {best.metric} no longer improved.")
            metrics["stopped_early"] = trainer.state.global_step
    except Stopped:
        runtime = time.monotonic() - started
        if best.load_at_end:
            _load_best(trainer, checkpoints, best)
        metrics = trainer.validate() if checkpoints.evaluates_quickly else {}
    except Diverged as diverged:
        runtime = time.monotonic() - started
        timer.stop_clock(trainer.state)
        step = _rescue(trainer, checkpoints.with_whole_weights(), best, best_copy, starting_model)
        metrics = {**trainer.validate(), "diverged": diverged.step}
        kept = f"The best model so far, from step {step}, was kept" if step else "The starting model was kept"
        failure = f"{diverged}. {kept}. {_ADVICE}"
        if not math.isfinite(metrics["eval_loss"]):
            failure = f"{diverged}, and the starting model gives no finite loss either. Choose another --model."
    return {**metrics, **_progress(trainer, runtime, first_step)}, failure


def _load_best(trainer: BuiltinTrainer, checkpoints: TrainerCheckpoints, best: BestModel) -> None:
    """Put the best evaluated weights into every rank's model."""
    for step, value in best.ranking(trainer.state):
        if step == trainer.state.global_step:
            return
        if fault := checkpoints.fault_of_weights(step):
            trainer.report.say(f"warning: the best model, checkpoint-{step}, cannot be used: {fault}")
            continue
        trainer.load_checkpoint_weights(Path(trainer.args.output_dir, f"checkpoint-{step}"))
        trainer.report.say(f"Keeping the best model, from step {step} ({best.metric}={value:.4f}).")
        return


def _rescue(
    trainer: BuiltinTrainer, folders: dict[int, Path], best: BestModel, copy: Path, start: Callable[[], PreTrainedModel]
) -> int:
    """Evaluate every state that is left after a divergence, put the best into each rank's model, and give its step."""

    def load(step: int) -> None:
        if step == 0:
            trainer.load_weights(lambda: start().state_dict())
        elif step == trainer.guard.copied_step:
            trainer.load_weights(lambda: torch.load(copy))
        else:
            trainer.load_checkpoint_weights(folders[step])

    def badness(step: int) -> float:
        load(step)
        return best.badness(trainer.validate())

    chosen = min(sorted({0, trainer.guard.copied_step or 0, *folders}), key=badness)
    load(chosen)
    return chosen


def measure_throughput(trainer: BuiltinTrainer, best: BestModel) -> Metrics:
    """Take a few steps as training would, and time them from the end of the first."""
    report, clock = trainer.report, _StepClock()
    report.say(f"Timing {trainer.total_steps} steps, without the first. Nothing is evaluated or saved.")
    trainer.guard = DivergenceGuard(best, trainer.trained_weights, None)
    for callback in (clock, trainer.guard):
        trainer.add_callback(callback)
    try:
        runtime = trainer.train().metrics["train_runtime"]
    except Diverged as diverged:
        raise UsageError(f"{diverged}. {_ADVICE}") from None
    last, samples = trainer.state.global_step, trainer.schedule.samples
    pace = (samples(last) - samples(1)) / (clock.ends[last] - clock.ends[1])
    if clock.graphs[last] > clock.graphs[1]:
        report.say("warning: the timed steps include compiling, so training is faster than this. Time a longer run.")
    return {"throughput_samples_per_second": pace, **_progress(trainer, runtime, 0), "train_samples_per_second": pace}


def _progress(trainer: BuiltinTrainer, runtime: float, first_step: int) -> Metrics:
    """After a resume, `runtime` covers only the steps since `first_step`."""
    step, schedule = trainer.state.global_step, trainer.schedule
    progress = {"train_loss": trainer.mean_train_loss(), "train_runtime": runtime, "global_step": step}
    progress["epochs"] = step / schedule.steps_per_epoch
    if step > first_step and runtime > 0:
        progress["train_samples_per_second"] = (schedule.samples(step) - schedule.samples(first_step)) / runtime
    return progress


class _StepClock(TrainerCallback):
    """A step's logged loss is gathered from all devices, so by then they have finished the step."""

    def __init__(self) -> None:
        self.ends: dict[int, float] = {}
        self.graphs: dict[int, int] = {}

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        control.should_log = True

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self.ends.setdefault(state.global_step, time.perf_counter())
        self.graphs.setdefault(state.global_step, devices.compilations(args.device))
