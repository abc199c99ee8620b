"""The line between the supervisors: each follower holds one connection to the leader.

The token tells this job's hosts from strays. It is no secret, and the line carries none.
"""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import time
import zlib

from ..shared.cluster import Cluster, read_port
from ..shared.failure_reasons import LaunchError
from ..shared.socket_messages import Channel, Message

# A host that dies with its network says nothing, so silence is the only sign.
SILENCE_SECONDS = 15.0
_HELLO_SECONDS = 5.0
_MOST_STRANGERS = 64
_MOST_NOTE = 400


class Peers:
    """``poll`` returns ``(host, message)`` pairs, with a message of the kind ``lost`` for a host that went away."""

    def __init__(self, cluster: Cluster, note: str = "") -> None:
        self._cluster = cluster
        # What each host had to say as it joined.
        self.notes = {cluster.current: note}
        self.port = read_port("SM_LAUNCH_CONTROL_PORT", min(cluster.port + 1, 65535))
        identity = [os.environ.get("TRAINING_JOB_NAME", ""), *cluster.hosts]
        self._token = zlib.crc32("\n".join(identity).encode())
        self.joined: dict[str, Channel] = {}
        self._seen = {cluster.current}
        self._strangers: list[Channel] = []
        self._listener: socket.socket | None = None
        self._polled = time.monotonic()

    @property
    def sockets(self) -> list[socket.socket]:
        channels = [*self.joined.values(), *self._strangers]
        return [channel.socket for channel in channels if not channel.closed] + [s for s in [self._listener] if s]

    def listen(self) -> None:
        self._listener = bind(self._cluster, self.port)
        self._listener.listen(128)
        self._listener.setblocking(False)

    def call_leader(self) -> None:
        """Try once to reach the leader, which counts as joined when it has answered."""
        if self._strangers or self._cluster.leader in self._seen:
            return
        try:
            connection = socket.create_connection((self._cluster.address(self._cluster.leader), self.port), timeout=1)
        except OSError:
            return
        self._strangers.append(Channel(connection))
        self._greet(self._strangers[0], self._cluster.leader)

    def send(self, kind: str, **fields: object) -> None:
        for channel in self.joined.values():
            channel.send(kind, **fields)

    def poll(self) -> list[tuple[str, Message]]:
        now = time.monotonic()
        # A process that was itself paused has heard nothing meanwhile, which is not its peers' fault.
        paused, self._polled = now - self._polled > SILENCE_SECONDS / 2, now
        self._accept()
        events = [event for channel in self._strangers for event in self._meet(channel)]
        self._strangers = [c for c in self._strangers if not c.closed and c not in self.joined.values()]
        for host, channel in list(self.joined.items()):
            events += [(host, message) for message in channel.receive()]
            if paused:
                channel.heard = now
            if channel.closed or now - channel.heard > SILENCE_SECONDS:
                events.append((host, {"kind": "lost", "silent": not channel.closed}))
                self.joined.pop(host).close()
        return events

    def close(self) -> None:
        # Closing with unread data would reset the connection, and could cost the peer our last message.
        for channel in self.joined.values():
            channel.receive()
        for open_socket in self.sockets:
            open_socket.close()

    def _accept(self) -> None:
        if self._listener:
            with contextlib.suppress(OSError):
                for _ in range(_MOST_STRANGERS // 2):
                    self._strangers.append(Channel(self._listener.accept()[0]))
        while len(self._strangers) > _MOST_STRANGERS:
            self._strangers.pop(0).close()

    def _meet(self, channel: Channel) -> list[tuple[str, Message]]:
        messages = channel.receive()
        if not messages:
            if time.monotonic() - channel.heard > _HELLO_SECONDS:
                channel.close()
            return []
        hello, host = messages[0], messages[0].get("host")
        expected = (hello["kind"], hello.get("token"), hello.get("to")) == ("hello", self._token, self._cluster.current)
        if not (expected and isinstance(host, str) and host in self._cluster.hosts and host not in self._seen):
            channel.close()
            return []
        self._seen.add(host)
        self.joined[host], self.notes[host] = channel, str(hello.get("note", ""))[:_MOST_NOTE]
        if self._listener:
            self._greet(channel, host)
        return [(host, message) for message in messages[1:]]

    def _greet(self, channel: Channel, host: str) -> None:
        own = self._cluster.current
        channel.send("hello", host=own, to=host, token=self._token, note=self.notes[own][:_MOST_NOTE])


def bind(cluster: Cluster, port: int) -> socket.socket:
    bound = socket.socket()
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        bound.bind((cluster.address(cluster.current) if cluster.on_one_machine else "", port))
    except OSError as error:
        bound.close()
        if error.errno != errno.EADDRINUSE:
            raise
        raise LaunchError(
            f"Port {port} on {cluster.current} is already in use. End the process that holds it, "
            "or set MASTER_PORT: the launcher needs that port and the next."
        ) from None
    return bound
