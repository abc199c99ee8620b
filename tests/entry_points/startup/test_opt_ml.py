"""A job that spells out /opt/ml. No script here makes a folder there, so a fault cannot litter the machine."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from sm_launch.entry_points.startup import opt_ml
from tests.support import run_json, write

TRANSLATED = ["--env", "SM_LAUNCH_NAMESPACE=0"]
SPELLS_IT_OUT = """
import json, os, shutil, subprocess, sys
import helper
assert os.path.samefile("/opt/ml/model", os.environ["SM_MODEL_DIR"])
assert os.path.samefile("/opt/ml/code", ".")
assert os.path.samefile("/opt/ml/checkpoints", os.environ["SM_LAUNCH_CHECKPOINT_DIR"])
host = json.load(open("/opt/ml/input/config/resourceconfig.json"))["current_host"]
places = [sys.argv[2], json.loads(sys.argv[4])["rows"], os.environ["ROWS"], os.environ["SM_HP_FILE"], helper.ROWS]
seen = {
    "rows": [open(place).read() for place in places] + [subprocess.check_output(["sh", "show.sh"], text=True)],
    "others": ["s3://bucket/opt/ml/model", "/opt/mlflow"],
    "opt": {name: os.stat(f"/opt/{name}").st_ino for name in os.listdir("/opt/.") if name != "m" "l"},
    "is_translated": not sys.argv[2].startswith("/op" "t/"),
}
json.dump(seen, open(f"/opt/ml/model/{host}.json", "w"))
shutil.copytree(".", "/opt/ml/model/code", ignore=lambda _, names: set(names) - {"helper.py"})
open(f"/opt/ml/checkpoints/{host}", "w").close()
"""


def allows_namespaces():
    """Asked of util-linux, so that a fault of ours cannot pass for the system's refusal."""
    tries = [f"unshare {flags} mount -t tmpfs none /opt" for flags in ("-m", "-rm")]
    return subprocess.run(" || ".join(tries), shell=True, capture_output=True).returncode == 0


def assert_each_host_has_its_own(tmp_path, *flags):
    """Trains on two hosts."""
    rows = "/opt/ml/input/data/train/rows.txt"
    helper = write(tmp_path / "src" / "helper.py", f"ROWS = '{rows}'")
    write(tmp_path / "src" / "show.sh", f"cat ${{UNSET:-{rows}}}")
    job = ["--data", write(tmp_path / "data" / "rows.txt", "a row").parent, "--env", f"ROWS={rows}", "--nodes", 2]
    job += ["--hp", f"file={rows}", "--hp", f"settings={json.dumps({'rows': rows})}"]
    run = run_json("train", write(tmp_path / "src" / "train.py", SPELLS_IT_OUT), *job, *flags)
    models = sorted(Path(run["model_dir"]).glob("*.json"))
    assert [path.stem for path in models] == sorted(os.listdir(run["checkpoint_dir"])) and len(models) == 2
    for path in models:
        assert path.stat().st_uid == os.geteuid()
        assert json.loads(path.read_text()) == {
            "rows": ["a row"] * 6,
            "others": ["s3://bucket/opt/ml/model", "/opt/mlflow"],
            "opt": {each.name: each.stat().st_ino for each in Path("/opt").iterdir() if each.name != "ml"},
            "is_translated": TRANSLATED[1] in flags or not allows_namespaces(),
        }
    assert Path(run["model_dir"], "code", "helper.py").read_text() == helper.read_text()
    assert helper.read_text() == f"ROWS = '{rows}'"


@pytest.mark.parametrize("flags", [[], TRANSLATED], ids=["as the system allows", "translated"])
def test_options_variables_and_code_reach_the_hosts_folder(tmp_path, home, monkeypatch, flags):
    monkeypatch.setenv("SM_LAUNCH_HOME", str(home / 'it\'s "a" home'))
    assert_each_host_has_its_own(tmp_path, *flags)


def test_rehearse_sees_that_a_script_resumes_from_there(tmp_path):
    source = """
    import os
    assert os.path.samefile("/opt/ml/checkpoints", os.environ["SM_LAUNCH_CHECKPOINT_DIR"])
    if os.path.exists("/opt/ml/checkpoints/state"):
        open("/opt/ml/checkpoints/state").read()
    open("/opt/ml/checkpoints/state", "w").write("1")
    """
    stages = run_json("rehearse", write(tmp_path / "train.py", source), "--nodes", 1, status=1)["stages"]
    passed = {stage["name"]: stage["passed"] for stage in stages}
    assert (passed["resume"], passed["save"]) == (True, False)


def test_a_write_that_escapes_translation_is_stopped_at_its_line(tmp_path):
    script = write(tmp_path / "train.py", "print()\nopen('/op' + 't/ml/absent/weights', 'w')")
    reason = run_json("train", script, *TRANSLATED, status=1)["failure_reason"]
    assert "where a rehearsal never writes" in reason and "train.py, line 2" in reason


@pytest.mark.parametrize("is_writable", [True, False])
def test_lines_that_cannot_be_translated_are_named(tmp_path, monkeypatch, capfd, is_writable):
    lines = ["os.path.join('/opt', 'ml')", "'/opt/ml/model'", "family in ('opt', 'gpt2')", "# '/opt'", "BASE = '/opt/'"]
    write(tmp_path / "train.py", "\n".join(lines))
    write(tmp_path / "tools" / "run.sh", "cd /opt && ls ml/model")
    write(tmp_path / "unrelated.py", "os.listdir('/opt')")
    monkeypatch.setattr(os, "access", lambda path, mode: is_writable)
    places = "tools/run.sh, line 1; train.py, line 1; train.py, line 5. "
    if is_writable:
        with pytest.raises(SystemExit, match=f"{places}.*not started"):
            opt_ml._name_untranslated(tmp_path, is_rehearsal=True)
    else:
        opt_ml._name_untranslated(tmp_path, is_rehearsal=True)
        assert places in capfd.readouterr().out


def test_a_user_who_is_not_root_gets_a_namespace_and_stays_that_user(tmp_path):
    if subprocess.run("unshare -rm mount -t tmpfs none /opt", shell=True, capture_output=True).returncode:
        pytest.skip("this system allows no user namespace")
    source = """
    import os, pathlib, subprocess, sys
    from sm_launch.entry_points.startup import opt_ml
    root = pathlib.Path(sys.argv[1])
    opt_ml._enter_namespace(root)
    assert os.path.samefile("/opt/ml", root)
    subprocess.run("id -u >/opt/ml/user", shell=True, check=True)
    """
    # As user 1000 of a namespace, even root has no right to mount.
    as_user = ["unshare", "--map-user=1000", "--map-group=1000", sys.executable]
    subprocess.run([*as_user, write(tmp_path / "enter.py", source), tmp_path], check=True)
    assert (tmp_path / "user").read_text() == "1000\n"
