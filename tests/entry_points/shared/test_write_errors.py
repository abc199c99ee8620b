"""A write that fails is reported with its cause, and what it leaves is not taken for a model."""

import contextlib
import errno
import os
import resource
import signal

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from sm_launch import Checkpoints
from sm_launch.entry_points.shared import failure_reasons, model_files, write_errors
from tests.support import make_hosts, write

TENSORS = {"weight": torch.ones(100_000)}


@contextlib.contextmanager
def file_size_limit(most):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def into_open_file(path):
    with open(path, "wb") as file:
        torch.save(TENSORS, file)


@pytest.mark.parametrize(
    "save",
    [
        lambda path: torch.save(TENSORS, path),
        into_open_file,
        lambda path: save_file(TENSORS, path),
        lambda path: np.save(path, np.ones(100_000)),
        lambda path: path.write_bytes(bytes(400_000)),
    ],
    ids=["torch", "torch into an open file", "safetensors", "numpy", "plain"],
)
def test_each_librarys_failure_becomes_the_systems_error(tmp_path, monkeypatch, save):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    checkpoints = Checkpoints(tmp_path)
    with file_size_limit(200_000), pytest.raises(OSError, match="File too large"), checkpoints.saving(1) as folder:
        save(folder / "state.npy")
    assert Checkpoints(tmp_path).latest() is None


def test_an_error_of_another_kind_is_left_alone(tmp_path):
    with pytest.raises(RuntimeError) as raised:
        torch.save(TENSORS, tmp_path / "absent" / "state.pt")
    assert write_errors.cause(raised.value, [tmp_path]) is None
    assert write_errors.cause(ValueError("a bad row"), [tmp_path]) is None


@pytest.mark.parametrize(
    ("number", "advice"),
    [(errno.ENOSPC, "volume_size"), (errno.EDQUOT, "larger quota"), (errno.EACCES, "permission"), (30, "read-only")],
)
def test_each_cause_has_its_own_fix(number, advice):
    assert advice in failure_reasons.raised("rank 0", f"OSError: {OSError(number, os.strerror(number))}", "").text


SAVING = """
import os, resource, sys, torch
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
try:
    torch.save(torch.ones(100_000), os.environ["SM_MODEL_DIR"] + "/model.pt")
except RuntimeError:
    if "swallow" not in sys.argv:
        raise
"""


def test_a_scripts_failed_save_fails_the_job_with_the_cause_even_if_it_exits_0(tmp_path, nothing_left):
    code = write(tmp_path / "src" / "train.py", SAVING).parent
    raising, swallowing = (make_hosts(tmp_path / word, 1)[0].start(word, cwd=code) for word in ("raise", "swallow"))
    assert (raising.wait(), swallowing.wait()) == (1, 1)
    assert all(text in raising.reason for text in ("File too large", "model.pt", "train.py, line 5", "ulimit -f"))
    assert "unexpected pos" not in raising.reason
    assert "model.pt is cut short at 200,000 bytes" in swallowing.reason


@pytest.mark.parametrize(
    "failure",
    [
        failure_reasons.ended("rank 0", -signal.SIGABRT, 9, ["memory allocation of 805306368 bytes failed"]),
        failure_reasons.ended("rank 0", -signal.SIGABRT, 9, ["terminate called after throwing 'std::bad_alloc'"]),
        failure_reasons.raised("rank 0", "MemoryError", "train.py, line 3"),
        failure_reasons.raised("rank 0", "torch.OutOfMemoryError: DefaultCPUAllocator: can't allocate memory", ""),
    ],
)
def test_the_hosts_memory_is_not_blamed_on_a_gpu(failure):
    assert "The host is out of memory" in failure.text
    assert not any(word in failure.text for word in ("CUDA", "GPU"))


@pytest.mark.parametrize("save", [torch.save, save_file])
def test_weights_that_are_cut_anywhere_are_no_model(tmp_path, save):
    save(TENSORS, path := tmp_path / "model.safetensors")
    whole = path.read_bytes()
    assert model_files.fault(model_files.in_folder(tmp_path), is_finished=False) is None
    for size in (0, 20, 1000, 200_000, len(whole) - 30):
        path.write_bytes(whole[:size])
        assert "cut short" in model_files.fault(model_files.in_folder(tmp_path), is_finished=False)
