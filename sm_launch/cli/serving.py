"""The commands that serve a run's model, and their flags."""

import json
from typing import Annotated

import typer

from sm_launch.cli.flags import AsJson, RunName, app, flag
from sm_launch.cli.interrupts import interruptible


@app.command()
def serve(
    run: RunName,
    port: Annotated[int, typer.Option(help="0 takes any free one.", metavar="N", min=0, max=65535)] = 8080,
) -> int:
    """Serve a run's model on 127.0.0.1, as an endpoint would."""
    from sm_launch.cli import serving_actions
    from sm_launch.cli.output import output

    with interruptible(), output(False) as (console, _):
        return serving_actions.serve(run, port, console)


@app.command()
def predict(
    run: RunName,
    given: Annotated[str, typer.Argument(help="Text, JSON, @FILE, or - for standard input.", metavar="INPUT")],
    endpoint: Annotated[bool, flag("Ask the deployed endpoint. RUN may be its name.", None, "--endpoint")] = False,
    content_type: Annotated[str | None, flag("Send INPUT as it is, with this type.", "TYPE")] = None,
    as_json: Annotated[bool, typer.Option("--json", hidden=True)] = False,
) -> int:
    """Ask a run's model once, and print its answer."""
    from sm_launch.cli import serving_actions
    from sm_launch.cli.output import output

    with interruptible(), output(True) as (console, out):
        return serving_actions.predict(run, given, content_type, endpoint, console, out)


@app.command()
def deploy(
    run: RunName,
    instance: Annotated[str | None, flag("Default: ml.g4dn.xlarge after GPUs, else ml.m5.xlarge.", "TYPE")] = None,
    role: Annotated[str | None, flag("The execution role. Default: the job's.", "ARN")] = None,
    region: Annotated[str | None, flag("The AWS region. Default: the job's.", "NAME")] = None,
    name: Annotated[str | None, flag("The endpoint's name. Default: the run's.", "NAME", "--name")] = None,
    dry_run: Annotated[bool, flag("Show the price and the requests; make nothing.", None, "--dry-run")] = False,
    no_wait: Annotated[bool, flag("Start the endpoint and return.", None, "--no-wait")] = False,
    as_json: AsJson = False,
) -> int:
    """Check a run's model archive, and put it on a SageMaker endpoint."""
    from sm_launch.cli.output import output
    from sm_launch.serving import deploying
    from sm_launch.serving.endpoint_requests import Wishes

    wishes = Wishes(instance, role, region, name)
    with interruptible(), output(as_json) as (console, out):
        if dry_run:
            result = deploying.dry_run(run, wishes, console)
        else:
            result = deploying.deploy(run, wishes, not no_wait, console)
        if as_json:
            print(json.dumps(result), file=out)
        elif dry_run:
            console.say(json.dumps(result["requests"], indent=1))
    return 1 if result["failure_reason"] else 0


@app.command()
def undeploy(
    name: Annotated[str, typer.Argument(help="The endpoint's name, or its run's.")], as_json: AsJson = False
) -> int:
    """Remove an endpoint, its configuration and its model."""
    from sm_launch.cli.output import output
    from sm_launch.serving import deploying

    with interruptible(), output(as_json) as (console, out):
        result = deploying.undeploy(name, console)
        if as_json:
            print(json.dumps(result), file=out)
    return 1 if result["left"] else 0
