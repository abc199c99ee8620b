"""What sm-launch prints. Users' text is printed as text, never read as markup or as a terminal's codes."""

import contextlib
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TextIO, TypeVar

from rich.console import Console as RichConsole
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from sm_launch.entry_points.shared.wording import CONTROL, printable

# The built-in trainer's progress line.
_STEPS = re.compile(r"\[[#-]{20}\] (\d+)/(\d+) steps(.*)")
_CODE = re.compile(
    r"(?P<style>\x1b\[[0-9;:]*m)"
    # Codes that move the cursor, erase, set a title or make a link. Progress bars are full of them.
    r"|(?P<command>\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x08+)"
    r"|(?P<redraw>\r+\n?)"
    rf"|{CONTROL}"
)
# Bold, faint, italic, underlined, reversed and the colours. Not hidden text, blinking or other fonts.
_READABLE_STYLE = re.compile(r"\x1b\[(?:(?:[34]8;5;\d+|[34]8;2;\d+;\d+;\d+|0?[0-47]?|2[2-7]|(?:[349]|10)[0-79])[;m])+")
_PLAIN = "\x1b[0m"
# Work that is over sooner than this is not worth a word.
PATIENCE_SECONDS = 3.0
_T = TypeVar("_T")


def readable_log(lines: str, colours: bool) -> str:
    """A program's output with nothing that could rewrite the terminal. A colour ends with its line."""

    def replace(code: re.Match[str]) -> str:
        if code["style"] and colours and _READABLE_STYLE.fullmatch(code[0]):
            return code[0]
        if code["style"] or code["command"]:
            return ""
        return "\n" if code["redraw"] else printable(code[0])

    shown = _CODE.sub(replace, lines).split("\n")
    return "\n".join(line + _PLAIN if "\x1b" in line else line for line in shown)


class Console:
    def __init__(self, stream: TextIO | None = None) -> None:
        self._stream = stream or sys.stderr
        self._rich = RichConsole(file=self._stream)
        self._live = self._rich.is_terminal and not self._rich.is_dumb_terminal
        self._steps: Progress | None = None
        self._lock = threading.Lock()

    def say(self, text: str = "") -> None:
        """Print a message. Control characters in it are spelled out."""
        self._write(printable(text) + "\n")

    def log(self, lines: str) -> None:
        """Print whole lines of a log. On a terminal they keep their colours, and the trainer's become one live bar."""
        self._write(readable_log(lines, colours=self._live))

    def relay(self, lines: bytes) -> None:
        self.log(lines.decode(errors="replace"))

    def warn(self, error: Exception) -> None:
        self.say(f"warning: {str(error).removeprefix('error: ')}")

    def _write(self, lines: str) -> None:
        # A closed pipe, as after `| head`, must not end the job.
        with self._lock, contextlib.suppress(OSError):
            if self._live and (self._steps or _STEPS.search(lines)):
                for line in lines.splitlines():
                    self._show(line)
            else:
                encoding = self._stream.encoding or "utf-8"
                self._stream.write(lines.encode(encoding, "backslashreplace").decode(encoding))
                self._stream.flush()

    def end_progress(self) -> None:
        if self._steps:
            self._steps.stop()
            self._steps = None

    @contextlib.contextmanager
    def transfer(self, label: str, size: int | None) -> Iterator[Callable[[int], None]]:
        """A bar for moving ``size`` bytes. Call what it yields with each further count."""
        columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn()
        with Progress(*columns, console=self._rich, redirect_stdout=False, redirect_stderr=False) as bar:
            task = bar.add_task(printable(label), total=size)
            yield lambda count: bar.advance(task, count)

    def counting(self, items: Iterable[_T], label: str, noun: str) -> Iterator[_T]:
        """Yield the items. If that takes a while, show how many there have been."""
        due = time.monotonic() + PATIENCE_SECONDS
        with contextlib.ExitStack() as stack:
            status = None
            for count, item in enumerate(items, 1):
                yield item
                if count % 64 or time.monotonic() < due:
                    continue
                text = f"{label}: {count:,} {noun} so far"
                if self._live:
                    status = status or stack.enter_context(self._rich.status(""))
                    status.update(Text(printable(text)))
                else:
                    self.say(text)
                due = time.monotonic() + (0.2 if self._live else 15)

    def _show(self, line: str) -> None:
        match = _STEPS.search(line)
        if not match:
            self._rich.print(Text.from_ansi(line), soft_wrap=True)
            return
        if not self._steps:
            columns = BarColumn(), TextColumn("{task.description}", markup=False), TimeRemainingColumn()
            self._steps = Progress(*columns, console=self._rich, redirect_stdout=False, redirect_stderr=False)
            self._steps.add_task("")
            self._steps.start()
        done, total = int(match[1]), int(match[2])
        description = f"{done}/{total} steps{match[3]}"
        self._steps.update(self._steps.task_ids[0], completed=done, total=total, description=description)
        if done >= total:
            self.end_progress()
