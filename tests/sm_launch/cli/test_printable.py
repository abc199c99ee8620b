"""Control characters in users' values and in logs never reach the terminal as they are."""

import io
import json
import re
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sm_launch.console import Console, readable_log
from sm_launch.entry_points.shared.wording import printable
from sm_launch.runs import records
from tests.cloud import command, submitted
from tests.support import write

# It colours, retitles, clears (in two ways), overwrites and reverses.
HOSTILE = "a\x1b[31m\x1b]0;title\x07\x1b[2J\x9b2J\r\x08\u202ez"
SPELLED = r"a\x1b[31m\x1b]0;title\x07\x1b[2J\u009b2J\r\x08\u202ez"
PIECES = st.lists(st.sampled_from([*"\x1b\x1b[];\\\x07\x08\r\n\x9bmJcP018", "\x1b[", "\x1b[A"]) | st.text(max_size=2))


def controls(text):
    return {each for each in text.replace("\r\n", "\n") if unicodedata.category(each) == "Cc"} - {"\n", "\t"}


@given(PIECES.map("".join))
def test_no_control_is_left_and_json_keeps_its_meaning(text):
    assert not controls(printable(text))
    assert json.loads(printable(json.dumps(text, ensure_ascii=False))) == text
    assert not controls(readable_log(text, colours=False))
    assert not controls(re.sub(r"\x1b\[[0-9;]*m", "", readable_log(text, colours=True)))


def test_ordinary_text_of_any_script_is_left_alone():
    text = "Gebühr\t東京 می\u200cخواهم 👩\u200d💻 C:\\x1b\r\n"
    assert printable(text) == text


@pytest.mark.parametrize(
    ("line", "on_a_terminal", "in_a_pipe"),
    [
        ("\x1b[1;32mok\x1b[0m", "\x1b[1;32mok\x1b[0m\x1b[0m", "ok"),
        ("\x1b[38;5;8mgrey for ever", "\x1b[38;5;8mgrey for ever\x1b[0m", "grey for ever"),
        ("\x1b[8mhidden", "hidden", "hidden"),
        ("\x1b[?25l\x1b[2K 50%|██  |\x1b[A\r100%|████|\r", " 50%|██  |\n100%|████|", " 50%|██  |\n100%|████|"),
        ("\x1b]0;title\x07\x1b[2J\x1b[H\x1b]8;;file:x\x1b\\x.py\x1b]8;;\x1b\\", "x.py", "x.py"),
        ("\x1bc\x1b]0;unended", r"\x1bc\x1b]0;unended", r"\x1bc\x1b]0;unended"),
    ],
)
def test_a_log_keeps_its_colours_and_the_pictures_of_its_bars(monkeypatch, line, on_a_terminal, in_a_pipe):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    for stream, expected in ((terminal, on_a_terminal), (io.StringIO(), in_a_pipe)):
        Console(stream).log(line + "\n")
        assert stream.getvalue() == expected + "\n"


def test_refusals_and_plans_spell_control_characters_out(capsys, tmp_path):
    script = write(tmp_path / "train.py", "")
    for words in (["status", HOSTILE], ["train", f"--{HOSTILE}"], ["train", script, "--data", f"train={HOSTILE}"]):
        status, out, errors = command(capsys, *words)
        assert (status, controls(out + errors)) == (2, set())
        assert r"\x1b]0;title" in errors
    status, out, errors = command(capsys, "train", script, "--hp", f"note={HOSTILE}", "--dry-run")
    assert (status, controls(out + errors)) == (0, set())
    assert SPELLED in out


def test_a_reason_and_a_log_are_safe_in_every_command_and_whole_in_json(aws, capsys):
    record = submitted("job")
    record.plan, record.request = record.plan.model_copy(update={"backend": "local"}), None
    record.update(status="Failed", backend="local", failure_reason=HOSTILE, metrics={HOSTILE: 1})
    records.load("job").log.write_bytes(f"label {HOSTILE}\n".encode() + b"\x9b2J\n")
    for words in (["status"], ["logs", "-f"], ["report"], ["report", "--format", "csv"]):
        status, out, errors = command(capsys, *words, "job")
        assert (status, controls(out + errors)) == (0, set())
        assert r"x1b]0;title" in (out + errors).replace("\\", "")
    assert command(capsys, "logs", "job")[1] == "label a\\u009b2J\n\\u202ez\n\\x9b2J\n"
    assert json.loads(command(capsys, "status", "job", "--json")[1])["failure_reason"] == HOSTILE
