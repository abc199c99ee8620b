"""``--throughput-run``: a few timed steps in place of the job's training."""

from sm_launch.entry_points.hf.options.contradictions import NOT_FOR_THROUGHPUT, THROUGHPUT_STEPS
from sm_launch.errors import refusal
from sm_launch.plan import Plan
from sm_launch.planning.survey import Survey
from sm_launch.spec import JobSpec


def apply(plan: Plan, spec: JobSpec, survey: Survey) -> Plan:
    if not spec.throughput_run:
        return plan
    if not plan.task:
        raise refusal(
            f"a throughput run{spec._where('throughput_run')} needs the built-in trainer: "
            f"sm-launch cannot count the steps and samples of {plan.script}.",
            "Drop --throughput-run, and shorten the run with the script's own option, such as --hp max_steps=4.",
        )
    options = {key: value for key, value in plan.options.items() if key.replace("-", "_") not in NOT_FOR_THROUGHPUT}
    dropped = [key for key, value in spec.hyperparameters.items() if key not in options and value is not None]
    if plan.output_dir:
        dropped.append("output_dir")
    note = f"A throughput run takes {THROUGHPUT_STEPS} steps, times all but the first, and evaluates and saves nothing."
    if dropped:
        note += f" It leaves out {', '.join(dropped)}."
    options.update(max_steps=str(THROUGHPUT_STEPS), throughput_run="true")
    return plan.model_copy(update={"options": options, "output_dir": None}).adding(notes=[note])
