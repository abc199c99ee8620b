import io
import json
import subprocess
import sys

import pytest

from sm_launch.console import Console
from tests.support import sm_launch, write


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["train", "--instnace", "x"], "No such option"),
        (["train", "--nodes", "two"], "--nodes"),
        (["train", "--hp", "lr"], "KEY=VALUE"),
        (["train", "--backend", "cloud"], "'local', 'sagemaker' or 'slurm'"),
        (["train", "--instance", "ml.g5.xlarg"], "Did you mean ml.g5.xlarge?"),
        (["train", "trian.py"], "Did you mean train.py?"),
        (["train", "train.py", "--source-dir", "nowhere"], "source folder nowhere is not there"),
        (["train", "train.py", "--data", "train=nowhere"], "is not at nowhere"),
        (["train", "train.py", "--data", "train=s3://bucket/rows"], "a rehearsal never contacts AWS"),
        (["train", "train.py", "--output-dir", "train.py/model"], "no folder to write in"),
        (["train", "train.py", "--python", "nowhere"], "interpreter nowhere"),
        (["train", "-f", "nowhere.yaml"], "cannot be read"),
        (["train", "-f", "job.yaml"], "(job.yaml, line 2)"),
        (["resume", "no_thing"], "no run named no_thing"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(tmp_path, home, words, cause):
    write(tmp_path / "train.py", "")
    write(tmp_path / "job.yaml", "script: train.py\nnodez: 2")
    result = sm_launch(*words, "--json", cwd=tmp_path)
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ")
    assert cause in line
    (finding,) = json.loads(result.stdout)["findings"]
    assert line.removesuffix(f" [{finding['check']}]") == "{severity}: {message} {fix}".format(**finding)
    assert not (home / "runs").exists()


def test_help_imports_neither_the_sdk_nor_torch():
    command = [sys.executable, "-X", "importtime", "-m", "sm_launch", "train", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip().split(".")[0] for line in result.stderr.splitlines()}
    assert "--instance" in result.stdout
    assert "typer" in imported
    assert not imported & {"sagemaker", "torch", "transformers", "boto3"}


def test_on_a_terminal_progress_lines_become_a_bar_and_text_stays_text(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    screen = Terminal()
    console = Console(screen)
    console.log(f"[a rank 0] [{'#' * 10}{'-' * 10}] 1/2 steps loss=2\n[red]text[/red]\n[{'#' * 20}] 2/2 steps loss=1\n")
    assert "2/2 steps loss=1" in screen.getvalue()
    assert "###" not in screen.getvalue()
    assert "[red]text[/red]" in screen.getvalue()
