"""The built-in trainer. The launchers run this file once for each worker; it also runs alone."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import importlib
import math
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Sequence

from sm_launch.entry_points.hf.fast import allocator
from sm_launch.entry_points.hf.releases import OLDEST, release
from sm_launch.entry_points.hf.usage_error import UsageError
from sm_launch.entry_points.worker import deepspeed_hooks, transformers_hooks

# Under XLA a worker runs this file by another name, and calls `_mp_fn`. Only a module that is imported has a spec.
if _IS_PROGRAM := __name__ == "__main__" or __spec__ is None:
    # Our folders would hide the packages of their names, such as `kernels`, which Transformers imports.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent]
    allocator.ask_for_huge_pages()
    gc.disable()  # The imports make no garbage, and searching for it would take a third of their time.
    # The Trainer imports datasets, and pandas with it, wherever it finds it. We read our data ourselves.
    sys.modules.setdefault("datasets", None)  # type: ignore[arg-type]
    if not any(word.startswith("--lora") for word in sys.argv):
        # The Trainer imports peft too, which takes a tenth of the start.
        sys.modules.setdefault("peft", None)  # type: ignore[arg-type]
    if not any(word.startswith(("--quantization", "--optim")) for word in sys.argv):
        # peft imports bitsandbytes wherever it finds it.
        sys.modules.setdefault("bitsandbytes", None)  # type: ignore[arg-type]
    if not os.environ.get(deepspeed_hooks.VARIABLE):
        # Accelerate and Transformers import DeepSpeed wherever they find it, which takes seconds and prints.
        sys.modules.setdefault("deepspeed", None)  # type: ignore[arg-type]

import transformers

# This comes before our other modules, whose imports would fail less clearly on an older release.
if release(transformers.__version__) < OLDEST:
    raise UsageError(
        f"the built-in trainer needs Transformers 4.21.1 or later, and this is {transformers.__version__}. "
        "Choose a newer image, or train with your own script."
    )

if _IS_PROGRAM:
    # Transformers imports these two, for object detection and assisted generation, which takes up to a second.
    # They stay importable, since another library in the image may need them.
    transformers.utils.is_scipy_available = transformers.utils.is_sklearn_available = lambda: False

from sm_launch.entry_points.data.labels import Shape, refuse_other_shape
from sm_launch.entry_points.hf import devices
from sm_launch.entry_points.hf.callbacks.best_model import BestModel
from sm_launch.entry_points.hf.callbacks.progress import ProgressLog, TensorBoardLog, tell_trackers
from sm_launch.entry_points.hf.callbacks.time_to_target import MLPerfLog, TimeToTarget
from sm_launch.entry_points.hf.dataset import pieces
from sm_launch.entry_points.hf.job_environment import JobEnvironment
from sm_launch.entry_points.hf.loop import fitting, results, testing, trained_on
from sm_launch.entry_points.hf.loop.checkpointing import TrainerCheckpoints, whole_or_nothing
from sm_launch.entry_points.hf.loop.details import Details
from sm_launch.entry_points.hf.loop.forward import ForwardPass, compiler, fast_path_verdict
from sm_launch.entry_points.hf.loop.trainer import BuiltinTrainer, data_seed
from sm_launch.entry_points.hf.model import precision, pretrained, starting_model
from sm_launch.entry_points.hf.options import parsing, trainer_arguments
from sm_launch.entry_points.hf.preparation import prepare, reader_of, readers_for
from sm_launch.entry_points.hf.trainer_log import Report, silence_libraries
from sm_launch.entry_points.shared.tasks import TASKS

for _name, _change in transformers_hooks.changes().items():
    _change(importlib.import_module(_name))


def train(argv: Sequence[str], scratch: Path) -> None:
    options, given, translated = parsing.parse(argv)
    job, task = JobEnvironment.from_environment(), TASKS[options.task]
    args, overruled = trainer_arguments.build(given, options, job)
    best = BestModel(args, task, options.early_stopping_patience, options.early_stopping_threshold)
    is_first, is_timed = args.process_index == 0, options.target_mlm_accuracy is not None
    report = Report(speaks=is_first)
    report.say(*translated, *overruled)
    events = MLPerfLog(enabled=is_timed and is_first)
    checkpoints = TrainerCheckpoints(args, options.save_seconds, job.spot, saves=given.get("save_strategy") != "no")
    checkpoint = None if options.throughput_run else checkpoints.resume_point()
    first_split, seed = trained_on.has_first_split(checkpoint), data_seed(args)

    source = pretrained.open_for(options, job.model, scratch)
    length = pretrained.sequence_length(options.max_seq_length, source, task)
    started = time.monotonic()
    # Trials differ in their seed, and all have to pass the same test.
    eval_seed = (args.data_seed or 0) if is_timed else None
    data = prepare(job, task, source, options, length, seed, report, eval_seed, first_split)
    source = dataclasses.replace(source, objective=data.objective)
    exam = None
    if job.test and not options.throughput_run:  # It is read now, so that a bad file costs no training.
        reader = reader_of(job.test, task, options, "test")
        exam, shape = testing.read_exam(reader, source, options, length, data.label_names, seed, job.cache_dir, report)
        refuse_other_shape(Shape(data.training.pairs, data.objective.has_targets), shape, "test")
    facts = {"prepare_runtime": time.monotonic() - started, "train_examples": len(data.train.lengths)}
    report.say(pieces.first_example(data.train, task, source.tokenizer, data.label_names))

    def load() -> starting_model.Start:
        transformers.set_seed(args.seed)
        return starting_model.build(source, options, task, data.label_names)

    def reload() -> transformers.PreTrainedModel:
        return load().model

    sharded, trainer_class = job.zero_stage == 3, BuiltinTrainer
    if job.zero:
        if options.quantization:
            raise UsageError("DeepSpeed cannot train with --quantization. Leave out one of --zero and --quantization.")
        from sm_launch.entry_points.hf.loop.deepspeed_trainer import ZeroTrainer, load_once

        trainer_class = ZeroTrainer
    outline = functools.partial(starting_model.outline, source, options, task, data.label_names)
    start = load_once(load, outline) if sharded else load()
    model = start.model
    report.say(*start.remarks)
    checkpoints.record_training(
        lambda: trained_on.describe(options, args, seed, source, model, data, first_split), checkpoint
    )
    if options.quantization:
        report.say(precision.quantize(model, args.device, precision.half_of(args)))
    if not job.zero:
        precision.place(model, args.device, precision.half_of(args))
    static_shapes = job.static_shapes or args.device.type == "xla"
    verdict = fast_path_verdict(model, task.head, options.fast_path, args, static_shapes)
    report.say(verdict.line)
    facts["fast_path"] = fast = not verdict.obstacle
    if verdict.uses_every_weight is not None and args.ddp_find_unused_parameters is None:
        args.ddp_find_unused_parameters = not verdict.uses_every_weight  # The search costs time at each step.
    wrap = compiler(options, args.device, static_shapes, report)
    forward = ForwardPass(model, task.head, fast, args.device, wrap, options.max_predictions_per_seq, verdict.loss_only)
    trainer = trainer_class(model, args, options, data, forward, report, static_shapes)
    trainer_arguments.fit_to_run(args, given, job, trainer.last_step)
    trainer.start()
    if checkpoint:
        trainer.check_resumable(checkpoint)
        report.say(*trained_on.warnings(checkpoint, data, job.train), f"resuming from {checkpoint.name}")
    progress = ProgressLog(report, trainer.last_step)

    if options.throughput_run:
        trainer.add_callback(progress)
        results.write(trainer, {**fitting.measure_throughput(trainer, best), **facts}, job.output_dir)
        devices.leave_group(args)
        return

    timer = TimeToTarget(options, args, trainer.schedule, trainer.last_step, events)
    logs = Path(options.logging_dir or job.tensorboard_dir)
    tensorboard = TensorBoardLog(logs if is_first and trainer_arguments.wants_tensorboard(given) else None, report)
    with contextlib.closing(tensorboard):
        for callback in (timer, progress, tensorboard):
            trainer.add_callback(callback)
        events.describe(trainer, options, length)
        timer.start_clock()
        started = time.monotonic()
        before = trainer.validate()
        evaluation_seconds = time.monotonic() - started
        checkpoints.expect(model, evaluation_seconds)
        details = Details(trainer, source.tokenizer, checkpoints, job.output_dir)
        details.before_training(evaluation_seconds)
        tensorboard.write(before, 0)
        after, failure = fitting.fit(trainer, checkpoints, checkpoint, best, timer, reload, scratch)
        details.after_training()
        tensorboard.write({name: after[name] for name in before if name in after}, trainer.state.global_step)

    metrics = {"eval_loss_before": before["eval_loss"], **after, **facts}
    # A run that is cut short has neither reached nor missed its target.
    if not checkpoints.was_stopped:
        metrics.update(timer.metrics(trainer.state, before, after))
        report.say(*timer.verdict(metrics))
        if exam and not failure:
            metrics.update(trainer.test(exam, lambda: checkpoints.is_signalled))
    results.write(trainer, metrics, job.output_dir)
    if math.isfinite(metrics.get("eval_loss", 0)):
        whole = trainer.whole_model(reload)
        if is_first:
            with whole_or_nothing(job.model_dir):
                data.training.save(job.model_dir)
                whole, merged = starting_model.finish(whole, start, reload, args)
                report.say(*starting_model.save(whole, merged, source, job.model_dir))
            details.write(lambda: readers_for(options, task, job))
    tell_trackers(trainer, metrics, report)
    checkpoints.exit_if_stopped()
    devices.leave_group(args)
    if failure:
        raise UsageError(failure)


def main() -> None:
    silence_libraries()
    with tempfile.TemporaryDirectory(prefix="sm-launch-model-") as scratch:
        train(sys.argv[1:], Path(scratch))


def _mp_fn(index: int) -> None:
    """XLA's spawners call this in each worker."""
    main()


if _IS_PROGRAM:
    gc.freeze()
    gc.enable()
if __name__ == "__main__":
    main()
