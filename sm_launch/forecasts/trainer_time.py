"""The seconds that a job of the built-in trainer takes, before the user's own runs correct them."""

import dataclasses
import math

from sm_launch import costs
from sm_launch.catalog.model_shapes import ModelShape, shape_of
from sm_launch.entry_points.hf.releases import release
from sm_launch.entry_points.shared.tasks import TASKS
from sm_launch.forecasts.step_time import Device, Training
from sm_launch.plan import Modelled, Plan
from sm_launch.planning.draft import Draft
from sm_launch.planning.workload import DEFAULT_BATCH, GivenOptions, planned_weights, step_of

# SageMaker bills this much before a script trains: it pulls the image, installs packages and imports them.
CONTAINER_SECONDS = 290
_PROCESS_SECONDS = 5
# Bytes a second: of weights from the hub onto a GPU, and of weights loaded, checked and saved on one disk.
_DOWNLOADED, _ON_DISK = 200e6, 400e6
_TOKENISED_A_SECOND = 500e3
_DEFAULT_EPOCHS = 3


def shape_for(job: Draft) -> ModelShape | None:
    shape = job.shape
    if not shape or shape.layers:
        return shape
    # The name gives only a size, so the model is taken to have a Llama's proportions.
    layers = max(1, round((shape.body / 12 / 128**2) ** (1 / 3)))
    hidden = round(math.sqrt(shape.body / 12 / layers))
    sizes = {"n_layer": layers, "n_embd": hidden, "n_inner": hidden * 8 // 3, "vocab_size": 32_000}
    return shape_of({"model_type": "llama", **sizes})


def modelled(plan: Plan, shape: ModelShape, device: Device, world: int, is_billed: bool) -> Modelled:
    options, task, tokens = GivenOptions(plan.options), TASKS[plan.task or ""], plan.tokens["train"]
    batch = options.batch
    accumulation = options.number("gradient_accumulation_steps") or 1
    step_size, examples, held = batch * accumulation * world, tokens.examples, plan.tokens.get("validation")
    evaluated = held.examples if held else examples / 20
    if task.has_labels and not held:
        evaluated = min(max(evaluated, 200, 10 * plan.data["train"].labels), examples / 5)
    evaluated = min(evaluated, options.number("max_eval_examples") or evaluated)
    if "validation" not in plan.data:
        examples = max(1, round(examples - evaluated))
    steps_per_epoch = math.ceil(examples / step_size)
    epochs = options.amount("num_train_epochs") or _DEFAULT_EPOCHS
    steps = options.number("max_steps") or math.ceil(epochs * steps_per_epoch)
    samples = min(steps * examples / steps_per_epoch, options.amount("max_samples_termination") or math.inf)
    steps = math.ceil(samples * steps_per_epoch / examples)

    step = dataclasses.replace(step_of(plan, shape), world=world, stage=plan.zero, offload=plan.offload)
    if device.is_cpu:
        step = dataclasses.replace(step, precision="fp32", kernels=False)
    elif plan.compile or plan.launcher == "smtc" or options.is_on("torch_compile"):
        step = dataclasses.replace(step, kernels=True)
    length = tokens.mean if step.fast else tokens.longest if plan.launcher == "smtc" else tokens.padded
    writes_scores = shape.has_own_attention or bool(plan.image and release(plan.image.torch) < (2, 0))

    def of_batches(size: float) -> Training:
        sized = dataclasses.replace(step, tokens=math.ceil(size * length))
        return Training(shape, sized, length, tokens.learnt, task.generates, writes_scores, accumulation)

    eval_batch = options.number("per_device_eval_batch_size") or DEFAULT_BATCH
    evaluation = evaluated / world / eval_batch * of_batches(eval_batch).forward_seconds(device)
    training = steps * of_batches(samples / steps / accumulation / world).step_seconds(device)
    during = _evaluations(options, steps, steps_per_epoch)
    weights = shape.parameters(step.language_head) * planned_weights(plan).width
    around = tokens.examples * tokens.mean / _TOKENISED_A_SECOND + start_and_end(weights, is_billed)
    # The trainer evaluates before it trains, and afterwards unless it just has.
    outside = 0 if plan.is_throughput_run else 1 if during else 2
    tested = plan.tokens["test"].examples / evaluated if "test" in plan.tokens else 0
    answering = 0.0
    if task.reads_chats and not plan.is_throughput_run:
        # The report's three answers take a pass for each token, before training and after, within a time limit.
        passes = tokens.learnt * tokens.mean * of_batches(3 * (1 - tokens.learnt)).forward_seconds(device)
        answering = 2 * min(passes, max(training / 40, 5), 15)
    return Modelled(
        samples=round(samples),
        training=round(training + during * evaluation, 3),
        evaluating=round((outside + tested) * evaluation, 3),
        around=round(around, 3),
        answering=round(answering, 3),
    )


def start_and_end(weight_bytes: float, is_billed: bool) -> float:
    if is_billed:
        return CONTAINER_SECONDS + weight_bytes / _DOWNLOADED + weight_bytes / costs.PACKED_BYTES_A_SECOND
    return _PROCESS_SECONDS + weight_bytes / _ON_DISK


def _evaluations(options: GivenOptions, steps: int, steps_per_epoch: int) -> int:
    strategy = options.text("eval_strategy") or options.text("evaluation_strategy")
    interval = options.amount("eval_steps")
    if strategy == "steps" or (interval and not strategy):
        return int(1 / interval if 0 < interval < 1 else steps // (interval or 50))
    keeps_best = options.is_on("load_best_model_at_end") or options.number("early_stopping_patience")
    return math.ceil(steps / steps_per_epoch) if strategy == "epoch" or keeps_best else 0
