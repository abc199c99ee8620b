import json
import shutil
import subprocess
import sys
from importlib import metadata

import pytest

from sm_launch.entry_points.shared import saved_releases
from tests.support import ENTRY_POINTS, write

HERE = metadata.version("transformers")


def saved_by(model, version):
    write(model / "config.json", json.dumps({"transformers_version": version}))


def test_the_pins_join_the_users_requirements_once(tmp_path):
    saved_by(tmp_path, HERE)
    file = write(tmp_path / "code" / "requirements.txt", "\ufeffeinops")
    saved_releases.pin(tmp_path)
    saved_releases.pin(tmp_path)
    pins = [f"transformers=={HERE}", f"tokenizers=={metadata.version('tokenizers')}"]
    assert [line.split()[0] for line in file.read_text().splitlines()] == [*pins, "einops"]
    assert saved_releases.read_requirements(tmp_path) == (pins, True)


@pytest.mark.parametrize("version", [None, "4.40.0"], ids=["another library's config", "a copied config"])
def test_what_this_release_did_not_save_gets_no_pins(tmp_path, version):
    saved_by(tmp_path, version)
    saved_releases.pin(tmp_path)
    assert saved_releases.read_requirements(tmp_path) == ([], False)


def test_releases_that_an_endpoint_could_not_install_are_not_pinned():
    assert [v for v in ("4.21.1", "4.56.2", "5.4.0.dev0") if saved_releases.can_be_installed(v)] == ["4.56.2"]


def test_an_endpoint_without_an_index_finds_the_releases_in_its_archive(tmp_path):
    saved_by(tmp_path, HERE)
    saved_releases.pin(tmp_path, may_lack_index=True)
    assert not (tmp_path / "code" / "requirements.txt").exists()
    shutil.copy(ENTRY_POINTS / "host" / "endpoint_sitecustomize.py", tmp_path / "code" / "sitecustomize.py")
    probe = "import importlib.metadata as m, tokenizers as t; print(t.__file__, m.distribution('transformers')._path)"
    found = subprocess.check_output(
        [sys.executable, "-c", probe], env={"PYTHONPATH": str(tmp_path / "code")}, text=True
    )
    assert [place.startswith(str(tmp_path)) for place in found.split()] == [True, True]
