import subprocess
import sys

import pytest

from sm_launch.entry_points.hf.releases import requirements, tensorboard_requirements


@pytest.mark.parametrize(
    ("torch", "transformers", "installed"),
    [
        ("1.11.0", "4.21.1", None),
        ("1.13.1", None, "4.21.1"),
        ("2.1.0", "4.36.0", "4.49.0"),
        ("2.5.1", None, "4.49.0"),
        ("2.6", None, "4.56.2"),
        ("2.10.0+cu130", None, "5.3.0"),
    ],
)
def test_transformers_is_chosen_by_the_images_torch(torch, transformers, installed):
    pins = dict(pin.split("==") for pin in requirements(torch, transformers))
    assert pins.get("transformers") == installed
    assert "torch" not in pins


@pytest.mark.parametrize("image", [("2.5.1", "4.49.0"), ("2.9.0", "5.3.0")])
def test_the_default_images_lack_nothing(image):
    assert requirements(*image) == tensorboard_requirements(*image) == ()


def test_the_users_side_reads_pins_and_data_without_torch():
    modules = "sm_launch.entry_points.hf.releases, sm_launch.checks.data.data_check"
    code = f"import sys, {modules}; print(sorted({{'torch', 'transformers', 'numpy'}} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
