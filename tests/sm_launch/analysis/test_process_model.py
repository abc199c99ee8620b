"""How many processes a script gets on a host with four GPUs."""

import pytest

from sm_launch.checks.review import offline_findings
from sm_launch.describe_plans import describe_plan
from sm_launch.planning.draft import draft
from sm_launch.spec import make_spec
from tests.support import EXAMPLE, write

HEAD = """
import argparse, os, subprocess, sys
import torch, torch.distributed as dist, torch.multiprocessing as mp
from transformers import AutoModel
"""
LOOP = "loss.backward()\n"
TRAINER = "from transformers import Trainer\nTrainer(model).train()\n"
AUTO = "model = AutoModel.from_pretrained(name, device_map='auto')\n"
WORKER = "def work(rank):\n  dist.init_process_group('nccl', rank=rank, world_size=4)\n  loss.backward()\n"
OPTIONS = """
parser = argparse.ArgumentParser()
parser.add_argument('--device-map', default=None)
parser.add_argument('--placement', default='auto')
parser.add_argument('--spawn', action='store_true')
parser.add_argument('--world_size', type=int, default=torch.cuda.device_count())
args = parser.parse_args()
"""
FILES = {
    "setup_group.py": "import torch.distributed as d\ndef join():\n  d.init_process_group()\ndef seed(): pass\n",
    "loading.py": "def load(name, where='balanced'):\n  return Model.from_pretrained(name, device_map=where)\n",
    "demo.py": "def build(): pass\nif __name__ == '__main__':\n  Model.from_pretrained('x', device_map='auto')\n",
    "run.sh": "set -e\nNCCL_DEBUG=INFO torchrun \\\n  --nproc_per_node 4 inner.py\n",
    "model.yaml": "model:\n  device_map: auto\n",
    "plain.yaml": "# device_map: auto\ndevice_map: null\n",
    "broken.py": "def f(:",
}

