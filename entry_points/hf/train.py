"""The built-in trainer. The launchers run this file once for each worker; it also runs alone."""

from __future__ import annotations

import contextlib
import gc
import math
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Callable, Sequence

from sm_launch.entry_points.hf.fast import allocator
from sm_launch.entry_points.hf.releases import OLDEST, release
from sm_launch.entry_points.hf.usage_error import UsageError
from sm_launch.entry_points.worker import deepspeed_hooks

if __name__ == "__main__":
    allocator.ask_for_huge_pages()
    gc.disable()  # the imports make no garbage, and searching for it would take a third of their time
    # The Trainer imports it, and pandas with it, wherever it finds it. We read our data ourselves.
    sys.modules.setdefault("datasets", None)  # type: ignore[arg-type]
    if not any(word.startswith("--lora") for word in sys.argv):
        # The Trainer imports this one too, which takes a tenth of the start.
        sys.modules.setdefault("peft", None)  # type: ignore[arg-type]
    if not os.environ.get(deepspeed_hooks.VARIABLE):
        # Accelerate and Transformers import it wherever they find it, which takes seconds and prints.
        sys.modules.setdefault("deepspeed", None)  # type: ignore[arg-type]

import transformers

# Before our other modules, whose imports would fail less clearly on an older release.
if release(transformers.__version__) < OLDEST:
    raise UsageError(
        f"the built-in trainer needs Transformers 4.21.1 or later, and this is {transformers.__version__}. "
        "Choose a newer image, or train with your own script."
    )

from sm_launch.entry_points.hf import devices
from sm_launch.entry_points.hf.callbacks.best_model import Best
from sm_launch.entry_points.hf.callbacks.divergence import Diverged, Watch
from sm_launch.entry_points.hf.callbacks.mlperf_log import Events
from sm_launch.entry_points.hf.callbacks.tensorboard_log import Board
from sm_launch.entry_points.hf.callbacks.time_to_target import Goal
from sm_launch.entry_points.hf.dataset import pieces
from sm_launch.entry_points.hf.fast import eligibility
from sm_launch.entry_points.hf.job_environment import JobEnvironment
from sm_launch.entry_points.hf.loop import checkpointing, throughput, trained_on
from sm_launch.entry_points.hf.loop.forward import Passes
from sm_launch.entry_points.hf.loop.trainer import TokenTrainer, data_seed
from sm_launch.entry_points.hf.model import pretrained, starting_model, torch_compile
from sm_launch.entry_points.hf.options import parsing, trainer_arguments
from sm_launch.entry_points.hf.preparation import prepare
from sm_launch.entry_points.hf.trainer_log import Report, silence_libraries
from sm_launch.entry_points.shared.tasks import TASKS

_SHARDED = "it reads the weights directly, and ZeRO 3 keeps them in shards"


