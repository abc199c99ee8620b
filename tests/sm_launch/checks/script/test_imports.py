import pytest

from sm_launch import JobError, train
from tests.support import ROLE, write

GPU, CPU = "ml.g5.xlarge", "ml.m5.xlarge"


def test_the_image_follows_the_imports_and_a_missing_package_is_never_submitted(aws, tmp_path):
    def image_for(script):
        train(script=write(tmp_path / "train.py", script), instance=GPU, role=ROLE, wait=False)
        return aws.pop("CreateTrainingJob")["AlgorithmSpecification"]["TrainingImage"]

    assert "/huggingface-pytorch-training:" in image_for("from trl import SFTTrainer")
    write(tmp_path / "datasets.py", "import numpy")
    assert "/pytorch:2.13.0-" in image_for("import datasets")
    assert "/pytorch-training:2.10.0-" in image_for("from torch.utils.tensorboard import SummaryWriter")
    with pytest.raises(JobError, match=r"train.py, line 2 imports tranformers, .* Did you mean transformers\?"):
        image_for("import trl\nimport tranformers")
    assert "CreateTrainingJob" not in aws


@pytest.mark.parametrize(
    ("script", "files", "keys", "severity"),
    [
        ("import os, yaml, sklearn.metrics, PIL.Image, imp, tomllib\nfrom sm_launch import Checkpoints", {}, {}, None),
        ("import transformers", {}, {}, "error"),
        ("import transformers", {}, {"instance": GPU}, None),
        ("import trl", {}, {"instance": GPU, "smtc": True}, "error"),
        ("import transformers, datasets", {"requirements.txt": "trl==0.28.0"}, {}, None),
        ("import hydra, skimage, dali", {"requirements.txt": "hydra-core\nscikit_image\nnvidia-dali"}, {}, None),
        ("import absent", {"requirements.txt": "scikit-learn\ntrl"}, {}, "error"),
        ("import absent", {"requirements.txt": "something-else"}, {}, "warning"),
        ("import absent", {"requirements.txt": "trl[vllm]"}, {}, "warning"),
        ("import absent", {"requirements.txt": "-e git+https://example.com/a.git"}, {}, "warning"),
        ("import os\nos.system('pip install a')\nimport absent", {}, {}, "warning"),
        ("import sys\nsys.path.append('/opt/ml/input/data/code')\nimport absent", {}, {}, "warning"),
        ("import helper", {"helper.py": "def main():\n    import absent\nmain()"}, {}, "error"),
        ("import fast, deep", {"fast.cpython-312-x86_64-linux-gnu.so": "", "src/deep.py": ""}, {}, None),
        ("try:\n    import absent\nexcept ImportError:\n    pass", {}, {}, None),
        ("import os\nif os.environ.get('A'):\n    import absent\ndef unused():\n    import other", {}, {}, None),
        ("import absent", {}, {"image": "own:1"}, None),
        ("import absent", {}, {"instance": None}, None),
    ],
)
def test_an_import_is_refused_only_where_it_is_sure_to_fail(check, script, files, keys, severity):
    found = [each.severity for each in check(script, files, **{"instance": CPU, **keys}) if each.check == "imports"]
    assert found == ([severity] if severity else [])
