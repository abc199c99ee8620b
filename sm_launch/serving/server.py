"""SageMaker's contract for a model server, on 127.0.0.1: ``GET /ping`` and ``POST /invocations``."""

import asyncio
import contextlib
import errno
import os
import socket
import time
from types import FrameType
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from sm_launch.console import Console
from sm_launch.errors import JobError, refusal
from sm_launch.serving.model_process import MOST_BYTES, Model, failure, too_large

HOST = "127.0.0.1"
# How long an endpoint has for an answer.
_MOST_SECONDS = 60
_LINGER_SECONDS = 2


class _TooLarge(Response):
    """A client that is still sending would lose the answer if the connection closed, so it gets a moment to finish."""

    def __init__(self) -> None:
        answer = failure(413, too_large("The request"))
        super().__init__(answer.body, answer.status, {"Connection": "close"}, answer.kind)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def discard() -> None:
            while (await receive()).get("more_body"):
                pass

        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(discard(), _LINGER_SECONDS)
        await send({"type": "http.response.body"})


def application(model: Model, console: Console) -> FastAPI:
    app = FastAPI(openapi_url=None)
    turn = asyncio.Lock()

    @app.api_route("/ping", methods=["GET", "POST"])
    async def ping() -> Response:
        return Response()

    @app.post("/invocations")
    async def invocations(request: Request) -> Response:
        try:
            body = await _read(request)
        except ClientDisconnect:
            return Response(status_code=400)
        if body is None:
            console.say(f"413 {too_large('The request')}")
            return _TooLarge()
        start = time.monotonic()
        async with turn:
            if await request.is_disconnected():
                console.say("A request was dropped, since its client has gone.")
                return Response(status_code=400)
            answer = await run_in_threadpool(model.ask, body, dict(request.headers))
        seconds = time.monotonic() - start
        late = f" (an endpoint has {_MOST_SECONDS} s)" if seconds > _MOST_SECONDS else ""
        cause = "" if answer.status == 200 else f" {answer.body.decode()}"
        console.say(f"{answer.status} in {seconds:.2f} s{late}{cause}")
        return Response(answer.body, answer.status, {"Content-Type": answer.kind})

    return app


async def _read(request: Request) -> bytes | None:
    """None as soon as it is known to be over the limit."""
    if int(request.headers.get("content-length", 0)) > MOST_BYTES:
        return None
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MOST_BYTES:
            return None
    return bytes(body)


def bind(port: int) -> socket.socket:
    """Done before the model is loaded, so that a busy port costs no waiting."""
    # Only for a socket that names TCP does asyncio turn off Nagle's algorithm, which holds an answer's body back until
    # the client has acknowledged its headers.
    listener = socket.socket(proto=socket.IPPROTO_TCP)
    try:
        if os.name == "posix":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((HOST, port))
    except OSError as error:
        listener.close()
        raise _unusable(port, error) from None
    return listener


def serve(listener: socket.socket, model: Model, name: str, console: Console) -> None:
    """Until Ctrl-C or SIGTERM."""

    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            model.close()
            super().handle_exit(sig, frame)

    port = listener.getsockname()[1]
    try:
        listener.listen()
    except OSError as error:
        raise _unusable(port, error) from None
    console.say(f"Serving {name} at http://{HOST}:{port} (GET /ping, POST /invocations). Ctrl-C ends it.")
    settings: dict[str, Any] = {"lifespan": "off", "log_level": "critical", "ws": "none", "workers": 1}
    config = uvicorn.Config(application(model, console), timeout_graceful_shutdown=_LINGER_SECONDS + 1, **settings)
    Server(config).run([listener])


def _unusable(port: int, error: OSError) -> JobError:
    problem = "is in use" if error.errno == errno.EADDRINUSE else f"cannot be used: {error.strerror}"
    return refusal(f"the port {port} {problem}.", "Choose another with --port, or any free one with --port 0.")
