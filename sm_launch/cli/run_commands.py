"""The commands for a run that has been started: runs, status, logs, stop, resume, fetch and clean."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sm_launch.cli.flags import AsJson, NoWait, RunName, Yes, app, flag, switch
from sm_launch.cli.job_commands import start_and_follow
from sm_launch.cli.output import output, print_result, print_utf8, until_pipe_closes

if TYPE_CHECKING:
    from sm_launch.runs.records import Record
    from sm_launch.serving.endpoints import Endpoint


@app.command()
def runs(
    remote: Annotated[bool, switch("List the account's runs on SageMaker, from every machine.", "--remote")] = False,
    as_json: AsJson = False,
) -> None:
    """List the runs, newest first, and the endpoints that are billed."""
    from sm_launch import control
    from sm_launch.console import Console
    from sm_launch.describe_plans import table
    from sm_launch.describe_runs import describe_all
    from sm_launch.serving import endpoints

    if remote:
        from sm_launch.backends.sagemaker import account_runs
    records, live = (account_runs if remote else control).everything(Console()), endpoints.live(Console())
    data, text = {"runs": [_as_json(record, live) for record in records]}, describe_all(records)
    if live:
        data["endpoints"] = [dataclasses.asdict(each) for each in live]
        text += "\n\nEndpoints, billed until they are removed:\n" + table([(each.run, str(each)) for each in live])
    print_result(as_json, data, text)


@app.command()
def status(run: RunName, as_json: AsJson = False) -> None:
    """Show how a run stands, with its time left and its cost so far."""
    from sm_launch import control
    from sm_launch.runs import records
    from sm_launch.serving import endpoint_record

    meant = [each for each in endpoint_record.everything() if each.answers_to(run)]
    # Until an update is over, the endpoint is the earlier run's.
    deployed = [each.run for each in meant if not each.replaces or len(meant) == 1]
    if len(deployed) == 1 and run not in records.all_names():
        run = deployed[0]
    _print_run(control.with_progress(control.current(run)), as_json)


@app.command()
def logs(
    run: RunName,
    follow: Annotated[bool, switch("Go on until the run ends. Ctrl-C leaves it running.", "--follow", "-f")] = False,
) -> None:
    """Print the log of all of a run's hosts."""
    from sm_launch import control
    from sm_launch.backends import backend_of
    from sm_launch.console import Console, readable_log
    from sm_launch.describe_runs import describe_run

    record, console, written = control.current(run), Console(), False

    def write(lines: bytes) -> None:
        nonlocal written
        written = True
        print_utf8(readable_log(lines.decode(errors="backslashreplace"), colours=sys.stdout.isatty()))

    with until_pipe_closes():
        try:
            backend_of(record.plan).logs(record, write, console, follow)
        except KeyboardInterrupt:
            if record.run.status == "InProgress":
                console.say(f"\nThe run goes on. To stop it: {record.command('stop')}")
            raise
        if not written:
            console.say(f"{run} has no log yet." if record.run.status == "InProgress" else f"{run} has no log.")
        if follow:
            console.say(describe_run(record))


@app.command()
def stop(
    run: RunName,
    no_wait: Annotated[bool, switch("Ask it to stop and return.", "--no-wait")] = False,
    as_json: AsJson = False,
) -> None:
    """Stop a run, with time for it to save."""
    from sm_launch import control
    from sm_launch.console import Console

    record = control.current(run)
    control.stop(record, Console(), not no_wait)
    _print_run(record, as_json)


@app.command()
def resume(
    run: RunName,
    budget: Annotated[float | None, flag("A new budget, for all of the run's jobs together.", "USD")] = None,
    no_wait: NoWait = False,
    yes: Yes = False,
    allow_changed_data: Annotated[
        bool, switch("Go on although the data's files have changed.", "--allow-changed-data")
    ] = False,
    skip_check: Annotated[list[str] | None, flag("With secrets, send the run's token again.", "NAME")] = None,
    as_json: AsJson = False,
) -> int:
    """Continue a killed, stopped or failed run from its checkpoints."""
    if budget is not None and not 0 < budget <= 1e9:
        raise typer.BadParameter("it must be above 0 and at most 1,000,000,000", param_hint="--budget")
    from sm_launch import control
    from sm_launch.cli import consent
    from sm_launch.sweeps.resuming import restart

    record = control.recorded(run)
    if "secrets" not in (skip_check or ()):
        consent.refuse_to_send_tokens(record)
    if not (yes or budget):
        consent.ask_to_resume(record)
    return start_and_follow(lambda console: restart(run, console, budget, allow_changed_data), not no_wait, as_json)


@app.command()
def fetch(
    run: RunName,
    folder: Annotated[str | None, typer.Argument(metavar="[DIR]", help="By default ./RUN.", show_default=False)] = None,
    as_json: AsJson = False,
) -> None:
    """Put a run's model, unpacked, in a folder. No file there is overwritten."""
    from sm_launch import control
    from sm_launch.cli import model_argument
    from sm_launch.console import Console

    console = Console()
    with contextlib.ExitStack() as stack:
        # A folder with the run's name is where the model goes, and not where it comes from.
        if run.startswith("s3://"):
            record = stack.enter_context(model_argument.opened(run, console))
        else:
            record = model_argument.run_named(run, console)
        usual = record.run.name if record.scratch else run
        target = Path(os.path.abspath(os.path.expanduser(folder) if folder else usual))
        control.fetch(record, target, console)
    if record.run.status != "Completed":
        console.say(f"warning: the run ended as {record.run.status}, so this is the model as far as it had come.")
    print_result(as_json, {**dataclasses.asdict(record.run), "folder": str(target)}, f"The model is in {target}")


@app.command()
def clean(
    run: RunName,
    model: Annotated[bool, switch("Remove its model, output and log too.", "--model")] = False,
    yes: Annotated[bool, switch("Do not ask.", "--yes", "-y")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what a run keeps in S3 and on disk, and remove it. Its model stays, and whatever is in use."""
    from sm_launch import cleaning
    from sm_launch.cli import consent
    from sm_launch.describe_runs import describe_holdings

    with output(as_json) as console:
        found = cleaning.clean(run, model, None if yes else lambda shown: consent.ask_to_clean(shown, console))
    rows = [
        {"kind": h.kind, "place": h.place, "files": len(h.files), "bytes": sum(h.files.values()), "kept": h.kept}
        for h in found
    ]
    print_result(as_json, {"name": run, "holdings": rows}, describe_holdings(found, "removed"))


def _print_run(record: Record, as_json: bool) -> None:
    from sm_launch.console import Console
    from sm_launch.describe_runs import describe_run
    from sm_launch.serving import endpoints

    live = endpoints.live(Console(), record.run.name)
    print_result(as_json, _as_json(record, live), describe_run(record, [("endpoint", str(each)) for each in live]))


def _as_json(record: Record, live: list[Endpoint]) -> dict[str, object]:
    own = [dataclasses.asdict(each) for each in live if each.run == record.run.name]
    return dataclasses.asdict(record.run) | ({"endpoint": own[-1]} if own else {})
