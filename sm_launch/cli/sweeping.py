"""The command that runs a sweep, and its flags."""

from typing import Annotated, Any

from sm_launch.cli.commands import Yes, takes_job
from sm_launch.cli.flags import AsJson, app, flag


@app.command()
@takes_job
def sweep(
    given: Any,
    grid: Annotated[
        list[str] | None, flag("Values to try for a job key or an option. \\, is a comma.", "KEY=A,B")
    ] = None,
    parallel: Annotated[int | None, flag("The most runs at once. Default: 1 for rehearsals, else 4.", "N")] = None,
    dry_run: Annotated[bool, flag("List the runs and their ceiling; start nothing.", None, "--dry-run")] = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> int:
    """Run a job once for each row of a grid. --name and --budget are the whole sweep's."""
    from sm_launch.cli import sweep_actions

    return sweep_actions.sweep(given, grid or [], parallel, dry_run, as_json, yes)
