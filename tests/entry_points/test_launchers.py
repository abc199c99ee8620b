"""The launchers as plain entry points of hand-written estimators, in real processes."""

import ast
import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sm_launch.entry_points.host.commands import network_variables
from sm_launch.entry_points.shared.cluster import Cluster, in_order
from tests.support import ENTRY_POINTS, PROBE, free_port, make_hosts, write

pytestmark = pytest.mark.usefixtures("nothing_left")
SMTC = ENTRY_POINTS / "smtc_launcher.py"


def test_two_hosts_start_one_worker_a_gpu(tmp_path):
    write(tmp_path / "src" / "train.py", PROBE + "print('hello')")
    follower, leader = make_hosts(tmp_path, names=["127.0.0.10", "127.0.0.9"])
    for host in (follower, leader):
        host.start("--n", "3", "--text", "a b", cwd=tmp_path / "src", SM_NUM_GPUS="2")
    assert (follower.wait(), leader.wait()) == (0, 0), follower.log

    assert "hosts: 127.0.0.9 127.0.0.9 (leader), 127.0.0.10 127.0.0.10" in follower.log
    assert follower.log.count("hello") == 2
    assert "[127.0.0.10 rank 3] hello" in follower.log
    seen = follower.seen(1)
    assert seen["argv"] == ["--n", "3", "--text", "a b"]
    expected = {
        "RANK": "3",
        "WORLD_SIZE": "4",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_DEBUG": "WARN",
        "NCCL_IB_DISABLE": "1",
    }
    assert {name: seen["env"][name] for name in expected} == expected
    saved = shlex.split((follower.root / "output" / "data" / "launch" / "127.0.0.10.sh").read_text())
    assert saved[saved.index("-m") + 1] == "torch.distributed.launch"
    assert saved[saved.index("--node_rank") + 1] == "1"
    assert saved[-2:] == ["--text", "a b"]


def test_a_script_may_end_with_its_process_group_open(tmp_path):
    # gloo's threads still have tensors to drop as the script ends. Under plain Python that aborts the process.
    script = """
    import atexit, sys, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    kept = dist.group.WORLD  # as a DistributedDataParallel keeps it
    sys.setswitchinterval(10)
    atexit.register(lambda: [dist.all_reduce(torch.ones(1), async_op=True) and None for _ in range(500)])
    """
    write(tmp_path / "src" / "train.py", script)
    (host,) = make_hosts(tmp_path, 1)
    assert host.start(cwd=tmp_path / "src").wait() == 0, host.log


def test_efa_settings_and_the_users_own(tmp_path):
    write(tmp_path / "src" / "run.py", PROBE)
    (host,) = make_hosts(tmp_path, 1, current_instance_type="ml.p4d.24xlarge")
    toolkit = {"SM_FRAMEWORK_MODULE": "sagemaker_pytorch_container.training:main", "NCCL_IB_DISABLE": "1"}
    host.start("--training_script", "run.py", cwd=tmp_path / "src", NCCL_DEBUG="INFO", NCCL_PROTO="LL", **toolkit)
    assert host.wait() == 0, host.log
    env = host.seen()["env"]
    assert (env["FI_PROVIDER"], env["FI_EFA_USE_DEVICE_RDMA"], env["SM_LAUNCH_STALL_TIMEOUT"]) == ("efa", "1", "3600")
    assert (env["NCCL_DEBUG"], env["NCCL_PROTO"]) == ("INFO", "LL")
    assert not env.keys() & {"NCCL_IB_DISABLE", "RDMAV_FORK_SAFE"}


@pytest.mark.parametrize(
    ("torch", "is_old"), [("1.13.1+cu117", True), ("2.0.1", True), ("2.1.0", False), ("2.10.0", False)]
)
def test_only_an_old_efa_stack_is_held_to_the_simple_protocol(torch, is_old):
    variables = network_variables(Cluster(("algo-1",), "algo-1", "eth0", "ml.p4d.24xlarge"), torch)
    expected = ("simple", "1") if is_old else (None, None)
    assert (variables.get("NCCL_PROTO"), variables.get("RDMAV_FORK_SAFE")) == expected


