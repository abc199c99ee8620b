"""``scale_lr``: the learning rate for the job's real global batch."""

import math
from collections.abc import Mapping
from decimal import Decimal

from sm_launch.entry_points.shared.wording import plural
from sm_launch.errors import refusal
from sm_launch.plan import Plan
from sm_launch.planning.survey import Survey
from sm_launch.planning.workload import DEFAULT_BATCH
from sm_launch.spec import JobSpec, Option, ScaleLr


def apply(plan: Plan, spec: JobSpec, survey: Survey) -> Plan:
    scale = spec.scale_lr
    if scale is None:
        return plan
    _check_floor(scale, plan, spec)
    options: dict[str, str] = {}
    rate = _value(spec.hyperparameters, scale.lr_key)
    if rate is None:
        options[scale.lr_key], note = _scaled(scale, plan, spec)
        rate = options[scale.lr_key]
    else:
        note = f"{scale.lr_key} is given as {rate}{spec._where(f'hyperparameters.{scale.lr_key}')}, "
        note += "so scale_lr does not set it."
    if scale.min_lr_ratio is not None and _value(spec.hyperparameters, scale.min_lr_key or "min_lr_ratio") is None:
        if scale.min_lr_key:
            floor = options[scale.min_lr_key] = _formatted(_number(rate, scale.lr_key, spec) * scale.min_lr_ratio)
            note += f" {scale.min_lr_key} = {rate} x {_formatted(scale.min_lr_ratio)} = {floor}."
        else:
            options["min_lr_ratio"] = _formatted(scale.min_lr_ratio)
    return plan.adding(options=options, notes=[note])


def _scaled(scale: ScaleLr, plan: Plan, spec: JobSpec) -> tuple[str, str]:
    batch = _count(plan, spec, scale.batch_key)
    if batch is None and plan.task and scale.batch_key == "per_device_train_batch_size":
        batch = DEFAULT_BATCH
    if batch is None:
        raise refusal(
            f"scale_lr{spec._where('scale_lr')} needs the batch of one device, and {scale.batch_key} is not given.",
            f"Add --hp {scale.batch_key}=N, or name the script's option in scale_lr.batch_key.",
        )
    accumulation = _count(plan, spec, scale.accumulation_key) or 1
    workers, nodes = _replicas(plan)
    total = batch * workers * nodes * accumulation
    ratio, formula = total / scale.base_batch, f"{total} / {scale.base_batch}"
    if scale.rule == "sqrt":
        ratio, formula = math.sqrt(ratio), f"sqrt({formula})"
    rate = _formatted(_rounded(scale.base_lr * ratio, scale.base_lr))
    device = "GPU" if plan.hardware and plan.hardware.gpus else "worker"
    factors = f"{batch} a device x {plural(workers, device)} x {plural(nodes, 'instance')}"
    return rate, (
        f"Global batch: {factors} x {accumulation} accumulation = {total}. "
        f"{scale.lr_key} = {_formatted(scale.base_lr)} x {formula} = {rate}."
    )


def _replicas(plan: Plan) -> tuple[int, int]:
    """How many copies of the model a host has, and on how many hosts they share their gradients."""
    if plan.one_process and plan.one_process.cause == "spawns":
        return plan.gpus or 1, plan.nodes
    return plan.workers, 1 if plan.is_ungrouped else plan.nodes


def _check_floor(scale: ScaleLr, plan: Plan, spec: JobSpec) -> None:
    if scale.min_lr_key and scale.min_lr_ratio is None:
        message = f"scale_lr has a min_lr_key{spec._where('scale_lr.min_lr_key')} but no min_lr_ratio."
        raise refusal(message, "Add one, such as min_lr_ratio: 0.1.")
    if scale.min_lr_ratio is not None and not (scale.min_lr_key or plan.task):
        message = f"scale_lr has a min_lr_ratio{spec._where('scale_lr.min_lr_ratio')} but no min_lr_key."
        raise refusal(message, "Name the script's option for the lowest rate, such as min_lr_key: eta_min.")


def _value(options: Mapping[str, Option], key: str) -> Option:
    """Parsers take a dash for an underscore. Of two spellings, the later counts."""
    same = [value for name, value in options.items() if name.replace("-", "_") == key.replace("-", "_")]
    return next((value for value in reversed(same) if value is not None), None)


def _count(plan: Plan, spec: JobSpec, key: str) -> int | None:
    value = _value(plan.options, key)
    return None if value is None else int(_number(value, key, spec, whole=True))


def _number(value: Option, key: str, spec: JobSpec, whole: bool = False) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not 0 <= number <= 1e9 or (whole and (number < 1 or not number.is_integer())):
        where = spec._where(f"hyperparameters.{key}")
        wanted = "a whole number from 1 to a billion" if whole else "a number"
        raise refusal(f"scale_lr cannot work with {key} = {str(value)[:80]!r}{where}.", f"Give {wanted}.")
    return number


def _rounded(rate: float, base: float) -> float:
    """A long base such as 0.00020833 stands for a fraction, so a round rate within its last digit is the one meant."""
    _, digits, exponent = Decimal(repr(base)).normalize().as_tuple()
    slack = 10.0 ** int(exponent) / base if len(digits) >= 5 else 0
    short = float(f"{rate:.3g}")
    return short if math.isclose(short, rate, rel_tol=slack / 2) else rate


def _formatted(number: float) -> str:
    return f"{number:.10g}"
