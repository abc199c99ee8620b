"""The command ``compare``."""

import math
from typing import Annotated

from sm_launch.cli.flags import AsJson, switch
from sm_launch.cli.job_commands import OnlyForTrain
from sm_launch.cli.job_flags import JobFlags, job_command
from sm_launch.cli.output import output, print_result


@job_command
def compare(
    job: JobFlags,
    online: Annotated[bool, switch("Also read data in S3, and the model's shape on the hub.", "--online")] = False,
    only_for_train: OnlyForTrain = False,
    as_json: AsJson = False,
) -> None:
    """Forecast a job's time and cost on each instance type that can hold it. Takes the flags of train."""
    from sm_launch.costs import budget_for
    from sm_launch.describe_plans import dollar_span, span
    from sm_launch.forecasts.choosing import options_for

    spec = job.spec()
    with output(as_json) as console:
        options = options_for(spec, console, online)
    quickest = min(options, key=lambda option: option.likely_seconds)
    rows, listed = [("instance", "nodes", "GPUs", "time", "cost", "")], []
    for option in options:
        plan, gpu = option.plan, option.plan.hardware and option.plan.hardware.gpu
        marks = {
            "cheapest": option is options[0],
            "quickest": option is quickest,
            f"ZeRO {plan.zero}": plan.zero is not None,
            "the budget may end it early": budget_for([plan], option.seconds[1]) > (spec.budget or math.inf),
        }
        gpus = f"{plan.nodes * plan.gpus} x {gpu.name}" if gpu else "none"
        remarks = ", ".join(mark for mark, holds in marks.items() if holds)
        figures = span(*option.seconds), dollar_span(*option.usd)
        rows.append((str(plan.instance), str(plan.nodes), gpus, *figures, remarks))
        hours, usd = [round(each / 3600, 5) for each in option.seconds], [round(each, 4) for each in option.usd]
        size = {"instance": plan.instance, "nodes": plan.nodes}
        listed.append({**size, "hours": hours, "usd": usd, "quickest": option is quickest, "basis": option.basis})
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines += [
        f"\nThis is a forecast, from {options[0].basis}.",
        "It includes start-up, at us-east-1's on-demand prices. The global batch grows with the number of GPUs.",
        "Take the first with --instance auto, or another with --instance TYPE --nodes N.",
    ]
    print_result(as_json, {"options": listed}, "\n".join(lines))
