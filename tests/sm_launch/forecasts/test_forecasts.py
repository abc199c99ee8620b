"""The forecast in a plan, the user's runs that correct it, and the choice of an instance."""

import io
import json
import math
import re
import sys

import pytest

from benchmarks import forecasts
from sm_launch.console import Console
from sm_launch.errors import JobError
from sm_launch.forecasts.choosing import options_for
from sm_launch.prepare import prepare
from sm_launch.runs import data_changes
from sm_launch.runs.records import Record, run_folder, timestamp
from sm_launch.runs.status import Run
from sm_launch.spec import make_spec
from sm_launch.sweeps.entries import plan_rows
from sm_launch.sweeps.grid import Point
from sm_launch.sweeps.sweep_record import Sweep
from tests.support import ROLE, run_json, write

SCRIPT = """import argparse
p = argparse.ArgumentParser()
p.add_argument("--sizes", default="sizes.yaml")
p.parse_known_args()
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    data = write(tmp_path / "text.txt", "".join(f"line {n} {'word ' * 96}\n" for n in range(200)))

    def keys(model="gpt2", options=None, **more):
        options = {"num_train_epochs": 2000, **(options or {})}
        return {"task": "causal-lm", "model": model, "data": {"train": str(data)}, "hyperparameters": options, **more}

    return keys


def planned(keys):
    return prepare(make_spec(keys), Console(io.StringIO()), "check")


def compared(keys):
    return options_for(make_spec(keys), Console(io.StringIO()), online=False)


def likely(keys):
    return math.sqrt(math.prod(planned(keys).plan.forecasts[-1].seconds))


def finish(plan, seconds, status="Completed", **metrics):
    run_folder(plan.name).mkdir(parents=True)
    run = Run(plan.name, plan.backend, status, None, "", "", "", metrics, timestamp(), seconds=seconds)
    record = Record(run, plan, {"TrainingJobName": plan.name} if plan.instance else None)
    record.update()
    data_changes.remember(record)


def test_the_range_holds_five_published_runs_that_it_was_not_fitted_to():
    assert forecasts.published()


def test_a_rehearsals_plan_has_its_own_forecast_and_that_of_each_instance_type(job):
    shown = planned(job(instance="g5.xlarge,g6e.xlarge")).describe()
    assert re.search(r"forecast +[\d.,]+ to [\d.,]+ h on this machine's CPU, from 380,000 examples of about 100", shown)
    assert re.search(r" on 1 x ml.g5.xlarge, \$[\d.]+ to \$[\d.]+, from .*estimated from words.*published runs", shown)
    assert " on 1 x ml.g6e.xlarge, $" in shown


def test_the_time_follows_the_tokens_and_the_model(job):
    def seconds(model="gpt2", **options):
        return likely(job(model, options, instance="g5.xlarge"))

    assert seconds(num_train_epochs=2e6) == pytest.approx(10 * seconds(num_train_epochs=2e5), rel=0.01)
    assert seconds(max_seq_length=50) < seconds() < seconds(gradient_checkpointing=True) < seconds("gpt2-medium")


def test_the_models_own_tokenizer_counts_where_it_can_be_loaded(job, tmp_path, monkeypatch):
    from tokenizers import Tokenizer, models

    config = {"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "vocab_size": 99}
    folder = write(tmp_path / "model" / "config.json", json.dumps(config)).parent
    keys = job(str(folder), skip_checks=["model"])
    write(folder / "tokenizer.json", "{")
    assert planned(keys).plan.tokens["train"].mean == 100
    Tokenizer(models.BPE({"w": 0, "o": 1}, [])).save(str(folder / "tokenizer.json"))
    with monkeypatch.context() as base_install:
        base_install.setitem(sys.modules, "tokenizers", None)
        assert planned(keys).plan.tokens["train"].mean == 100
    assert planned(keys).plan.tokens["train"].mean == 2 * 96 + 2


def test_a_run_corrects_the_forecasts_for_its_gpu_alone(job):
    on_a10g, on_l4 = job(instance="g5.2xlarge"), job(instance="g6.xlarge")
    before = likely(on_a10g), likely(on_l4)
    plan = planned(job(options={"max_steps": 50}, instance="g5.xlarge", role=ROLE, name="short")).plan
    model = plan.forecasts[0].modelled
    runtime, whole = 2 * model.training, 2 * (model.training + model.evaluating + model.around)
    finish(plan, whole, train_runtime=runtime, train_samples_per_second=model.samples / runtime)
    write(run_folder("damaged") / "run.json", "{")
    assert (likely(on_a10g), likely(on_l4)) == pytest.approx((2 * before[0], before[1]), rel=0.01)
    assert "your 1 run on the A10G" in planned(on_a10g).describe()
    assert "g4dn" in {each.plan.hardware.family for each in compared(job(nodes=1))}


@pytest.mark.parametrize(
    "limits",
    [
        {"budget": 0.5},
        {"budget": 1, "instance": "g6e.xlarge,g6.xlarge"},
        {"budget": 0.5, "spot": True, "max_wait": 2000},
        {"budget": 0.5, "max_run": 2000},
        {"max_run": 600},
    ],
)
def test_a_limit_that_ends_the_job_early_is_named_with_one_that_would_do(job, limits):
    keys = job(instance="g5.xlarge") | limits
    (warning,) = (each for each in planned(keys).plan.findings if each.check == "forecast")
    assert re.match(r"the budget of \$[\d.]+ will" if "budget" in limits else "the time limit will", warning.message)
    advised = {key: json.loads(value) for key, value in re.findall(r"(budget|max_\w+)[ =]([\d.]*\d)", warning.fix)}
    assert advised.keys() == limits.keys() - {"spot", "instance"}
    assert not [each for each in planned(keys | advised).plan.findings if each.check == "forecast"]


def test_a_job_that_no_time_limit_can_hold_is_told_to_resume(job):
    keys = job(instance="g5.xlarge", options={"num_train_epochs": 1e7})
    (warning,) = (each for each in planned(keys).plan.findings if each.check == "forecast")
    assert "--set max_run=432000 and `resume` it each 5 days" in warning.fix


def test_a_warm_pool_is_in_the_dollars_and_a_gpu_that_is_not_used_is_not_in_the_time(job):
    keys = job(instance="g5.xlarge", options={"num_train_epochs": 1}, keep_alive_period_in_seconds=3600)
    assert re.search(r"on 1 x ml.g5.xlarge, \$1\.\d+ to \$1\.\d+", planned(keys).describe())
    assert likely(job(instance="g5.xlarge", options={"use_cpu": True})) > 20 * likely(job(instance="g5.xlarge"))


def test_a_sweeps_budget_is_held_against_all_of_its_runs(job):
    keys, points = job(instance="g5.xlarge", role=ROLE), [Point({}, {"row": row}) for row in range(3)]

    def warnings(budget):
        return plan_rows(Sweep(name="s", rows=[], budget=budget), points, lambda _: make_spec(keys), "check", None)[1]

    (warning,) = warnings(0.5)
    enough = float(re.search(r"--budget ([\d.]*\d)", warning.fix)[1])
    assert not warnings(enough) and not planned(keys | {"budget": enough / 3}).plan.findings
    assert "shared by 3 runs" in warnings(enough / 2)[0].message


def test_compare_lists_the_cheapest_first_and_auto_takes_it(job):
    keys = job()
    flags = ["--task", "causal-lm", "--model", "gpt2", "--data", keys["data"]["train"], "--hp", "num_train_epochs=2000"]
    options = run_json("compare", *flags)["options"]
    costs = [math.prod(option["usd"]) for option in options]
    assert costs == sorted(costs)
    assert [option for option in options if option["quickest"]] == [min(options, key=lambda option: option["hours"])]
    assert all(1 < option["hours"][1] / option["hours"][0] <= 2 for option in options)
    plan = planned(keys | {"instance": "auto"}).plan
    assert (plan.instance, plan.nodes) == (options[0]["instance"], options[0]["nodes"])
    assert plan.forecasts[-1].seconds == pytest.approx([3600 * hours for hours in options[0]["hours"]], rel=0.001)


def test_only_what_can_hold_the_job_is_listed(job):
    assert {each.plan.hardware.gpu_memory_gb for each in compared(job("qwen2.5-1.5b"))} == {40, 44, 80}
    assert "g4dn" not in {each.plan.hardware.family for each in compared(job(options={"bf16": True}))}
    assert {each.plan.nodes for each in compared(job(nodes=3))} == {3}
    with pytest.raises(JobError, match=r"(?s)no instance type can hold.*--zero"):
        compared(job("llama-2-13b", nodes=1))
    assert all(each.plan.zero for each in compared(job("llama-2-13b", {"max_seq_length": 128}, zero="auto", nodes=1)))


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"model": "someone/unheard-of"}, "nothing to go on: the model's size"),
        ({"data": {"train": "s3://bucket/data"}}, "nothing to go on: the data was not read"),
        ({"hyperparameters": {"learning_rte": 1}}, "learning_rate"),
        ({"backend": "slurm"}, "chooses among SageMaker's types"),
    ],
)
def test_auto_refuses_with_the_cause(job, keys, said):
    with pytest.raises(JobError, match=said):
        planned(job(instance="auto") | keys)


def test_compare_names_a_misspelt_type(job):
    with pytest.raises(JobError, match=r"Did you mean ml\.g5\.xlarge"):
        compared(job(instance="g5.xlrge"))


@pytest.fixture
def script_job(tmp_path):
    """The keys of a script's job on that many rows."""
    script = write(tmp_path / "code" / "train.py", SCRIPT)
    write(script.with_name("sizes.yaml"), "layers: 2")

    def keys(rows=1000, suffix="csv", options=None, **more):
        data = {"train": str(write(tmp_path / f"{rows}.{suffix}", "a,b\n" * rows))}
        more["hyperparameters"] = {"epochs": 1, "model": "small", **(options or {})}
        return {"script": str(script), "data": data, "instance": "g5.xlarge", "role": ROLE, **more}

    return keys


