"""The commands for many runs: sweep and report."""

import os
from pathlib import Path
from typing import Annotated

import typer

from sm_launch.cli.flags import AsJson, Yes, app, flag, switch
from sm_launch.cli.job_flags import JobFlags, job_command
from sm_launch.cli.output import print_result, print_utf8, until_pipe_closes
from sm_launch.errors import refusal

_FORMATS = "md", "csv", "html"


@job_command
def sweep(
    job: JobFlags,
    grid: Annotated[
        list[str] | None, flag("Values to try for a job key or an option. \\, is a comma.", "KEY=A,B")
    ] = None,
    parallel: Annotated[int | None, flag("The most runs at once. Default: 1 for rehearsals, else 4.", "N")] = None,
    dry_run: Annotated[bool, switch("List the runs and their ceiling; start nothing.", "--dry-run")] = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> int:
    """Run a job once for each row of a grid. --name and --budget are the whole sweep's."""
    from sm_launch.cli.sweep_session import run_sweep

    return run_sweep(job, grid or [], parallel, dry_run, as_json, yes)


@app.command()
def report(
    names: Annotated[list[str], typer.Argument(metavar="SWEEP...", help="The names of sweeps, or of runs.")],
    form: Annotated[str | None, flag("By default the file's ending, or md.", "md|csv|html", "--format")] = None,
    output: Annotated[str | None, flag("Write it there, not to standard output.", "FILE", "--output", "-o")] = None,
    as_json: AsJson = False,
) -> None:
    """Compare runs by settings, scores, time and cost, and show where the model goes wrong."""
    if form is not None and form not in _FORMATS:
        raise typer.BadParameter(f"it is md, csv or html, not {form!r}", param_hint="--format")
    from sm_launch.console import Console
    from sm_launch.reports import remarks, rows, tables, trial_tables

    file, console = Path(os.path.abspath(os.path.expanduser(output))) if output else None, Console()
    found = rows.gather(names, console)
    ending = file.suffix[1:].lower() if file else ""
    chosen = form or (ending if ending in _FORMATS else "md")
    if chosen == "html":
        from sm_launch.reports.page import as_html as render
    else:
        render = tables.as_csv if chosen == "csv" else tables.as_markdown
    text = render(", ".join(names), found)
    verdicts, ranking = remarks.compiler_verdicts(found), remarks.ranking(found)
    trials = [{"run": row.run, **trial_tables.as_data(row.score)} for row in found if row.score]
    if chosen == "csv":
        # CSV has no place for a sentence.
        of_trials = [f"{each['run']}: {' '.join(each['remarks'])}" for each in trials]
        for sentence in filter(None, [ranking, *verdicts, *of_trials]):
            console.say(sentence)
    if file:
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(text.encode())
        except OSError as error:
            raise refusal(f"{file} cannot be written: {error.strerror}.", "Give another --output.") from None
        console.say(f"The report is in {file}")
    if as_json:
        data = {"runs": [tables.as_json(row) for row in found], "compiler": verdicts, "output": file and str(file)}
        more = {"ranking": ranking, "trials": trials, "report": text if form and not file else None}
        print_result(as_json, {**data, **more})
    elif not file:
        # The page says of itself that it is in UTF-8.
        with until_pipe_closes():
            print_utf8(text)
