"""``--secret``, and what takes its place in a request. Secrets Manager is moto's."""

import json
import os
import subprocess
import sys
import tarfile

import boto3
import pytest
from botocore.exceptions import EndpointConnectionError

from sm_launch import JobError, make_estimator, train
from sm_launch.bundle import packing
from sm_launch.config.layers import combine
from sm_launch.console import Console
from sm_launch.control import restart
from sm_launch.entry_points.host.secrets_manager import set_secrets
from sm_launch.entry_points.manifest import Manifest
from sm_launch.entry_points.shared.failure_reasons import LaunchError
from sm_launch.entry_points.shared.secret_values import own_mask
from sm_launch.prepare import prepare
from sm_launch.runs import records
from sm_launch.spec import make_spec
from tests.cloud import command, failure, faults, submitted
from tests.support import ROLE, make_hosts, wait_until, write

TOKEN = "hf_" + "aB3dE6gH9" * 4
# Neither its form nor its variable's name shows it to be a secret, and a rehearsal inherits no MASTER_ variable.
NAME, VALUE = "MASTER_PHRASE", "plainwords"
SCRIPT = f"""
import os, sys
value = os.environ[{NAME!r}]
print("it is", value, "and backwards", value[::-1])
if os.environ.get("FAIL"):
    raise RuntimeError("denied: " + value)
"""
TOLD = f"it is <hidden> and backwards {VALUE[::-1]}"
CLOUD = {"instance": "ml.g5.xlarge", "role": ROLE}


@pytest.fixture
def script(tmp_path):
    return write(tmp_path / "src" / "train.py", SCRIPT)


def stored(folder):
    texts = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
    for archive in folder.rglob("*.tar.gz"):
        with tarfile.open(archive) as tar:
            texts += [tar.extractfile(member).read() for member in tar if member.isfile()]
    return b"".join(texts).decode(errors="replace")


def test_a_submitted_job_reads_its_secret_on_each_launcher_path(aws, script, tmp_path, home, monkeypatch, capsys):
    boto3.client("secretsmanager").create_secret(Name="team/phrase", SecretString=VALUE)
    monkeypatch.setenv(NAME, "the-shells-own")
    words = [script, "--instance", "g5.xlarge", "--role", ROLE, "--secret", f"{NAME}=team/phrase", "--name", "job"]
    status, _, said = command(capsys, "train", *words, "--no-wait", "--json")
    assert status == 0
    assert f"{NAME} from team/phrase" in said
    assert NAME not in aws["CreateTrainingJob"].get("Environment", {})
    assert not any(value in stored(home) + said for value in (VALUE, "the-shells-own"))

    monkeypatch.delenv(NAME)
    with tarfile.open(records.load("job").bundle) as tar:
        tar.extractall(code := tmp_path / "code", filter="data")
    paths = {"supervised": ("ddp", {}), "mpirun": ("ddp", {"OMPI_COMM_WORLD_RANK": "0"})}
    paths["XLA's runner"] = "smtc", {"XRT_SHARD_ORDINAL": "0"}
    for path, (launcher, variables) in paths.items():
        [host] = make_hosts(tmp_path / path, 1)
        host.start(cwd=code, launcher=code / f"{launcher}_launcher.py", FAIL="1", **variables)
        assert host.wait() == 1
        assert TOLD in host.log
        assert "denied: <hidden>" in host.reason
        assert VALUE not in stored(host.root)


@pytest.fixture
def fetch(aws, monkeypatch):
    """The value that a job in us-east-1 gets for an id."""
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def run(secret_id):
        set_secrets(Manifest(secrets={"KEY": secret_id}, region="us-east-1"), from_shell=False)
        return os.environ["KEY"]

    yield run
    own_mask.cache_clear()


