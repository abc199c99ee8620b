"""The command that compares runs, and its flags."""

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from sm_launch.cli.flags import AsJson, app, flag
from sm_launch.errors import refusal

_FORMATS = "md", "csv", "html"


@app.command()
def report(
    names: Annotated[list[str], typer.Argument(metavar="SWEEP...", help="The names of sweeps, or of runs.")],
    form: Annotated[str | None, flag("By default the file's ending, or md.", "md|csv|html", "--format")] = None,
    output: Annotated[str | None, flag("Write it there, not to standard output.", "FILE", "--output", "-o")] = None,
    as_json: AsJson = False,
) -> int:
    """Compare runs by settings, scores, time and cost, and list their trials."""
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
        data = {"runs": [tables.as_data(row) for row in found], "compiler": verdicts, "output": file and str(file)}
        more = {"ranking": ranking, "trials": trials, "report": text if form and not file else None}
        _print(json.dumps({**data, **more}) + "\n")
    elif not file:
        _print(text)
    return 0


def _print(text: str) -> None:
    """In UTF-8, as the page says of itself, whatever the locale."""
    try:
        sys.stdout.buffer.write(text.encode())
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        # The reader has gone, as `| head` does. Python would complain as it flushes at exit.
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
