import io
import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sm_launch import costs
from sm_launch.catalog import prices
from sm_launch.catalog.prices import LISTINGS, Price
from sm_launch.checks.review import review
from sm_launch.cli import app
from sm_launch.console import Console
from sm_launch.describe_plans import describe_cost
from sm_launch.entry_points.shared.instances import INSTANCES
from sm_launch.plan import Plan
from sm_launch.planning.draft import draft
from sm_launch.spec import MOST_RUN_SECONDS, make_spec
from tests.support import ROLE, write

G5 = "ml.g5.xlarge"


def product(usage, usd, unit="Hrs"):
    rate = {"unit": unit, "pricePerUnit": {"USD": str(usd)}}
    terms = {"OnDemand": {"a": {"priceDimensions": {"b": rate}}}}
    return json.dumps({"product": {"attributes": {"usagetype": usage}}, "terms": terms})


def asked(region, **more):
    fields = {"instanceName": G5, "regionCode": region}
    filters = [{"Type": "TERM_MATCH", "Field": field, "Value": value} for field, value in fields.items()]
    return {"ServiceCode": "AmazonSageMaker", "Filters": filters, **more}


@pytest.fixture
def plan(tmp_path):
    job = {"script": write(tmp_path / "train.py", "print()"), "instance": G5, "role": ROLE}
    return lambda purpose="check", **keys: review(draft(make_spec(job | keys), purpose), Console(io.StringIO())).plan


def test_the_table_has_each_price_once_and_only_for_known_types():
    keys = [(each.region, use, name) for each in LISTINGS for use in each.uses.split() for name in each.prices()]
    assert len(keys) == len(set(keys))
    assert {name for _, _, name in keys} <= set(INSTANCES)


def test_a_price_from_the_table_is_dated_and_is_never_another_regions_or_uses():
    assert prices.find(G5, "us-east-1", "training", False) == Price(
        usd_per_hour=1.408, source="price table of 2026-04-21, from johbro/ocp-ai-cost-modeler, for us-east-1"
    )
    assert prices.find(G5, "eu-west-1", "training", False).usd_per_hour == 1.57
    assert prices.find(G5, None, "training", False).source.endswith("us-east-1, as no region is set")
    assert prices.find(G5, "eu-west-1", "hosting", False) is None
    assert prices.find(G5, "ap-south-2", "training", False) is None
    assert prices.find("ml.g99.xlarge", "us-east-1", "training", False) is None


def test_the_table_needs_no_boto3():
    code = f"import sys, sm_launch.catalog.prices as p; assert p.find({G5!r}, None, 'hosting', False)"
    code += "; print(sorted(sys.modules))"
    assert "boto" not in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(("use", "usd"), [("training", 1.76), ("hosting", 1.75)])
def test_the_api_is_paged_and_only_the_on_demand_product_of_the_use_counts(stub, use, usd):
    api = stub("pricing", "eu-central-1")
    others = [product(f"EUN1-{kind}:{G5}", 9) for kind in ("TrSpt", "TrainWarmPool", "Spot-Train", "Notebk")]
    api.add_response("get_products", {"PriceList": others, "NextToken": "2"}, asked("eu-north-1"))
    ours = [product(f"EUN1-Train:{G5}", 1.76), product(f"EUN1-Host:{G5}", 1.75)]
    api.add_response("get_products", {"PriceList": ours}, asked("eu-north-1", NextToken="2"))
    price = prices.find(G5, "eu-north-1", use, True)
    assert price.usd_per_hour == usd
    assert price.source.startswith("AWS's Pricing API on 20")


@pytest.mark.parametrize(
    "answer",
    [
        "AccessDeniedException",
        "ThrottlingException",
        [],
        ["not JSON"],
        [product(f"USE1-Train:{G5}", 0)],
        [product(f"USE1-Train:{G5}", "nan")],
        [product(f"USE1-Train:{G5}", 9, unit="GB-Mo")],
    ],
)
def test_without_a_sound_answer_the_table_gives_the_price(stub, answer):
    if isinstance(answer, str):
        stub("pricing").add_client_error("get_products", answer)
    else:
        stub("pricing").add_response("get_products", {"PriceList": answer})
    assert prices.find(G5, "us-east-1", "training", True).source.startswith("price table")


