"""The commands for a run that has been started, and their flags."""

from typing import Annotated

import typer

from sm_launch.cli.commands import Yes
from sm_launch.cli.flags import AsJson, NoWait, RunName, app, flag


@app.command()
def runs(as_json: AsJson = False) -> int:
    """List the runs, newest first, and the endpoints that are billed."""
    from sm_launch.cli import watching

    return watching.list_runs(as_json)


@app.command()
def status(run: RunName, as_json: AsJson = False) -> int:
    """Show how a run stands, and what a finished one cost."""
    from sm_launch.cli import watching

    return watching.status(run, as_json)


@app.command()
def logs(
    run: RunName,
    follow: Annotated[
        bool, flag("Go on until the run ends. Ctrl-C leaves it running.", None, "--follow", "-f")
    ] = False,
) -> int:
    """Print the log of all of a run's hosts."""
    from sm_launch.cli import watching

    return watching.logs(run, follow)


@app.command()
def stop(
    run: RunName,
    no_wait: Annotated[bool, flag("Ask it to stop and return.", None, "--no-wait")] = False,
    as_json: AsJson = False,
) -> int:
    """Stop a run, with time for it to save."""
    from sm_launch.cli import watching

    return watching.stop(run, not no_wait, as_json)


@app.command()
def resume(
    run: RunName,
    budget: Annotated[float | None, flag("A new budget, for all of the run's jobs together.", "USD")] = None,
    no_wait: NoWait = False,
    yes: Yes = False,
    allow_changed_data: Annotated[
        bool, flag("Go on although the data's files have changed.", None, "--allow-changed-data")
    ] = False,
    skip_check: Annotated[list[str] | None, flag("With secrets, send the run's token again.", "NAME")] = None,
    as_json: AsJson = False,
) -> int:
    """Continue a killed, stopped or failed run from its checkpoints."""
    if budget is not None and not 0 < budget <= 1e9:
        raise typer.BadParameter("it must be above 0 and at most 1,000,000,000", param_hint="--budget")
    from sm_launch.cli import actions

    return actions.resume(run, not no_wait, as_json, budget, yes, allow_changed_data, skip_check or ())


@app.command()
def fetch(
    run: RunName,
    folder: Annotated[str | None, typer.Argument(metavar="[DIR]", help="By default ./RUN.", show_default=False)] = None,
    as_json: AsJson = False,
) -> int:
    """Put a run's model, unpacked, in a folder. No file there is overwritten."""
    from sm_launch.cli import watching

    return watching.fetch(run, folder, as_json)
