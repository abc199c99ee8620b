"""The command that shows a job's examples."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sm_launch.cli.commands import takes_job
from sm_launch.cli.flags import AsJson, app
from sm_launch.errors import refusal

if TYPE_CHECKING:
    from sm_launch.console import Console
    from sm_launch.entry_points.hf.dataset.marking import Piece
    from sm_launch.plan import Plan
    from sm_launch.spec import JobSpec


@app.command()
@takes_job
def preview(
    given: Any,
    rows: Annotated[int, typer.Option(help="How many of the first rows to show.", metavar="N", min=1, max=1000)] = 3,
    dry_run: Annotated[bool, typer.Option("--dry-run", hidden=True)] = False,
    no_wait: Annotated[bool, typer.Option("--no-wait", hidden=True)] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", hidden=True)] = False,
    as_json: AsJson = False,
) -> int:
    """Show the first examples as the built-in trainer will see them. Takes the flags of train."""
    from sm_launch.checks.data import example_preview
    from sm_launch.cli.output import output
    from sm_launch.describe_plans import describe_data
    from sm_launch.entry_points.hf.dataset.marking import marked

    with output(as_json) as (console, out):
        plan = _checked_plan(given.spec(), console)
        examples = example_preview.examples(plan, rows)
        console.say("\n".join([describe_data(plan), *map(str, plan.findings)]))
        if as_json:
            listed = [[_as_json(piece) for piece in example.pieces] for example in examples]
            print(json.dumps({"examples": listed, "rows": [example.where for example in examples]}), file=out)
            return 0
        console.say("The loss reads what is within [[ ]].")
        for example in examples:
            cut = " (cut to max_seq_length)" if example.is_cut else ""
            console.say(f"\n{example.where}{cut}:")
            console.say(marked(example.pieces))
    return 0


def _checked_plan(spec: "JobSpec", console: "Console") -> "Plan":
    """Only what decides the examples is checked, so a job may be previewed before it has its role or its instance."""
    from sm_launch.checks import options
    from sm_launch.checks.data.data_check import DataCheck
    from sm_launch.planning import builtin_trainer
    from sm_launch.planning.draft import downloaded, draft

    if spec.script:
        raise refusal("preview shows the built-in trainer's examples, not a script's.", "Give --task and --data.")
    job = draft(spec)
    found = [finding for finding in job.plan.findings if finding.check in (None, "data")]
    plan = job.plan.with_findings([*found, *options.findings(job)]).unless_refused()
    builtin_trainer.refuse_without_data(plan)
    plan = downloaded(plan, job, console)
    return DataCheck(console).read(plan, plan.channels)


def _as_json(piece: "Piece") -> dict[str, object]:
    return {key: value for key, value in piece._asdict().items() if value is not None}
