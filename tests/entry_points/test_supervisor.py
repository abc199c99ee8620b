"""Each fault, with real launchers and workers. Every test also checks that nothing is left running."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

from tests.conftest import missing
from tests.support import make_hosts, processes_of, wait_until, with_dns, write

pytestmark = pytest.mark.usefixtures("nothing_left")

PLAIN = "import os, signal, subprocess, sys, time\nrank = int(os.environ['RANK'])\n"
JOINED = PLAIN + "import torch, torch.distributed as dist; dist.init_process_group('gloo'); dist.barrier()\n"
FOREVER = "print('training')\nwhile True: time.sleep(0.1)\n"


@pytest.fixture
def launch(tmp_path):
    def launch(head, body, count=2, hosts=None, **env):
        write(tmp_path / "src" / "train.py", head + textwrap.dedent(body).lstrip("\n"))
        return [host.start(cwd=tmp_path / "src", **env) for host in hosts or make_hosts(tmp_path, count)]

    return launch


def failed(hosts, seconds=120, status=1):
    """The one reason that all of the hosts give, once they have ended."""
    deadline = time.monotonic() + seconds
    assert [host.wait(deadline - time.monotonic()) for host in hosts] == [status] * len(hosts), hosts[0].log
    (reason,) = {host.reason for host in hosts}
    assert len(reason) <= 1024
    return reason


def training(hosts):
    wait_until(lambda: all("] training" in host.log for host in hosts))
    return hosts


def test_a_name_that_resolves_late_is_waited_for(launch, tmp_path):
    dns = with_dns(tmp_path)
    write(tmp_path / "dns" / "algo-1", "")
    hosts = launch(JOINED, "print('trained')", hosts=make_hosts(tmp_path, names=["algo-1", "algo-2"]), **dns)
    time.sleep(2)
    assert [host.process.poll() for host in hosts] == [None, None]
    write(tmp_path / "dns" / "algo-2", "")
    assert [host.wait() for host in hosts] == [0, 0], hosts[0].log
    assert "[algo-2 rank 1] trained" in hosts[1].log


@pytest.mark.parametrize("absent", [0, 2])
def test_a_host_that_never_comes_is_named(launch, tmp_path, absent):
    hosts = make_hosts(tmp_path, 3)
    name = hosts.pop(absent).name
    assert failed(launch(PLAIN, "", hosts=hosts, SM_LAUNCH_JOIN_TIMEOUT="3")).startswith(
        f"{name} did not join within 3 s"
    )


def test_a_host_that_dies_while_others_are_awaited_ends_the_wait(launch, tmp_path):
    leader, follower = launch(PLAIN, "", hosts=make_hosts(tmp_path, 3)[:2])
    wait_until(lambda: "hosts:" in leader.log and "hosts:" in follower.log)
    time.sleep(1)
    follower.process.kill()
    follower.wait()
    assert failed([leader], seconds=30).startswith("127.0.0.2 was lost")


def test_a_name_that_never_resolves_is_named(launch, tmp_path):
    hosts, dns = make_hosts(tmp_path, names=["algo-1", "algo-2"])[:1], with_dns(tmp_path)
    write(tmp_path / "dns" / "algo-1", "")
    reason = failed(launch(PLAIN, "", hosts=hosts, SM_LAUNCH_JOIN_TIMEOUT="1", **dns))
    assert reason.startswith("algo-2 did not join within 1 s (the name does not resolve)")


def test_the_first_failure_is_the_reason_and_not_a_peers_broken_connection(launch):
    body = """
    if rank == 1:
        for line in range(5000): print("noise", line)
        print("training")
        try:
            raise ValueError("the real cause " + "x" * 5000)
        finally:
            dist.destroy_process_group()
            time.sleep(1)
    print("training")
    dist.all_reduce(torch.ones(1))
    """
    hosts = training(launch(JOINED, body))
    reason = failed(hosts, seconds=10)
    assert reason.startswith("127.0.0.2, rank 1 raised ValueError: the real cause xxx")
    assert reason.endswith("(train.py, line 8)")
    assert "rank 0] RuntimeError" in hosts[0].log


def test_workers_that_ignore_sigterm_still_end_within_10_s_of_a_failure(launch):
    body = """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    print("training")
    while not os.path.exists("go"): time.sleep(0.05)
    if rank == 3: sys.exit("no rows in the file")
    time.sleep(600)
    """
    hosts = launch(PLAIN, body, SM_NUM_GPUS="2")
    wait_until(lambda: all(host.log.count("] training") == 2 for host in hosts))
    write(hosts[0].root.parent / "src" / "go", "")
    reason = failed(hosts, seconds=10)
    assert reason.startswith("127.0.0.2, rank 3 exited with status 1")
    assert reason.endswith("no rows in the file")


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", ["rank 1 was killed by SIGKILL after", "out of host memory"]),
        ("import ctypes; ctypes.string_at(0)", ["rank 1 was killed by SIGSEGV after", "train.py, line 4"]),
    ],
)
def test_a_killed_worker_is_named_with_its_signal(launch, action, expected):
    reason = failed(launch(JOINED, f"if rank == 1: {action}\ndist.all_reduce(torch.ones(1))"))
    assert reason.startswith(f"127.0.0.2, {expected[0]}")
    assert expected[1] in reason


@pytest.mark.parametrize("victim", [0, 1])
def test_a_host_that_dies_is_named_by_the_rest(launch, victim):
    hosts = training(launch(PLAIN, FOREVER, count=3))
    dead = hosts.pop(victim)
    # The launcher alone: its workers have to go with it.
    dead.process.kill()
    dead.wait()
    reason = failed(hosts, seconds=30)
    assert reason.startswith(f"{dead.name}{' (the leader)' * (victim == 0)} was lost")


def test_a_host_that_falls_silent_is_named_within_30_s(launch):
    leader, follower = training(launch(PLAIN, FOREVER))
    frozen = leader.signal_all(signal.SIGSTOP)
    try:
        assert "127.0.0.1 (the leader) was lost: its launcher has been silent" in failed([follower], seconds=30)
    finally:
        for process in frozen:
            with contextlib.suppress(psutil.Error):
                process.kill()
        leader.wait()


def test_a_hang_dumps_every_ranks_stack(launch):
    body = """
    def stuck_in_my_code():
        while True: time.sleep(0.2)
    stuck_in_my_code() if rank == 1 else dist.all_reduce(torch.ones(1))
    """
    hosts = launch(JOINED, body, SM_LAUNCH_STALL_TIMEOUT="14")
    reason = failed(hosts)
    assert "no rank made progress for 14 s" in reason
    assert "rank 0 is at train.py, line 6" in reason
    assert "rank 1 is at train.py, line 5, in stuck_in_my_code" in reason
    assert "in all_reduce" in hosts[0].log
    assert "in stuck_in_my_code" in hosts[1].log


def test_a_job_that_is_quiet_but_working_is_spared(launch):
    body = """
    for step in range(32): time.sleep(0.5); dist.all_reduce(torch.ones(1))
    for step in range(32): time.sleep(0.5); open(os.environ["SM_MODEL_DIR"] + "/weights", "w").write("w")
    """
    hosts = launch(JOINED, body, SM_LAUNCH_STALL_TIMEOUT="14")
    assert [host.wait() for host in hosts] == [0, 0], hosts[0].log


def test_a_reason_that_the_script_wrote_itself_is_kept(launch):
    body = "open(os.environ['SAGEMAKER_BASE_DIR'] + '/output/failure', 'w').write('no such column'); sys.exit(3)"
    assert failed(launch(PLAIN, body, count=1)).endswith("no such column")


def test_a_disk_that_really_fills_fails_even_a_script_that_exits_0(launch, tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        missing("this needs Linux's user namespaces")
    body = """
    try:
        open(os.environ["SM_MODEL_DIR"] + "/weights", "wb").write(bytes(8_000_000))
    except OSError:
        pass
    """
    (host,) = make_hosts(tmp_path, 1)
    # The model and the failure file share a small disk that only this launcher sees.
    shell = """cd "$SAGEMAKER_BASE_DIR" && mkdir small && mount -t tmpfs -o size=4m none small && cd "$OLDPWD"
        export SM_OUTPUT_DIR="$SAGEMAKER_BASE_DIR/small" SM_MODEL_DIR="$SAGEMAKER_BASE_DIR/small"
        "$@"; status=$?; cp "$SM_OUTPUT_DIR/failure" "$SAGEMAKER_BASE_DIR/output"; exit $status"""
    launch(PLAIN, body, hosts=[host], python=["unshare", "-rm", "sh", "-c", shell, "sh", sys.executable])
    assert "is full, so what the job saved may be cut short" in failed([host])


def test_out_of_gpu_memory_says_what_to_change_in_order(launch):
    body = (
        "import torch; raise torch.OutOfMemoryError('CUDA out of memory. Tried to allocate 2 GiB. ' + 'More. ' * 500)"
    )
    reason = failed(launch(PLAIN, body, count=1))
    remedies = ["CUDA out of memory", "batch size", "accumulation", "gradient checkpointing", "ZeRO stage", "LoRA"]
    assert sorted(remedies, key=reason.index) == remedies


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux's /dev/full")
def test_a_full_disk_is_named(launch):
    reason = failed(launch(PLAIN, "open('/dev/full', 'wb', 0).write(b'weights')", count=1))
    assert "No space left on device" in reason
    assert "Raise volume_size" in reason


def test_a_taken_port_is_named_on_every_host(launch, tmp_path):
    hosts = make_hosts(tmp_path)
    with socket.create_server(("127.0.0.1", hosts[0].ports[0])):
        reason = failed(launch(PLAIN, "", hosts=hosts))
    assert reason.startswith(f"Port {hosts[0].ports[0]} on 127.0.0.1 is already in use")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"hosts": [', "Expecting value"),
        ("[]", "holds no object"),
        ('{"current_host": "a", "hosts": "a"}', "not a list of names"),
        ('{"current_host": "a", "hosts": ["b"]}', "is not among"),
        ('{"current_host": "a", "hosts": ["a", "a"]}', "twice"),
    ],
)
def test_a_broken_resourceconfig_is_named(launch, tmp_path, text, cause):
    hosts = make_hosts(tmp_path, 1)
    (hosts[0].config / "resourceconfig.json").write_text(text)
    reason = failed(launch(PLAIN, "", hosts=hosts))
    assert "resourceconfig.json is broken" in reason
    assert cause in reason


def test_saving_nothing_completes_with_a_warning_and_ends_what_the_script_left(launch):
    body = "subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(600)'], start_new_session=True)"
    (host,) = launch(PLAIN, body, count=1)
    assert host.wait() == 0
    assert f"saved no model. Only what is saved in $SM_MODEL_DIR ({host.root / 'model'})" in host.log
    assert sorted(os.listdir(host.root / "output")) == ["data"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_reaches_every_host_with_time_to_save(launch, number):
    body = """
    def save(*_):
        time.sleep(4)
        open(os.environ["SM_MODEL_DIR"] + "/saved", "w").close()
        sys.exit(0)
    signal.signal(signal.SIGTERM, save)
    """
    hosts = training(launch(PLAIN, textwrap.dedent(body) + FOREVER))
    hosts[1].process.send_signal(number)
    assert failed(hosts, status=143) == f"Stopped by {number.name} on 127.0.0.2."
    assert [os.listdir(host.root / "model") for host in hosts] == [["saved"], ["saved"]]


def test_a_worker_that_ignores_a_stop_is_killed_at_the_timeout(launch):
    body = "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n" + FOREVER
    (host,) = training(launch(PLAIN, body, count=1, SM_LAUNCH_STOP_TIMEOUT="1"))
    host.process.terminate()
    assert "Stopped by SIGTERM" in failed([host], status=143)
    assert "are killed" in host.log


def test_strays_neither_fail_nor_stall_a_job(launch, tmp_path):
    leader, follower = make_hosts(tmp_path)
    launch(JOINED, "print('trained')", hosts=[leader])
    forged = [{"kind": "hello", "host": follower.name, "token": "guess"}, {"kind": "verdict", "status": 1}]
    payloads = [b"GET / HTTP/1.1\r\n\r\n", b"x" * 100_000, b"[" * 9000 + b"\n", b"\x80\x04N.\n", *[b""] * 100]
    with contextlib.ExitStack() as strays:
        wait_until(lambda: psutil.Process(leader.process.pid).net_connections("tcp"))
        for payload in [*payloads, "".join(json.dumps(message) + "\n" for message in forged).encode()]:
            stray = strays.enter_context(socket.create_connection(("127.0.0.1", leader.ports[1])))
            with contextlib.suppress(ConnectionError):
                stray.sendall(payload)
        follower.start(cwd=tmp_path / "src")
        assert (leader.wait(), follower.wait()) == (0, 0), leader.log
    assert "trained" in follower.log


def test_output_without_end_keeps_the_supervisor_small(launch, home):
    body = """
    for _ in range(100): os.write(1, b"x" * 1_000_000)
    for percent in range(100_000): os.write(2, b"\\r%d%%" % percent)
    print("\\ntraining")
    time.sleep(600)
    """
    (host,) = launch(PLAIN, body, count=1)

    def tail():
        with open(host.root / "log", "rb") as log:
            log.seek(max(0, os.path.getsize(log.name) - 100_000))
            return log.read()

    wait_until(lambda: b"] training" in tail())
    assert psutil.Process(host.process.pid).memory_info().rss < 50_000_000
    assert b"] 99999%\n" in tail()
    assert tail().count(b"%") < 100
    assert processes_of(home)
    host.process.terminate()
    assert host.wait() == 143
    (host.root / "log").unlink()
