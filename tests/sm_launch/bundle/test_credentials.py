"""Credentials stay out of the bundle, the model's archive and the data. All of them here are made up."""

import json
import os
import pickle
import tarfile
import zipfile
from argparse import Namespace

import boto3
import pytest

from sm_launch import JobError, make_estimator, train
from sm_launch.bundle import selection
from sm_launch.entry_points.host.credential_removal import purge
from sm_launch.entry_points.manifest import MANIFEST
from sm_launch.entry_points.shared import credential_files
from sm_launch.entry_points.startup import slurm_node
from sm_launch.prepare import prepare
from sm_launch.spec import make_spec
from tests.support import ROLE, write

# Put together here, so that no scanner takes this file for a leak.
RANDOM = "aB3dE6gH9" * 4
HEX = "0a1b2c3d" * 5
TOKEN = "hf_" + RANDOM
AWS = "AKIA" + "Q2W3E4R5T6Y7U2I3"
HEADER = "-----BEGIN " + "PRIVATE KEY-----"
PEM = f"{HEADER}\n{RANDOM}\n{RANDOM}\n-----END PRIVATE KEY-----\n"
CERTIFICATE = f"-----BEGIN CERTIFICATE-----\n{RANDOM}\n-----END CERTIFICATE-----\n"

BY_NAME = """.aws/credentials .aws/sso/cache/a.json .ssh/id_rsa deep/id_ed25519 .netrc _netrc key.pem tls.key
    .git-credentials .huggingface/token kaggle.json .kube/config .docker/config.json .azure/msal_token_cache.json
    .config/gcloud/credentials.db .npmrc .pypirc .pgpass .env .env.production .ENV prod.env .envrc client.p12
    secrets.yaml credentials.json client_secret_12.json""".split()
BY_CONTENT = {
    "notes.txt": f"mine: {TOKEN}\n",
    "deploy": PEM,
    "chain.crt": CERTIFICATE + PEM,
    "project-4f3a.json": json.dumps({"type": "service_account", "private_key": PEM}),
    "me_accessKeys.csv": f"\ufeffAccess key ID,Secret access key\n{AWS},{RANDOM}\n",
    "aws.ini": f"[default]\naws_secret_access_key = {RANDOM}\n",
    "job.yaml": f"script: train.py\nenvironment:\n  WANDB_API_KEY: {HEX}\n",
    "database.toml": 'host = "db"\npassword = "open-sesame"  # for now\n',
    "run.sh": f"wandb login {HEX}\n",
    "wandb_key.txt": HEX,
    "keys.yaml": f"wandb: {HEX}\n",
    ".idea/workspace.xml": f'<env name="WANDB_API_KEY" value="{HEX}" />',
    "setenv.sh": f"export MISTRAL_KEY={RANDOM}\n",
    "principal.json": json.dumps({"clientSecret": "abc8" + f"Q~a.{RANDOM[:31]}"}),
    ".train.py.swp": f"b0VIM\0\0login({TOKEN!r})",
    "account.json": json.dumps({"username": "me", "key": HEX[:32]}),
    "registry.json": json.dumps({"auths": {"r": {"auth": "bWU6" + "c2VzYW1l"}}}),
    "cluster.yaml": f"users:\n- user:\n    client-key-data: {RANDOM}==\n",
    "blob.cfg": f"connection=AccountName=a;AccountKey={RANDOM}==\n",
    "pip.conf": "[global]\nindex-url = https://me:sesame@example.com/simple\n",
    "old_upload.py": f"login(token={TOKEN!r})\n",
    "explore.ipynb": json.dumps({"cells": [{"outputs": [{"png": "A" * 200_000}, {"text": f"a\n{TOKEN}"}]}]}),
    "powershell.txt": f"{TOKEN}\r\n".encode("utf-16"),
    "training_args.bin": pickle.dumps({"hub_token": TOKEN}, 2),
    "signer.der": b"\x30\x82\x04\xa4\x02\x01\x00\x02\x82",
}
HARMLESS = {
    "ca-bundle.pem": CERTIFICATE * 3,
    "server.der": b"\x30\x82\x04\xa4\x30\x82\x00",
    "id_rsa.pub": f"ssh-rsa {RANDOM}",
    "gold.key": "d1.s1 bank%1\nd1.s2 bank%2\n",
    "tokenizer.json": json.dumps({"vocab": {"password": 1234567, "api_key": 7}, "eos_token": "<|endoftext|>"}),
    "keys.json": json.dumps({"key": HEX, "nextPageToken": RANDOM, "reset_password": "account-3"}),
    "labels.yaml": "user: a\npassword: LABEL_12\nsecret: hidden\n",
    "credentials.py": f"import os\npassword = os.environ['PASSWORD']\nuser = 1\nSTART = {HEADER!r}\n",
    "secrets.py": "api_key = read_from_the_store_v2_of_the_service\n",
    "secrets/a.txt": "A secret is something that nobody tells.",
    "README.md": "AKIAIOSFODNN7" + f"EXAMPLE, hf_{'x' * 34}, https://user:password@host, postgres://a:b@localhost",
    "spot.yaml": "secrets:\n  DB_PASSWORD: prod-db-7\nenvironment: {MAX_TOKENS: 512}\n",
    "submit.sh": f"CACHE_KEY={HEX}\nsm-launch train train.py --secret HF_TOKEN=hub-token\n",
    "names.py": "URI_KEY = 'TrainingDataInputS3Location'\n",
    "public/pip.conf": "[global]\nindex-url = https://example.com/simple\n",
    ".docker/Dockerfile": "ENV HF_TOKEN=${HF_TOKEN}\n",
    "environment.yml": "name: train\n",
}
ROWS = "text,label\n" + "".join(f"row {n},{n % 2}\n" for n in range(6))