def test_a_script_is_forecast_from_its_earlier_run(script_job):
    with pytest.raises(JobError, match=r"nothing to go on: no run of train\.py"):
        compared(script_job())
    finish(planned(script_job(name="cut")).plan, 500, "Stopped")
    finish(planned(script_job(name="first")).plan, 1290)
    assert likely(script_job(options={"learning-rate": 0.1})) == pytest.approx(1290, rel=0.01)
    for keys, times in ((script_job(options={"epochs": 3}), 3), (script_job(rows=1_000_000), 1000)):
        low, high = planned(keys).plan.forecasts[0].seconds
        assert low < 290 + 1000 * times < high < 4 * low
    options = compared(script_job())
    assert "the run first" in options[0].basis
    assert all(each.plan.nodes == 1 and each.plan.hardware.gpu_memory_gb >= 22 for each in options)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"options": {"model": "large"}}, "differs in model"),
        ({"options": {"max_steps": 30}}, "differs in max_steps"),
        ({"environment": {"LAYERS": "48"}}, "differs in LAYERS"),
        ({"suffix": "parquet"}, "had other files in train"),
        ({"data": {"train": "s3://bucket/rows.csv"}}, "the data train was not measured"),
        ({"rows": 100_000}, "was mostly start-up, and this job has 100 times its work"),
        ({"options": {"epochs": 50}}, "was mostly start-up"),
    ],
)
def test_a_run_says_nothing_of_a_job_that_may_be_quite_another(script_job, keys, said):
    finish(planned(script_job(name="first")).plan, 400)
    (forecast,) = planned(script_job(**keys)).plan.forecasts
    assert not forecast.seconds and said in forecast.basis


def test_a_run_of_seconds_is_not_taken_for_start_up_alone(script_job):
    finish(planned(script_job(name="first", backend="local")).plan, 2)
    assert not planned(script_job(rows=100_000, backend="local")).plan.forecasts[0].seconds


def test_steps_are_not_scaled_by_the_data(script_job):
    finish(planned(script_job(name="first", options={"max_steps": 30})).plan, 3000)
    assert planned(script_job(options={"max_steps": 300})).plan.forecasts[0].seconds[0] > 15_000
    assert not planned(script_job(rows=100_000, options={"max_steps": 30})).plan.forecasts[0].seconds


def test_a_run_holds_only_for_its_code_and_settings(script_job, tmp_path):
    plan = planned(script_job(name="first")).plan
    finish(plan.model_copy(update={"name": "older", "source_digest": None}), 1290)
    assert "did not note its code" in planned(script_job()).describe()
    finish(plan, 1290)
    write(tmp_path / "code" / "notes.md", "It went well.")
    assert planned(script_job()).plan.forecasts[0].seconds
    write(tmp_path / "code" / "sizes.yaml", "layers: 48")
    assert not planned(script_job()).plan.forecasts[0].seconds
