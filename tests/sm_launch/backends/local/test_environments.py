"""Environments, built from wheels that the tests make, and what a plan says of them."""

import dataclasses
import io
import os
import shutil
import subprocess
import sys
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import pytest

from sm_launch import JobError, train
from sm_launch.backends.local import image_releases, overlay
from sm_launch.backends.local.environments import Environment
from sm_launch.catalog.images import Image
from sm_launch.console import Console
from sm_launch.plan import Plan, Rehearsal
from sm_launch.prepare import prepare
from sm_launch.spec import make_spec
from tests.support import write

PYTHON = "{}.{}".format(*sys.version_info)
OLD_IMAGE = "1.dkr.ecr.us-east-1.amazonaws.com/huggingface-pytorch-training:2.1.0-transformers4.36.0-gpu-py310-cu121"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache, and a pip that has only the wheels in this test's folder."""
    monkeypatch.setenv("SM_LAUNCH_ENVIRONMENTS", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    return tmp_path / "cache"


@pytest.fixture
def script(tmp_path):
    return write(tmp_path / "source" / "train.py", "import transformers")


def make_wheel(folder, name, version):
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        info = f"{name}-{version}.dist-info"
        wheel.writestr(f"{name}.py", f"__version__ = {version!r}")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")


def test_an_environment_is_built_once_over_a_killed_build_and_leaves_ours_alone(tmp_path):
    make_wheel(tmp_path, "transformers", "4.99.0")
    environment, said = Environment(sys.executable, ("transformers==4.99.0",)), io.StringIO()
    left = write(environment.folder / "venv" / "half-written", "")
    with ThreadPoolExecutor(2) as pool:
        (python,) = set(pool.map(environment.build, [Console(said)] * 2))
    assert said.getvalue().count("Installing collected packages: transformers") == 1
    assert not left.exists()
    probe = "import importlib.metadata as m, transformers; print(transformers.__version__, m.version('torch'))"
    assert subprocess.check_output([python, "-c", probe], text=True).split() == ["4.99.0", metadata.version("torch")]
    assert metadata.version("transformers") != "4.99.0"


def test_the_images_own_torch_is_used_if_pip_finds_a_cpu_build(tmp_path, monkeypatch):
    make_wheel(tmp_path, "torch", "2.4.9" if sys.platform == "darwin" else "2.4.9+cpu")
    monkeypatch.setattr(image_releases, "_IN_EVERY_IMAGE", ())
    image = Image(None, "2.4.9", f"py{PYTHON.replace('.', '')}")
    rehearsal = Rehearsal(hosts=1, workers=1, python=sys.executable, image=image)
    plan = Plan(name="r", backend="local", launcher="ddp", script="train.py", rehearsal=rehearsal)
    assert "differs from the job, which gets torch 2.4.9." in image_releases.describe(plan)
    python = image_releases.provide(plan, Console(io.StringIO())).python
    assert subprocess.check_output([python, "-c", "import torch; print(torch.__version__)"]).startswith(b"2.4.9")
    assert image_releases.describe(plan) == f"torch 2.4.9, Python {PYTHON}"


def test_old_pins_get_an_images_packages_and_of_ours_only_torch(tmp_path, script):
    """A stand-in for this machine's Python has torch, and a PEFT that the old Transformers must not meet."""
    venv.create(tmp_path / "laptop", symlinks=True)
    python = overlay.python_in(tmp_path / "laptop")
    for name, version in [("torch", "2.9.9"), ("peft", "0.22.0")]:
        make_wheel(tmp_path, name, version)
        shutil.unpack_archive(next(tmp_path.glob(f"{name}-*")), next(tmp_path.glob("laptop/lib/*/site*")), "zip")
    write(script.with_name("requirements.txt"), "transformers==4.47.1\ntorch==2.1.2\n")
    prepared = prepare(make_spec({"script": script}))
    row = dict(prepared.request.rows)["runs on"]
    assert row.startswith("Transformers 4.47.1") and "an image (Transformers 4.46.1," in row
    (chosen,) = image_releases._choices(prepared.plan)
    assert {"transformers==4.46.1", "accelerate==1.1.0", "pandas"} <= set(chosen.requirements)

    make_wheel(tmp_path, "transformers", "4.47.1")
    shared = dataclasses.replace(chosen, base=python, requirements=()).build(Console(io.StringIO()))
    said = []
    own = overlay.install(shared, script.parent, tmp_path / "run", said.append, ())
    probe = "import importlib.util as u, torch, transformers as t; print(torch.__version__, t.__version__)\n"
    probe += "print(u.find_spec('peft'))"
    assert subprocess.check_output([own, "-c", probe], text=True).split() == ["2.9.9", "4.47.1", "None"]
    assert b"where the job installs torch==2.1.2" in said[0]


@pytest.mark.parametrize(
    ("job", "runs_on", "differs"),
    [
        ({"instance": "g5.xlarge", "transformers_version": "4.56"}, "4.56.2", "torch 2.8.0"),
        ({"transformers_version": "4.49"}, "4.49.0", "torch 2.5.1"),
        ({"instance": "g5.xlarge", "image": OLD_IMAGE}, "4.36.0", "torch 2.1.0"),
        (
            {"instance": "g5.xlarge", "transformers_version": "4.56", "python": sys.executable},
            metadata.version("transformers"),
            "Transformers 4.56.2, torch 2.8.0",
        ),
    ],
)
def test_a_plan_says_what_differs_and_builds_nothing(script, cache, job, runs_on, differs):
    row = dict(prepare(make_spec({"script": script, **job})).request.rows)["runs on"]
    assert row.startswith(f"Transformers {runs_on}, torch {metadata.version('torch').partition('+')[0]}")
    assert f"That differs from the job, which gets {differs}" in row
    assert not cache.exists()


def test_without_an_index_the_job_is_refused_and_not_run_on_other_releases(script, home, monkeypatch):
    # No Python of the image's is found, which spares an attempt.
    monkeypatch.setenv("PATH", os.devnull)
    with pytest.raises(JobError, match=r"(?s)image could not be installed: .*transformers==4\.56\.2.*--python"):
        train(script=script, instance="g5.xlarge", transformers_version="4.56.2")
    assert not list(home.glob("runs/*"))
