"""The hosts of a job, their order and their addresses, from ``resourceconfig.json``."""

from __future__ import annotations

import json
import os
import re
import socket
from dataclasses import dataclass, field
from typing import Iterable

from . import folders
from .failure_reasons import LaunchError

PORT = 7777
SLURM_VARIABLE = "SM_LAUNCH_SLURM"


@dataclass(frozen=True)
class Cluster:
    hosts: tuple[str, ...]
    current: str
    interface: str | None = None
    instance_type: str | None = None
    port: int = PORT
    addresses: dict[str, str] = field(default_factory=dict)
    on_slurm: bool = False
    # What to look up in place of a host's name. Slurm's names for its nodes need not be known to DNS.
    aliases: dict[str, str] = field(default_factory=dict)

    @property
    def leader(self) -> str:
        return self.hosts[0]

    @property
    def leads(self) -> bool:
        return self.current == self.leader

    @property
    def index(self) -> int:
        return self.hosts.index(self.current)

    @property
    def on_one_machine(self) -> bool:
        return all(self.address(host).startswith("127.") for host in self.hosts)

    def address(self, host: str) -> str:
        """The host's address once it is known, and until then its name."""
        return self.addresses.get(host, host)

    def unresolved(self) -> list[str]:
        """Look up the names that have no address yet, and return those that still have none."""
        for host in self.hosts:
            if host not in self.addresses:
                try:
                    self.addresses[host] = socket.gethostbyname(self.aliases.get(host, host))
                except (OSError, UnicodeError):
                    continue
        return [host for host in self.hosts if host not in self.addresses]

    def describe(self) -> str:
        leader, *followers = (f"{host} {self.address(host)}" for host in self.hosts)
        return ", ".join([f"hosts: {leader} (leader)", *followers])


def in_order(hosts: Iterable[str]) -> tuple[str, ...]:
    """Hosts by name with numbers read as numbers, so that algo-2 comes before algo-10."""
    return tuple(sorted(hosts, key=lambda host: (re.sub(r"\d+", lambda number: number[0].zfill(12), host), host)))


def read_cluster() -> Cluster:
    """This job's cluster. Outside SageMaker that is this machine alone."""
    port = read_port("MASTER_PORT", PORT)
    config = folders.config()
    path = config / "resourceconfig.json" if config else None
    if path is None or not path.exists():
        if "," in os.environ.get("SM_HOSTS", ""):
            raise LaunchError(f"SM_HOSTS names several hosts, but {path or 'resourceconfig.json'} is missing.")
        return Cluster(("localhost",), "localhost", port=port, addresses={"localhost": "127.0.0.1"})
    try:
        return _parse(json.loads(path.read_text(encoding="utf-8-sig")), port)
    except (OSError, ValueError, RecursionError) as error:
        raise LaunchError(
            f'{path} is broken: {error}. It must be JSON such as {{"current_host": "algo-1", "hosts": ["algo-1"]}}.'
        ) from None


def read_port(variable: str, default: int) -> int:
    text = os.environ.get(variable) or str(default)
    if not (text.isdecimal() and 0 < int(text) < 65536):
        raise LaunchError(f"{variable} is {text!r}. Set it to a port number from 1 to 65535.")
    return int(text)


def _parse(config: object, port: int) -> Cluster:
    if not isinstance(config, dict):
        raise ValueError("it holds no object")
    hosts, current = config.get("hosts"), config.get("current_host")
    # In a mixed cluster each instance group trains on its own.
    groups = config.get("instance_groups")
    for group in groups if isinstance(groups, list) else ():
        if isinstance(group, dict) and isinstance(group.get("hosts"), list) and current in group["hosts"]:
            hosts = group["hosts"]
    if not (isinstance(hosts, list) and hosts and all(isinstance(host, str) and host for host in hosts)):
        raise ValueError('"hosts" is not a list of names')
    if len(set(hosts)) < len(hosts):
        raise ValueError('"hosts" names a host twice')
    if not isinstance(current, str) or current not in hosts:
        raise ValueError(f'"current_host" ({current!r}) is not among "hosts"')
    on_slurm = SLURM_VARIABLE in os.environ
    return Cluster(
        hosts=in_order(hosts),
        current=current,
        on_slurm=on_slurm,
        aliases=config.get("node_addresses", {}) if on_slurm else {},
        interface=str(config.get("network_interface_name") or ("" if on_slurm else "eth0")),
        instance_type=str(config.get("current_instance_type") or os.environ.get("SM_CURRENT_INSTANCE_TYPE", "")),
        port=port,
        # A rehearsal's hosts have no DNS names.
        addresses=dict.fromkeys(hosts, "127.0.0.1") if os.environ.get("SM_LAUNCH_REHEARSAL") else {},
    )
