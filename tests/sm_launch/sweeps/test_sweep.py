import json
import signal
from types import SimpleNamespace

import pytest
from botocore.exceptions import ClientError
from moto.sagemaker.models import sagemaker_backends

from sm_launch.aws import clients
from sm_launch.backends.sagemaker import sagemaker_backend
from sm_launch.cli import app
from sm_launch.cli.job_flags import JobFlags
from sm_launch.console import Console
from sm_launch.errors import JobError
from sm_launch.runs import records
from sm_launch.sweeps import grid, resuming, sweep_record
from sm_launch.sweeps.running import Runner
from tests.support import ROLE, start, wait_until, write

SCRIPT = """
import os, sys, time
x = sys.argv[sys.argv.index("--x") + 1]
with open(os.environ["STARTS"], "a") as file:
    print(x, file=file)
if x == "a,b" and os.environ["API_TOKEN"] and not os.path.exists(os.environ["STARTS"] + ".mended"):
    raise ValueError("a bad value")
if x == "slow":
    time.sleep(100)
open(os.path.join(os.environ["SM_MODEL_DIR"], "x"), "w").write(x)
"""
SECRET = "correct-horse-battery"
CLOUD = ("--instance", "ml.g5.xlarge", "--role", ROLE, "--name", "s")
RATE = 1.408 / 3600


@pytest.fixture
def job(tmp_path):
    script = write(tmp_path / "source" / "train.py", SCRIPT)
    token = "--env", f"API_TOKEN={SECRET}", "--skip-check", "secrets"
    return [str(script), "--env", f"STARTS={tmp_path / 'starts'}", *token]


@pytest.fixture
def sweep(job, capsys):
    def run(*words):
        capsys.readouterr()
        status = app(["sweep", *job, *map(str, words), "--json"], standalone_mode=False)
        out, log = capsys.readouterr()
        found = json.loads(out)
        return SimpleNamespace(status=status, log=log, ends=[run["status"] for run in found["runs"]], **found)

    return run


def test_a_sweep_goes_on_after_a_failure_and_ctrl_c_and_is_taken_up_again(job, sweep, tmp_path, nothing_left):
    flags = "--name", "my sweep", "--hp", "x=base", "--output-dir", tmp_path / "out"
    starts, log = tmp_path / "starts", tmp_path / "log"
    process = start("sweep", *job, *flags, "--grid", r"x=a\,b,slow,later", log=log)
    try:
        wait_until(lambda: starts.exists() and "slow" in starts.read_text())
        with pytest.raises(JobError, match="another command is running"):
            sweep(*flags, "--grid", "x=later")
    finally:
        process.send_signal(signal.SIGINT)
        out, _ = process.communicate(timeout=60)
    first = json.loads(out)["runs"]
    assert (process.returncode, [run["status"] for run in first]) == (1, ["Failed", "Stopped", "NotStarted"])
    assert first[0]["settings"] == {"x": "a,b"}
    assert all(text in log.read_text() for text in ("a bad value", "same command again", "report 'my sweep'"))

    (tmp_path / "starts.mended").touch()
    assert sweep(*flags, "--grid", r"x=a\,b").status == 0
    assert (tmp_path / "out" / first[0]["name"] / "x").read_text() == "a,b"


class Account:
    """moto ends each job at once. Here it runs until it has been looked at twice, and is billed as told."""

    def __init__(self):
        self.jobs, self.peak, self.most, self.quota, self.used, self.crash_at = {}, 0, 0, 99, 0.5, None
        self.end, self.waits = "Completed", 0

    def running(self):
        return [job for job in self.jobs.values() if job.looks < 2]

    def asked(self, params, **_):
        if len(self.running()) >= self.quota:
            self.waits += 1
            raise ClientError({"Error": {"Code": "ResourceLimitExceeded", "Message": "In use"}}, "CreateTrainingJob")
        limit = params["StoppingCondition"]["MaxRuntimeInSeconds"]
        billed = int((limit + 420) * self.used)
        self.jobs[params["TrainingJobName"]] = SimpleNamespace(limit=limit, billed=billed, looks=0, end=self.end)
        self.most = max(self.most, len(self.running()))
        owed = sum(job.limit + 420 if job.looks < 2 else job.billed for job in self.jobs.values())
        self.peak = max(self.peak, owed * RATE)

    def created(self, **_):
        if len(self.jobs) == self.crash_at:
            raise SystemError("the laptop went down")

    def described(self, parsed, **_):
        if job := self.jobs.get(parsed.get("TrainingJobName")):
            job.looks += 1
            parsed["TrainingJobStatus"] = "InProgress" if job.looks < 2 else job.end
            parsed["BillableTimeInSeconds"] = parsed["TrainingTimeInSeconds"] = job.billed


