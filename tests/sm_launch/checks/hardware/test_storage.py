import gzip
import json
from importlib.resources import files

import pytest

from sm_launch import make_estimator, train
from sm_launch.checks.hardware import storage
from sm_launch.entry_points.shared.instances import INSTANCES
from tests.support import ROLE, write

EBS, NVME = "ml.m5.xlarge", "ml.g4dn.xlarge"


def sparse(path, gb):
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        file.truncate(int(gb * 2**30))
    return path


@pytest.fixture
def volume(check):
    return lambda **keys: [finding for finding in check("print()", **keys) if finding.check == "volume"]


def test_all_channels_together_must_fit_the_volume(volume, tmp_path):
    sparse(tmp_path / "train" / "deep" / "a.bin", 20)
    data = {"train": tmp_path / "train", "test": sparse(tmp_path / "b.bin", 11)}
    (error,) = volume(instance=EBS, data=data, volume_size=30)
    assert (error.severity, error.message) == ("error", "the data, 31.0 GB, does not fit the volume of 30 GB.")
    assert "--set volume_size=61" in error.fix
    assert [each.severity for each in volume(instance=EBS, data=data, volume_size=32)] == ["warning"]
    for twin in (
        {"volume_size": 61},
        {"volume_size": None},
        {"input_mode": "FastFile"},
        {"skip_checks": ["volume"]},
        {"instance": None},
    ):
        assert not volume(**{"instance": EBS, "data": data, "volume_size": 30, **twin})


def test_built_in_storage_has_its_own_size_whatever_the_volume(volume, tmp_path):
    assert not volume(instance=NVME, volume_size=1, data={"train": sparse(tmp_path / "a.bin", 100)})
    (error,) = volume(instance=NVME, data={"train": sparse(tmp_path / "a.bin", 126)})
    assert "does not fit the 125 GB that ml.g4dn.xlarge has built in" in error.message
    assert "volume_size" not in error.fix
    (error,) = volume(instance=NVME, volume_size=126)
    assert (error.severity, error.message[:18]) == ("error", "volume_size is 126")
    assert not volume(instance=NVME, volume_size=125)


def test_the_volume_is_sized_for_the_data_and_holds_the_hubs_cache(stub, aws, tmp_path):
    job = {
        "script": write(tmp_path / "src" / "train.py", ""),
        "instance": EBS,
        "role": ROLE,
        "data": {"train": "s3://rows/"},
    }
    job["skip_checks"] = ["bucket-region", "quota"]
    s3 = stub("s3")
    for gb in (100, 200, 5):
        s3.add_response("list_objects_v2", {"Contents": [{"Key": "a", "Size": gb << 30}], "IsTruncated": False})
    train(**job, wait=False)
    requests, estimator = [aws["CreateTrainingJob"]], make_estimator(**job)
    for _ in range(2):
        estimator.fit(wait=False)
        requests.append(aws["CreateTrainingJob"])
    assert [request["ResourceConfig"]["VolumeSizeInGB"] for request in requests] == [130, 230, 35]
    assert all(request["Environment"] == {"HF_HOME": "/tmp/huggingface"} for request in requests)


def test_the_model_and_its_checkpoints_must_fit_too(check):
    def severities(**keys):
        return [
            each.severity
            for each in check(task="causal-lm", model="facebook/opt-6.7b", **keys)
            if each.check == "volume"
        ]

    assert severities(instance=EBS) == []
    assert severities(instance=EBS, volume_size=10) == ["error"]
    assert severities(instance=NVME) == ["warning"]


def test_a_volumes_key_is_refused_on_built_in_storage(volume):
    assert "refuses volume_kms_key on ml.g4dn.xlarge" in volume(instance=NVME, volume_kms_key="alias/a")[0].message
    assert not volume(instance=EBS, volume_kms_key="alias/a")


def test_links_are_followed_once_and_a_long_walk_is_cut_short(volume, tmp_path, monkeypatch):
    folder = sparse(tmp_path / "data" / "a.bin", 16).parent
    (folder / "loop").symlink_to(folder)
    (folder / "broken").symlink_to(tmp_path / "nothing")
    job = {"instance": EBS, "volume_size": 30, "data": {"train": folder, "test": tmp_path / "absent"}}
    assert not volume(**job)
    (folder / "more").symlink_to(sparse(tmp_path / "b.bin", 16))
    assert "32.0 GB" in volume(**job)[0].message
    monkeypatch.setattr(storage, "MOST_MEASURED", 2)
    assert not volume(**job)


def test_the_tables_storage_is_what_ec2_describes():
    described = json.loads(gzip.decompress((files("moto") / "ec2/resources/instance_types.json.gz").read_bytes()))
    for name, row in INSTANCES.items():
        stated = described.get(name.removeprefix("ml."), {}).get("InstanceStorageInfo", {})
        assert row.nvme_gb == stated.get("TotalSizeInGB", 0), name
