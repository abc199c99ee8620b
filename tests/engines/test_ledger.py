"""The ledger's count of a step at real sizes, and the memory estimate against its peak."""

import json
import subprocess
from dataclasses import replace

import pytest

from benchmarks.gpu_jobs import JOBS, OURS, OURS_STOCK
from sm_launch.catalog.model_shapes import shape_of
from sm_launch.planning.memory_estimate import estimate
from sm_launch.planning.resolve import resolve
from sm_launch.planning.survey import Survey
from sm_launch.planning.workload import workload_of
from sm_launch.spec import make_spec
from tests.engines.environments import python_for
from tests.support import ROOT


def estimated(job, contender):
    """What a plan says of the job, given the tokens of the ledger's batch."""
    options = {"lora_r": job.lora_r, "fast_path": "auto" if contender == OURS else "off"}
    options |= {"gradient_checkpointing": job.checkpointing, "gradient_accumulation_steps": job.accumulation}
    plan = resolve(make_spec({"task": "sft", "instance": "ml.g6e.xlarge", "hyperparameters": options}), Survey("stamp"))
    work, lengths = workload_of(plan, shape_of(job.config)), list(map(sum, job.lengths(0)))
    tokens = sum(lengths) if contender == OURS else job.batch * max(lengths)
    return estimate(work.shape, replace(work.step, tokens=tokens)).likely


@pytest.fixture(scope="module")
def counts(tmp_path_factory):
    results = tmp_path_factory.mktemp("ledger") / "counts.json"
    command = [python_for("liger"), "-m", "benchmarks.ledger", "--batches=8", f"--json={results}"]
    done = subprocess.run([*command, "--contenders", OURS, OURS_STOCK], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return {title.partition(",")[0]: each for title, each in json.loads(results.read_text()).items()}


@pytest.mark.parametrize("contender", [OURS, OURS_STOCK])
@pytest.mark.parametrize("name", JOBS)
def test_the_estimate_is_at_most_a_tenth_above_the_peak(counts, name, contender):
    assert 1 <= estimated(JOBS[name], contender) / counts[name][contender]["peak"] <= 1.1


@pytest.mark.parametrize("name", JOBS)
def test_a_step_on_the_fast_path_never_waits_for_the_gpu(counts, name):
    assert counts[name][OURS]["waits"] == {}
    # The stock code reads its mask on the host, which shows that waits are seen.
    assert any("masking_utils.py" in place for place in counts[name][OURS_STOCK]["waits"])


def test_the_count_of_products_is_six_flops_for_each_weight_and_token(counts):
    job = JOBS["llama-3.2-1b"]
    tokens = job.batch * (max(map(sum, job.lengths(0))) - 1)  # The last token is only a label.
    flops = counts["llama-3.2-1b"][OURS_STOCK]["entries"]["products"]["flops"]
    assert flops == pytest.approx(6 * shape_of(job.config).parameters(True) * tokens, rel=0.001)