def test_a_secret_is_found_by_its_name_or_in_any_region_by_its_arn(fetch):
    here, there = (boto3.client("secretsmanager", region) for region in ("us-east-1", "eu-west-1"))
    login = json.dumps({"username": "me", "password": "open-sesame"})
    for name, text in {"pair": '{"KEY": "one", "OTHER": "two"}', "login": login, "number": "007"}.items():
        here.create_secret(Name=name, SecretString=text)
    assert [fetch(name) for name in ("pair", "number", "login")] == ["one", "007", login]
    assert own_mask().text("me, open-sesame") == "me, <hidden>"
    assert fetch(there.create_secret(Name="far", SecretString="a\nb")["ARN"]) == "a\nb"
    with pytest.raises(LaunchError, match="far, for KEY, was not found in us-east-1"):
        fetch("far")
    here.create_secret(Name="bytes", SecretBinary=b"\xff")
    with pytest.raises(LaunchError, match="bytes is binary"):
        fetch("bytes")


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (
            failure("AccessDeniedException"),
            "denied to the execution role. Allow the role secretsmanager:GetSecretValue",
        ),
        (EndpointConnectionError(endpoint_url="a"), "in us-east-1 did not answer. A job in a VPC"),
    ],
)
def test_a_secret_that_cannot_be_read_fails_with_the_cause(fetch, monkeypatch, error, reason):
    faults(monkeypatch, "before-call.secrets-manager", error)
    with pytest.raises(LaunchError, match=reason):
        fetch("any")


def test_an_online_check_finds_a_missing_secret_and_reads_none(aws, script, monkeypatch):
    client = boto3.client("secretsmanager")
    for name in ("there", "going"):
        client.create_secret(Name=name, SecretString=VALUE)
    client.delete_secret(SecretId="going")
    unread = faults(monkeypatch, "before-call.secrets-manager.GetSecretValue", failure("Read"))
    monkeypatch.setattr("sm_launch.aws.probes.DEADLINE_SECONDS", 60)
    spec = make_spec({"script": script, **CLOUD, "secrets": {"A": "there", "B": "tehre", "C": "going"}})
    with pytest.raises(JobError) as refused:
        prepare(spec, purpose="check-online")
    assert [each.message for each in refused.value.findings if each.check == "secrets"] == [
        "Secrets Manager in us-east-1 has no secret tehre, which is named for B.",
        "the secret going, for C, is being deleted.",
    ]
    assert unread


def test_a_rehearsal_takes_the_secret_from_the_shell_each_time(script, home, monkeypatch):
    job = {"script": script, "name": "job", "secrets": {NAME: "team/phrase"}, "environment": {"FAIL": "1"}}
    with pytest.raises(JobError, match=f"export {NAME}="):
        train(**job)
    assert records.all_names() == []
    monkeypatch.setenv(NAME, VALUE)
    train(**job, wait=False)
    wait_until(lambda: records.load("job").run.status != "InProgress")
    assert TOLD in records.load("job").log.read_text()
    assert "denied: <hidden>" in records.load("job").run.failure_reason
    assert VALUE not in stored(home)
    monkeypatch.delenv(NAME)
    with pytest.raises(JobError, match=f"export {NAME}="):
        restart("job", Console())


def test_an_option_gets_its_secret_once_the_refusals_advice_is_followed(script, home, monkeypatch):
    write(script, "import sys\nprint(sys.argv[1:], [word[::-1] for word in sys.argv[1:]])")
    (refused,) = findings(script, hyperparameters={"hub_token": TOKEN}, **CLOUD)
    assert "Give hub_token the value '$HF_TOKEN'" in refused.fix
    assert "secrets={'HF_TOKEN': 'sm-launch/HF_TOKEN'}" in refused.fix
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    job = {"hyperparameters": {"hub_token": "$HF_TOKEN"}, "arguments": ["--again=${HF_TOKEN}", "--plain", "$HOME"]}
    train(script=script, name="job", **job, secrets={"HF_TOKEN": "sm-launch/HF_TOKEN"})
    log = records.load("job").log.read_text()
    assert "['--again=<hidden>', '--plain', '$HOME', '--hub_token', '<hidden>']" in log
    assert log.count(TOKEN[::-1]) == 2
    assert TOKEN not in stored(home)