def folder_of(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def checked(tmp_path, files, **job):
    folder_of(tmp_path / "src", {"train.py": "", **files})
    return prepare(make_spec({"script": tmp_path / "src" / "train.py", **job}), purpose="check")


def told(prepared):
    return " ".join(str(finding) for finding in prepared.plan.findings if finding.check == "credentials")


@pytest.mark.parametrize("files", [dict.fromkeys(BY_NAME, "a"), BY_CONTENT], ids=["by name", "by content"])
def test_credentials_are_left_out_and_named_and_nothing_else_is(tmp_path, files):
    data = folder_of(tmp_path / "data", {**files, **HARMLESS, ".git/config": "a"})
    prepared = checked(tmp_path, {**files, **HARMLESS}, data={"train": data})
    assert {name for name in [*files, *HARMLESS] if name in prepared.contents} == set(HARMLESS)
    assert set(selection.data_files(data)) == set(HARMLESS)
    of_bundle, of_data = (str(finding) for finding in prepared.plan.findings)
    assert [name for name in files if name not in of_bundle or name not in of_data] == []
    assert " .git," in of_data
    assert not any(secret in of_bundle + of_data for secret in (RANDOM, HEX, "sesame"))


def test_links_hide_nothing(tmp_path):
    home = folder_of(tmp_path / "me", {".aws/config": "a", ".netrc": "a", "k": PEM, "repo/.git/HEAD": "a"})
    data = folder_of(tmp_path / "data", {"a.txt": "a"})
    for name, target in {
        "cloud": ".aws",
        "login": ".netrc",
        "b.txt": "k",
        "history": "repo/.git",
        ".env": "no",
    }.items():
        (data / name).symlink_to(home / target)
    assert list(selection.data_files(data)) == ["a.txt"]
    assert list(selection.source_folder(data, "a.txt").files) == ["a.txt"]
    assert selection.data_files(home / ".aws") == {}


@pytest.mark.parametrize(
    ("ignore_file", "lines", "back"),
    [
        (".smignore", "!key.pem\r\n!.env\r\n", {"key.pem", ".env"}),
        (".smignore", "!.aws/credentials\n!/conf/a.json", {".aws/credentials", "conf/a.json"}),
        (".smignore", "!.aws/", {".aws/credentials", ".aws/config"}),
        (".smignore", "!*.pem", {"key.pem"}),
        (".smignore", "!*.json\n!conf/\n!conf/*\n!.*\n!*", set()),
        (".gitignore", "!key.pem\n!.env", set()),
    ],
)
def test_only_a_line_of_smignore_that_names_a_file_brings_it_back(tmp_path, ignore_file, lines, back):
    files = {"key.pem": PEM, ".env": "a", ".aws/credentials": "a", ".aws/config": "a", "conf/a.json": f'"{TOKEN}"'}
    assert set(files) & set(checked(tmp_path, {**files, ignore_file: lines}).contents) == back
    assert set(files) & set(selection.data_files(tmp_path / "src")) == back


def test_the_projects_smignore_brings_back_data_and_never_drops_any(tmp_path):
    folder_of(tmp_path, {".smignore": "data/\n*.csv\n!data/key.pem", "data/key.pem": PEM, "data/a.csv": ROWS})
    assert set(selection.data_files(tmp_path / "data")) == {"key.pem", "a.csv"}


@pytest.mark.parametrize(
    ("name", "files", "options"),
    [
        ("train.py", {}, {}),
        ("util/hub.py", {"train.py": "def main():\n    from util import hub"}, {}),
        ("helper.py", {"inference.py": "import helper\ndef model_fn(folder): ..."}, {}),
        ("requirements.txt", {}, {}),
        ("more.txt", {"requirements.txt": "-r more.txt"}, {}),
        ("conf.yaml", {"train.py": "open('conf.yaml')"}, {}),
        ("conf.yaml", {"train.py": "import sys; sys.argv[1:]"}, {"config": "./conf.yaml"}),
        ("conf/main.yaml", {"train.py": "import hydra\nhydra.main(config_path='conf', config_name='main')"}, {}),
        ("base/tokenizer_config.json", {}, {}),
        ("rows.jsonl", {}, {}),
    ],
)
def test_a_file_that_the_job_needs_is_refused_by_line_and_never_dropped(tmp_path, name, files, options):
    files = {**files, name: f"\n# {TOKEN}\n"}
    with pytest.raises(JobError, match=f"error: {name}, line 2, holds a Hugging Face token") as refused:
        checked(tmp_path, files, hyperparameters=options, skip_checks=["secrets", "credentials"])
    assert RANDOM not in str(refused.value)
    assert name in checked(tmp_path, {**files, ".smignore": f"!{name}"}, hyperparameters=options).contents


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", f"{ROWS}mine is {TOKEN},1\n"),
        ("tokens.csv", f"{ROWS * 2}{AWS},1\n"),
        ("a.json", json.dumps([{"text": "a"}, {"text": PEM}])),
        ("tickets.txt", f"one\ntwo\nmine is {TOKEN}\n"),
        ("large.log", "a line\n" * 30_000 + TOKEN),
    ],
    ids=lambda value: value[:12],
)
def test_data_with_a_token_in_one_row_goes_whole_and_the_row_is_named(tmp_path, name, text):
    data = folder_of(tmp_path / "data", {name: text})
    assert list(selection.data_files(data)) == [name]
    for place in (data, data / name):
        warning = told(checked(tmp_path, {}, data={"train": place}))
        assert f"goes to the job whole: {name} (" in warning
        assert f"line {len(text.splitlines())})" in warning


