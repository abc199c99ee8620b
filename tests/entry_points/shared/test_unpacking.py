"""Unpacking gives the same files with tarfile's data filter as on a Python that lacks it."""

import io
import tarfile

import pytest

from sm_launch.entry_points.shared.unpacking import unpack


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("has_filter", [True, False])
def test_a_file_keeps_its_content_but_not_its_date_or_special_bits(tmp_path, monkeypatch, has_filter):
    if not has_filter:
        monkeypatch.delattr(tarfile, "data_filter", raising=False)
    member = tarfile.TarInfo("./bin/run")
    member.size, member.mode = 1, 0o4777
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.addfile(member, io.BytesIO(b"x"))
    unpack(tmp_path / "a.tar", tmp_path / "folder")
    file = tmp_path / "folder" / "bin" / "run"
    assert (file.read_text(), file.stat().st_mode & 0o7777) == ("x", 0o755)
    assert file.stat().st_mtime > 0
