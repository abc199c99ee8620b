"""A plan's forecasts: the model's figures, corrected by the user's own runs, and the limits that they would pass."""

import contextlib
import functools
import math
import os
from statistics import median
from typing import NamedTuple

from sm_launch import costs
from sm_launch.describe_plans import span
from sm_launch.entry_points.shared.instances import INSTANCES, Instance
from sm_launch.entry_points.shared.wording import plural
from sm_launch.errors import JobError
from sm_launch.forecasts import script_work, trainer_time
from sm_launch.forecasts.step_time import Device, cpu_of, gpu_of
from sm_launch.plan import Forecast, Modelled, Plan
from sm_launch.planning.draft import Draft
from sm_launch.planning.survey import may_ask_aws
from sm_launch.planning.workload import GivenOptions
from sm_launch.runs import data_changes, records
from sm_launch.runs.records import Record
from sm_launch.spec import DAY

# A range runs from the likely time divided by one of these to that time multiplied by it.
PUBLISHED_SPREAD, _OWN_SPREAD, _CPU_SPREAD = 1.4, 1.25, 2.5
_RUNS_READ, _RUNS_USED = 100, 3
# A run whose examples cost this many times more or less is held up by other things.
_ALIKE = 20
# A script may take this long to import its libraries and load its model.
_LOADING_SECONDS = 30
# A script's run is not scaled if the result could be out by more than this factor.
_WIDEST = 3
_ONE_EPOCH = "One epoch of this job is enough"


class Place(NamedTuple):
    """Where a job runs. Runs in places of one ``kind`` correct each other's forecasts."""

    kind: str
    device: Device
    world: int
    # None on this machine, and on a cluster that names no type.
    instance: Instance | None = None
    is_billed: bool = False
    # Without this the device is a stand-in, which only the user's runs give a scale.
    is_known: bool = True


def place_of(plan: Plan, as_rehearsed: bool) -> Place:
    stand_in = gpu_of(INSTANCES["ml.p4d.24xlarge"], plan.nodes)
    assert stand_in
    hardware, world = plan.hardware, math.prod(plan.running_size) if as_rehearsed else plan.nodes * plan.workers
    if as_rehearsed and plan.is_rehearsed_on_cpu:
        threads = GivenOptions({**os.environ, **plan.environment}).number("OMP_NUM_THREADS") or math.inf
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return Place("this machine's CPU", cpu_of(min(usable / world, threads)), world)
    if as_rehearsed:
        return Place("this machine's GPUs", stand_in, world, is_known=False)
    is_billed = not plan.allocation
    if not hardware:
        device = stand_in if plan.gpus else cpu_of(1)
        return Place(f"the cluster's {'GPUs' if plan.gpus else 'CPUs'}", device, world, is_known=False)
    if not hardware.gpus or (plan.task and GivenOptions(plan.options).is_on("use_cpu", "no_cuda")):
        # An "xlarge" has two cores, and the number before it multiplies them.
        size = hardware.name.rpartition(".")[2].removesuffix("xlarge") or "1"
        cores = 2 * int(size) if size.isdecimal() else 1
        return Place(f"ml.{hardware.family}", cpu_of(cores / plan.workers), world, hardware, is_billed)
    gpu = gpu_of(hardware, plan.nodes)
    owner, name = "the" if is_billed else "the cluster's", hardware.gpu.name if hardware.gpu else hardware.name
    return Place(f"{owner} {name}", gpu or stand_in, world, hardware, is_billed, is_known=gpu is not None)


