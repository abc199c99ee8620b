import io
import os
import shutil
import tarfile

import pytest

from sm_launch.bundle import packing
from sm_launch.entry_points.shared import unpacking
from sm_launch.errors import JobError
from sm_launch.serving import archive_check
from tests.sm_launch.serving.serving_runs import MODEL_FN, OURS, archive_with, finished, pack

FILE, LINK, HARD = tarfile.REGTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE
HUB = {"config.json": "{}", "model.safetensors": "w"}
FORWARDER = packing._FORWARDER.format(path="train.py")


def check(files, **settings):
    record = finished(files, **settings)
    return archive_check.check(record.archive, record.plan)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "is empty"),
        ({"code/inference.py": OURS}, "empty but for code/"),
        ({f"model/{name}": text for name, text in archive_with().items()}, "one folder too deep.* in model/"),
        ({"code/inference.py": OURS, **{f"final/{name}": "w" for name in HUB}}, "one folder too deep.* in final/"),
        (HUB, "code/inference.py is missing"),
        (archive_with("def load(): pass"), "does not define model_fn"),
        (archive_with("def input_fn(a, b): pass"), "no handler for its model"),
        (archive_with(OURS), "no handler for its model"),
        ({"code/inference.py": OURS, "config.json": "{}"}, "no weights"),
        (archive_with("\ndef model_fn(:"), "syntax error on line 2"),
        (archive_with(MODEL_FN + "def transform_fn(): pass\ndef input_fn(): pass"), "both transform_fn and input_fn"),
        (archive_with(FORWARDER), "code/train.py is missing"),
        (archive_with(FORWARDER, **{"code/train.py": ""}), "code/train.py does not define model_fn"),
        (archive_with(**{"../outside": ""}), "points outside"),
    ],
)
def test_an_archive_that_cannot_serve_is_refused(files, cause):
    with pytest.raises(JobError, match=cause):
        check(files, handlers="train.py")


@pytest.mark.parametrize(
    ("files", "framework"),
    [
        (archive_with("raise SystemExit\n" + MODEL_FN), "pytorch"),
        ({f"./{name}": text for name, text in archive_with().items()}, "pytorch"),
        (archive_with("from helpers import *"), "pytorch"),
        (archive_with("if True:\n  from helpers import load as model_fn"), "pytorch"),
        (archive_with("def input_fn(a, b): pass", **{"model.pt": ""}), "pytorch"),
        (archive_with(FORWARDER, **{"code/train.py": MODEL_FN}), "pytorch"),
        (archive_with(OURS, **HUB, **{"best/config.json": "{}"}), "huggingface"),
    ],
)
def test_one_that_can_passes_without_being_run(files, framework):
    found = check(files, handlers="train.py")
    assert (found.program, found.framework, found.extra_path) == ("ddp_launcher.py", framework, None)


def test_damage_is_named():
    record = finished(archive_with())
    whole = record.archive.read_bytes()
    wrong_sum = whole[:-8] + bytes(4) + whole[-4:]
    for content, cause in [(b"", "empty"), (b"text", "not a gzip"), (whole[:-99], "tar|short"), (wrong_sum, "damaged")]:
        record.archive.write_bytes(content)
        with pytest.raises(JobError, match=cause):
            archive_check.check(record.archive, record.plan)


def made_of(path, *entries):
    with tarfile.open(path, "w") as tar:
        for name, kind, target in entries:
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.size, member.mode = kind, target, int(kind == FILE), 0o4777
            tar.addfile(member, io.BytesIO(b"x"))
    return path


@pytest.mark.parametrize(
    "entries",
    [
        [("../kept", FILE, "")],
        [("a/../../kept", FILE, "")],
        [("{top}/kept", FILE, "")],
        [("a", LINK, ".."), ("a/kept", FILE, "")],
        [("a", LINK, "{top}/kept"), ("a", FILE, "")],
        [("a", HARD, "../kept"), ("a", FILE, "")],
        [("a", HARD, "{top}/kept")],
        [("a", HARD, "absent")],
        [("b", LINK, "a/.."), ("a", LINK, ".")],
        [("b", LINK, "a/.."), ("a", LINK, "."), ("b/kept", LINK, "x")],
        [("a", FILE, ""), ("a/b", FILE, "")],
        [(".", LINK, "a")],
        [("a", tarfile.CHRTYPE, "")],
        [("a", tarfile.FIFOTYPE, "")],
    ],
)
def test_unpacking_touches_nothing_outside_and_leaves_no_way_out(tmp_path, entries):
    (tmp_path / "kept").write_text("kept")
    entries = [(name.format(top=tmp_path), kind, target.format(top=tmp_path)) for name, kind, target in entries]
    with pytest.raises(unpacking.Unsafe):
        unpacking.unpack(made_of(tmp_path / "a.tar", *entries), tmp_path / "folder")
    assert set(os.listdir(tmp_path)) <= {"kept", "a.tar", "folder"}
    assert ((tmp_path / "kept").read_text(), (tmp_path / "kept").stat().st_nlink) == ("kept", 1)
    assert not any(path.is_symlink() for path in (tmp_path / "folder").rglob("*"))


def test_links_that_the_folder_already_has_are_not_written_through(tmp_path):
    folder = tmp_path / "folder"
    folder.mkdir()
    (tmp_path / "kept").write_text("kept")
    (folder / "file").symlink_to(tmp_path / "kept")
    (folder / "up").symlink_to(tmp_path)
    with pytest.raises(unpacking.Unsafe, match="up/kept"):
        unpacking.unpack(made_of(tmp_path / "a.tar", ("file", FILE, ""), ("up/kept", FILE, "")), folder)
    assert ((tmp_path / "kept").read_text(), (folder / "file").read_text()) == ("kept", "x")


def test_links_within_an_archive_are_kept(tmp_path):
    entries = ("best", LINK, "step"), ("./step/w", FILE, ""), ("step/up", LINK, "../same"), ("same", HARD, "./step/w")
    unpacking.unpack(made_of(tmp_path / "a.tar", *entries), tmp_path / "folder")
    assert [(tmp_path / "folder" / name).read_text() for name in ("best/w", "best/up", "same")] == ["x"] * 3
    assert (tmp_path / "folder" / "same").stat().st_mode & 0o7777 == 0o755


def test_limits_of_entries_depth_and_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(unpacking, "MOST_ENTRIES", 2)
    for files, cause in [("abc", "more than 2 entries"), (["a/" * 100 + "b"], "nested")]:
        with pytest.raises(unpacking.TooLarge, match=cause):
            unpacking.unpack(pack(tmp_path / "a.tar", dict.fromkeys(files, "")), tmp_path / "folder")
    with pytest.raises(unpacking.TooLarge, match="headers"):
        unpacking.unpack(pack(tmp_path / "a.tar", {"a": "", "b" * 70_000: ""}), tmp_path / "folder")
    member = tarfile.TarInfo("huge")
    member.size = shutil.disk_usage(tmp_path).total
    (tmp_path / "a.tar").write_bytes(member.tobuf(tarfile.GNU_FORMAT))
    with pytest.raises(unpacking.TooLarge, match="the disk has"):
        unpacking.unpack(tmp_path / "a.tar", tmp_path / "folder")
    assert not (tmp_path / "folder" / "huge").exists()
