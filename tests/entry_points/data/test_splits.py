import pytest

from sm_launch.entry_points.data import DataError
from sm_launch.entry_points.data.discovery import holds_split
from sm_launch.entry_points.data.examples import Reader


@pytest.fixture
def folder(tmp_path):
    """Each file holds its own name."""

    def folder(names):
        for name in names.split():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(name)
        return tmp_path

    return folder


def names_read(path, channel="train"):
    return " ".join(example.text for example in Reader(path, "mlm", channel=channel))


@pytest.mark.parametrize(
    ("train", "validation", "others"),
    [
        ("train.txt", "validation.txt", "test.txt README.md"),
        ("d/train-00000-of-00002.txt d/train-00001-of-00002.txt", "d/dev-00000-of-00001.txt", "d/eval-0.txt"),
        ("training/a.txt training/b/c.txt", "val/train-0.txt", "testing/train-0.txt training/test.txt"),
        ("eng.train", "eng.testa", "eng.testb"),
        ("Reviews_Train2.txt", "ValidSet.txt", "testset.zip"),
        ("train_test_split/train.txt", "train_test_split/valid.txt", "train_test_split/test.txt"),
        ("contest.txt devices.txt", "valid.txt", "evaluation.txt"),
        ("train.txt", "", "test.txt"),
        ("reviews.txt", "", "holdout.txt"),
        ("AGTrain.txt", "AGVal.txt", "AGTest.txt"),
        ("SemEval2017-train.txt", "SemEval2017-dev.txt", "SemEval2017-test.txt eval.py"),
        ("tweet_eval/train.txt", "tweet_eval/val.txt", "tweet_eval/test.txt"),
        ("train.txt", "dev.txt", "train.py train_test_split.ipynb dev.yaml"),
        ("model.py test_model.py train.py", "", ""),
        ("reviews.txt", "", "test.txt sample_submission.csv"),
        ("latest.txt trains.txt value.txt", "", ""),
        ("valid.txt", "", ""),
    ],
)
def test_files_and_subfolders_are_the_split_that_they_are_named_for(folder, train, validation, others):
    path = folder(f"{train} {validation} {others}")
    assert names_read(path) == train
    assert holds_split(path, "validation") == bool(validation)
    if validation:
        assert names_read(path, "validation") == validation


def test_the_user_is_told_what_is_not_trained_on(folder):
    reader = Reader(folder("train.txt dev.txt test.txt all.txt"), "mlm")
    assert [example.text for example in reader] == ["train.txt"]
    assert "The test split is not trained on: 'test.txt'." in reader.notes
    assert "The validation split is not trained on: 'dev.txt'." in reader.notes
    assert reader.warnings[0].startswith("Left out 'all.txt'")


@pytest.mark.parametrize(("names", "read"), [("train.txt test.txt", "test.txt"), ("a.txt b.txt", "a.txt b.txt")])
def test_a_folder_given_for_validation_leaves_its_training_files(folder, names, read):
    assert names_read(folder(names), "validation") == read


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("dev.txt test.txt", "has no train data"),
        ("test/train-0.txt test/train-1.txt", "has no train data"),
        ("train.txt train_val.txt", "both the train and the validation"),
    ],
)
def test_a_folder_with_no_clear_training_files_is_refused(folder, names, message):
    with pytest.raises(DataError, match=message):
        names_read(folder(names))


def test_a_lone_test_file_is_the_users_choice_and_is_pointed_out(folder):
    reader = Reader(folder("test.txt"), "mlm")
    assert len(list(reader)) == 1
    assert "named as a test file" in reader.warnings[0]


def test_files_that_the_job_does_not_get_are_not_there(folder):
    path = folder("a.txt dev_key.pem")
    assert not holds_split(path, "validation", {path / "a.txt"})


def test_a_workbook_is_read_from_the_sheet_of_its_split(read, workbook):
    content = workbook(Test=[["text", "label"], ["a", "x"]], Train=[["text", "label"], ["b", "y"]])
    assert read("a.xlsx", content).pairs == [("b", "y")]
