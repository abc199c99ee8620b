"""The instances that can hold a job, by what it would cost on them: ``compare`` and ``--instance auto``."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from sm_launch import costs
from sm_launch.catalog import prices
from sm_launch.catalog.images import RETIRED_FAMILIES, instance_named
from sm_launch.checks import pretrained_model
from sm_launch.checks.data.data_check import DataCheck
from sm_launch.checks.hardware import gpus, storage
from sm_launch.checks.review import offline_findings
from sm_launch.console import Console
from sm_launch.entry_points.shared.instances import INSTANCES
from sm_launch.errors import Finding, JobError, refusal, suggestion
from sm_launch.forecasts.forecaster import Forecaster
from sm_launch.plan import Plan
from sm_launch.planning import builtin_trainer
from sm_launch.planning.draft import Draft, downloaded, draft
from sm_launch.planning.resolve import resolve
from sm_launch.planning.survey import Purpose, choose_backend, may_ask_aws, survey
from sm_launch.planning.workload import Sharding, workload_of
from sm_launch.spec import JobSpec, Origin
from sm_launch.traits import SUBMITTED_TO, traits_of

AUTO = "auto"
_HOST_COUNTS = (1, 2, 4, 8)
# More hosts are listed only if the job then takes at most this share of the time.
_WORTH_MORE_HOSTS = 0.9
# The job is first read as if for this type. What these checks then find may not hold for another.
_ANY_TYPE = "ml.p4de.24xlarge"
_OF_HARDWARE = ("instance", "bf16", "kernels", "compiler", "smddp", "zero", "volume")


class Option(NamedTuple):
    plan: Plan
    seconds: tuple[float, float]
    usd: tuple[float, float]
    basis: str

    @property
    def likely_seconds(self) -> float:
        return math.sqrt(math.prod(self.seconds))


def options_for(spec: JobSpec, console: Console, online: bool, downloads: bool = True) -> list[Option]:
    """The cheapest first. Raises ``JobError`` if the job has a mistake, fits nowhere, or gives nothing to go on."""
    named = [instance_named(name).name for name in (spec.instance or AUTO).split(",")]
    if unknown := set(named) - {*INSTANCES, f"ml.{AUTO}"}:
        fix = suggestion(min(unknown), INSTANCES, "Leave it out.")
        raise refusal(f"{min(unknown)} is not a known instance type{spec._where('instance')}.", fix)
    # One region's list ranks them all, since the table has few prices of any other.
    anywhere = {"instance": _ANY_TYPE, "backend": SUBMITTED_TO, "budget": None, "training_plan": None}
    spec = builtin_trainer.settle(spec.model_copy(update=anywhere))
    job = _read(spec, console, online, downloads)
    surveyed, forecaster, size = survey(spec), Forecaster(job, online), storage.local_bytes(job.plan)
    if not (first := forecaster.forecast(job.plan)).seconds:
        raise refusal(
            f"there is nothing to go on: {first.basis}.", "A job that names its type starts without a forecast."
        )
    found: list[Option] = []
    obstacles: list[Finding] = []
    listed: dict[tuple[str, int, int], float] = {}
    for name, price in sorted(_priced(named), key=lambda each: each[1].usd_per_hour):
        hardware, quickest = INSTANCES[name], math.inf
        for nodes in [spec.nodes] if spec.nodes else _HOST_COUNTS:
            # Larger sizes have the same GPUs, so they count only where the smaller ones cannot hold the job.
            kind = hardware.family, hardware.gpus, nodes
            if kind in listed and name not in named:
                quickest = listed[kind]
                continue
            sized = spec.model_copy(update={"instance": name, "nodes": nodes})
            plan = resolve(sized, dataclasses.replace(surveyed, price=price))
            plan = plan.model_copy(update={key: getattr(job.plan, key) for key in ("channels", "data", "tokens")})
            if faults := list(_obstacles(dataclasses.replace(job, plan=plan), forecaster, size)):
                obstacles = faults if nodes == (spec.nodes or 1) else obstacles
                continue
            forecast = forecaster.forecast(plan)
            if not forecast.seconds or hardware.gpu_memory_gb < forecaster.least_memory:
                break
            low, high = (costs.of_run(plan, price, seconds) for seconds in forecast.seconds)
            option = Option(plan, forecast.seconds, (low, high), forecast.basis)
            if option.likely_seconds > _WORTH_MORE_HOSTS * quickest:
                break
            found.append(option)
            listed[kind] = quickest = option.likely_seconds
    if missing := sorted(set(named) - {f"ml.{AUTO}", *(option.plan.instance for option in found)}):
        console.say(f"Left out, for want of a price, a forecast or room for the job: {', '.join(missing)}.")
    if not found:
        fix = "Mend what stands in the way on the largest:"
        raise JobError(Finding("error", "no instance type can hold this job.", fix), *obstacles)
    return sorted(found, key=lambda option: math.prod(option.usd))


def with_instance(spec: JobSpec, console: Console, purpose: Purpose) -> JobSpec:
    """The job with the cheapest type and count in place of ``auto``."""
    if (spec.instance or "").lower() != AUTO:
        return spec
    traits, what = traits_of(choose_backend(spec, spec.role)), f"instance: auto{spec._where('instance')}"
    if not traits.has_sagemaker_containers:
        raise refusal(f"{what} chooses among SageMaker's types, not those of {traits.title}.", "Name one, or drop it.")
    if spec.training_plan:
        raise refusal(f"{what} cannot go with a training plan, which reserves one type.", "Name that type.")
    role = spec.role or survey(spec.model_copy(update={"instance": _ANY_TYPE})).role
    online = may_ask_aws(purpose, traits_of(choose_backend(spec, role)))
    plan = options_for(spec, console, online, downloads=purpose == "start")[0].plan
    known = "that fits" if plan.task else "by an earlier run, which does not tell how much GPU memory the script needs"
    console.say(f"Chose {plan.nodes} x {plan.instance}, the cheapest {known}. `sm-launch compare` lists the others.")
    chosen = spec.model_copy(update={"instance": plan.instance, "nodes": plan.nodes})
    if not spec.nodes:
        # With an origin, the count is the job's size and not that of its rehearsal.
        chosen._origins = {**spec._origins, "nodes": Origin("default", "instance: auto")}
    return chosen


def _read(spec: JobSpec, console: Console, online: bool, downloads: bool) -> Draft:
    job, s3 = draft(spec, "check"), None
    found = [each for each in (*job.plan.findings, *offline_findings(job)) if each.check not in _OF_HARDWARE]
    plan = job.plan.with_findings(found).unless_refused()
    builtin_trainer.refuse_without_data(plan)
    if online:
        from sm_launch.checks.account import online_checks

        job, s3 = pretrained_model.ask_hub(job), online_checks.ask(job).s3
    if downloads:
        plan = downloaded(plan, job, console)
    return dataclasses.replace(job, plan=DataCheck(console).read(plan, plan.channels, s3))


def _priced(named: list[str]) -> Iterator[tuple[str, prices.Price]]:
    for name, instance in INSTANCES.items():
        is_offered = instance.gpus and instance.family not in RETIRED_FAMILIES
        if (is_offered or name in named) and (price := prices.find(name, prices.DEFAULT_REGION, "training", False)):
            yield name, price


def _obstacles(job: Draft, forecaster: Forecaster, data_bytes: int) -> Iterator[Finding]:
    plan = job.plan
    yield from plan.with_findings([*plan.findings, *gpus.findings(job), *storage.of_size(job, data_bytes)]).errors
    work, choice = workload_of(plan, forecaster.shape), Sharding(plan.zero, plan.offload)
    if work and "gpu-memory" not in plan.skip_checks and not work.fits(choice):
        message = f"a batch of {work.batch} examples of {work.length} tokens does not fit {work.hardware.name}."
        yield Finding("error", message, work.advice((choice,)), "gpu-memory")
