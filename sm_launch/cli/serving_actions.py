"""What the serving commands do. Each returns the exit status."""

from __future__ import annotations

import contextlib
import json
import sys
from typing import TextIO

from sm_launch import control
from sm_launch.console import Console
from sm_launch.entry_points.shared.printable import printable
from sm_launch.errors import refusal
from sm_launch.serving import local_serving, predict_input
from sm_launch.serving.handler_worker import JSON


def serve(name: str, port: int, console: Console) -> int:
    record = control.current(name)
    try:
        from sm_launch.serving import server
    except ModuleNotFoundError as error:
        message = f"serving needs {error.name}, which {sys.executable} lacks."
        raise refusal(message, "Install sm-launch with its extra `local`.") from None
    with (
        contextlib.suppress(KeyboardInterrupt),
        server.bind(port) as listener,
        local_serving.loaded(record, console) as model,
    ):
        server.serve(listener, model, name, console)
    return 0


def predict(name: str, given: str, content_type: str | None, remote: bool, console: Console, out: TextIO) -> int:
    body, kind = predict_input.read(given, content_type)
    headers = {"content-type": kind, "accept": JSON}
    if remote:
        from sm_launch.serving import deploying

        answer = deploying.invoke(name, body, headers)
    else:
        with local_serving.loaded(control.current(name), console) as model:
            answer = model.ask(body, headers)
    if answer.status == 200:
        print(printable(answer.body.decode(errors="replace").rstrip("\r\n")), file=out)
        return 0
    cause = " ".join(json.loads(answer.body)["error"].split()).rstrip(".")
    if answer.status < 500:
        raise refusal(f"the model refused the request ({answer.status}): {cause}.", "Correct INPUT, and ask again.")
    console.say(f"error: the model failed ({answer.status}): {cause}.")
    return 1
