import dataclasses

import pytest

from sm_launch.checks.script import training_practice
from sm_launch.planning.draft import draft
from sm_launch.spec import make_spec
from tests.support import EXAMPLE, write

NEEDS = "os.environ['SM_CHANNEL_TRAIN']"
SAVES = "import os, torch\ntorch.save({}, os.environ['SM_MODEL_DIR'] + '/m.pt')\n"


@pytest.fixture
def found(check):
    return lambda name, *words, **keys: [each for each in check(*words, **keys) if each.check == name]


@pytest.mark.parametrize(
    ("script", "severity"),
    [
        (f"print({NEEDS})", "error"),
        (f"def parse():\n  p.add_argument('--train', default={NEEDS})\nif __name__ == '__main__':\n  parse()", "error"),
        (f"@click.option('--train', default={NEEDS})\ndef main(train): pass", "error"),
        ("from helper import folder\nfolder()", "error"),
        ("import helper as h\nh.folder()", "error"),
        (f"if len(os.sep) > 1:\n  raise ValueError\n{NEEDS}", "error"),
        ("os.listdir('/opt/ml/input/data/train')", "error"),
        ("os.system('tar xf a -C /opt/ml/input/data/train')\nos.listdir('/opt/ml/input/data/train')", "warning"),
        (f"class Data:\n  def load(self):\n    return {NEEDS}", "warning"),
        ("import helper\ntry:\n  helper.folder()\nexcept KeyError:\n  pass", None),
        (f"os.environ.update(dict())\n{NEEDS}", "warning"),
        ("os.environ.get('SM_CHANNEL_TRAIN')", "warning"),
        ("p.add_argument('--folder', default='/opt/ml/input/data/train')", "warning"),
        ("glob.glob('/opt/ml/input/data/train/*.csv')", "warning"),
        ("p.add_argument('--train', default='/opt/ml/input/data/train')", None),
        ("os.getenv('SM_CHANNEL_TRAIN', 'data')", None),
        ("os.environ.get('SM_CHANNEL_TEST')", None),
        ("os.environ.get('SM_CHANNEL_TRAIN') or os.environ['SM_CHANNEL_TRAINING']", None),
        (f"if 'SM_CHANNEL_TRAIN' in os.environ:\n  {NEEDS}", None),
        (f"try:\n  {NEEDS}\nexcept KeyError:\n  pass", None),
        (f"with contextlib.suppress(KeyError):\n  {NEEDS}", None),
        (f"def f(x):\n  if x:\n    return\n  {NEEDS}\nf(1)", None),
        (f"if os.sep:\n  sys.exit(0)\n{NEEDS}", None),
        (f"os.environ.setdefault('SM_CHANNEL_TRAIN', 'data')\n{NEEDS}", None),
        (f"x = lambda: {NEEDS}", None),
    ],
)
def test_a_channel_that_the_script_needs_under_another_name(found, script, severity):
    files = {"helper.py": f"import os\ndef folder():\n  return {NEEDS}\n"}
    script, keys = f"import os\n{script}\n", {"hyperparameters": {"train": "x"}}
    findings = found("channels", script, files, data={"training": "s3://bucket/data"}, **keys)
    assert [each.severity for each in findings] == [severity] * bool(severity)
    assert all("Did you mean training?" in each.fix for each in findings)
    if severity:
        assert not found("channels", script, files, data={"train": "s3://bucket/data"}, **keys)


def test_a_channel_may_come_from_the_environment_or_with_fit(found, tmp_path):
    script = f"import os\n{NEEDS}\n"
    assert "the job has no channels" in found("channels", script)[0].message
    assert not found("channels", script, environment={"SM_CHANNEL_TRAIN": "/data"})
    job = draft(make_spec({"script": write(tmp_path / "own" / "train.py", script)}))
    assert not list(training_practice.findings(dataclasses.replace(job, is_complete=False)))


@pytest.mark.parametrize(
    ("script", "warns"),
    [
        ("import torch\nmodel = torch.nn.DataParallel(torch.nn.Linear(1, 1))", True),
        ('"""No init_process_group here."""\nclass Trainer: pass\nTrainer()', True),
        ("import torch.distributed as dist\ndist.init_process_group()", False),
        ("from transformers import Seq2SeqTrainer as T\nT()", False),
        ("import accelerate\naccelerate.Accelerator()", False),
        ("import lightning", False),
        ("import deepspeed", False),
        ("import smdistributed.dataparallel.torch.torch_smddp", False),
        ("import our_framework", False),
        ("import helper", False),
    ],
)
def test_several_workers_need_distribution(found, script, warns):
    files = {"helper.py": "from torch.distributed import init_process_group"}
    assert bool(found("distribution", script, files, instance="ml.g5.12xlarge", procs=4)) == warns
    if warns:
        assert found("distribution", script, instance="ml.g5.xlarge", nodes=2)
        assert not found("distribution", script, instance="ml.g5.12xlarge")