def test_with_no_answer_at_all_the_table_gives_the_price(silent):
    assert prices.find(G5, "us-east-1", "training", True).source.startswith("price table")
    assert prices.find(G5, "ap-south-2", "training", True) is None


def test_a_budget_becomes_the_requests_time_limit(tmp_path, capsys):
    flags = f"--instance {G5} --role {ROLE} --nodes 2 --budget 10 --dry-run --json".split()
    assert not app(["train", str(write(tmp_path / "train.py", "print()")), *flags], standalone_mode=False)
    shown = capsys.readouterr()
    # $10 buys 12,784 s of two instances at $1.408 an hour, and 420 s of them come after the limit.
    assert json.loads(shown.out)["request"]["StoppingCondition"]["MaxRuntimeInSeconds"] == 12_364
    assert "$2.82 an hour (2 x $1.408); at most $10.00, within the budget of $10.00 (price table" in shown.err


@pytest.mark.parametrize(
    ("keys", "seconds"),
    [
        ({}, 24 * 3600),
        ({"budget": 14.08}, 35_580),
        ({"budget": 14.08, "max_run": 600}, 600),
        ({"budget": 14.08, "max_run": 100_000}, 35_580),
        ({"budget": 14.08, "keep_alive_period_in_seconds": 880}, 34_700),
        ({"budget": 14.08, "spot": True}, 35_580),
        ({"budget": 14.08, "spot": True, "max_wait": 900}, 900),
        ({"budget": 1e6}, 432_000),
        ({"budget": 1e6, "max_run": MOST_RUN_SECONDS}, MOST_RUN_SECONDS),
    ],
)
def test_the_time_limit_is_the_least_that_any_key_allows(plan, keys, seconds):
    planned = plan(**keys)
    assert not planned.errors
    assert planned.sagemaker.max_run == pytest.approx(seconds, abs=1)


@given(st.floats(0.01, 1e5), st.floats(0.05, 200), st.integers(1, 1000), st.integers(0, 3600))
def test_a_job_never_costs_more_than_its_budget(budget, usd, nodes, keep_alive):
    job = {"name": "job", "backend": "sagemaker", "launcher": "ddp", "script": "train.py", "nodes": nodes}
    planned = Plan(**job, upload_seconds=300, sagemaker={"keep_alive_period_in_seconds": keep_alive or None})
    seconds = costs.seconds_within(budget, Price(usd_per_hour=usd, source=""), planned)
    assert usd * nodes * (seconds + 120 + 300 + keep_alive) / 3600 <= budget * (1 + 1e-12)


def test_a_larger_model_leaves_less_of_the_budget_for_training(plan):
    small, large = (
        plan(script=None, task="causal-lm", model=name, budget=14.08) for name in ("gpt2", "facebook/opt-6.7b")
    )
    assert (small.upload_seconds, large.upload_seconds) == (80, 1124)
    assert small.sagemaker.max_run - large.sagemaker.max_run == 1044
    assert costs.ceiling(large) == pytest.approx(14.08, abs=0.001)


def test_a_budget_is_refused_if_it_buys_no_time_or_the_price_is_not_known(plan):
    (error,) = plan(budget=0.04).errors
    assert "leaves no time to train" in error.message
    (error,) = plan(budget=5, region="ap-south-2").errors
    assert f"the price of {G5} in ap-south-2 is not known" in error.message
    unlimited = plan(region="ap-south-2")
    assert not unlimited.errors
    assert describe_cost(unlimited).startswith("not known")


def test_online_a_budget_is_kept_by_the_apis_price(plan, stub):
    stub("pricing", "ap-south-1").add_response("get_products", {"PriceList": [product(f"APS5-Train:{G5}", 2)]})
    assert plan("check-online", budget=2, region="ap-south-2", skip_checks=["quota"]).sagemaker.max_run == 3180
