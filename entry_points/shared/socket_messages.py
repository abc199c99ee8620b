"""Small JSON messages over a socket, one a line. Nothing that arrives is trusted, run or unpickled."""

from __future__ import annotations

import contextlib
import json
import signal
import socket
import sys
import time
from typing import Any, Callable, Dict

Message = Dict[str, Any]
MOST_BYTES = 16384
# Followed by the script and its arguments, this makes a launcher one worker.
WORKER_FLAG = "--sm_launch_worker"
# As the first argument, this has a launcher first make a Slurm node look like a SageMaker host.
SLURM_FLAG = "--sm_launch_slurm"
# Where a worker finds its supervisor.
SOCKET_VARIABLE = "SM_LAUNCH_SOCKET"
# Asks a worker for its stacks. Not SIGUSR1 or SIGUSR2 where there is a choice: Slurm users' scripts handle those.
STACK_SIGNAL = getattr(signal, "SIGRTMAX", 32) - 1
# The pace that is assumed for writing a checkpoint, until one has been timed, and for uploading it.
BYTES_A_SECOND = 100e6
# A launcher and a script import this module under different names, so what they share is kept on `sys`.
_LISTENER = "sm_launch_listener"


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.heard = time.monotonic()
        self.closed = False
        self._buffer = b""

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, kind: str, **fields: object) -> None:
        # A peer that is gone or has stopped reading shows itself by its silence.
        with contextlib.suppress(OSError):
            self.socket.sendall(encode(kind, **fields))

    def receive(self) -> list[Message]:
        """The messages that have arrived. The channel closes at the end of the stream, or at anything else."""
        if self.closed:
            return []
        try:
            data = self.socket.recv(MOST_BYTES)
        except BlockingIOError:
            return []
        except OSError:
            data = b""
        *lines, self._buffer = (self._buffer + data).split(b"\n")
        messages = [decode(line) for line in lines]
        if not data or len(self._buffer) > MOST_BYTES or None in messages:
            self.close()
        elif messages:
            self.heard = time.monotonic()
        return [message for message in messages if message]

    def close(self) -> None:
        self.closed = True
        self.socket.close()


def listen_to_script(listener: Callable[[Message], object]) -> None:
    setattr(sys, _LISTENER, listener)


def tell_launcher(**fields: object) -> None:
    """Report from the script to the launcher that runs it in this process, if one does."""
    if listener := getattr(sys, _LISTENER, None):
        listener(fields)


def encode(kind: str, **fields: object) -> bytes:
    return json.dumps({"kind": kind, **fields}).encode() + b"\n"


def decode(line: bytes) -> Message | None:
    try:
        message = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return message if isinstance(message, dict) and isinstance(message.get("kind"), str) else None


def number(message: Message, key: str) -> float:
    """A field as a count of seconds, whatever was sent."""
    value = message.get(key)
    return float(value) if isinstance(value, (int, float)) and 0 <= value < 1e9 else 0.0
