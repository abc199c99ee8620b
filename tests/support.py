"""Driving the product as users do: through its command, and through launchers in hand-made containers."""

import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
ENTRY_POINTS = ROOT / "entry_points"
EXAMPLE = ROOT / "examples" / "ddp"
ROLE = "arn:aws:iam::123456789012:role/SageMakerRole"
COMMAND = [sys.executable, "-m", "sm_launch"]

# Saves what a worker was given, under the output folder.
PROBE = """
import json, os, sys
seen = {"argv": sys.argv[1:], "env": dict(os.environ), "cwd": os.getcwd(), "files": sorted(os.listdir("."))}
name = f"{os.environ['SM_CURRENT_HOST']}-{os.environ.get('LOCAL_RANK', 0)}.json"
with open(os.path.join(os.environ["SM_OUTPUT_DATA_DIR"], name), "w") as file:
    json.dump(seen, file)
"""
AWKWARD = {
    "sentence": "translate this text",
    "shell": 'it\'s "x" $HOME; ls',
    "json": '{"a": [1, null]}',
    "dollars": "$$5 in ${local_rank}",
    "empty": "",
    "negative": "-1e-5",
    "zeros": "007",
    "unicode": "café 東京",
}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text), encoding="utf-8")
    return path


def sm_launch(*words, cwd=None, timeout=240, **env):
    command = [*COMMAND, *map(str, words)]
    return subprocess.run(command, cwd=cwd, env={**os.environ, **env}, capture_output=True, text=True, timeout=timeout)


def run_json(*words, status=0, **keywords):
    """The command's JSON object, with its standard error under "log"."""
    result = sm_launch(*words, "--json", **keywords)
    assert result.returncode == status, result.stderr
    return {**json.loads(result.stdout), "log": result.stderr}


def start(*words, log):
    with open(log, "w") as errors:
        return subprocess.Popen([*COMMAND, *map(str, words), "--json"], stdout=subprocess.PIPE, stderr=errors)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def processes_of(home):
    """The live processes that this test started, known by the home folder in their environment."""
    found = []
    for process in psutil.process_iter():
        try:
            if process.pid != os.getpid() and process.environ().get("SM_LAUNCH_HOME") == str(home):
                found.append(process)
        except psutil.Error:
            continue
    return found


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Host:
    """A container as a hand-written estimator would have it: resourceconfig.json, and no manifest."""

    def __init__(self, folder, name, hosts, ports, **config):
        self.root, self.name, self.ports = folder / name, name, ports
        self.config = self.root / "input" / "config"
        for path in (self.config, self.root / "model", self.root / "output" / "data"):
            path.mkdir(parents=True)
        resources = {"current_host": name, "hosts": hosts, "network_interface_name": "lo", **config}
        (self.config / "resourceconfig.json").write_text(json.dumps(resources))

    def start(self, *words, cwd, launcher=ENTRY_POINTS / "ddp_launcher.py", python=(sys.executable,), **env):
        variables = {
            "SAGEMAKER_BASE_DIR": str(self.root),
            "SM_MODEL_DIR": str(self.root / "model"),
            "SM_OUTPUT_DATA_DIR": str(self.root / "output" / "data"),
            "MASTER_PORT": str(self.ports[0]),
            "SM_LAUNCH_CONTROL_PORT": str(self.ports[1]),
            "OMP_NUM_THREADS": "1",
        }
        with open(self.root / "log", "w") as log:
            self.process = subprocess.Popen(
                [*map(str, python), str(launcher), *words],
                cwd=cwd,
                env={**os.environ, **variables, **env},
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        return self

    def wait(self, seconds=120):
        return self.process.wait(seconds)

    def signal_all(self, number=signal.SIGKILL):
        launcher = psutil.Process(self.process.pid)
        victims = [launcher, *launcher.children(recursive=True)]
        for process in victims:
            process.send_signal(number)
        return victims

    @property
    def log(self):
        return (self.root / "log").read_text(errors="replace")

    @property
    def reason(self):
        return (self.root / "output" / "failure").read_text()

    def seen(self, local_rank=0):
        return json.loads((self.root / "output" / "data" / f"{self.name}-{local_rank}.json").read_text())


def make_hosts(folder, count=2, names=None, **config):
    """Hosts whose names are loopback addresses, and so need no DNS."""
    names = names or [f"127.0.0.{number}" for number in range(1, count + 1)]
    ports = free_port(), free_port()
    return [Host(folder, name, names, ports, **config) for name in names]


def with_dns(folder):
    """Variables under which `algo-N` resolves to loopback once the file `dns/algo-N` exists, and no sooner."""
    guard = ROOT / "tests" / "guard" / "sitecustomize.py"
    source = f"""
    import os, runpy, socket
    runpy.run_path({str(guard)!r})
    real = socket.gethostbyname
    def gethostbyname(name):
        if not name.startswith("algo-"):
            return real(name)
        if not os.path.exists(os.path.join(os.path.dirname(__file__), name)):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return "127.0.0." + name[5:]
    socket.gethostbyname = gethostbyname
    """
    return {"PYTHONPATH": str(write(folder / "dns" / "sitecustomize.py", source).parent)}