class Forecaster:
    """Forecasts one job wherever it might run. The user's runs are read once."""

    def __init__(self, job: Draft, online: bool) -> None:
        digest = None if job.plan.task else script_work.source_digest(job)
        self.plan, self._online = job.plan.model_copy(update={"source_digest": digest}), online
        self.shape = trainer_time.shape_for(job) if job.plan.task else None
        self._guess = "" if self.shape == job.shape else "the model's size as its name gives it, "

    @functools.cached_property
    def _runs(self) -> list[Record]:
        """The latest first."""
        changed, found = {}, []
        for name in records.all_names():
            with contextlib.suppress(OSError):
                changed[name] = records.run_folder(name).stat().st_mtime
        for name in sorted(changed, key=changed.__getitem__, reverse=True)[:_RUNS_READ]:
            with contextlib.suppress(JobError):
                found.append(records.load(name))
        return [record for record in found if record.run.status in ("Completed", "Stopped")]

    def forecast(self, plan: Plan, as_rehearsed: bool = False) -> Forecast:
        place = place_of(plan, as_rehearsed)
        found = self._of_trainer(plan, place) if plan.task else self._of_script(plan, place)
        where = None if as_rehearsed or not place.instance else place.instance.name
        return found.model_copy(update={"instance": where, "kind": place.kind})

    def _of_trainer(self, plan: Plan, place: Place) -> Forecast:
        if not self.shape:
            return Forecast(basis="the model's size is not known. Fetch it with: hf download MODEL config.json")
        if "train" not in plan.tokens:
            return Forecast(basis="the data was not read. What is in S3 is read by --online, and on submission")
        model = trainer_time.modelled(plan, self.shape, place.device, place.world, place.is_billed)
        runs = self._nearest(model, place)
        if not (runs or place.is_known):
            fix = "A short one is enough, such as with --hp max_steps=30"
            return Forecast(basis=f"no run has been timed there. {fix}", modelled=model)
        slowness = median(_slowness(*each) for each in runs) if runs else 1.0
        around = [ratio for each in runs if (ratio := _slowness_around(*each))]
        working = (slowness * (model.training + model.evaluating) + model.answering) * _repeats(plan)
        likely = working + model.around * (median(around) if around else 1.0)
        spread, source = PUBLISHED_SPREAD, "published runs"
        if place.device.is_cpu:
            spread, source = _CPU_SPREAD, "a typical CPU"
        if runs:
            source = f"your {plural(len(runs), 'run')} on {place.kind}"
            spread = _OWN_SPREAD if _distance(model, runs[0][1]) < math.log(_ALIKE) else spread
        tokens = plan.tokens["train"]
        how = "by the model's tokenizer" if tokens.by_tokenizer else "estimated from words"
        basis = f"{model.samples:,} examples of about {tokens.mean:,.0f} tokens ({how}), {self._guess}and {source}"
        return Forecast(seconds=(round(likely / spread, 1), round(likely * spread, 1)), basis=basis, modelled=model)

    def _nearest(self, model: Modelled, place: Place) -> list[tuple[Record, Modelled]]:
        """The runs in such a place whose examples cost most nearly as much, with what was modelled of each."""
        timed = (record for record in self._runs if _number(record, "train_samples_per_second"))
        runs = [
            (record, forecast.modelled)
            for record in timed
            if (forecast := _forecast_of(record)) and forecast.kind == place.kind and forecast.modelled
        ]
        runs.sort(key=lambda each: _distance(model, each[1]))
        return [each for each in runs if _distance(model, each[1]) < math.log(_ALIKE)][:_RUNS_USED] or runs[:1]

    @functools.cached_property
    def _script_runs(self) -> tuple[list[tuple[Record, set[float]]], str]:
        """The runs that tell of a user's script, each with how many times its work the job may have; or why none."""
        plan, alike, reasons = self.plan, [], []
        data = functools.cache(lambda: data_changes.take(plan, self._online))
        for record in filter(_is_whole, self._runs):
            if (record.plan.source_dir, record.plan.script) != (plan.source_dir, plan.script):
                continue
            try:
                longer = script_work.lengthening(record.plan, plan) * _repeats(plan) / _repeats(record.plan)
                alike.append((record, {longer * each for each in script_work.data_growths(record, plan, data())}))
            except (script_work.Unlike, JobError) as error:
                reasons.append(f"the run {record.run.name} {error}")
        return alike, reasons[0] if reasons else f"no run of {plan.script} has completed here"

    @property
    def least_memory(self) -> int:
        """All that is known of a script's memory is where it has fitted."""
        runs = [] if self.plan.task else [record.ran_as for record, _ in self._script_runs[0]]
        return min((each.hardware.gpu_memory_gb for each in runs if each.hardware and not each.rehearsal), default=0)

    def _of_script(self, plan: Plan, place: Place) -> Forecast:
        runs, reason = self._script_runs
        found = [_from_run(record, growths, plan, place) for record, growths in runs]
        nothing = Forecast(basis=f"{reason}. {_ONE_EPOCH}")
        # The narrowest range is from the run that is most like the job.
        return min(found, key=lambda f: f.seconds[1] / f.seconds[0] if f.seconds else math.inf, default=nothing)


def _from_run(record: Record, growths: set[float], plan: Plan, place: Place) -> Forecast:
    there = place_of(record.ran_as, as_rehearsed=bool(record.plan.rehearsal))
    seconds, name = record.run.seconds or 0, f"the run {record.run.name}"
    if there.kind != place.kind and not (there.is_known and place.is_known):
        return Forecast(basis=f"{name} was on {there.kind}, which says nothing of {place.kind}")
    # The start-up does not grow with the work, and how much of the run it took is known only roughly.
    usual, new = (trainer_time.start_and_end(0, each.is_billed) for each in (there, place))
    starts = min(usual, seconds) / 2, min(2 * usual + _LOADING_SECONDS, seconds)
    parts = [(start, (seconds - start) * growth) for start in starts for growth in growths]
    amount = " to ".join(dict.fromkeys(f"{float(f'{each:.2g}'):,.10g}" for each in (min(growths), max(growths))))
    if max(map(sum, parts)) > _WIDEST * min(map(sum, parts)):
        why = "was mostly start-up" if max(growths) < 2 * min(growths) else "had other data"
        return Forecast(basis=f"{name} {why}, and this job has {amount} times its work. {_ONE_EPOCH}")
    # What holds a script up is not known, so it may gain all that the hardware offers, or little of that.
    whole = _power(there, record.ran_as) / _power(place, plan)
    least = 1.0 if there.device.is_cpu and whole < 1 else math.sqrt(whole)
    times = [(start if new == usual else new) + work * pace for start, work in parts for pace in (whole, least)]
    spread, scaled = (_OWN_SPREAD, "") if growths == {1} else (PUBLISHED_SPREAD, f", with {amount} times its work")
    ends = max(round(min(times) / spread, 1), 0.1), round(max(times) * spread, 1)
    return Forecast(seconds=ends, basis=f"{name} on {there.kind}{scaled}")


