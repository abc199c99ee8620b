"""Making a Slurm node look like a SageMaker host, so that the launcher and the script run as they do there."""

from __future__ import annotations

import argparse
import atexit
import contextlib
import fcntl
import os
import signal
import socket
import struct
from pathlib import Path

from ..host.launcher_log import REASON_MARK
from ..host.toolkit_environment import Toolkit
from ..manifest import read_manifest
from ..shared.arguments import SCRIPT_KEY, mirror
from ..shared.cluster import SLURM_VARIABLE
from ..shared.folders import OPT_ML
from .supervised_host import visible_gpus

_SIOCGIFADDR = 0x8915


def prepare_node(launcher: Path, argv: list[str]) -> list[str]:
    """Build this node's folders and set its variables. Returns the arguments that AWS's toolkit would give."""
    options, code, job = _parse(argv), launcher.parent, os.environ["SLURM_JOB_ID"]
    manifest = read_manifest(code)
    assert manifest
    # Lines of a name and an address. A node is listed once for each of its partitions.
    addresses = dict(line.split() for line in options.nodes.splitlines())
    host = os.environ["SLURMD_NODENAME"]
    root = code.parent / "hosts" / host
    file_names = dict(options.file_name)
    toolkit = Toolkit(
        job_name=options.name,
        entry_point=launcher.name,
        hyperparameters=mirror({SCRIPT_KEY: manifest.script, **manifest.options}),
        host=host,
        hosts=tuple(addresses),
        root=root,
        code=code,
        channels={
            name: _channel(root, name, place, file_names.get(name), manifest.left_out.get(name, []))
            for name, place in dict(options.data).items()
        },
        gpus=len(visible_gpus()),
        interface=_interface_towards([address for name, address in addresses.items() if name != host]),
        resources={"node_addresses": addresses},
    )
    toolkit.build()
    places = {f"input/data/{name}": folder for name, folder in toolkit.channels.items()}
    _link(root, {**places, "code": code, "checkpoints": Path(options.checkpoints)})
    if code.parent == Path(OPT_ML, "run"):
        # This is a container of pyxis, whose /opt/ml is the job's own. The model's link tells that all are there.
        with contextlib.suppress(OSError):
            _link(Path(OPT_ML), {name: root / name for name in ("code", "input/config", "output", "model")})
    secrets = {name: os.environ[name] for name in options.secret if name in os.environ}
    chosen = {**secrets, **dict(options.env)}
    environment = toolkit.environment(chosen, manifest.workers or 1)
    # Jobs may share a node. These ports lie below those that Linux gives out by itself.
    environment.setdefault("MASTER_PORT", str(20000 + 2 * (int(job) % 5000)))
    environment.update({SLURM_VARIABLE: "1", "SM_LAUNCH_CHECKPOINT_DIR": options.checkpoints})
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(code)
    _stop_when_told(code.parent / "slurm", {f"{job}.stop", f"{job}.limit"})
    return toolkit.arguments()


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    for name in ("name", "nodes", "checkpoints"):
        parser.add_argument(f"--{name}", required=True)
    for name in ("data", "file-name", "env"):
        parser.add_argument(f"--{name}", action="append", default=[], type=lambda pair: pair.split("=", 1))
    parser.add_argument("--secret", action="append", default=[])
    return parser.parse_args(argv)


def _channel(root: Path, channel: str, place: str, file_name: str | None, left_out: list[str]) -> Path:
    """A folder is used where it is. A file gets a folder, and its own name back if it was mounted under another."""
    folder = root / "input" / "data" / channel
    if os.path.isdir(place):
        return _link_all_but(Path(place), left_out, folder) if left_out else Path(place)
    if not os.path.exists(place):
        problem = f"The data of the channel {channel} is not at {place!r} on {root.name}."
        raise SystemExit(f"{REASON_MARK}{problem} Give a path that every node sees.")
    folder.mkdir(parents=True)
    (folder / (file_name or os.path.basename(place))).symlink_to(place)
    return folder


def _link(root: Path, places: dict[str, Path]) -> None:
    """Complete SageMaker's tree with what is kept elsewhere."""
    for name, place in places.items():
        if root / name != place:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).unlink(missing_ok=True)
            (root / name).symlink_to(place)


def _link_all_but(source: Path, left_out: list[str], folder: Path) -> Path:
    folder.mkdir(parents=True)
    for path in source.iterdir():
        within = [name.partition("/")[2] for name in left_out if name.startswith(f"{path.name}/")]
        if within:
            _link_all_but(path, within, folder / path.name)
        elif path.name not in left_out:
            (folder / path.name).symlink_to(path)
    return folder


def _interface_towards(others: list[str]) -> str:
    """Gloo would go by this host's own name, which Debian and Ubuntu resolve to loopback."""
    with contextlib.suppress(OSError, IndexError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((others[0], 9))  # This sends nothing.
        own = socket.inet_aton(probe.getsockname()[0])
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                if fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))[20:24] == own:
                    return name
    return ""


def _stop_when_told(folder: Path, names: set[str]) -> None:
    """A signal from Slurm would reach every process, and end the dataloader workers before the job has saved."""

    def look(*_: object) -> None:
        # Listing a folder makes NFS ask its server, which looking for one name may not.
        with contextlib.suppress(OSError):
            if names.intersection(os.listdir(folder)):
                signal.setitimer(signal.ITIMER_REAL, 0)
                os.kill(os.getpid(), signal.SIGTERM)

    # This uses a timer, since the supervisor forks and so must have no thread.
    signal.signal(signal.SIGALRM, look)
    signal.setitimer(signal.ITIMER_REAL, 1, 1)
    # Python drops its handlers as it ends, and the next tick would then kill a launcher that has succeeded.
    atexit.register(signal.setitimer, signal.ITIMER_REAL, 0)