def train(argv: Sequence[str], scratch: Path) -> None:
    ours, given, translated = parsing.parse(argv)
    job, task = JobEnvironment.from_environment(), TASKS[ours.task]
    args, overruled = trainer_arguments.build(
        given, job, bool(ours.early_stopping_patience), bool(ours.eval_iter_samples)
    )
    best = Best(args, task, ours.early_stopping_patience, ours.early_stopping_threshold)
    report = Report(speaks=args.process_index == 0)
    report.say(*translated, *overruled)
    is_timed = ours.target_mlm_accuracy is not None
    events = Events(speaks=is_timed and args.process_index == 0)
    events.begin()
    checkpoints = checkpointing.TrainerCheckpoints(
        args, checkpointing.timer_seconds(ours.save_seconds, given, job.spot)
    )
    checkpoint = None if ours.throughput_run else checkpoints.resume_point()
    first_split = trained_on.has_first_split(checkpoint)

    source = starting_model.source(ours, job, task, scratch)
    length = pretrained.sequence_length(ours.max_seq_length, source, task)
    started = time.monotonic()
    # Trials differ in their seed, and all have to pass the same test.
    eval_seed = (args.data_seed or 0) if is_timed else None
    data = prepare(job, task, source, ours, length, data_seed(args), report, eval_seed, first_split)
    prepare_runtime = time.monotonic() - started
    report.say(pieces.first_example(data.train, task, source.tokenizer, data.label_names))

    def load_model() -> tuple[Any, list[str]]:
        transformers.set_seed(args.seed)
        return starting_model.model(source, ours, task, data.label_names)

    stage, kind = trainer_arguments.zero_stage(job), TokenTrainer
    if stage is not None:
        from sm_launch.entry_points.hf.loop.deepspeed_memory import load_in_turns
        from sm_launch.entry_points.hf.loop.deepspeed_trainer import ZeroTrainer

        kind = ZeroTrainer
    model, remarks = load_in_turns(load_model) if stage == 3 else load_model()
    report.say(*remarks)
    checkpoints.claim(
        lambda: trained_on.describe(ours, args, data_seed(args), source, model, data, first_split), checkpoint
    )
    static_shapes = job.static_shapes or args.device.type == "xla"
    if stage == 3 and ours.fast_path == "on":
        raise UsageError(f"--fast_path on cannot be met: {_SHARDED}. Use --fast_path auto, or --zero 2.")
    obstacle = _SHARDED if stage == 3 else eligibility.obstacle(model, task.head, ours.fast_path, args, static_shapes)
    report.say(f"Fast path off: {obstacle}." if obstacle else "Fast path on: it matches the stock code on a tiny twin.")
    wrap = torch_compile.compiler(ours, args.device, static_shapes, report)
    passes = Passes(model, task.head, not obstacle, args.device, wrap, ours.max_predictions_per_seq)
    trainer = kind(
        model, args, data, task.head, passes, strategy=ours.train_sampling_strategy, static_shapes=static_shapes
    )
    trainer.follow(ours, report)
    trainer_arguments.fit_to_run(args, given, job, trainer.last_step)
    report.last_step = trainer.last_step
    trainer.start(report)
    if checkpoint:
        trainer.check_resumable(checkpoint)
        report.say(*trained_on.warnings(checkpoint, data, job.train), f"resuming from {checkpoint.name}")
    watch = Watch(best, scratch, copies_best=not is_timed)  # a copy would be written on the clock
    facts = {"prepare_runtime": prepare_runtime, "train_examples": len(data.train.lengths), "fast_path": not obstacle}

    if ours.throughput_run:
        trainer.add_callback(report)
        report.say(f"Timing {trainer.total_steps} steps, without the first. Nothing is evaluated or saved.")
        measured = throughput.measure(trainer, watch, report)
        report.finish({**measured, **facts, **trainer.state_metrics()}, job.output_dir, trainer)
        devices.leave_group(args)
        return

    goal = Goal(ours, args, trainer.schedule, trainer.last_step, events)
    logs = Path(ours.logging_dir or job.tensorboard_dir)
    board = Board(logs if args.process_index == 0 and trainer_arguments.wants_tensorboard(given) else None, report)
    with contextlib.closing(board):
        for callback in (goal, report, board):
            trainer.add_callback(callback)
        events.describe(trainer, ours, length)
        goal.start_clock()
        before = trainer.measure()
        board.write(before, 0)
        saver = checkpointing.Saver(args, checkpoints, trainer.schedule.steps_per_epoch, best, report)
        outcome, failure = _fit(trainer, checkpoint, saver, best, goal, watch, lambda: load_model()[0], report)
        board.write({name: outcome[name] for name in before}, trainer.state.global_step)

    metrics = {
        "eval_loss_before": before["eval_loss"],
        **outcome,
        **goal.metrics(trainer.state, before, outcome),
        **facts,
        **trainer.state_metrics(),
    }
    report.say(*goal.verdict(metrics))
    report.finish(metrics, job.output_dir, trainer)
    if math.isfinite(metrics["eval_loss"]):
        whole = trainer.whole_model(lambda: load_model()[0])
        if args.process_index == 0:
            with checkpointing.whole_or_nothing(job.model_dir):
                data.training.save(job.model_dir)
                report.say(*starting_model.save(whole, source, job.model_dir))
    devices.leave_group(args)
    if failure:
        raise UsageError(failure)


def _fit(
    trainer: TokenTrainer,
    checkpoint: Path | None,
    saver: checkpointing.Saver,
    best: Best,
    goal: Goal,
    watch: Watch,
    load_model: Callable[[], Any],
    report: Report,
) -> tuple[dict[str, Any], str | None]:
    """Train, and leave the model to keep in the trainer. Returns its metrics, and why the job fails if it does."""
    args = trainer.args
    report.say(
        f"Training for {'at most ' * bool(goal.target)}{trainer.last_step:,} steps "
        f"of {trainer.schedule.step_size} examples on {args.world_size} x {args.device.type}."
    )
    started, failure = time.monotonic(), None
    try:
        runtime = trainer.run(saver, best, goal, watch, checkpoint)
        goal.stop_clock(trainer.state)
        saver.load_best(trainer)
        metrics: dict[str, Any] = trainer.measure() if best.wanted else trainer.last_measure()
        if not math.isfinite(metrics["eval_loss"]):
            raise Diverged(trainer.state.global_step, metrics["eval_loss"])
        if not goal.is_over(trainer.state):
            report.say(f"Stopped early at step {trainer.state.global_step}: {best.metric} no longer improved.")
            metrics["stopped_early"] = trainer.state.global_step
    except Diverged as diverged:
        runtime = time.monotonic() - started
        goal.stop_clock(trainer.state)
        step = watch.rescue(trainer, saver.with_whole_weights(), load_model)
        metrics = {**trainer.measure(), "diverged": diverged.step}
        kept = f"The best model so far, from step {step}, was kept" if step else "The starting model was kept"
        failure = f"{diverged}. {kept}. Lower --learning_rate, or add --warmup_steps."
        if not math.isfinite(metrics["eval_loss"]):
            failure = f"{diverged}, and the starting model gives no finite loss either. Choose another --model."
    progress = {"train_loss": trainer.mean_train_loss(), "train_runtime": runtime}
    return {**metrics, **progress, "global_step": trainer.state.global_step}, failure


def main() -> None:
    silence_libraries()
    with tempfile.TemporaryDirectory(prefix="sm-launch-model-") as scratch:
        train(sys.argv[1:], Path(scratch))


def _mp_fn(index: int) -> None:
    """XLA's spawners call this in each worker."""
    main()


if __name__ == "__main__":
    gc.freeze()
    gc.enable()
    main()
