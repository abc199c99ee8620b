"""A shell script as the entry point. Each Python script or module that it starts is run as a worker runs one."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Sequence

from ..manifest import OURS
from ..shared.folders import GUARD_VARIABLE
from ..shared.socket_messages import MOST_BYTES, decode, encode, listen_to_script, tell_launcher
from ..worker.run_script import RaisedElsewhere, explain, own_local_rank, run_script
from ..worker.supervised_worker import refuse_real_opt_ml
from . import process_tree

# These only start the processes that train, or install packages.
_LAUNCHERS = r"-packages/(torch\w*|accelerate|deepspeed|pip)/"
# Every Python imports this as it starts, whether the shell, torchrun or Accelerate starts it.
_SITECUSTOMIZE = """
import os, sys

def take_over(path, script, module=""):
    import re, subprocess
    path = os.path.realpath(path)
    is_of_job = path.startswith({code!r} + os.sep) and "site-packages" not in path
    # What a script starts from a library is a helper of its own, such as a pool's worker.
    may_train = "SM_LAUNCH_IN_SCRIPT" not in os.environ and not re.search({launchers!r}, path)
    if (is_of_job or may_train) and os.path.exists(path):
        flags = subprocess._args_from_interpreter_flags()
        ours = ["-m", "sm_launch.entry_points.host.shell_script", {code!r}, {address!r}, module, script]
        os.execv(sys.executable, [sys.executable] + flags + ours + sys.argv[1:])

def run_module(name, *rest):
    package = name.partition(".")[0]
    spec = importlib.util.find_spec(package) if package != "sm_launch" else None
    if spec:
        take_over(spec.origin or list(spec.submodule_search_locations)[0], "-m", name)
    return run_as_main(name, *rest)

script = sys.argv[0] if sys.version_info >= (3, 8) else ""
if script == "-m":
    # Before 3.10, Python tells the module's name to this function alone.
    import importlib.util, runpy
    run_as_main, runpy._run_module_as_main = runpy._run_module_as_main, run_module
elif script.endswith(".py"):
    take_over(script, script)
# The interpreter's own module of this name is next.
sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
del sys.modules["sitecustomize"]
import sitecustomize
"""


def run_shell_script(code: Path, script: str, arguments: Sequence[str], local_rank: int, xla: bool) -> None:
    """As AWS's toolkit does, make it executable and hand it to /bin/sh, which follows its #! line if it has one."""
    os.chmod(script, os.stat(script).st_mode | 0o111)
    # The path of a Unix socket holds about 100 bytes.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as reports:
        reports.bind(address := os.path.join(folder, "reports"))
        variables = {**os.environ, "PATH": os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])}
        if (code / OURS).is_dir():
            text = _SITECUSTOMIZE.format(code=str(code.resolve()), address=address, launchers=_LAUNCHERS)
            Path(folder, "sitecustomize.py").write_text(text, encoding="utf-8")
            variables["PYTHONPATH"] = os.pathsep.join([folder, os.environ["PYTHONPATH"]])
        shell = subprocess.Popen(["/bin/sh", "-c", '"$0" "$@"', os.path.abspath(script), *arguments], env=variables)
        raised = _stand_between(shell, reports)
    if shell.returncode and raised:
        raise raised[0]
    sys.exit(shell.returncode if shell.returncode >= 0 else 128 - shell.returncode)


def _stand_between(shell: subprocess.Popen[bytes], reports: socket.socket) -> list[RaisedElsewhere]:
    """Pass the Python scripts' reports up, and a stop down. It is kept from torchrun, which would hurry them."""
    stopping = threading.Event()
    scripts: set[int] = set()
    savers: set[int] = set()
    asked: set[int] = set()
    held: set[int] = set()
    # The shell may forgive an exception and go on, so only those since the last script began count.
    raised: list[RaisedElsewhere] = []
    reports.settimeout(0.1)
    while True:
        try:
            report = decode(reports.recv(MOST_BYTES)) or {}
        except socket.timeout:
            # Slurm's own SIGTERM ends the shell while its Python still saves.
            if shell.poll() is not None and not (stopping.is_set() and savers | asked):
                return raised
        else:
            if (kind := report.pop("kind")) == "hello":
                scripts.add(report["pid"])
                raised.clear()
            elif kind == "raised":
                raised.append(RaisedElsewhere(*report["raised"]))
            else:
                tell_launcher(**report)
        scripts = set(filter(process_tree.is_alive, scripts))
        savers = {pid for pid in scripts if process_tree.handles(pid, signal.SIGTERM)}
        if not stopping.is_set():
            # From this handler the supervisor tells whether a stop would leave anything saved.
            signal.signal(signal.SIGTERM, (lambda *_: stopping.set()) if savers else signal.SIG_DFL)
            continue
        # The shell's next line would take the model for finished, and its traps may remove what the save needs.
        if savers - asked:
            held |= {shell.pid, *(each for pid in savers - asked for each in process_tree.shells_above(pid))}
            _send(held, signal.SIGSTOP)
            _send(savers - asked, signal.SIGTERM)
        if not (asked := (asked | savers) & scripts):
            _send(held, signal.SIGTERM)
            _send(held, signal.SIGCONT)
            held.clear()


def _send(pids: set[int], number: int) -> None:
    for pid in pids:
        process_tree.send(pid, number)


def _run_python_script(code: str, address: str, module: str, script: str, *arguments: str) -> None:
    def tell(kind: str, **fields: object) -> None:
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line:
            line.sendto(encode(kind, **fields), address)

    os.environ["SM_LAUNCH_IN_SCRIPT"] = "1"
    if "SM_LAUNCH_WITHOUT_GPUS" in os.environ:
        # A rehearsal tells only the shell of a GPU that is not there.
        os.environ["SM_NUM_GPUS"] = "0"
    if GUARD_VARIABLE in os.environ:
        sys.addaudithook(refuse_real_opt_ml)
    tell("hello", pid=os.getpid())
    listen_to_script(lambda report: tell("step", **report))
    try:
        run_script(Path(code), script, arguments, own_local_rank(None), xla=False, module=module)
    except Exception as error:
        tell("raised", raised=explain(error))
        sys.exit(1)


if __name__ == "__main__":
    _run_python_script(*sys.argv[1:])
