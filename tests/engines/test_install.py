"""The package as users get it: built, installed outside the checkout, and running the default job."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.support import ROOT


def run(*words, cwd=None):
    result = subprocess.run(list(map(str, words)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout.split("\0"):
        if name and os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m."]):
        run("git", *words, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, repository)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_one_package_with_all_of_the_source(wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    ours = {path.relative_to(ROOT).as_posix() for path in (ROOT / "sm_launch").rglob("*.py")}
    for folder in ("entry_points", "estimators"):
        ours |= {f"sm_launch/{path.relative_to(ROOT).as_posix()}" for path in (ROOT / folder).rglob("*.py")}
    presets = {f"sm_launch/presets/{path.name}" for path in (ROOT / "sm_launch" / "presets").iterdir()}
    assert names == {*ours, *presets, "sm_launch/py.typed"}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_default_job(source, wheel, repository, tmp_path, nothing_left):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv" / "bin" / "python"
    # This environment's packages, pip among them, stand in for a download. A plain path leaves the checkout out.
    (site,) = (tmp_path / "venv").glob("lib/*/site-packages")
    (site / "outer.pth").write_text(sysconfig.get_path("purelib") + "\n")
    target = wheel if source == "wheel" else f"git+file://{repository}"
    run(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", target)
    assert str(site) in run(python, "-c", "import sm_launch.entry_points as e; print(e.__file__)", cwd=tmp_path).stdout
    assert "lm-small" in run(python.with_name("sm-launch"), "presets", cwd=tmp_path).stdout

    shorter = ["--hp", "max_steps=6"] if source == "git" else []
    result = run(python.with_name("sm-launch"), "train", "--json", *shorter, cwd=tmp_path)
    job = json.loads(result.stdout)
    assert job["metrics"]["eval_loss"] < job["metrics"]["eval_loss_before"]
    assert job["metrics"]["fast_path"] is True
    assert "2 hosts" in result.stderr
    assert "[MASK]. -> " in result.stderr
    assert Path(job["model_dir"], "model.safetensors").exists()
