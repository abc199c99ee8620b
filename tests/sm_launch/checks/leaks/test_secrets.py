import json
import os
import subprocess
import sys

import pytest

from sm_launch.entry_points.host import launcher_log
from sm_launch.entry_points.shared import failure_reasons
from sm_launch.entry_points.shared.secret_values import Mask, own_mask
from sm_launch.redaction import hide_secrets, scrub
from tests.support import ENTRY_POINTS, run_json, write

# Put together here, so that no scanner takes this file for a leak.
TOKEN = "hf_" + "aB3dE6gH9" * 4
PEM = "-----BEGIN RSA " + "PRIVATE KEY-----\nMIIEowIBAAKCAQEA7x\nq2w3e4r5t6y7u8i9o0\n-----END RSA PRIVATE KEY-----"
SECRET = {
    "hf_token": "abc",
    "wandb-api-key": "0123456789",
    "dbPassword": "hunter2",
    "aws_secret_access_key": "/aB3dE6gH9+aB3dE6gH9",
    "use_auth_token": TOKEN,
    "token": "a1b2c3d4e5f6a1b2c3d4e5f6",
    "who": "AKIA" + "ABCDEFGH23456789",
    "judge": "sk-" + "proj-aB3dE6gH9-aB3dE6gH9-aB3",
    "repo": "ghp_" + "aB3dE6gH9" * 4,
    "signer": PEM,
    "database": "postgres://me:swordfish@example.com/db",
    "config": '{"api_key": "swordfish2"}',
    "several": ["a", TOKEN],
}
HARMLESS = {
    "pad_token": "[PAD]",
    "eos_token": "</s>",
    "token": "word",
    "max_tokens": "512",
    "use_auth_token": "true",
    "key": "text",
    "sort_key": "length",
    "cache_key": "a1b2c3d4e5f6a1b2c3d4e5f6",
    "token_file": "/opt/ml/code/token",
    "kms_key_id": "1234abcd-12ab-34cd-56ef-1234567890ab",
    "secret_name": "wandb",
    "wandb_secret": "prod/wandb",
    "hf_token": "${HF_TOKEN}",
    "api_key": "",
    "private_key": "keys/id.pem",
    "run": "sk-learn-baseline-of-the-year-2024",
    "revision": "0123456789abcdef0123456789abcdef01234567",
    "base": "docker://ubuntu:22.04@sha256:0123",
    "tracker": "https://example.com:8080/@team",
}


def test_each_secret_option_is_refused_without_being_shown(check):
    findings = [each for each in check("pass", hyperparameters=SECRET) if each.check == "secrets"]
    assert [(each.severity, each.message.split()[2]) for each in findings] == [("error", key) for key in SECRET]
    assert not any(str(value) in str(each) for each in findings for value in SECRET.values())
    assert not [each for each in check("pass", hyperparameters=HARMLESS) if each.check == "secrets"]


def test_a_variable_is_hidden_by_its_name_or_its_form():
    environment = {"MY_KEY": "a", "HUB": TOKEN, "DB": SECRET["database"], "TOKENIZERS_PARALLELISM": "false"}
    assert list(hide_secrets(environment).values()) == ["<hidden>"] * 3 + ["false"]


def test_a_message_is_scrubbed_of_the_jobs_secrets():
    text = f"--password 'abc' is not abcd; correct-horse; {TOKEN}; https://me:a@example.com"
    clean = "--password '<hidden>' is not abcd; <hidden>; <hidden>; https://me:<hidden>@example.com"
    assert scrub(text, {"MY_SECRET": "correct-horse"}, {"password": "abc", "key": "not"}) == clean


def test_trivial_values_do_not_garble_the_log():
    variables = {
        "USE_TOKEN": "1",
        "SORT_KEY": "timestamp",
        "PAD_TOKEN": "<|pad|>",
        "PASS": "1234",
        "KEY_FILE": "/a/B.x",
    }
    mask = Mask(variables, {"SM_HP_EOS_TOKEN": "END_OF_2", "SM_HP_KEY": "sentence1"})
    line = "step 1234 timestamp <|pad|> /a/B.x END_OF_2 sentence1"
    assert mask.text(line) == line
    assert mask.text("PASS=1234 {'PASS': '1234'}") == "PASS=<hidden> {'PASS': '<hidden>'}"


@pytest.mark.parametrize("printed", [PEM, repr(PEM), json.dumps({"k": PEM}), "login with swordfish"])
def test_a_secret_is_masked_in_parts_and_escaped(printed):
    shown = Mask({"SIGNER": PEM, "DB": SECRET["database"]}).text(printed)
    assert not any(part in shown for part in ("MIIE", "q2w3", "swordfish"))


@pytest.fixture
def with_token(monkeypatch):
    monkeypatch.setenv("HUB", TOKEN)
    own_mask.cache_clear()
    yield
    own_mask.cache_clear()


@pytest.mark.parametrize("before", [b"", b"x" * (1 << 16), b"10%\r20%\r"], ids=["line", "long line", "progress bar"])
def test_a_secret_is_masked_wherever_a_read_cuts_it(with_token, monkeypatch, before):
    real_read = os.read
    for cut in range(1, len(TOKEN)):
        chunks, written = [before + TOKEN[:cut].encode(), TOKEN[cut:].encode() + b" end\n", b""], []
        descriptor = os.open(os.devnull, os.O_RDONLY)
        monkeypatch.setattr(
            os, "read", lambda d, n, own=descriptor, c=chunks: c.pop(0) if d == own else real_read(d, n)
        )
        reader = launcher_log.Relay(descriptor, "", written.append)
        reader.wait(None)
        assert b"".join(written).lstrip(b"x\n") == b"<hidden> end\n"
        assert reader.last_lines(1)[0].lstrip("x") == "<hidden> end"


def test_a_reason_is_masked_before_it_is_cut(with_token):
    assert "aB3" not in failure_reasons.shorten(f"{'x' * 400} {TOKEN} {'y' * 400}")


LEAKY = """
import os
print(dict(os.environ))
raise RuntimeError("denied: " + os.environ["HUB"] + " " + os.environ["DB_PASSWORD"])
"""


def test_a_script_that_prints_its_environment_leaks_nothing(tmp_path, home):
    words = ["train", write(tmp_path / "train.py", LEAKY), "--env", f"HUB={TOKEN}", "--env", "DB_PASSWORD=open-sesame"]
    run = run_json(*words, status=1)
    assert "denied: <hidden> <hidden>" in run["failure_reason"]
    assert "'HUB': '<hidden>'" in run["log"]
    stored = [path.read_bytes().decode(errors="replace") for path in home.rglob("*") if path.is_file()]
    for text in [json.dumps(run), json.dumps(run_json(*words, "--dry-run")), *stored]:
        assert TOKEN not in text
        assert "open-sesame" not in text


def test_a_worker_that_aws_started_masks_its_own_output(tmp_path):
    write(tmp_path / "train.py", LEAKY)
    (tmp_path / "output").mkdir()
    secrets = {"HUB": TOKEN, "DB_PASSWORD": "open-sesame"}
    result = subprocess.run(
        [sys.executable, ENTRY_POINTS / "ddp_launcher.py", "--training_script", "train.py"],
        env={**os.environ, **secrets, "TORCHELASTIC_RUN_ID": "1", "SAGEMAKER_BASE_DIR": str(tmp_path)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    told = result.stdout + result.stderr + (tmp_path / "output" / "failure").read_text()
    assert told.count("denied: <hidden> <hidden>") == 3
    assert TOKEN not in told