def test_the_compilers_trainer_has_to_clip_in_order_to_average(found):
    script, job = "from transformers import Trainer\nTrainer()", {"instance": "ml.p3.8xlarge", "smtc": True}
    unclipped = {"fp16": True, "max_grad_norm": 0.0}
    assert found("compiler", script, hyperparameters=unclipped, **job)[0].severity == "error"
    assert not found("compiler", script, hyperparameters=unclipped, procs=1, **job)
    assert not found("compiler", script, hyperparameters={**unclipped, "max_grad_norm": 0.01}, **job)


def test_spot_needs_checkpoints(found):
    spot = {"instance": "ml.g5.xlarge", "spot": True}
    assert found("checkpoints", SAVES + "model.gradient_checkpointing_enable()", **spot)[0].severity == "warning"
    assert not found("checkpoints", SAVES, instance="ml.g5.xlarge")
    saves, loads = SAVES + "torch.save({}, '/opt/ml/checkpoints/last.pt')\n", "torch.load(path)\n"
    assert "never loads a checkpoint" in found("checkpoints", saves, **spot)[0].message
    assert not found("checkpoints", saves + loads, **spot)
    assert not found("checkpoints", SAVES + loads, hyperparameters={"output_dir": "/opt/ml/checkpoints"}, **spot)
    elsewhere = found("checkpoints", SAVES + "torch.load('checkpoint.pt')", instance="ml.g5.xlarge", budget=5)
    assert "after a stop at the budget's limit it will start again from nothing" in elsewhere[0].message


def test_a_trainer_needs_no_code_of_its_own_for_checkpoints_or_its_model(check, tmp_path):
    script, spot = "from trl import DPOTrainer\nDPOTrainer().train()\n", {"instance": "ml.g5.xlarge", "spot": True}
    assert not {each.check for each in check(script, **spot)} & {"checkpoints", "model-saved"}
    off = check(script, auto_checkpoints=False, **spot)
    assert "checkpoints" in {each.check for each in off}
    for text, said in ((script, "should resume"), ("import our_framework", "It is not known whether")):
        job = draft(make_spec({"script": write(tmp_path / "own" / "train.py", text), **spot}))
        assert said in training_practice.notes(job)[0]


@pytest.mark.parametrize(
    ("image", "requirements", "resumes"),
    [
        ("4.17", "", False),
        ("4.49", "", True),
        ("4.49", "transformers==4.56.2", False),
        ("4.49", "transformers==4.56.2\ntorch==2.8.0", True),
    ],
)
def test_no_resuming_is_promised_on_releases_that_get_none(tmp_path, image, requirements, resumes):
    script = write(tmp_path / "train.py", "from transformers import Trainer\nTrainer().train()\n")
    write(tmp_path / "requirements.txt", requirements)
    job = draft(
        make_spec({"script": script, "instance": "ml.g4dn.xlarge", "spot": True, "transformers_version": image})
    )
    assert bool(training_practice.notes(job)) == resumes
    assert any("gets no checkpoints" in each.message for each in training_practice.findings(job)) != resumes


def test_the_model_has_to_be_saved_in_its_folder(check, found):
    cloud, elsewhere = {"instance": "ml.g5.xlarge"}, "import torch\ntorch.save({}, 'model.pt')\n"
    assert not check(SAVES, **cloud)
    assert found("model-saved", elsewhere, **cloud)[0].severity == "warning"
    assert found("model-saved", "import os\nprint(os.environ['SM_MODEL_DIR'])", **cloud)
    assert not found("model-saved", elsewhere)
    assert not found("model-saved", elsewhere, hyperparameters={"out": "/opt/ml/model"}, **cloud)
    assert not found("model-saved", elsewhere, {"conf/config.yaml": "out: ${oc.env:SM_MODEL_DIR}"}, **cloud)
    assert not found("model-saved", elsewhere + "import broken", {"broken.py": "def f(:"}, **cloud)


def test_a_slurm_job_gets_the_same_warnings_in_its_own_words(check):
    job = {"backend": "slurm", "nodes": 2, "hyperparameters": {"hub_token": "hf_" + "a" * 34}}
    findings = check("import torch\ntorch.save({}, '/opt/ml/model/m.pt')\nprint('hub_token')", **job)
    assert [each.check for each in findings] == ["secrets", "distribution", "checkpoints"]
    assert not any(word in str(each) for each in findings for word in ("SageMaker", "spot"))
    assert not check(SAVES, backend="slurm", slurm={"no-requeue": "true"})


def test_the_example_is_clean():
    job = draft(make_spec({"script": EXAMPLE / "train.py", "instance": "ml.g5.12xlarge", "nodes": 2, "spot": True}))
    assert not list(training_practice.findings(job))


@pytest.mark.parametrize(("image", "resumes"), [("4.28", False), ("4.36", True)])
def test_no_resuming_is_promised_where_the_trainer_builds_fsdp_itself(tmp_path, image, resumes):
    script = write(tmp_path / "train.py", "from transformers import Trainer\nTrainer().train()\n")
    keys = {"instance": "ml.g4dn.xlarge", "spot": True, "hyperparameters": {"fsdp": "full_shard"}}
    job = draft(make_spec({"script": script, "transformers_version": image, **keys}))
    assert bool(training_practice.notes(job)) == resumes