def test_a_channel_that_is_nothing_but_credentials_is_refused(tmp_path):
    keys = folder_of(tmp_path / "keys", {"signer": PEM})
    with pytest.raises(JobError, match="holds only what is left out as credentials: signer"):
        checked(tmp_path, {}, data={"train": keys})
    with pytest.raises(JobError, match="signer, of the input key, holds a private key"):
        checked(tmp_path, {}, inputs={"key": keys / "signer"})
    write(keys / ".smignore", "!signer")
    assert checked(tmp_path, {}, inputs={"key": keys / "signer"}).plan.channels == {"input_key": str(keys / "signer")}


def test_a_model_is_never_sent_without_its_configuration(tmp_path):
    model = folder_of(tmp_path / "base", {"config.json": json.dumps({"model_type": "bert", "use_auth_token": TOKEN})})
    with pytest.raises(JobError, match="json, of the channel model, holds a Hugging Face token, on line 1"):
        prepare(make_spec({"model": model}), purpose="check")


def test_a_large_data_set_is_not_read_whole(tmp_path, monkeypatch):
    files = {f"{n}{suffix}": "a" for n in range(20) for suffix in (".txt", ".jpg")}
    folder_of(tmp_path, {**files, "big.csv": ROWS * 3000, "mine.txt": TOKEN})
    read, real = [], credential_files.in_file
    monkeypatch.setattr(selection, "MOST_NUMBERED_READ", 5)
    monkeypatch.setattr(credential_files, "in_file", lambda path: read.append(path) or real(path))
    assert set(selection.data_files(tmp_path)) == {*files, "big.csv"}
    assert len(read) == 6


def test_the_trainer_takes_no_key_for_data_here_or_on_slurm(tmp_path):
    data = folder_of(tmp_path / "data", {"a.csv": ROWS, "more/b.csv": ROWS, "more/kaggle.json": '{"key": "a"}'})
    job = {"task": "classification", "data": {"train": data}, "backend": "slurm"}
    prepared = prepare(make_spec(job), purpose="check")
    assert prepared.plan.data["train"].examples == 12
    left_out = json.loads(prepared.contents[MANIFEST])["left_out"]["train"]
    seen = slurm_node._channel(tmp_path / "node", "train", str(data), None, left_out)
    assert {str(path.relative_to(seen)): path.read_text() for path in seen.rglob("*.*")} == {
        "a.csv": ROWS,
        "more/b.csv": ROWS,
    }


