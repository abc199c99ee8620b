"""The commands that serve a run's model: serve, evaluate, predict, deploy and undeploy."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from sm_launch.cli.flags import AsJson, ModelName, app, flag, switch
from sm_launch.cli.output import interruptible, output, print_result
from sm_launch.entry_points.shared.wording import printable
from sm_launch.errors import refusal

Reading = Annotated[
    list[str] | None, flag("How to read the file, as in training: text_column=NAME.", "KEY=VALUE", "--hp")
]


@app.command()
def serve(
    run: ModelName,
    port: Annotated[int, typer.Option(help="0 takes any free one.", metavar="N", min=0, max=65535)] = 8080,
) -> None:
    """Serve a run's model on 127.0.0.1, as an endpoint would."""
    from sm_launch.cli import model_argument
    from sm_launch.serving import model_process

    with interruptible(), output(as_json=False) as console, model_argument.opened(run, console) as record:
        try:
            from sm_launch.serving import server
        except ModuleNotFoundError as error:
            message = f"serving needs {error.name}, which {sys.executable} lacks."
            raise refusal(message, "Install sm-launch with its extra `local`.") from None
        with (
            contextlib.suppress(KeyboardInterrupt),
            server.bind(port) as listener,
            model_process.loaded(record, console) as model,
        ):
            server.serve(listener, model, run, console)


@app.command()
def evaluate(
    run: ModelName,
    data: Annotated[Path, flag("A file or a folder of examples, in any form that training reads.", "FILE")],
    reading: Reading = None,
    as_json: AsJson = False,
) -> None:
    """Score a run's model on a file, beside the model that it started from."""
    from sm_launch.cli import model_argument
    from sm_launch.scoring import evaluating

    with interruptible(), output(as_json=True) as console, model_argument.opened(run, console) as record:
        result = evaluating.evaluate(record, data.expanduser(), reading or [], console)
    print_result(as_json, {"name": run, **result._asdict()}, result.table())


@app.command()
def predict(
    run: ModelName,
    given: Annotated[
        str | None, typer.Argument(help="Text, JSON, @FILE, or - for standard input.", metavar="INPUT")
    ] = None,
    file: Annotated[Path | None, flag("A table to label, in place of INPUT.", "IN")] = None,
    target: Annotated[Path | None, flag("A new file for the labelled table.", "OUT", "--output")] = None,
    reading: Reading = None,
    endpoint: Annotated[bool, switch("Ask the deployed endpoint. RUN may be its name.", "--endpoint")] = False,
    content_type: Annotated[str | None, flag("Send INPUT as it is, with this type.", "TYPE")] = None,
    as_json: Annotated[bool, typer.Option("--json", hidden=True)] = False,
) -> int:
    """Ask a run's model once and print its answer, or have it label a table."""
    from sm_launch.cli import model_argument
    from sm_launch.serving import model_process, predict_input
    from sm_launch.serving.handler_worker import JSON

    if given is None and file and target and not (endpoint or content_type):
        from sm_launch.scoring import labelling

        with interruptible(), output(as_json) as console, model_argument.opened(run, console) as record:
            done = labelling.label(record, file.expanduser(), target.expanduser(), reading or [], console)
        print_result(as_json, {"name": run, **done})
        return 0
    if given is None or file or target or reading:
        message = "predict takes either INPUT, or --file with --output and --hp, which label a table on this machine."
        raise refusal(message, f"Type `sm-launch predict {run} 'some text'`, or `--file in.csv --output out.csv`.")
    with interruptible(), output(as_json=True) as console:
        body, kind = predict_input.read(given, content_type)
        headers = {"content-type": kind, "accept": JSON}
        if endpoint:
            from sm_launch.serving import deploying

            answer = deploying.invoke(run, body, headers)
        else:
            with model_argument.opened(run, console) as record, model_process.loaded(record, console) as model:
                answer = model.ask(body, headers)
    if answer.status == 200:
        print(printable(answer.body.decode(errors="replace").rstrip("\r\n")))
        return 0
    cause = " ".join(json.loads(answer.body)["error"].split()).rstrip(".")
    if answer.status < 500:
        raise refusal(f"the model refused the request ({answer.status}): {cause}.", "Correct INPUT, and ask again.")
    console.say(f"error: the model failed ({answer.status}): {cause}.")
    return 1


@app.command()
def deploy(
    run: ModelName,
    instance: Annotated[str | None, flag("Default: the cheapest usual type that holds the model.", "TYPE")] = None,
    role: Annotated[str | None, flag("The execution role. Default: the job's.", "ARN")] = None,
    region: Annotated[str | None, flag("The AWS region. Default: the job's.", "NAME")] = None,
    name: Annotated[
        str | None, flag("The endpoint's name; a live one is updated. Default: the run's.", "NAME", "--name")
    ] = None,
    subnet: Annotated[list[str] | None, flag("A subnet to add to the job's.", "ID")] = None,
    dry_run: Annotated[bool, switch("Show the price and the requests; make nothing.", "--dry-run")] = False,
    no_wait: Annotated[bool, switch("Start the endpoint and return.", "--no-wait")] = False,
    as_json: AsJson = False,
) -> int:
    """Put a run's model on a SageMaker endpoint, and check that it answers."""
    from sm_launch.cli import model_argument
    from sm_launch.serving import deploying
    from sm_launch.serving.endpoint_requests import Wishes

    wishes = Wishes(instance, role, region, name, tuple(subnet or ()))
    with interruptible(), output(as_json) as console, model_argument.opened(run, console, dry_run) as record:
        if dry_run:
            result = deploying.dry_run(record, wishes, console)
        else:
            result = deploying.deploy(record, wishes, not no_wait, console)
    print_result(as_json, result, json.dumps(result["requests"], indent=1) if dry_run else "")
    return 1 if result["failure_reason"] else 0


@app.command()
def undeploy(
    name: Annotated[str, typer.Argument(help="The endpoint's name, or its run's.")], as_json: AsJson = False
) -> int:
    """Remove an endpoint, its configuration and its model."""
    from sm_launch.serving import deploying

    with interruptible(), output(as_json) as console:
        result = deploying.undeploy(name, console)
    print_result(as_json, result)
    return 1 if result["left"] else 0
