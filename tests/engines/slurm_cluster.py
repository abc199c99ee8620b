"""A real Slurm cluster of two nodes on this machine's loopback, with accounting off."""

import contextlib
import getpass
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.conftest import missing
from tests.support import free_port, wait_until

PACKAGES = ["munge", "slurmctld", "slurmd", "slurm-client"]
# Names that no DNS knows, and that sort differently as text.
NODES = ["node9", "node10"]
PATH = f"{os.environ['PATH']}:/usr/sbin"

CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
# A requeued job waits until its old credential has expired.
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
PlugStackConfig={folder}/plugstack.conf
MailProg=/bin/true
# Like the cgroup plugin of real clusters, this one signals every process of a job.
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=100
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
ReturnToService=2
GresTypes=gpu
NodeName=DEFAULT CPUs=16 RealMemory=4000 Gres=gpu:1
NodeName={nodes[0]} NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]}
NodeName={nodes[1]} NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[2]}
PartitionName=main Nodes=ALL Default=YES PriorityTier=2 PreemptMode=OFF
PartitionName=spare Nodes=ALL PriorityTier=1 GraceTime=30
"""


def install():
    if all(shutil.which(name, path=PATH) for name in ("munged", "slurmctld", "slurmd", "sbatch")):
        return
    if not shutil.which("apt-get"):
        missing(f"the packages {', '.join(PACKAGES)} are needed, and there is no apt-get to install them")
    apt = ["sudo", "-n"] * bool(os.geteuid()) + ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
    subprocess.run([*apt, "update"], capture_output=True)
    done = subprocess.run([*apt, "install", "-y", "--no-install-recommends", *PACKAGES], capture_output=True, text=True)
    if done.returncode:
        missing(f"apt-get could not install {', '.join(PACKAGES)}:\n{done.stderr[-2000:]}")


class Cluster:
    def __init__(self, folder):
        self.folder, self.configuration = folder, folder / "slurm.conf"
        self.environment = {**os.environ, "PATH": PATH, "SLURM_CONF": str(self.configuration)}

    def run(self, *words, check=True):
        done = subprocess.run(list(map(str, words)), env=self.environment, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def field(self, job, name):
        return self.run("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={name}:2000")


@contextlib.contextmanager
def started():
    install()
    # Not under pytest's folder: the path of a socket holds about 100 bytes.
    with tempfile.TemporaryDirectory(prefix="slurm-") as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        cluster, ports = Cluster(folder), [free_port() for _ in range(3)]
        cluster.configuration.write_text(
            CONFIGURATION.format(folder=folder, ports=ports, user=getpass.getuser(), nodes=NODES)
        )
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\n")
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)

        def daemon(label, *words):
            log = stack.enter_context(open(folder / f"{label}.log", "w"))
            process = subprocess.Popen(words, env=cluster.environment, stdout=log, stderr=log, cwd=folder)
            stack.callback(process.wait, 30)
            stack.callback(process.terminate)

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        daemon("munge", "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, 30)
        daemon("controller", "slurmctld", "-D")
        for node in NODES:
            daemon(node, "slurmd", "-D", "-N", node)
        idle = ["sinfo", "--noheader", "--partition=main", "--format=%D %t"]
        wait_until(lambda: cluster.run(*idle, check=False) == "2 idle", 60)
        try:
            yield cluster
        finally:
            cluster.run("scancel", "--full", "--signal=KILL", f"--user={getpass.getuser()}", check=False)
            wait_until(lambda: not cluster.run("squeue", "--noheader"), 60)
