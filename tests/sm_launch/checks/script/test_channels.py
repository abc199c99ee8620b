import pytest

DATA = "/opt/ml/input/data"
TRAIN = {"train": "s3://bucket/data"}


@pytest.mark.parametrize(
    ("kind", "key", "value", "severity", "is_near"),
    [
        ("hyperparameters", "dataset_path", f"{DATA}/training", "error", True),
        ("hyperparameters", "files", [f"{DATA}/train/a.csv", f"{DATA}/Train/*.csv"], "error", True),
        ("hyperparameters", "holdout", f"{DATA}/test/rows.csv", "error", False),
        ("hyperparameters", "cache_dir", f"{DATA}/training/cache", "warning", True),
        ("environment", "ROWS", f"{DATA}/training", "error", True),
        ("environment", "ROWS", f"{DATA}/rows", "warning", False),
        ("hyperparameters", "dataset_path", f"{DATA}/train/rows.csv", None, False),
        ("hyperparameters", "dataset_path", f"{DATA}/", None, False),
        ("hyperparameters", "dataset_path", f"s3://bucket{DATA}/training", None, False),
        ("hyperparameters", "pipe", f"{DATA}/train_0", None, False),
        ("hyperparameters", "files", f"{DATA}/tr*/*.csv", None, False),
        ("environment", "HF_HOME", f"{DATA}/hub", None, False),
    ],
)
def test_a_value_whose_folder_is_no_channel(check, kind, key, value, severity, is_near):
    findings = check("import sys\nprint(sys.argv)", data=TRAIN, **{kind: {key: value}})
    found = [each for each in findings if each.check == "channels"]
    assert [each.severity for each in found] == [severity] * bool(severity)
    for each in found:
        assert each.message.startswith(key) and each.message.endswith("the job's channels are: train.")
        assert (f"Did you mean {DATA}/train?" in each.fix) == is_near


def test_a_scripts_folder_that_resembles_no_channel(check):
    findings = check(f"print()\nload_dataset('csv', data_dir='{DATA}/reviews')", data=TRAIN)
    (found,) = [each for each in findings if each.check == "channels"]
    assert (found.severity, found.fix) == ("warning", "Add --data reviews=PATH.")
    assert "line 2" in found.message


def test_a_word_of_the_command_line_that_is_no_option(check):
    findings = check("import sys\nprint(sys.argv)", data=TRAIN, arguments=[f"data.path={DATA}/training"])
    (found,) = [each for each in findings if each.check == "channels"]
    assert found.severity == "error" and found.message.startswith(f"the command line names {DATA}/training")
