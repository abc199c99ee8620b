import os
import shutil
import signal
import zlib

import pytest

from sm_launch import Checkpoints
from sm_launch.entry_points.checkpoints import seals
from tests.support import make_hosts, write


@pytest.fixture(autouse=True)
def own_sigterm_handler():
    before = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, before)


def save(checkpoints, *steps):
    for step in steps:
        with checkpoints.saving(step) as folder:
            (folder / "weights").write_text(f"weights at {step}")
            (folder / "trainer_state.json").write_text("{}")


@pytest.mark.parametrize(
    ("damage", "warning"),
    [
        (lambda folder: (folder / "trainer_state.json").unlink(), "it lacks trainer_state.json"),
        (lambda folder: os.truncate(folder / "weights", 3), "weights has 3 bytes, not 13"),
        (lambda folder: (folder / "weights").write_text("weights at 99"), "weights is damaged"),
        (lambda folder: os.truncate(folder / "sm-launch-seal.json", 20), "its save was never completed"),
    ],
)
def test_a_damaged_checkpoint_is_passed_over_with_a_warning(tmp_path, capsys, damage, warning):
    save(Checkpoints(tmp_path), 10, 20)
    assert Checkpoints(tmp_path).latest() == tmp_path / "checkpoint-20"
    damage(tmp_path / "checkpoint-20")
    assert Checkpoints(tmp_path).latest() == tmp_path / "checkpoint-10"
    assert f"warning: checkpoint-20 cannot be used: {warning}" in capsys.readouterr().out


def test_a_file_that_is_checksummed_in_pieces_has_the_plain_crc(tmp_path, monkeypatch):
    monkeypatch.setattr(seals, "_PIECE_BITS", 10)
    contents = {str(size): os.urandom(size) for size in (0, 1, 1023, 1024, 1025, 4096, 50_001)}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    assert seals.list_files(tmp_path) == {name: [[len(each), zlib.crc32(each)]] for name, each in contents.items()}


def test_a_save_that_fails_does_not_count_and_prunes_nothing(tmp_path):
    checkpoints = Checkpoints(tmp_path, keep=1)
    save(checkpoints, 1, 2)
    with pytest.raises(OSError, match="full"), checkpoints.saving(3) as folder:
        (folder / "weights").write_text("half")
        raise OSError("full")
    assert Checkpoints(tmp_path).latest() == tmp_path / "checkpoint-2"
    assert (tmp_path / "checkpoint-1").exists()


def test_pruning_counts_only_good_checkpoints_and_spares_other_peoples(tmp_path):
    write(tmp_path / "checkpoint-1" / "theirs", "x")
    save(Checkpoints(tmp_path, keep=None), 5, 10, 20, 30)
    for step in (20, 30):
        (tmp_path / f"checkpoint-{step}" / "weights").unlink()
    checkpoints = Checkpoints(tmp_path)
    assert checkpoints.latest().name == "checkpoint-10"
    save(checkpoints, 25)
    assert sorted(int(name[11:]) for name in os.listdir(tmp_path)) == [1, 10, 20, 25, 30]
    save(checkpoints, 30)
    assert sorted(int(name[11:]) for name in os.listdir(tmp_path)) == [1, 25, 30]


def test_saving_a_step_again_never_puts_it_at_risk(tmp_path):
    save(Checkpoints(tmp_path), 10)
    checkpoints = Checkpoints(tmp_path)
    checkpoints.latest()
    with pytest.raises(KeyError), checkpoints.saving(10):
        raise KeyError
    assert Checkpoints(tmp_path).latest() == tmp_path / "checkpoint-10"


def test_the_timer_and_sigterm_make_a_save_due(tmp_path):
    assert Checkpoints(tmp_path, every_seconds=0).due()
    checkpoints = Checkpoints(tmp_path, every_seconds=3600)
    assert not checkpoints.due()
    signal.raise_signal(signal.SIGTERM)
    assert checkpoints.due()
    with pytest.raises(SystemExit) as stop:
        save(checkpoints, 7)
    assert stop.value.code == 143
    assert Checkpoints(tmp_path).latest() == tmp_path / "checkpoint-7"


SCRIPT = """
import sys, torch.distributed as dist
from sm_launch import Checkpoints
dist.init_process_group("gloo")
checkpoints = Checkpoints()
print("starts from", getattr(checkpoints.latest(), "name", None))
for step in map(int, sys.argv[1:]):
    with checkpoints.saving(step) as folder:
        (folder / f"shard-{dist.get_rank()}").write_text("shard")
dist.destroy_process_group()
"""


def test_hosts_agree_on_a_step_or_say_who_lacks_what(tmp_path, nothing_left):
    hosts, code = make_hosts(tmp_path), write(tmp_path / "src" / "train.py", SCRIPT).parent
    first, second = (host.root / "checkpoints" for host in hosts)

    def run(*steps):
        return [host.wait() for host in [host.start(*steps, cwd=code) for host in hosts]]

    assert run("10", "20") == [0, 0], hosts[0].log
    assert not (first / "checkpoint-20" / "shard-1").exists()
    shutil.copytree(first, second, dirs_exist_ok=True)
    shutil.copytree(second, first, dirs_exist_ok=True)
    (second / "checkpoint-20" / "shard-0").unlink()
    assert run() == [0, 0], hosts[0].log
    assert all("starts from checkpoint-10" in host.log for host in hosts)
    assert "checkpoint-20 cannot be used: on 127.0.0.2 it lacks shard-0" in hosts[0].log

    shutil.rmtree(second)
    assert run() == [1, 1]
    assert "checkpoint-20 is whole on some hosts, but on 127.0.0.2 it is not there" in hosts[1].reason