# fmt: off
SCRIPTS = [
    ("print('training')", "no-group"),
    (LOOP, "no-group"),
    ('"""Call init_process_group, or use a Trainer."""\nclass Trainer(torch.nn.Module): pass\nTrainer()', "no-group"),
    ("from tokenizers.trainers import BpeTrainer\nBpeTrainer()\n" + LOOP, "no-group"),
    ("from transformers import Trainer\n" + LOOP, "no-group"),
    ("import setup_group\nsetup_group.seed()\n" + LOOP, "no-group"),
    ("import some_metrics\nsubprocess.run(['pip', 'install', 'deepspeed'])\n" + LOOP, "no-group"),
    ("import numpy\nnumpy.random.default_rng().spawn(2)\nmp.get_context('spawn').Process()\n" + LOOP, "no-group"),
    (OPTIONS + "if args.spawn:\n  dist.init_process_group()\n" + LOOP, "no-group"),
    ("import pytorch_lightning as pl\npl.seed_everything(1)\n" + LOOP, "no-group"),
    ("from trl import clone_chat_template\nclone_chat_template()\n" + LOOP, "no-group"),
    ("import keras\nkeras.Sequential().fit()", "no-group"),

    (OPTIONS + WORKER + "mp.spawn(work) if args.spawn else work(0)", "pinned"),
    ("dist.init_process_group('nccl', rank=hosts.index(os.environ['SM_CURRENT_HOST']))\n" + LOOP, "pinned"),
    ("load(device_map={'': 0})\n" + TRAINER, "pinned"),
    ("os.environ['CUDA_VISIBLE_DEVICES'] = '0'\n" + TRAINER, "pinned"),
    ("import lightning\nlightning.Trainer(devices=1)", "pinned"),
    ("import lightning\nlightning.Trainer(devices=4)", None),
    ("os.environ['CUDA_VISIBLE_DEVICES'] = '0,1,2,3'\n" + TRAINER, None),
    ("dist.init_process_group('nccl', rank=int(os.environ['RANK']))\n" + LOOP, None),
    ("dist.init_process_group('nccl', rank=args.local_rank)\n" + LOOP, None),
    ("argparse.ArgumentParser().add_argument('--rank', default=-1)\ndist.init_process_group(rank=args.rank)", None),

    ("dist.init_process_group()\n" + LOOP, None),
    (TRAINER, None),
    ("from transformers import *\nSeq2SeqTrainer().train()\n" + LOOP, None),
    ("import transformers as t\nclass Mine(t.Trainer):\n  def training_step(self):\n    loss.backward()\nMine()", None),
    ("from accelerate import Accelerator as A\nA().backward(loss)", None),
    ("import lightning as L\nL.Fabric().backward(loss)", None),
    ("import deepspeed\ndeepspeed.initialize(model)[0].backward(loss)", None),
    ("from setup_group import join as start\nstart()\n" + LOOP, None),
    ("import click\n@click.command()\ndef main():\n  dist.init_process_group()\n  loss.backward()", None),
    ("import our_framework\nour_framework.train()", None),
    ("import our_framework\nour_framework.init_distributed()\n" + LOOP, None),
    ("subprocess.run([sys.executable, 'inner.py'])", None),
    ("import broken\n" + LOOP, None),
    ("import our_framework\nour_framework.wrap(model, os.environ['RANK'])\n" + LOOP, None),
    ("from sm_launch import Checkpoints\nCheckpoints()", None),

    (AUTO + TRAINER, "spreads"),
    ("print(os.environ.get('LOCAL_RANK'))\n" + AUTO + TRAINER, "spreads"),
    ("keys = {'device_map': 'sequential'}\n" + TRAINER, "spreads"),
    ("keys['device_map'] = 'auto' if torch.cuda.is_available() else None\n" + TRAINER, "spreads"),
    ("WHERE = 'balanced_low_0'\ndef main():\n  load(device_map=WHERE)\nmain()\n" + TRAINER, "spreads"),
    ("load(device_map={'encoder': 0, 'decoder': 1})\n" + TRAINER, "spreads"),
    ("from loading import load\nload('x')\n" + TRAINER, "spreads"),
    (OPTIONS + "load(device_map=args.placement)\n" + TRAINER, "spreads"),
    ("from torch import nn\nif torch.cuda.device_count() > 1:\n  model = nn.DataParallel(model)\n" + LOOP, "spreads"),
    ("load(device_map=read('model.yaml')['device_map'])\n" + TRAINER, "spreads"),
    ("load(device_map=read('plain.yaml')['device_map'])\n" + TRAINER, None),
    (OPTIONS + "load(device_map=args.device_map)\n" + TRAINER, None),
    ("load(device_map={'': local_rank})\n" + TRAINER, None),
    ("load(device_map='cuda')\n" + TRAINER, None),
    ("from demo import build\nbuild()\n" + TRAINER, None),
    ("def model_fn(folder):\n  return load(folder, device_map='auto')\n" + TRAINER, None),
    ("if isinstance(model, torch.nn.DataParallel):\n  model = model.module\n" + TRAINER, None),
    ("def merge():\n  load(device_map='auto')\nif trainer.is_world_process_zero():\n  merge()\n" + TRAINER, None),
    ("where = 'auto'\nddp = int(os.getenv('WORLD_SIZE', 1)) != 1\nif ddp:\n  where = {'': 0}\nload(device_map=where)\n"
     + TRAINER, None),
    ("load(device_map={'': state.process_index} if several else 'auto')\n" + TRAINER, None),

    (WORKER + "if __name__ == '__main__':\n  mp.spawn(work, nprocs=4)", "spawns"),
    ("def work(rank):\n  os.environ['RANK'] = str(rank)\n  print(os.environ['RANK'])\n"
     "from torch.multiprocessing import spawn\nif torch.cuda.is_available():\n  spawn(work)", "spawns"),
    (WORKER + "for rank in range(4):\n  mp.Process(target=work, args=(rank,)).start()", "spawns"),
    (OPTIONS + WORKER + "if args.world_size > 1:\n  mp.spawn(work)", "spawns"),
    ("from accelerate import notebook_launcher\nnotebook_launcher(work)\n" + TRAINER, "spawns"),
    ("subprocess.run(['torchrun', '--nproc_per_node', str(count), 'inner.py'])", "spawns"),
    ("words = ['torchrun']\nwords += more\nsubprocess.run(words)", "spawns"),
    ("subprocess.run([sys.executable, '-m', 'torch.distributed.run', 'inner.py'])", "spawns"),
    ("os.system(f'cd src && accelerate launch {script}')", "spawns"),
    ("os.system('bash ./run.sh')", "spawns"),
    ("import lightning\nlightning.Trainer(strategy='ddp_spawn')", "spawns"),
    (WORKER + "mp.Pool(4).map(work, range(4))", "spawns"),
    (WORKER + "if 'RANK' in os.environ:\n  work(0)\nelse:\n  mp.spawn(work)", None),
    ("subprocess.run(['ls'])\nprint('torchrun --nproc_per_node 4 train.py')\n" + TRAINER, None),
]
# fmt: on


@pytest.fixture
def job(tmp_path):
    def make(script, **keys):
        for name, text in FILES.items():
            write(tmp_path / name, text)
        path = write(tmp_path / "train.py", HEAD + script)
        return draft(make_spec({"script": path, "instance": "ml.g5.12xlarge", **keys}))

    return make


def warnings_of(job):
    return [finding.message for finding in offline_findings(job) if finding.check == "distribution"]


@pytest.mark.parametrize(("script", "cause"), SCRIPTS)
def test_the_script_decides(job, script, cause):
    made = job(script)
    plan, command = made.plan, made.plan.commands()["algo-1"]
    assert (plan.one_process and plan.one_process.cause, plan.workers) == (cause, 1 if cause else 4)
    assert ("--nproc_per_node 4" in command) == (cause is None)
    assert ("torch.distributed.launch" in command) == (cause is None)
    assert not warnings_of(made)


