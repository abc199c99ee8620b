"""What all the types of a list get, whichever of them comes first."""

import pytest

from sm_launch.planning.builtin_trainer import LIGER_PIN
from sm_launch.planning.draft import draft
from sm_launch.spec import make_spec


def planned(instance, **keys):
    return draft(make_spec({"task": "causal-lm", "instance": instance, **keys})).plan


@pytest.mark.parametrize("types", ["g5.xlarge,g4dn.xlarge", "g4dn.xlarge,g5.xlarge"])
def test_no_type_gets_kernels_that_one_cannot_run(types):
    plan = planned(types).unless_refused()
    assert plan.options["use_liger_kernel"] == "false" and LIGER_PIN not in plan.requirements
    assert "T4 cannot run" in str(planned(types, hyperparameters={"use_liger_kernel": True}).errors)
    assert LIGER_PIN in planned(types.replace("g4dn", "g6")).requirements


def test_the_stage_is_chosen_for_the_kernels_that_the_list_gets():
    # The V100 has the larger memory here, and the A10G's needs no ZeRO only with Liger's kernels.
    keys = {"model": "qwen2.5-0.5b", "zero": "auto", "hyperparameters": {"per_device_train_batch_size": 8}}
    assert planned("g5.48xlarge", **keys).zero is None
    assert planned("p3dn.24xlarge,g5.48xlarge", **keys).unless_refused().zero
