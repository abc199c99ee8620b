"""An unedited Trainer script on CPUs, with the images' releases of Transformers and Accelerate."""

import pytest

from tests.cpu_scripts import REPORT, TRAINER, assert_one_group
from tests.engines.environments import python_for
from tests.support import run_json, write

# These interpreters lie over today's packages, some of which need a newer huggingface_hub than theirs.
HIDING = "import sys\nsys.modules.update(peft=None, datasets=None, deepspeed=None)\n"
# The Trainer divides the loss by the accumulation steps, so Accelerate must not.
ACCUMULATING = """
args = TrainingArguments("o", gradient_accumulation_steps=2, report_to="none")
assert Trainer(Line(1, 1), args).accelerator.gradient_accumulation_steps == 1
"""


@pytest.mark.parametrize(("image", "size"), [("transformers-4.49.0", "--nodes"), ("transformers-5.3.0", "--procs")])
def test_it_trains_as_one_group(tmp_path, image, size):
    script = write(tmp_path / "src" / "train.py", HIDING + TRAINER + ACCUMULATING + REPORT)
    assert_one_group(run_json("train", script, size, 2, "--python", python_for(image))["output_dir"], 2)