TRAINER_SCRIPT = f"""
import argparse, dataclasses, os, torch, transformers

@dataclasses.dataclass
class Config(transformers.TrainingArguments):
    eos_token: str = "</s>"
    model_init_kwargs: dict = None

class Model(torch.nn.Linear):
    def forward(self, rows):
        return {{"loss": super().forward(rows).sum()}}

parser = argparse.ArgumentParser()
parser.add_argument("--hub_token")
token = parser.parse_args().hub_token
loading = {{"login": os.environ[{NAME!r}], "revision": "main"}}
args = Config("out", max_steps=2, save_steps=1, hub_token=token, model_init_kwargs=loading, report_to=[])
trainer = transformers.Trainer(Model(1, 1), args, train_dataset=[{{"rows": torch.ones(1)}}] * 4)
trainer.train()
trainer.save_model(os.environ["SM_OUTPUT_DATA_DIR"])
saved = torch.load(os.environ["SM_OUTPUT_DATA_DIR"] + "/training_args.bin", weights_only=False)
print("saved:", saved.hub_token, saved.eos_token, saved.model_init_kwargs)
print("in use:", args.hub_token[::-1], loading["login"][::-1])
"""


def test_a_trainer_keeps_its_secrets_and_saves_its_arguments_without_them(script, home, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv(NAME, VALUE)
    job = {"hyperparameters": {"hub_token": "$HF_TOKEN"}, "secrets": {"HF_TOKEN": "a", NAME: "b"}}
    train(script=write(script, TRAINER_SCRIPT), name="job", **job)
    log = records.load("job").log.read_text()
    assert list(home.glob("runs/job/**/checkpoint-2/training_args.bin")), log
    assert [secret for secret in (TOKEN, VALUE) if secret in stored(home)] == []
    assert "saved: None </s> {'login': None, 'revision': 'main'}" in log
    assert f"in use: {TOKEN[::-1]} {VALUE[::-1]}" in log


def test_a_sweep_starts_nothing_without_its_secret(script, capsys):
    status, _, said = command(capsys, "sweep", script, "--secret", f"{NAME}=a", "--grid", "environment.X=1,2")
    assert (status, records.all_names()) == (2, [])
    assert f"export {NAME}=" in said


def test_a_slurm_node_gets_the_secret_and_the_batch_script_only_its_name(script, tmp_path, monkeypatch):
    monkeypatch.setenv(NAME, VALUE)
    prepared = prepare(make_spec({"script": script, "backend": "slurm", "secrets": {NAME: "team/phrase"}}))
    assert f"--secret={NAME}" in prepared.request.documents["batch_script"]
    assert VALUE not in prepared.request.documents["batch_script"]
    packing.stage(prepared.contents, code := tmp_path / "run" / "code")
    words = ["--sm_launch_slurm", "--name=job", "--nodes=n1 127.0.0.1", f"--checkpoints={tmp_path}", f"--secret={NAME}"]
    assert words[0] in prepared.request.documents["batch_script"]
    node = {**os.environ, "SLURM_JOB_ID": str(os.getpid()), "SLURMD_NODENAME": "n1"}
    result = subprocess.run(
        [sys.executable, code / "ddp_launcher.py", *words], env=node, capture_output=True, text=True
    )
    assert TOLD in result.stdout


def test_the_higher_layer_decides_whether_a_variable_is_a_secret(tmp_path):
    file = write(tmp_path / "job.yaml", "environment: {A: '1', B: '2'}\nsecrets: {C: c, D: d, E: e}")
    spec = combine(file, {"secrets": {"A": "a"}, "environment": {"C": "3"}}, ["secrets.E=null"])
    assert (spec.environment, spec.secrets) == ({"B": "2", "C": "3"}, {"D": "d", "E": None, "A": "a"})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--secret", f"HF_TOKEN={TOKEN}"], "HF_TOKEN is given its value"),
        (["--secret", f"{NAME}={VALUE}"], f"{NAME} is given its value"),
        (["--secret", TOKEN], "not of the form KEY=SECRET_ID"),
        (["--secret", "A=two words"], "A needs a secret's ARN, or its name"),
        (["--secret", "A=a", "--env", "A=1"], "A is under environment too"),
    ],
)
def test_a_mistaken_secret_is_refused_without_being_shown(script, capsys, monkeypatch, words, message):
    monkeypatch.setenv(NAME, VALUE)
    status, _, said = command(capsys, "check", script, *words)
    assert status == 2
    assert message in said
    assert TOKEN not in said
    assert VALUE not in said


