"""What the commands for a run that has been started do. Each returns the exit status."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from pathlib import Path
from typing import Any

from sm_launch import control
from sm_launch.backends import backend_of
from sm_launch.console import Console, readable_log
from sm_launch.describe_plans import table
from sm_launch.describe_runs import describe_all, describe_run
from sm_launch.entry_points.shared.printable import printable
from sm_launch.runs import records
from sm_launch.runs.records import Record
from sm_launch.serving import endpoint_record, endpoints
from sm_launch.serving.endpoints import Endpoint


def list_runs(as_json: bool) -> int:
    console = Console()
    records, live = control.everything(console), endpoints.live(console)
    data, text = {"runs": [_as_data(record, live) for record in records]}, describe_all(records)
    if live:
        data["endpoints"] = [dataclasses.asdict(each) for each in live]
        text += "\n\nEndpoints, billed until they are removed:\n" + table([(each.run, str(each)) for each in live])
    return _print(as_json, data, text)


def status(name: str, as_json: bool) -> int:
    deployed = [each.run for each in endpoint_record.everything() if each.answers_to(name)]
    if len(deployed) == 1 and name not in records.all_names():
        name = deployed[0]
    return _print_run(control.current(name), as_json)


def stop(name: str, wait: bool, as_json: bool) -> int:
    record = control.current(name)
    control.stop(record, Console(), wait)
    return _print_run(record, as_json)


def fetch(name: str, folder: str | None, as_json: bool) -> int:
    record, console = control.current(name), Console()
    target = Path(os.path.abspath(os.path.expanduser(folder) if folder else name))
    control.fetch(record, target, console)
    if record.run.status != "Completed":
        console.say(f"warning: the run ended as {record.run.status}, so this is the model as far as it had come.")
    return _print(as_json, {**dataclasses.asdict(record.run), "folder": str(target)}, f"The model is in {target}")


def logs(name: str, follow: bool) -> int:
    record, console, written = control.current(name), Console(), False

    def write(lines: bytes) -> None:
        nonlocal written
        written = True
        text = readable_log(lines.decode(errors="backslashreplace"), colours=sys.stdout.isatty())
        sys.stdout.buffer.write(text.encode())
        sys.stdout.buffer.flush()

    try:
        backend_of(record.plan).logs(record, write, console, follow)
    except BrokenPipeError:
        _drop_output()
        return 0
    except KeyboardInterrupt:
        if record.run.status == "InProgress":
            console.say(f"\nThe run goes on. To stop it: {record.command('stop')}")
        raise
    if not written:
        console.say(f"{name} has no log{' yet' * (record.run.status == 'InProgress')}.")
    if follow:
        console.say(describe_run(record))
    return 0


def _print_run(record: Record, as_json: bool) -> int:
    live = endpoints.live(Console(), record.run.name)
    return _print(as_json, _as_data(record, live), describe_run(record, [("endpoint", str(each)) for each in live]))


def _as_data(record: Record, live: list[Endpoint]) -> dict[str, Any]:
    data = dataclasses.asdict(record.run)
    for endpoint in live:
        if endpoint.run == record.run.name:
            data["endpoint"] = dataclasses.asdict(endpoint)
    return data


def _print(as_json: bool, data: dict[str, Any], text: str) -> int:
    encoding = sys.stdout.encoding or "utf-8"
    text = printable(text).encode(encoding, "backslashreplace").decode(encoding)
    try:
        print(json.dumps(data) if as_json else text, flush=True)
    except BrokenPipeError:
        _drop_output()
    return 0


def _drop_output() -> None:
    """The reader has gone, as `| head` does. Python would complain as it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
