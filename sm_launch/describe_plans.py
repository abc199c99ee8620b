"""Plans, as people read them."""

import shlex

from sm_launch import costs
from sm_launch.bundle import packing
from sm_launch.entry_points.shared.wording import plural
from sm_launch.plan import ChannelData, Forecast, Plan
from sm_launch.traits import SUBMITTED_TO

MOST_SHOWN = 400


def headline(plan: Plan, dry_run: bool) -> str:
    if not plan.traits.is_rehearsal:
        if dry_run:
            return "Dry run: nothing was submitted. Drop --dry-run to submit."
        return f"Submitting to {plan.traits.title}."
    missing = [flag for flag, value in (("--instance TYPE", plan.instance), ("--role ARN", plan.role)) if not value]
    if plan.is_kept_local or not missing:
        missing.append(f"--backend {SUBMITTED_TO}")
    variables = " ".join(flag.removeprefix("--").split()[0].upper() + "=..." for flag in missing)
    what = "a dry run of a rehearsal" if dry_run else "a rehearsal on this machine"
    return f"This is {what}: nothing was submitted. To submit, add {' and '.join(missing)} (make: {variables})."


def describe_plan(plan: Plan, contents: packing.Bundle, backend_rows: list[tuple[str, str]]) -> str:
    arguments, inputs = shlex.join(plan.arguments), {channel: option for option, channel in plan.inputs.items()}
    rows = [
        ("job", plan.name),
        ("script", f"the built-in trainer ({plan.task})" if plan.task else f"{plan.script} in {plan.source_dir}"),
        ("from", plan.repository or ""),
        ("arguments", arguments if len(arguments) <= MOST_SHOWN else arguments[:MOST_SHOWN] + " ..."),
        *(
            (f"input {inputs[name]}" if name in inputs else f"data {name}", place + _contents(plan.data.get(name)))
            for name, place in plan.channels.items()
        ),
        *(
            (f"data {name}", f"from the train channel's files{_contents(data)}")
            for name, data in plan.data.items()
            if name not in plan.channels
        ),
        ("environment", " ".join(f"{k}={shlex.quote(v)}" for k, v in plan.without_secrets().environment.items())),
        ("secrets", _secrets(plan)),
        ("bundle", f"{len(contents)} files, {packing.size(contents) / 1e6:.1f} MB, started by {plan.entry_point}"),
        *backend_rows,
        ("forecast", "\n".join(_forecast(plan, each) for each in plan.forecasts)),
        ("processes", describe_processes(plan)),
    ]
    return "\n".join([table(rows), *plan.notes, *map(str, plan.findings)])


def describe_commands(plan: Plan) -> str:
    return "\n\n".join(f"On {host}:\n  {command}" for host, command in plan.without_secrets().commands().items())


def describe_processes(plan: Plan) -> str:
    """Why a script is not started once a GPU, if it is not."""
    if not plan.one_process:
        return ""
    text = f"{plan.script} runs as one process a host"
    if plan.gpus > 1:
        text += f", which sees all {plan.gpus} GPUs"
    text += f": {plan.one_process.reason}. --procs N (procs=N) overrules that."
    hosts, _ = plan.running_size
    if plan.traits.is_rehearsal and hosts > 1 and plan.is_ungrouped and plan.one_process.cause != "spawns":
        text += "\nThe hosts form no group: each runs the whole script by itself."
    return text


def describe_cost(plan: Plan) -> str:
    has_fallbacks, plan = bool(plan.fallbacks), plan.dearest
    most = costs.ceiling(plan)
    if not plan.price or most is None:
        region = f" in {plan.region}" if plan.region else ""
        return f"not known: there is no price at hand for {plan.instance}{region}"
    hourly = f"{costs.dollars(costs.cost(plan.price, plan.nodes, 3600))} an hour"
    if plan.nodes > 1:
        hourly += f" ({plan.nodes} x ${plan.price.usd_per_hour:g})"
    if plan.sagemaker.use_spot_instances:
        hourly += " on demand, and less on spot"
    if has_fallbacks:
        hourly += f" on the dearest type, {plan.instance}"
    if plan.sagemaker.training_plan:
        hourly += " on demand, which the training plan has paid for ahead"
    budget = f", within the budget of {costs.dollars(plan.budget)}" if plan.budget else ""
    return f"{hourly}; at most {costs.dollars(most)}{budget} ({plan.price.source})"


def span(low: float, high: float) -> str:
    """A range of seconds, in the unit that suits its upper end."""
    unit, size = ("s", 1) if high < 120 else ("min", 60) if high < 7200 else ("h", 3600)
    ends = dict.fromkeys(f"{float(f'{seconds / size:.2g}'):,g}" for seconds in (low, high))
    return f"{' to '.join(ends)} {unit}"


def dollar_span(low: float, high: float) -> str:
    return f"{costs.dollars(low)} to {costs.dollars(high)}"


def _forecast(plan: Plan, forecast: Forecast) -> str:
    there = plan.on(forecast.instance)
    where = f"{there.nodes} x {forecast.instance}" if forecast.instance else forecast.kind
    if not forecast.seconds:
        return f"nothing to go on for {where}: {forecast.basis}"
    text = f"{span(*forecast.seconds)} on {where}"
    if forecast.instance and there.price:
        text += f", {dollar_span(*(costs.of_run(there, there.price, each) for each in forecast.seconds))}"
    return f"{text}, from {forecast.basis}"


def describe_data(plan: Plan) -> str:
    """What a check found in the channels, without the rest of the plan."""
    return table([(f"data {name}", _contents(data).lstrip()) for name, data in plan.data.items()])


def _contents(data: ChannelData | None) -> str:
    """Lines to put under a channel's place."""
    if data is None:
        return ""
    counts = [plural(data.examples or 0, "example")]
    if data.labels:
        counts.append(plural(data.labels, "label"))
    if data.dropped:
        counts.append(f"{plural(data.dropped, 'row')} dropped")
    lines = data.notes if data.examples is None else (", ".join(counts), *data.notes)
    return "".join(f"\n{line}" for line in lines)


def _secrets(plan: Plan) -> str:
    source = "{} in Secrets Manager" if plan.traits.fetches_secrets else "this shell (on SageMaker, from {})"
    return "\n".join(f"{name} from {source.format(secret_id)}" for name, secret_id in plan.secrets.items())


def table(rows: list[tuple[str, str]]) -> str:
    rows = [(label, text) for label, text in rows if text]
    width = max([12, *(len(label) for label, _ in rows)])
    return "\n".join(f"  {label:<{width}} " + text.replace("\n", "\n" + " " * (width + 3)) for label, text in rows)
