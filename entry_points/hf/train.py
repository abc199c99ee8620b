"""The built-in trainer. The launchers run this file once for each worker; it also runs alone."""

from __future__ import annotations

import math
import sys
import tempfile
from pathlib import Path
from typing import Sequence

import transformers

from sm_launch.entry_points.hf.errors import UsageError
from sm_launch.entry_points.hf.requirements import OLDEST, release

# Before our other modules, whose imports would fail less clearly on an older release.
if release(transformers.__version__) < OLDEST:
    raise UsageError(
        f"the built-in trainer needs Transformers 4.21.1 or later, and this is {transformers.__version__}. "
        "Choose a newer image, or train with your own script."
    )

from sm_launch.entry_points.hf import arguments, corpus, fast_path, hardware, options, pretrained, saving
from sm_launch.entry_points.hf.job import Job
from sm_launch.entry_points.hf.loop import TokenTrainer, data_seed
from sm_launch.entry_points.hf.mlm import MaskedExamples
from sm_launch.entry_points.hf.report import Report, silence_libraries


def train(argv: Sequence[str], scratch: Path) -> None:
    ours, given, translated = options.parse(argv)
    job = Job.from_environment()
    args, overruled = arguments.build(given, job)
    report = Report(speaks=args.process_index == 0)
    report.say(*translated, *overruled)

    transformers.set_seed(args.seed)
    model, tokenizer, untrained = pretrained.load(pretrained.locate(ours.model, job.model, scratch))
    if untrained:
        report.say(f"The model lacks {len(untrained)} weights, which start at random: {', '.join(untrained[:3])}.")
    static_shapes = job.static_shapes or args.device.type == "xla"
    obstacle = fast_path.enable(model, ours.fast_path, args, static_shapes)
    report.say(f"Fast path off: {obstacle}." if obstacle else "Fast path on: it matches the stock code on a tiny twin.")

    seed = data_seed(args)
    length = pretrained.sequence_length(ours.max_seq_length, model, tokenizer)
    training, validation = corpus.load(job, tokenizer, length, ours.max_eval_examples, seed, report)
    trainer = TokenTrainer(
        model,
        args,
        MaskedExamples(training, tokenizer, ours.mlm_probability, seed),
        MaskedExamples(validation, tokenizer, ours.mlm_probability, seed),
        strategy=ours.train_sampling_strategy,
        static_length=length if static_shapes else None,
        fast=obstacle is None,
    )
    trainer.add_callback(report)
    arguments.fit_to_run(args, given, job, trainer.total_steps)

    before = trainer.measure()
    seconds = saving.timer_seconds(ours.save_seconds, given, job.spot)
    saver = saving.Saver(args, seconds, trainer.schedule.steps_per_epoch, report)
    checkpoint = saver.resume_point()
    report.say(
        f"Training for {trainer.total_steps:,} steps of {trainer.schedule.step_size} examples "
        f"on {args.world_size} x {args.device.type}."
    )
    runtime = trainer.run(saver, checkpoint)
    saver.load_best(trainer)

    metrics = {
        "eval_loss_before": before["eval_loss"],
        **trainer.measure(),
        "train_loss": trainer.mean_train_loss(),
        "train_runtime": runtime,
        "train_examples": len(training),
        "global_step": trainer.state.global_step,
        "fast_path": obstacle is None,
    }
    report.finish(metrics, job.output_dir)
    if not math.isfinite(metrics["eval_loss"]):
        raise UsageError(f"the loss became {metrics['eval_loss']}, so no model was saved. Lower --learning_rate.")
    if args.process_index == 0:
        pretrained.save(model, tokenizer, job.model_dir)
    hardware.leave_group(args)


def main() -> None:
    silence_libraries()
    with tempfile.TemporaryDirectory(prefix="sm-launch-model-") as scratch:
        train(sys.argv[1:], Path(scratch))


def _mp_fn(index: int) -> None:
    """XLA's spawners call this in each worker."""
    main()


if __name__ == "__main__":
    main()