@pytest.fixture
def account(aws, monkeypatch):
    account, real = Account(), clients.client

    def client(*arguments, **keywords):
        made = real(*arguments, **keywords)
        made.meta.events.register("before-parameter-build.sagemaker.CreateTrainingJob", account.asked)
        made.meta.events.register("after-call.sagemaker.CreateTrainingJob", account.created)
        made.meta.events.register("after-call.sagemaker.DescribeTrainingJob", account.described)
        return made

    monkeypatch.setattr(clients, "client", client)
    monkeypatch.setattr(sagemaker_backend, "POLL_SECONDS", 0)
    return account


def test_one_budget_holds_across_a_crash_and_what_is_left_goes_to_later_runs(sweep, account):
    flags = *CLOUD, "--grid", "x=1,2,3", "--parallel", 2, "--set", "checkpoint_s3_uri=s3://bucket/saved"
    flags += "--skip-check", "bucket-region"
    account.crash_at = 2
    with pytest.raises(SystemError):
        sweep(*flags, "--budget", 9)
    result = sweep(*flags)
    assert (result.status, account.most) == (0, 2)
    assert sorted(sagemaker_backends["123456789012"]["us-east-1"].training_jobs) == sorted(account.jobs)
    first, _, last = account.jobs.values()
    assert (first.limit + 420) * RATE == pytest.approx(3, abs=0.01)
    assert last.limit > 1.4 * first.limit
    assert 8.99 < account.peak <= 9
    assert len({run["checkpoint_dir"] for run in result.runs}) == 3


def test_a_job_waits_for_the_quota_and_a_resume_needs_money(sweep, account):
    flags = *CLOUD, "--grid", "x=1,2"
    account.quota, account.used, account.end = 1, 1, "Stopped"
    assert sweep(*flags, "--budget", 2).ends == ["Stopped", "Stopped"]
    assert account.waits == 1
    assert "no time to train" in sweep(*flags).log
    assert len(account.jobs) == 2
    account.end = "Completed"
    assert sweep(*flags, "--budget", 5).status == 0
    assert len(account.jobs) == 4
    assert 4.99 < account.peak <= 5


def test_a_resume_keeps_to_what_the_sweep_has_left(sweep, account, monkeypatch, capsys):
    monkeypatch.setenv("API_TOKEN", SECRET)
    account.used, account.end = 0.5, "Failed"
    first, second = (run["name"] for run in sweep(*CLOUD, "--grid", "x=1,2", "--parallel", 1, "--budget", 8).runs)
    # They were given $4 and $6, and spent half. So the second gets $3 more, and nothing is left for the first.
    resuming.restart(second, Console(), None)
    with pytest.raises(JobError, match=r"the sweep s has .* left of its \$8.00"):
        app(["resume", first, "--no-wait"], standalone_mode=False)
    # The refusal looked at the second once. It ends now, with $1.50 unspent, and the first's own budget has $2.
    account.described({"TrainingJobName": list(account.jobs)[-1]})
    resuming.restart(first, Console(), None)
    assert (list(account.jobs.values())[-1].limit + 420) * RATE == pytest.approx(1.5, abs=0.01)
    assert account.peak <= 8
    resuming.restart(second, Console(), 20)
    assert "this --budget can take it past that" in capsys.readouterr().err
    assert account.peak > 8


def test_a_budget_that_cannot_be_kept_is_not_stored(sweep, account):
    flags = *CLOUD, "--region", "sa-east-1", "--grid"
    assert sweep(*flags, "x=1").status == 0
    with pytest.raises(JobError, match="Leave out --budget"):
        sweep(*flags, "x=1,2", "--budget", 5)
    assert sweep_record.load("s").budget is None
    assert sweep(*CLOUD, "--grid", "x=3", "--dry-run").max_cost is None


def test_a_sweep_that_cannot_go_on_names_the_jobs_that_do(sweep, account, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Runner, "_poll", full)
    result = sweep(*CLOUD, "--grid", "x=1")
    assert (result.status, "No space left" in result.log, "goes on, and is billed" in result.log) == (1, True, True)


def test_a_dry_run_for_slurm_has_no_dollars(sweep):
    result = sweep("--backend", "slurm", "--hp", "x=1", "--grid", "slurm.partition=a,b", "--budget", 0.01, "--dry-run")
    assert (result.ends, result.max_cost) == (["NotStarted", "NotStarted"], 0)
    assert all(text in result.log for text in ("2 runs, 4 at a time\n", "does not apply", "Runs on Slurm cost no"))
    assert grid.job_key("slurm.partition") == "slurm.partition"