def findings(script, **job):
    try:
        found = prepare(make_spec({"script": script, **job}), purpose="check").plan.findings
    except JobError as error:
        found = error.findings
    return [each for each in found if each.check == "secrets"]


def test_a_token_goes_into_a_request_only_if_the_user_insists(script):
    tokens = {
        "HUB": TOKEN,
        "WANDB_API_KEY": "0a1b2c3d" * 5,
        "DB": "postgres://me:sesame@db/a",
        "C": '{"api_key": "k9"}',
    }
    harmless = {"TOKENIZERS_PARALLELISM": "false", "MAX_TOKENS": "512", "SORT_KEY": "date", "PAD_TOKEN": "<pad>"}
    environment = {**tokens, **harmless, "HF_TOKEN_PATH": "/opt/ml/token", "KMS_KEY": "alias/a"}
    refusals = findings(script, environment=environment, **CLOUD)
    assert [(each.severity, each.message.split()[2]) for each in refusals] == [("error", name) for name in tokens]
    stores = 'aws secretsmanager create-secret --region us-east-1 --name sm-launch/HUB --secret-string "$HUB"'
    assert f"`{stores}`, and give --secret HUB=sm-launch/HUB" in refusals[0].fix
    assert not any(value in str(refusals) for value in tokens.values())
    assert findings(script, environment=environment, **CLOUD, skip_checks=["secrets"]) == []
    assert findings(script, environment=environment) == []
    assert findings(script, environment=environment, **CLOUD, backend="slurm") == []
    assert {each.severity for each in findings(script, environment=environment, **CLOUD, backend="local")} == {
        "warning"
    }
    [of_tag] = findings(script, tags={"team": "nlp", "hub": TOKEN}, **CLOUD)
    assert of_tag.message == "the tag hub holds a token, key or password."


def test_an_older_runs_token_is_sent_again_only_if_the_user_insists(aws, capsys, monkeypatch):
    submitted(create=False, environment={"HF_TOKEN": "<hidden>"})
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    status, _, said = command(capsys, "resume", "job", "--no-wait")
    assert (status, "CreateTrainingJob" in aws) == (2, False)
    assert "would put HF_TOKEN into the request" in said
    assert command(capsys, "resume", "job", "--no-wait", "--skip-check", "secrets")[0] == 0
    assert aws["CreateTrainingJob"]["Environment"]["HF_TOKEN"] == TOKEN


def test_a_secret_that_pip_needs_is_refused_since_pip_runs_first(script):
    write(script.with_name("requirements.txt"), "# ${B}\ngit+https://${A}@example.com/a.git")
    [finding] = findings(script, secrets={"A": "a", "B": "b"}, **CLOUD)
    assert finding.message.startswith("pip needs the secret A,")


def test_an_estimator_ships_its_secrets_and_refuses_a_token_whenever_it_is_set(aws, script):
    with pytest.raises(JobError, match="the variable HF_TOKEN holds a token"):
        make_estimator(script=script, **CLOUD, environment={"HF_TOKEN": TOKEN})
    estimator = make_estimator(script=script, **CLOUD, secrets={"HF_TOKEN": "hub"})
    with open(f"{estimator.source_dir}/_sm_launch/manifest.json") as file:
        assert json.load(file)["secrets"] == {"HF_TOKEN": "hub"}
    estimator.environment = {"HUB": TOKEN}
    with pytest.raises(JobError, match="the variable HUB holds a token"):
        estimator.fit(wait=False)
    assert "CreateTrainingJob" not in aws