def test_any_spelling_of_local_rank_gets_the_right_one(tmp_path):
    script = """
    import argparse, os, typer
    click = __import__("click")
    ranks = []
    for flags, required in [(["--local_rank"], False), (["--local-rank"], True), ([], False)]:
        parser = argparse.ArgumentParser()
        for flag in flags:
            parser.add_argument(flag, type=int, default=-1, required=required)
        ranks.append(getattr(parser.parse_args(), "local_rank", int(os.environ["LOCAL_RANK"])))

    @click.command()
    @click.option("--local_rank", type=int)
    def main(local_rank):
        ranks.append(local_rank)
    main(standalone_mode=False)

    def typed(local_rank: int = -1):
        print("ranks", *ranks, local_rank)
    typer.run(typed)
    """
    (host,) = make_hosts(tmp_path, 1)
    host.start(cwd=write(tmp_path / "src" / "train.py", script).parent, SM_NUM_GPUS="2")
    assert host.wait() == 0, host.log
    assert "rank 0] ranks 0 0 0 0 0" in host.log
    assert "rank 1] ranks 1 1 1 1 1" in host.log


@pytest.mark.parametrize("folder", [".", "entry_points"])
def test_outside_sagemaker_it_is_one_machine(tmp_path, folder):
    shutil.copytree(ENTRY_POINTS, tmp_path / folder, dirs_exist_ok=True)
    shutil.copy(ENTRY_POINTS / "ddp_launcher.py", tmp_path)
    script = """
    import multiprocessing, os, pickle
    class Saved: pass
    def child(): print("a spawned child ran")
    if __name__ == "__main__":
        pickle.loads(pickle.dumps(Saved()))
        process = multiprocessing.get_context("spawn").Process(target=child)
        process.start()
        process.join()
        print("world", os.environ["WORLD_SIZE"], os.environ["MASTER_ADDR"])
    """
    write(tmp_path / "train.py", script)
    env = {**os.environ, "MASTER_PORT": str(free_port()), "SAGEMAKER_BASE_DIR": str(tmp_path / "none")}
    result = subprocess.run([sys.executable, "ddp_launcher.py"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "world 1 127.0.0.1" in result.stdout
    assert result.stdout.count("a spawned child ran") == 1


def test_under_mpirun_the_launcher_is_the_worker(tmp_path):
    write(tmp_path / "src" / "train.py", PROBE + "print('pid', os.getpid()); raise KeyError('boom')")
    host = make_hosts(tmp_path)[1]
    ranks = {"OMPI_COMM_WORLD_RANK": "11", "OMPI_COMM_WORLD_LOCAL_RANK": "3", "OMPI_COMM_WORLD_SIZE": "16"}
    assert host.start(cwd=tmp_path / "src", **ranks).wait() == 1
    assert f"pid {host.process.pid}" in host.log
    env = host.seen(3)["env"]
    assert (env["RANK"], env["WORLD_SIZE"], env["MASTER_ADDR"]) == ("11", "16", "127.0.0.1")
    assert host.reason == "127.0.0.2, rank 11 raised KeyError: 'boom' (train.py, line 7)"


# AWS's two spawners are in no public package. These stand-ins do what AWS's documentation says of them.
XLA_SPAWN = """
import importlib, multiprocessing, pathlib, sys
if __name__ == "__main__":
    _, flag, count, entry, *arguments = sys.argv
    assert flag == "--num_gpus"
    sys.path.append(str(pathlib.Path(entry).parent))
    sys.argv = [entry, *arguments]
    function = importlib.import_module(pathlib.Path(entry).stem)._mp_fn
    workers = [multiprocessing.get_context("spawn").Process(target=function, args=(i,)) for i in range(int(count))]
    [worker.start() for worker in workers]
    [worker.join() for worker in workers]
    sys.exit(max(worker.exitcode for worker in workers))
"""
SM_DIST = """
import argparse, os, subprocess, sys
parser = argparse.ArgumentParser()
parser.add_argument("--training_script", required=True)
known, rest = parser.parse_known_args()
for i in range(int(os.environ["GPU_NUM_DEVICES"])):
    os.environ["XRT_SHARD_LOCAL_ORDINAL"] = str(i)
    subprocess.run([sys.executable, known.training_script, *rest], check=True)
"""
XLA_SCRIPT = """
import json, os, sys
def _mp_fn(index):
    name = f"{os.environ['SM_CURRENT_HOST']}-{index}.json"
    with open(os.path.join(os.environ["SM_OUTPUT_DATA_DIR"], name), "x") as file:
        json.dump({"argv": sys.argv[1:], "env": dict(os.environ)}, file)
if __name__ == "__main__":
    raise SystemExit("this block would spawn a second time")
"""


def stand_in(tmp_path, module, source):
    write(tmp_path / "src" / "train.py", XLA_SCRIPT)
    write(tmp_path / "xla" / "torch_xla" / "__init__.py", "")
    write(tmp_path / "xla" / "torch_xla" / "distributed" / f"{module}.py", source)
    return {"cwd": tmp_path / "src", "launcher": SMTC, "PYTHONPATH": f"{tmp_path / 'xla'}:{os.environ['PYTHONPATH']}"}


@pytest.mark.parametrize(("count", "gpus"), [(1, 1), (1, 4), (2, 2)])
@pytest.mark.parametrize(
    ("module", "source"), [("xla_spawn", XLA_SPAWN), ("sm_dist", SM_DIST)], ids=["xla_spawn", "sm_dist"]
)
def test_the_compilers_spawners_start_each_worker_once(tmp_path, module, source, count, gpus):
    how = stand_in(tmp_path, module, source)
    hosts = [
        host.start("--text", "a; b $HOME", GPU_NUM_DEVICES=str(gpus), **how) for host in make_hosts(tmp_path, count)
    ]
    assert [host.wait() for host in hosts] == [0] * count, hosts[0].log
    for index, host in enumerate(hosts):
        assert len(list((host.root / "output" / "data").glob("*.json"))) == gpus
        seen = host.seen(gpus - 1)
        assert seen["argv"] == ["--text", "a; b $HOME"]
        assert "LOCAL_RANK" not in seen["env"]
        if module == "xla_spawn":
            expected = {
                "XRT_HOST_ORDINAL": str(index),
                "XRT_SHARD_WORLD_SIZE": str(count),
                "XRT_WORKERS": "|".join(f"localservice:{i};127.0.0.{i + 1}:43857" for i in range(count)),
                "XRT_MESH_SERVICE_ADDRESS": "127.0.0.1:53957" if count > 1 else None,
                "OFI_NCCL_NIC_DUP_CONNS": str(gpus),
                "NCCL_PROTO": "simple",
            }
            assert {name: seen["env"].get(name) for name in expected} == expected


def test_under_aws_own_xla_runner_the_launcher_is_the_worker(tmp_path):
    how = stand_in(tmp_path, "xla_spawn", XLA_SPAWN)
    (host,) = make_hosts(tmp_path, 1)
    runner = [sys.executable, "-m", "torch_xla.distributed.xla_spawn", "--num_gpus", "2"]
    assert host.start("--lr", "1", "--training_script", "train.py", python=runner, **how).wait() == 0, host.log
    assert host.seen(0)["argv"] == host.seen(1)["argv"] == ["--lr", "1"]


def test_without_torch_xla_the_compilers_launcher_says_why_it_fails(tmp_path):
    (host,) = make_hosts(tmp_path, 1)
    assert host.start(cwd=write(tmp_path / "src" / "train.py", "").parent, launcher=SMTC).wait() == 1
    assert "needs torch-xla" in host.reason


def test_a_missing_script_is_named(tmp_path):
    (host,) = make_hosts(tmp_path, 1)
    assert host.start("--training_script", "absent.py", cwd=tmp_path).wait() == 1
    assert "absent.py is not in" in host.reason


@pytest.mark.parametrize("name", ["ddp_launcher", "smtc_launcher"])
def test_imported_a_launcher_offers_the_users_handlers_lazily(tmp_path, name):
    shutil.copy(ENTRY_POINTS / f"{name}.py", tmp_path)
    write(tmp_path / "inference.py", "def model_fn(model_dir): return 'mine'")
    probe = f"""
import json, sys, {name} as launcher
early = [name for name in sys.modules if name.startswith(("inference", "torch", "_sm_launch", "subprocess"))]
print(json.dumps([early, launcher.model_fn(""), hasattr(launcher, "transform_fn")]))
"""
    result = subprocess.run([sys.executable, "-S", "-c", probe], cwd=tmp_path, capture_output=True, check=True)
    assert json.loads(result.stdout) == [[], "mine", False]


@given(st.permutations([f"algo-{number}" for number in range(1, 13)]))
def test_hosts_in_any_order_get_the_same_ranks(hosts):
    assert in_order(hosts) == tuple(f"algo-{number}" for number in range(1, 13))


def test_the_container_side_is_python_3_8_and_the_standard_library():
    for path in ENTRY_POINTS.rglob("*.py"):
        tree = ast.parse(path.read_text(), feature_version=(3, 8))
        imports = [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
        imports += [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and not node.level]
        if path.relative_to(ENTRY_POINTS).parts[0] not in ("data", "default_handlers", "hf"):
            # Only what calls AWS imports boto3, which AWS's training toolkit needs too.
            calls_aws = path.name in ("secrets_manager.py", "job_state.py")
            allowed = {"boto3", "botocore"} if calls_aws else {"default_handlers"}
            assert {name.split(".")[0] for name in imports} - allowed <= sys.stdlib_module_names, path