@pytest.mark.parametrize(
    "reading",
    [
        "print(os.environ.get('RANK'))",
        "os.environ['LOCAL_RANK']",
        "argparse.ArgumentParser().add_argument('--local_rank')",
    ],
)
def test_reading_a_rank_is_not_joining_a_group(job, reading):
    plan = job(f"{reading}\n{LOOP}", nodes=2).plan
    assert plan.one_process.cause == "no-group"
    assert "--node_rank 1 --nproc_per_node 1" in plan.commands()["algo-2"]


def test_the_jobs_options_count(job):
    loads = OPTIONS + "load(device_map=args.device_map)\n" + TRAINER
    assert job(loads, hyperparameters={"device-map": "auto"}).plan.workers == 1
    assert job(loads.replace("device_map)", "placement)"), hyperparameters={"placement": "cuda"}).plan.workers == 4
    spawns = OPTIONS + WORKER + "mp.spawn(work) if args.spawn else work(0)"
    assert job(spawns, hyperparameters={"spawn": True}).plan.workers == 1


def test_the_plan_says_why(job):
    made = job(AUTO + TRAINER)
    shown = describe_plan(made.plan, made.contents, [])
    assert 'sees all 4 GPUs: it spreads one model over the GPUs (device_map="auto" in train.py, line 5)' in shown
    example = draft(make_spec({"script": EXAMPLE / "train.py", "instance": "ml.g5.12xlarge"}))
    assert (example.plan.workers, example.plan.one_process) == (4, None)


@pytest.mark.parametrize(
    ("keys", "workers"),
    [({"procs": 2}, 2), ({"zero": 2}, 4), ({"smddp": True, "instance": "ml.p4d.24xlarge"}, 8)],
)
def test_the_user_overrules_the_script_and_is_told(job, keys, workers):
    made = job(AUTO + TRAINER + "from transformers import TrainingArguments\nTrainingArguments", **keys)
    assert (made.plan.workers, made.plan.is_ungrouped) == (workers, False)
    assert "each would spread its model" in warnings_of(made)[0]


def test_one_worker_is_without_a_rank_only_where_the_script_may_need_that(job):
    unknown = "load(device_map=settings['where'])\n" + TRAINER
    assert job(unknown).plan.workers == 4
    assert job(unknown, procs=1).plan.is_ungrouped
    assert not job(TRAINER, procs=1).plan.is_ungrouped
    demanding = job("rank = os.environ['LOCAL_RANK']\n" + AUTO + TRAINER).plan
    assert (demanding.workers, demanding.is_ungrouped) == (1, False)


def test_several_hosts(job):
    assert "each of 2 workers would train alone" in warnings_of(job(LOOP, nodes=2))[0]
    assert not warnings_of(job("os.environ['SM_CURRENT_HOST']\n" + LOOP, nodes=2))
    assert "never asks which host" in warnings_of(job(WORKER + "mp.spawn(work)", nodes=2))[0]
    assert "does not train such a model on several hosts" in warnings_of(job(AUTO + TRAINER, nodes=2))[0]
    # With one GPU a host there is nothing to spread over, and the hosts train together.
    one_each = job(AUTO + TRAINER, nodes=2, instance="ml.g5.xlarge")
    assert "--nnodes 2" in one_each.plan.commands()["algo-2"]
    assert not warnings_of(one_each)


def test_the_compiler_and_slurm(job):
    spawns = "import torch_xla.distributed.xla_multiprocessing as xmp\nxmp.spawn(work)\n"
    command = job(spawns, smtc=True).plan.commands()["algo-1"]
    assert "GPU_NUM_DEVICES=4" in command
    assert "xla_spawn" not in command
    assert job("def _mp_fn(index): pass\n" + spawns, smtc=True).plan.workers == 4
    plan = job(AUTO + TRAINER, backend="slurm").plan
    assert (plan.procs, plan.allocation.options["gres"], plan.allocation.options["cpus-per-task"]) == (1, "gpu:4", "16")
    assert job(TRAINER, backend="slurm").plan.procs == 4


@pytest.mark.parametrize(
    ("script", "rate"), [(TRAINER, "8"), (AUTO + TRAINER, "2"), (LOOP, "1"), (WORKER + "mp.spawn(work)", "8")]
)
def test_the_rate_is_scaled_for_the_copies_that_share_gradients(job, script, rate):
    keys = {"scale_lr": {"base_lr": 1, "base_batch": 8}, "hyperparameters": {"per_device_train_batch_size": 8}}
    assert job(script, nodes=2, **keys).plan.options["learning_rate"] == rate


def test_a_rehearsed_process_gets_all_the_gpus(job, monkeypatch):
    monkeypatch.setattr("sm_launch.planning.survey.visible_gpus", lambda: ["0", "1", "2", "3"])
    assert job(AUTO + TRAINER, procs=1).plan.rehearsal.gpus == ("0", "1", "2", "3")
    assert job(TRAINER, procs=1).plan.rehearsal.gpus == ("0",)
