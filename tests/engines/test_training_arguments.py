"""Our table of TrainingArguments, held against the releases in AWS's images."""

import json
import subprocess

import pytest

from tests import real_training_arguments
from tests.engines.environments import python_for


@pytest.mark.parametrize("name", ["transformers-4.21.1", "transformers-4.49.0", "transformers-5.3.0"])
def test_the_table_agrees_with_the_real_class(name):
    printed = subprocess.check_output([python_for(name), real_training_arguments.__file__], text=True)
    real_training_arguments.assert_table_agrees(json.loads(printed.splitlines()[-1]))
