"""Tokenising: what is counted, what is cached, and what stays out of memory."""

import os
import shutil
import signal
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from sm_launch.entry_points.hf import preparation as preparing
from sm_launch.entry_points.hf.dataset import cache
from sm_launch.entry_points.hf.model import pretrained
from sm_launch.entry_points.hf.options.parsing import Options
from sm_launch.entry_points.hf.usage_error import UsageError
from sm_launch.entry_points.shared.tasks import TASKS
from tests.entry_points.hf.running import write_records

KILLED_WRITER = """
import os, sys, pathlib
from sm_launch.entry_points.hf.dataset import cache
cache.entry(pathlib.Path(sys.argv[1]), "key", lambda folder: ((folder / "half").touch(), os.kill(os.getpid(), 9)))
"""


@pytest.fixture
def prepare(materials, tmp_path):
    def run(file, task="causal-lm", length=32, change=lambda tokenizer: None, seed=0, **options):
        job, said = SimpleNamespace(train=file, validation=None, cache_dir=tmp_path / "cache"), []
        source = pretrained.open_source(str(materials.model(task)), TASKS[task])
        change(source.tokenizer)
        report = SimpleNamespace(say=lambda *lines: said.extend(lines))
        return preparing.prepare(job, TASKS[task], source, Options(**options), length, seed, report), "\n".join(said)

    return run


def texts(examples):
    return [tuple(examples.example(index, 0)[0].tolist()) for index in range(len(examples.lengths))]


def test_the_held_out_share_is_seeded_and_never_trained_on(prepare, tmp_path):
    file = write_records(tmp_path / "a.jsonl", [{"text": f"cat {number}"} for number in range(100)])
    first, again, other = (prepare(file, seed=seed)[0] for seed in (1, 1, 2))
    assert (len(texts(first.validation)), len({*texts(first.train), *texts(first.validation)})) == (5, 100)
    assert len(texts(first.train)) == 95
    assert texts(first.validation) == texts(again.validation) != texts(other.validation)


def test_cut_and_dropped_examples_are_counted_also_from_the_cache(prepare, tmp_path):
    pairs = [("the", " cat"), ("the", " cat" * 9), ("the" + " cat" * 9, " dog"), ("", " dog"), ("a", " dog")]
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    for copy, cached in (("first", ""), ("second", " (tokenised before)")):
        file = write_records(tmp_path / copy / "a.jsonl", rows)
        said = prepare(file, "sft", length=8)[1]
        assert f"Read 3 examples from the train channel{cached}; 1 cut to 8 tokens." in said
        assert f"Dropped 1 example with nothing to learn within 8 tokens, the first at {file}, line 3." in said
        assert "Dropped 1 row with empty text" in said


def test_data_with_no_answer_within_the_length_is_refused(prepare, tmp_path):
    file = write_records(tmp_path / "a.jsonl", [{"prompt": "the" + " cat" * 9, "completion": " dog"}] * 2)
    with pytest.raises(UsageError, match=r"a.jsonl, line 1. Raise --max_seq_length"):
        prepare(file, "sft", length=8)


def test_the_cache_misses_whenever_the_tokens_could_differ(prepare, tmp_path):
    file = write_records(tmp_path / "a.jsonl", [{"text": "the cat", "other": "a dog"}] * 3)

    def hits(**changes):
        return "tokenised before" in prepare(file, **changes)[1]

    assert [hits(), hits(), hits(seed=1)] == [False, True, True]
    assert not hits(length=16)
    assert not hits(text_column="other")
    assert not hits(change=lambda tokenizer: tokenizer.add_tokens("the cat"))
    assert not hits(change=lambda tokenizer: setattr(tokenizer, "chat_template", "{{ messages }}"))
    before = file.stat()
    file.write_text(file.read_text().replace("cat", "dog"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not hits()


def test_one_of_a_hosts_workers_writes_while_the_others_wait(tmp_path):
    def write(folder):
        time.sleep(0.1)
        (folder / "tokens").write_text("whole")

    def worker(_):
        folder, wrote = cache.entry(tmp_path, "key", write)
        return wrote, (folder / "tokens").read_text()

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(worker, range(4))) == [(False, "whole")] * 3 + [(True, "whole")]


def test_what_a_killed_writer_left_is_written_again(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path]).returncode == -signal.SIGKILL
    assert (tmp_path / "key/half").exists()
    folder, wrote = cache.entry(tmp_path, "key", lambda folder: (folder / "whole").touch())
    assert (wrote, (folder / "half").exists(), (folder / "whole").exists()) == (True, False, True)


def test_only_entries_unused_for_a_week_are_pruned(tmp_path):
    unused, used = (cache.entry(tmp_path, letter * 32, lambda _: None)[0] for letter in "ab")
    for lock in tmp_path.glob("*.lock"):
        os.utime(lock, (0, time.time() - 8 * 24 * 3600))
    cache.entry(tmp_path, used.name, shutil.rmtree)
    cache.entry(tmp_path, "c" * 32, lambda _: None)
    assert (unused.exists(), used.exists()) == (False, True)


def test_a_corpus_is_never_all_in_memory(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(preparing, "_CHUNK_CHARACTERS", 10_000)
    monkeypatch.setattr(cache, "fingerprint", lambda _, files: files[-1].stem)  # its one block would hide the rest

    def peak(lines):
        file = tmp_path / f"{lines}.txt"
        file.write_text(("z" * 500 + "\n") * lines)
        try:
            examples = prepare(file, length=512, change=lambda _: tracemalloc.start())[0].train
            assert sum(len(examples.example(index, 0)[0]) for index in range(len(examples.lengths))) == 475 * lines
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small = peak(600)
    assert peak(1800) - small < 1200 * 500  # under a byte for each further token, which takes four