SAVES_TOO_MUCH = """
import json, os, sys
from pathlib import Path
def model_fn(folder): ...
model = Path(os.environ["SM_MODEL_DIR"])
(model / "weights.bin").write_text("w")
(model / ".netrc").write_text("a")
(model / "args.json").write_text(json.dumps({"login": os.environ["HUB"], "rate": 1}))
Path(os.environ["SM_OUTPUT_DATA_DIR"], "seen").write_text(" ".join(os.listdir(os.environ["SM_CHANNEL_TRAIN"])))
sys.exit(int(os.environ["STATUS"]))
"""


@pytest.mark.parametrize("status", [0, 1])
def test_a_rehearsals_model_and_data_hold_no_credentials(tmp_path, home, status):
    keys = {".aws/credentials": "a", "key.pem": PEM}
    script = folder_of(tmp_path / "src", {"train.py": SAVES_TOO_MUCH, "helper.py": "", **keys}) / "train.py"
    data = folder_of(tmp_path / "data", {"a.csv": ROWS, ".env": "a", ".git/HEAD": "a", **keys})
    run = train(script=script, name="r", data={"train": data}, environment={"HUB": TOKEN, "STATUS": status})
    assert run.status == ("Failed" if status else "Completed")
    assert (home / "runs/r/output/seen").read_text() == "a.csv"
    with tarfile.open(home / "runs/r/model.tar.gz") as tar:
        files = {member.name: tar.extractfile(member).read() for member in tar if member.isfile()}
    assert {"weights.bin", "code/helper.py"} <= set(files)
    assert not [name for name in files if name.endswith(("credentials", "key.pem", ".netrc", "manifest.json"))]
    assert json.loads(files["args.json"]) == {"login": "*" * len(TOKEN), "rate": 1}


def test_saved_arguments_lose_their_secrets_and_still_load(tmp_path, monkeypatch):
    import torch

    monkeypatch.setenv("DB_PASSWORD", "open-sesame")
    arguments, weights = Namespace(hub_token=TOKEN, database="open-sesame", rate=0.5), torch.arange(9.0)
    torch.save({"arguments": arguments, "weights": weights}, tmp_path / "training_args.bin")
    kept = {"args.pkl": pickle.dumps(arguments, 2), "vocab.txt": f"open-sesame\n{AWS}", "signer.pem": PEM}
    folder_of(tmp_path, {**kept, "copy/deploy": PEM, "config.json": json.dumps({"signer": PEM, "layers": 2})})
    purge(tmp_path, ["!signer.pem"])
    blanked = Namespace(hub_token="*" * len(TOKEN), database="*" * 11, rate=0.5)
    saved = torch.load(tmp_path / "training_args.bin", weights_only=False)
    assert saved["arguments"] == pickle.loads((tmp_path / "args.pkl").read_bytes()) == blanked
    assert saved["weights"].equal(weights)
    with zipfile.ZipFile(tmp_path / "training_args.bin") as archive:
        assert archive.testzip() is None
    assert [(tmp_path / name).read_text() for name in ("vocab.txt", "signer.pem")] == [kept["vocab.txt"], PEM]
    assert os.listdir(tmp_path / "copy") == []
    assert json.loads((tmp_path / "config.json").read_text())["layers"] == 2
    assert RANDOM not in (tmp_path / "config.json").read_text()


def test_nothing_that_is_uploaded_holds_credentials(aws, tmp_path, capsys):
    keys = {".env": "a", ".ssh/id_rsa": PEM, "notes.txt": TOKEN}
    script = folder_of(tmp_path / "src", {"train.py": "import sys; sys.argv[1:]", **keys}) / "train.py"
    data = folder_of(tmp_path / "data", {"a.csv": ROWS, ".git/HEAD": "a", **keys})
    job = {"script": script, "instance": "ml.g5.xlarge", "role": ROLE}
    train(**job, data={"train": data}, inputs={"start": data}, wait=False)
    capsys.readouterr()
    make_estimator(**job).fit({"train": str(data)}, wait=False)
    said = capsys.readouterr().err
    assert "left out of the bundle" in said
    assert "left out of the channel train, to keep credentials here: .env, .git, .ssh/id_rsa, notes.txt" in said
    objects = [each for bucket in boto3.resource("s3").buckets.all() for each in bucket.objects.all()]
    names = sorted(each.key.rpartition("/")[2] for each in objects)
    assert names == ["a.csv"] * 3 + ["sourcedir.tar.gz"] * 2 + ["sourcedir.tar.gz.run.json"]
    for each in objects:
        if each.key.endswith(".gz"):
            with tarfile.open(fileobj=each.get()["Body"], mode="r|gz") as tar:
                assert {*keys, "train.py"}.intersection(tar.getnames()) == {"train.py"}
    estimator = make_estimator(**job)
    estimator.dependencies = [str(data)]
    with pytest.raises(JobError, match="data holds credentials, and the SDK would upload it whole"):
        estimator.fit(wait=False)