def test_a_run_that_is_replaced_is_named(sweep, account):
    account.end = "Failed"
    (run,) = sweep(*CLOUD, "--grid", "x=1").runs
    assert f"a new run replaces {run['name']}" in sweep(*CLOUD, "--grid", "x=1", "--hp", "y=1", "--dry-run").log


def test_only_new_rows_run_and_a_change_is_noticed(sweep, account, tmp_path):
    flags = *CLOUD[:-2], "--grid"
    first, second = sweep(*flags, "x=1"), sweep(*flags, "x=007,1")
    assert (second.status, second.name, second.runs[1], len(account.jobs)) == (0, first.name, first.runs[0], 2)
    with pytest.raises(JobError, match="the job has changed"):
        sweep(*flags, "x=1", "--name", first.name, "--hp", "y=1")
    assert sweep(*flags, "x=1").status == 0
    assert [row.settings for row in sweep_record.load(first.name).earlier] == [{"x": "007"}]


def test_runs_on_other_data_or_code_are_neither_skipped_nor_joined(sweep, account, tmp_path):
    source = tmp_path / "source"
    used = [write(path, "1") for path in (tmp_path / "rows.csv", source / "helper.py", source / "settings.yaml")]
    write(source / "train.py", f"import helper\n{SCRIPT}")
    flags = *CLOUD, "--data", used[0], "--hp", "config=settings.yaml", "--grid"
    assert sweep(*flags, "x=1").status == 0
    for path in used:
        path.write_text("2")
        with pytest.raises(JobError, match=f"has changed since the sweep s started its run .*: {path} has changed"):
            sweep(*flags, "x=1,2")
        path.write_text("1")
    for name in ("results.csv", "plot.py"):
        write(source / name, "1")
    assert ("already done" in sweep(*flags, "x=1").log, len(account.jobs)) == (True, 1)

    # As a sweep and its runs were stored before they knew their files.
    stored = sweep_record.load("s")
    stored.rows[0].source = None
    stored.save()
    (records.run_folder(stored.rows[0].run) / ".fingerprints.json").unlink()
    assert all(text in sweep(*flags, "x=1", "--dry-run").log for text in ("(completed)", "did not record their data"))
    used[1].write_text("2")
    with pytest.raises(JobError, match=f"{used[1]} has changed"):
        sweep(*flags, "x=1", "--dry-run")


def test_what_is_kept_beside_a_sweeps_code_and_data_may_change(sweep, account, tmp_path, monkeypatch):
    source, data = tmp_path / "source", write(tmp_path / "data" / "rows.csv", "1").parent
    write(source / "train.py", f'{SCRIPT}\nFOLDERS = "train", "./logs", "./results"\n')
    job_file = write(source / "train.yaml", "sweep: {grid: {x: [1, 2]}}")
    beside = [write(path, "1") for path in (source / "plot.py", source / "logs" / "sweep.log", data / "nohup.out")]
    monkeypatch.setattr(Runner, "_fetch_model", lambda *_: [path.write_text(path.read_text() + "1") for path in beside])
    flags = *CLOUD, "-f", job_file, "--data", data, "--parallel", 1
    assert sweep(*flags).ends == ["Completed"] * 2
    job_file.write_text("sweep: {grid: {x: [1, 2, 3]}}")
    for path in (source / "results" / "report.csv", data / "again.log", data / "best" / "code" / "smtc_launcher.py"):
        write(path, "1")
    assert (sweep(*flags).ends, len(account.jobs)) == (["Completed"] * 3, 3)


def test_a_failed_run_is_replaced_once_the_file_that_it_lacked_is_there(sweep, account, tmp_path):
    source = tmp_path / "source"
    write(source / "train.py", f'import nets.small\nopen("sizes.json")\n{SCRIPT}')
    account.end = "Failed"
    flags = *CLOUD, "--skip-check", "imports", "--grid", "x=1"
    sweep(*flags)
    for path in (source / "nets" / "any.py", source / "sizes.json"):
        write(path, "1")
        assert f"{path} is new" in sweep(*flags, "--dry-run").log


def test_a_row_does_not_start_on_data_that_changed_while_the_sweep_ran(sweep, account, tmp_path, monkeypatch):
    rows = write(tmp_path / "rows.csv", "1")
    monkeypatch.setattr(Runner, "_fetch_model", lambda *_: rows.write_text("2"))
    account.end = "Failed"
    result = sweep(*CLOUD, "--data", rows, "--grid", "x=1,2", "--parallel", 1)
    assert (result.ends, f"since {rows} has changed" in result.log) == (["Failed", "Refused"], True)
    again = sweep(*CLOUD, "--data", rows, "--grid", "x=1,2", "--dry-run")
    assert f"the data has changed, so a new run replaces {result.runs[0]['name']}" in again.log


