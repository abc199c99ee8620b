import io
import json
import tarfile

import pytest

from sm_launch import JobError
from sm_launch.bundle import packing, selection
from sm_launch.bundle.archives import hand_over, merge
from sm_launch.entry_points.manifest import MANIFEST
from sm_launch.entry_points.shared.unpacking import unpack
from sm_launch.planning.draft import draft
from sm_launch.prepare import prepare
from sm_launch.spec import make_spec
from tests.support import write

OURS = {"ddp_launcher.py", "smtc_launcher.py"}
DEFAULT = "_sm_launch/sm_launch/entry_points/inference.py"


def shipped(tmp_path, script, **job):
    packing.pack(prepare(make_spec({"script": script, **job})).contents, tmp_path / "bundle.tar.gz")
    with tarfile.open(tmp_path / "bundle.tar.gz") as tar:
        assert all(member.isfile() for member in tar)
        files = {member.name: tar.extractfile(member).read() for member in tar}
    return {name: data for name, data in files.items() if name not in OURS and not name.startswith("_sm_launch/")}


def test_ignore_files_and_what_is_never_shipped(tmp_path):
    repository = tmp_path / "repository"
    root = repository / "src"
    left_out = """.env .env.local .git/config env/pyvenv.cfg env/lib/x.py __pycache__/a.pyc .mypy_cache/x big.bin a.log
        private/key deep/local.txt out/weights out/code/smtc_launcher.py""".split()
    kept = ["train.py", "keep.log", "models/net.py", "local.txt", "deep/code.py", "café 東京.txt"]
    for name in [*left_out, *kept]:
        write(root / name, "")
    write(repository / ".git" / "HEAD", "")
    write(repository / ".gitignore", "*.log\r\n/local.txt\n!\n")
    (root / ".smignore").write_bytes("*.bin\nprivate/\n!keep.log\ntrain.py\n.*ignore".encode("utf-16"))
    write(root / "deep" / ".gitignore", "local.txt")
    (root / ".git" / "config").rename(root / "__pycache__" / "config")
    (root / ".git").rmdir()
    assert sorted(shipped(tmp_path, root / "train.py", output_dir=root / "models")) == sorted(kept)


def test_a_source_folder_that_its_repository_ignores_is_still_shipped(tmp_path):
    write(tmp_path / "repository" / ".git" / "HEAD", "")
    write(tmp_path / "repository" / ".gitignore", "scratch/")
    write(tmp_path / "repository" / "scratch" / "helper.py", "")
    assert set(shipped(tmp_path, write(tmp_path / "repository" / "scratch" / "a.py", ""))) == {"a.py", "helper.py"}


def test_links_are_packed_as_their_targets(tmp_path):
    script = write(tmp_path / "src" / "train.py", "")
    write(tmp_path / "src" / ".git" / "config", "")
    (tmp_path / "src" / "lib").symlink_to(write(tmp_path / "elsewhere" / "a.py", "A").parent)
    (tmp_path / "src" / "b.py").symlink_to(tmp_path / "elsewhere" / "a.py")
    (tmp_path / "src" / "settings").symlink_to(write(tmp_path / ".env", "SECRET=1"))
    assert shipped(tmp_path, script) == {"train.py": b"", "lib/a.py": b"A", "b.py": b"A"}


@pytest.mark.parametrize(("target", "message"), [("nowhere", "link to nothing"), (".", "link to a folder above")])
def test_a_bad_link_is_refused(tmp_path, target, message):
    (tmp_path / "link").symlink_to(target)
    with pytest.raises(JobError, match=message):
        shipped(tmp_path, write(tmp_path / "train.py", ""))


def test_a_users_file_is_never_replaced_by_ours(tmp_path):
    write(tmp_path / "_sm_launch" / "mine.py", "")
    with pytest.raises(JobError, match="a name that sm-launch uses"):
        shipped(tmp_path, write(tmp_path / "train.py", ""))


@pytest.mark.parametrize("name", sorted(OURS))
def test_a_samples_launcher_gives_way_to_ours_and_keeps_its_name(tmp_path, name):
    theirs, _ = write(tmp_path / "src" / name, "import sys"), write(tmp_path / "src" / "run.py", "")
    options = {"training_script": "run.py", "lr": "0.1"}
    prepared = prepare(make_spec({"script": theirs, "hyperparameters": options, "smtc": "smtc" in name}))
    assert (prepared.plan.script, prepared.plan.arguments) == ("run.py", ["--lr", "0.1"])
    assert prepared.contents[name] == theirs and prepared.contents[prepared.plan.entry_point].name == name
    assert json.loads(prepared.contents[MANIFEST])["serving_files"].keys() >= {*OURS, prepared.plan.entry_point}