def with_forecasts(job: Draft) -> Plan:
    """The plan with a forecast for each place where it may run, and a warning if a limit would cut it short."""
    forecaster = Forecaster(job, may_ask_aws(job.purpose, job.plan.traits))
    plan = forecaster.plan
    found = [forecaster.forecast(each) for each in plan.choices if each.has_full_size]
    if plan.instance and (spans := [each.seconds for each in found if each.seconds]):
        plan = _with_limit_warning(plan, min(low for low, _ in spans), max(high for _, high in spans))
    if plan.rehearsal:
        found.insert(0, forecaster.forecast(plan, as_rehearsed=True))
    return plan.with_findings(plan.findings).model_copy(update={"forecasts": tuple(found)})


def _with_limit_warning(plan: Plan, low: float, high: float) -> Plan:
    limit, dearest = plan.sagemaker.max_run, plan.dearest
    if high <= limit:
        return plan
    needed, flags, what = math.ceil(high + costs.STOPPING_SECONDS), [], "the time limit"
    if plan.budget and dearest.price and (enough := costs.budget_for([plan], high)) > plan.budget:
        flags.append(f"--budget {enough}")
        if costs.seconds_within(plan.budget, dearest.price, dearest) <= limit:
            what = f"the budget of {costs.dollars(plan.budget)}"
    limits = {"max_run": costs.QUOTA_SECONDS if plan.budget else limit, **plan.given_limits}
    longest = min(needed, max(costs.QUOTA_SECONDS, limit))
    flags += (f"--set {key}={longest}" for key, seconds in limits.items() if seconds < longest)
    # The forecast includes the model's upload, which may come after the limit.
    end = limit + plan.upload_seconds
    chance = "will" if low > end else "will probably" if math.sqrt(low * high) > end else "may"
    allowed = f"it allows {span(limit, limit)}, and the forecast is {span(low, high)}"
    steps = [f"give {' '.join(flags)}"] if flags else []
    if longest < needed:
        steps.append(f"`resume` it each {longest / DAY:g} days, which is as long as one job may run")
    fix = f"To let it finish, {' and '.join(steps)}."
    return plan.with_warning(f"{what} {chance} end the job early: {allowed}.", fix, "forecast")


def _forecast_of(record: Record) -> Forecast | None:
    ran_on = None if record.plan.rehearsal or not record.ran_as.hardware else record.ran_as.hardware.name
    return next((each for each in record.plan.forecasts if each.instance == ran_on), None)


def _number(record: Record, metric: str) -> float:
    value = record.run.metrics.get(metric)
    return value if isinstance(value, int | float) and 0 < value < math.inf else 0


def _distance(one: Modelled, other: Modelled) -> float:
    return abs(math.log(one.training / one.samples * other.samples / other.training))


def _slowness(record: Record, model: Modelled) -> float:
    """The pace holds for a run that was resumed or stopped, too."""
    return model.samples / _number(record, "train_samples_per_second") / model.training


def _slowness_around(record: Record, model: Modelled) -> float | None:
    """Of all but the steps and evaluations. Only a run that trained in one go tells."""
    runtime, slowness = _number(record, "train_runtime"), _slowness(record, model)
    if not _is_whole(record) or record.plan.trials or runtime < 0.8 * slowness * model.training:
        return None
    rest = (record.run.seconds or 0) - runtime - slowness * model.evaluating - model.answering
    return max(rest / model.around, 0.2)


def _is_whole(record: Record) -> bool:
    run = record.run
    return run.status == "Completed" and bool(run.seconds) and not (run.interruption or record.jobs.earlier)


def _repeats(plan: Plan) -> int:
    return len(plan.trials.seeds) if plan.trials else 1


def _power(place: Place, plan: Plan) -> float:
    """A script's time goes to products and to memory in unknown parts. More workers share epochs, but not steps."""
    shares = not (plan.is_ungrouped or GivenOptions(plan.options).number("max_steps"))
    return math.sqrt(place.device.half_flops * place.device.memory_bytes) * (place.world if shares else 1)