def test_ctrl_c_leaves_a_cloud_job_going(sweep, account, monkeypatch):
    def interrupted(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Runner, "_poll", interrupted)
    result = sweep(*CLOUD, "--grid", "x=1,2", "--parallel", 1)
    assert (result.status, result.ends) == (1, ["InProgress", "NotStarted"])
    assert f"sm-launch stop {result.runs[0]['name']}" in result.log


def test_a_dry_run_gives_the_ceiling_and_keeps_nothing(sweep, home):
    flags = *CLOUD, "--hp", "x=1", "--grid", "max_run=3180,6780,0", "--dry-run"
    result = sweep(*flags)
    assert result.ends == ["NotStarted", "NotStarted", "Refused"]
    assert result.max_cost == pytest.approx(3 * 1.408)
    with pytest.raises(JobError, match="gives 2 runs no time"):
        sweep(*flags, "--budget", 0.25)
    assert not sweep_record.exists("s")
    assert not records.all_names()


def test_no_row_that_can_run_is_a_refusal(sweep, home):
    with pytest.raises(JobError, match="nodes cannot be"):
        sweep("--grid", "nodes=0,many")
    assert not list(home.glob("sweeps/*"))


def test_a_refused_row_is_recorded_without_its_secrets(sweep, account, tmp_path, home):
    rows = f"[{{x: 1, environment.HF_TOKEN: {SECRET}}}, {{nodes: 0, hub_token: {SECRET}}}]"
    result = sweep(*CLOUD, "-f", write(tmp_path / "job.yaml", f"sweep: {{rows: {rows}}}"))
    assert (result.status, result.ends) == (1, ["Completed", "Refused"])
    assert "nodes cannot be" in sweep_record.load(result.name).rows[1].refusal
    assert SECRET not in str(result) + "".join(path.read_text() for path in home.glob("*/*/*.json"))


def test_rows_outrank_flags_and_keep_their_text(tmp_path):
    text = """
    smtc: true
    sweep:
      grid: {lr: [1, 2], data.train: [here]}
      rows: [{hyperparameters: {model: 1.10, off: ~}, token: "[CLS]", sizes: [1, 2], smtc: null, nodes: 2}]
      parallel: 3
    """
    file = write(tmp_path / "job.yaml", text)
    points, parallel = grid.read(file, ['lr={"a":1,"b":[2,3]},007'], None)
    given = JobFlags(file, (), (), {"nodes": 4, "smtc": True, "hyperparameters": {"lr": "0", "off": "1", "kept": "1"}})
    first, second = (given.with_row(point.values).spec() for point in points)
    options = {"lr": "007", "off": None, "kept": "1", "model": "1.10", "token": "[CLS]", "sizes": ("1", "2")}
    assert {key: second.hyperparameters.get(key) for key in options} == options
    assert first.hyperparameters["lr"] == '{"a":1,"b":[2,3]}'
    assert (first.nodes, first.smtc, first.data, parallel) == (2, False, {"train": str(tmp_path / "here")}, 3)


@pytest.mark.parametrize(
    ("section", "flags", "message"),
    [
        ("{}", [], "nothing to vary"),
        ("{}", ["lr"], "KEY=A,B"),
        ("{}", ["lr=1", "hyperparameters.lr=2"], "twice"),
        ("{}", ["name=a,b"], "cannot set name"),
        ("{}", ["environment=a"], "as a whole"),
        ("{}", [f"k{n}=1,2" for n in range(99)], "the limit is 200"),
        ("{gird: {}}", [], "Did you mean grid"),
        ("{grid: {lr: []}}", [], "no values"),
        ("{rows: [1]}", [], "list of mappings"),
        ("{rows: [{lr: 1}]}", ["lr=2"], "twice"),
        ("{rows: [{kwargs: {a: 1}}]}", [], "nested"),
        ("{parallel: 0}", ["lr=1"], "parallel cannot be"),
    ],
)
def test_a_wrong_sweep_is_refused(tmp_path, section, flags, message):
    with pytest.raises(JobError, match=message):
        grid.read(write(tmp_path / "job.yaml", f"sweep: {section}"), flags, None)


@pytest.mark.parametrize(
    ("text", "message"), [("{", "cannot be read"), ("[]", "cannot be read"), ('{"version": 2}', "newer sm-launch")]
)
def test_a_damaged_record_is_refused(home, text, message):
    write(home / "sweeps" / "s" / "sweep.json", text)
    with pytest.raises(JobError, match=message):
        sweep_record.load("s")