def test_dependencies_lie_where_the_sdk_puts_them(tmp_path):
    from sagemaker.utils import create_tar_file

    script = write(tmp_path / "src" / "train.py", "import common.options")
    declares = "import argparse\np = argparse.ArgumentParser()\np.add_argument('--fast', action='store_true')"
    write(tmp_path / "common" / "options.py", f"{declares}\np.parse_args()")
    write(tmp_path / "flat" / "a.py", "")
    places = [str(tmp_path / "common"), f"{tmp_path}/flat/", str(write(tmp_path / "requirements.txt", "tqdm"))]
    with tarfile.open(create_tar_file([str(script), *places], str(tmp_path / "sdk.tar.gz"))) as tar:
        theirs = {member.name for member in tar if member.isfile()}
    write(tmp_path / "common" / ".env", "SECRET=1")
    assert set(shipped(tmp_path, script, dependencies=places)) == theirs
    job = {"script": script, "dependencies": places, "hyperparameters": {"fast": True}}
    plan = prepare(make_spec(job)).plan
    assert plan.arguments == ["--fast"] and any("common/.env" in finding.message for finding in plan.findings)
    with pytest.raises(JobError, match="Did you mean common"):
        shipped(tmp_path, script, dependencies=[tmp_path / "comon"])
    write(tmp_path / "src" / "common", "")
    with pytest.raises(JobError, match="have one name in the bundle"):
        shipped(tmp_path, script, dependencies=places)


def test_a_huge_folder_is_refused(tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(selection.MOST_BYTES + 1)
    with pytest.raises(JobError, match="5 GiB"):
        shipped(tmp_path, write(tmp_path / "train.py", ""))


def test_the_trainer_ships_only_the_pins_that_its_image_lacks():
    def pins(instance):
        return prepare(make_spec({"instance": instance})).contents.get("requirements.txt", b"")

    assert b"transformers==5.3.0" in pins("ml.m5.large")
    assert pins("ml.g5.xlarge") == b""


@pytest.mark.parametrize(
    ("files", "handlers", "served"),
    [
        ({"inference.py": "def predict_fn(data, model): ...", "other.py": ""}, "inference.py", {"other.py"}),
        ({"inference.py": "print('a batch tool')"}, DEFAULT, set()),
        ({"inference.py": "from a import *", ".smignore": "inference.py"}, DEFAULT, set()),
        (
            {"inference.py": "print('a batch tool')", "train.py": "from a import model_fn"},
            "_sm_launch/forwarder.py",
            set(),
        ),
        ({"requirements.txt": "-r other.txt", "other.txt": ""}, DEFAULT, {"other.txt"}),
        ({"requirements.txt": "numpy>=1.2", "other.txt": ""}, DEFAULT, set()),
    ],
)
def test_what_an_endpoint_gets(tmp_path, files, handlers, served):
    for name, text in {"train.py": "", **files}.items():
        write(tmp_path / name, text)
    contents = prepare(make_spec({"script": tmp_path / "train.py"})).contents
    serving = json.loads(contents["_sm_launch/manifest.json"])["serving_files"]
    assert set(serving.values()) <= set(contents)
    assert serving["inference.py"] == handlers
    assert {name for name in serving if name.startswith("other")} == served


def test_a_link_within_a_model_survives_the_merge(tmp_path):
    (tmp_path / "host" / "best").parent.mkdir()
    (tmp_path / "host" / "best").symlink_to(write(tmp_path / "host" / "weights", "w"))
    merge([tmp_path / "host"], tmp_path / "model")
    assert (tmp_path / "model" / "best").read_text() == "w"


def test_unpacking_never_writes_outside(tmp_path):
    with tarfile.open(tmp_path / "archive.tar", "w") as tar:
        tar.addfile(tarfile.TarInfo("../outside"), io.BytesIO())
    with pytest.raises(tarfile.TarError, match="outside"):
        unpack(tmp_path / "archive.tar", tmp_path / "folder")
    assert not (tmp_path / "outside").exists()


def test_a_model_never_overwrites_another(tmp_path):
    places = [hand_over(write(tmp_path / "new" / "w", text).parent, tmp_path / "out", "run") for text in "abc"]
    assert places == [tmp_path / "out", tmp_path / "out" / "run", tmp_path / "out" / "run-2"]
    assert [(place / "w").read_text() for place in places] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("setting", "is_closed"),
    [("", False), ("EnableNetworkIsolation: true", True), ("VpcConfig: {Subnets: [a], SecurityGroupIds: [b]}", True)],
)
def test_a_job_is_told_of_a_closed_network_that_only_the_defaults_file_names(tmp_path, monkeypatch, setting, is_closed):
    defaults = write(tmp_path / "config.yaml", f"SchemaVersion: '1.0'\nSageMaker: {{TrainingJob: {{{setting}}}}}")
    monkeypatch.setenv("SAGEMAKER_USER_CONFIG_OVERRIDE", str(defaults))
    job = {"script": write(tmp_path / "src" / "train.py", ""), "instance": "ml.g5.xlarge", "backend": "sagemaker"}
    assert json.loads(draft(make_spec(job)).contents[MANIFEST])["has_closed_network"] == is_closed
