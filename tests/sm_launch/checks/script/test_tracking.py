import pytest

from sm_launch.planning.draft import draft
from sm_launch.spec import make_spec

CLOUD = {"instance": "g5.xlarge", "backend": "sagemaker", "skip_checks": ["data"]}
WANDB, MLFLOW = ({"hyperparameters": {"report_to": name}} for name in ("wandb", "mlflow"))
SCRIPT = "import transformers\ntransformers.TrainingArguments('o', report_to=['wandb'])"
KEY = {"secrets": {"WANDB_API_KEY": "prod/wandb"}}


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        (MLFLOW, "error: MLflow has no server"),
        (MLFLOW | {"environment": {"MLFLOW_TRACKING_URI": "http://localhost:5000"}}, "a place on this machine"),
        (MLFLOW | {"environment": {"MLFLOW_TRACKING_URI": "https://mlflow.example.com"}}, None),
        (WANDB, "error: Weights & Biases has no key"),
        (WANDB | KEY, None),
        (WANDB | {"environment": {"WANDB_MODE": "offline"}}, None),
        (KEY | {"script": SCRIPT}, "warning: AWS's images lack wandb"),
        (KEY | {"script": SCRIPT, "files": {"requirements.txt": "wandb"}}, None),
    ],
)
def test_a_tracker_needs_its_package_and_somewhere_to_report(check, keys, said):
    found = [str(finding) for finding in check(**CLOUD, **keys) if finding.check == "trackers"]
    assert [said in each for each in found] == ([True] if said else [])


def test_the_built_in_trainers_job_installs_its_trackers():
    server = {"MLFLOW_TRACKING_URI": "arn:aws:sagemaker:us-east-1:123456789012:mlflow-tracking-server/team"}
    spec = make_spec({**CLOUD, "hyperparameters": {"report_to": ["mlflow", "wandb"]}, "environment": server})
    assert {"mlflow", "sagemaker-mlflow", "wandb<=0.32.0"} <= set(draft(spec).plan.requirements)
