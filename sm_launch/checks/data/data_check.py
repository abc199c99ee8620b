"""Reading the built-in trainer's data on the user's machine, with the trainer's own readers, before a job starts."""

from __future__ import annotations

import dataclasses
import json
import os
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from sm_launch.bundle import downloads, packing
from sm_launch.bundle.selection import data_files
from sm_launch.checks.data import example_preview, s3_sample
from sm_launch.console import Console
from sm_launch.entry_points.data import DataError, charsets
from sm_launch.entry_points.data.discovery import holds_split, splits_named
from sm_launch.entry_points.data.examples import Columns, Reader
from sm_launch.entry_points.data.labels import Shape, label_names, refuse_other_shape
from sm_launch.entry_points.shared.tasks import TASKS
from sm_launch.errors import Finding, JobError, refusal
from sm_launch.plan import ChannelData, Plan
from sm_launch.planning import builtin_trainer, token_counts

if TYPE_CHECKING:
    from botocore.client import BaseClient

CHANNELS = ("train", "validation", "test")
_GUESSES = f"{packing.PACKAGE}/data/{charsets.CHECKED}"
_BRIEF_BYTES = 8 << 20
_OFFLINE = "data in S3 is read only when the job is submitted or by check --online, if S3 answers."


@dataclasses.dataclass(frozen=True)
class _Reading:
    # What the plan shows of it.
    data: ChannelData = dataclasses.field(default_factory=ChannelData)
    labels: Counter[str] = dataclasses.field(default_factory=Counter)
    warnings: tuple[str, ...] = ()
    # None where they are not known.
    file_names: tuple[str, ...] | None = None
    is_whole: bool = False
    holds_validation: bool = False
    # Where the files really are, if on this machine.
    local_files: frozenset[Path] = frozenset()
    guesses: Mapping[str, str] = dataclasses.field(default_factory=dict)
    shape: Shape | None = None
    texts: token_counts.TextSample = dataclasses.field(default_factory=token_counts.TextSample)
    # Of the channel's bytes.
    share_read: float = 1.0


class DataCheck:
    """Checks a plan's data. Checks that share ``read_before`` do not read local files again until they change."""

    def __init__(self, console: Console, read_before: dict[object, _Reading] | None = None) -> None:
        self._console = console
        self._read_before = {} if read_before is None else read_before

    def run(
        self, plan: Plan, places: Mapping[str, object], s3: BaseClient | None = None, briefly: bool = False
    ) -> Plan:
        """Read the data, and check that the model's template can express its chats. The hub is asked only with S3."""
        plan = self.read(plan, places, s3, briefly)
        if briefly or not any(channel.has_chats for channel in plan.data.values()):
            return plan
        try:
            paths = {name: place for name, place in places.items() if isinstance(place, str)}
            example_preview.refuse_inexpressible_chats(plan.adding(channels=paths), may_download=bool(s3))
        except example_preview.Unavailable as error:
            return plan.adding(notes=[f"Only the job can hold the chats against the model's template: {error.cause}"])
        return plan

    def read(
        self, plan: Plan, places: Mapping[str, object], s3: BaseClient | None = None, briefly: bool = False
    ) -> Plan:
        """The plan with what its channels hold, and the packages that read them. Raises ``JobError`` for bad data.

        ``places`` has each channel's absolute path or S3 URI. Without the client ``s3``, nothing in S3 is read.
        A job that is refused already is checked ``briefly``: large data would keep the user from learning so.
        """
        if not plan.task or "data" in plan.skip_checks:
            return plan
        columns, readings = columns_of(plan), {}
        if briefly and columns.encoding and not charsets.is_known(columns.encoding):
            return plan  # The check of the options has said so.
        try:
            for channel in (name for name in CHANNELS if name in places and (not briefly or _is_small(places[name]))):
                readings[channel] = self._channel(places[channel], plan.task, columns, channel, s3)
            if "validation" not in places and readings.get("train", _Reading()).holds_validation:
                readings["validation"] = self._channel(places["train"], plan.task, columns, "validation", s3)
            _refuse_overlap(readings)
            label_warnings = _label_warnings(plan.task, readings)
        except DataError as error:
            raise JobError(_finding("error", str(error))) from None
        return _with_readings(plan, readings).adding(findings=label_warnings)

    def _channel(self, place: object, task: str, columns: Columns, channel: str, s3: BaseClient | None) -> _Reading:
        if not isinstance(place, str):
            return _not_checked("only local files and S3 prefixes can be read from here.")
        if downloads.is_url(place):
            return _not_checked("it is downloaded only when the job starts.")
        if place.startswith("s3://"):
            return self._from_s3(place, task, columns, channel, s3) if s3 else _not_checked(_OFFLINE)
        shipped = data_files(Path(place))
        files = tuple((name, (s := path.stat()).st_size, s.st_mtime_ns) for name, path in shipped.items())
        key = (place, task, channel, dataclasses.astuple(columns), files)
        if key not in self._read_before:
            reading = self._read(Path(place), set(shipped.values()), task, columns, channel)
            if channel == "train" and os.path.isdir(place):
                _refuse_lone_test_file(place, reading.file_names or ())
            self._read_before[key] = reading
        return self._read_before[key]

    def _read(self, path: Path, only: set[Path] | None, task: str, columns: Columns, channel: str) -> _Reading:
        reader = Reader(path, task, columns, channel, only)
        doing, has_chats = f"Reading the {channel} data (nothing was submitted yet)", False
        texts = token_counts.TextSample()
        for example in self._console.counting(reader, doing, "examples"):
            texts.add(example)
            has_chats = has_chats or bool(example.messages)
        notes = tuple(note for note in reader.notes if note not in reader.warnings)
        return _Reading(
            ChannelData(
                examples=reader.count,
                dropped=reader.dropped,
                labels=len(reader.labels),
                has_chats=has_chats,
                notes=notes,
            ),
            reader.labels,
            warnings=tuple(reader.warnings),
            file_names=tuple(file.name for file in reader.files),
            is_whole=True,
            holds_validation=holds_split(path, "validation", only),
            local_files=frozenset(file.resolve() for file in reader.files),
            guesses=reader.guesses,
            shape=reader.shape,
            texts=texts,
        )

    def _from_s3(self, uri: str, task: str, columns: Columns, channel: str, s3: BaseClient) -> _Reading:
        with tempfile.TemporaryDirectory(prefix="sm-launch-data-") as scratch:
            try:
                sample = s3_sample.download(s3, uri, channel, Path(scratch), self._console)
            except s3_sample.Unreadable as error:
                # If there is nothing to read, the check of the account reports that.
                return _not_checked(str(error))

            def in_s3(text: str) -> str:
                return text.replace(f"{scratch}/", sample.base).replace(scratch, uri)

            reading = _Reading()
            try:
                if sample.whole or sample.cut or not sample.left_out:
                    reading = self._read(Path(scratch), None, task, columns, channel)
            except DataError as error:
                if not sample.left_out or any(name in str(error) for name in sample.whole):
                    raise DataError(in_s3(str(error))) from None
                # The fault may lie in where the download ended.
                reading = _Reading(warnings=(f"in the part that was read, {error}",))
        notes = (*map(in_s3, reading.data.notes), *filter(None, [sample.left_out]))
        return dataclasses.replace(
            reading,
            data=reading.data.model_copy(update={"notes": notes}),
            warnings=tuple(map(in_s3, reading.warnings)),
            file_names=sample.names,
            is_whole=not sample.left_out,
            holds_validation=sample.holds_validation,
            local_files=frozenset(),
            share_read=sample.share,
        )


def _not_checked(reason: str) -> _Reading:
    return _Reading(ChannelData(notes=(f"Not checked: {reason}",)))


def columns_of(plan: Plan) -> Columns:
    given = {key.replace("-", "_"): value for key, value in plan.options.items() if value != "None"}
    chosen = {}
    for key in (each.name for each in dataclasses.fields(Columns)):
        if isinstance(value := given.get(key), tuple):
            raise refusal(f"the option {key} is a list.", "Give it one value.")
        chosen[key] = value
    return Columns(**chosen)


def _with_readings(plan: Plan, readings: Mapping[str, _Reading]) -> Plan:
    data = {channel: reading.data for channel, reading in readings.items()}
    every = readings.values()
    generated = {name: text for name, text in plan.generated.items() if name != _GUESSES}
    if guesses := {key: name for reading in every for key, name in reading.guesses.items()}:
        generated[_GUESSES] = json.dumps(guesses)
    tokens = {
        channel: token_counts.count(plan, reading.texts, reading.data.examples / reading.share_read)
        for channel, reading in readings.items()
        if reading.data.examples and reading.share_read
    }
    plan = plan.model_copy(update={"data": data, "generated": generated, "tokens": tokens})
    plan = plan.adding(findings=[_finding("warning", text) for reading in every for text in reading.warnings])
    are_known = every and all(reading.file_names is not None for reading in every)
    names = [name for reading in every for name in reading.file_names or ()] if are_known else None
    return builtin_trainer.with_requirements(plan, names, bool(every) and all(reading.is_whole for reading in every))


def _refuse_lone_test_file(folder: str, names: Sequence[str]) -> None:
    """The job cannot tell this folder from a file that the user named, since each arrives as a folder."""
    if len(names) == 1 and splits_named(names[0]) == ["test"]:
        raise DataError(f"{folder} holds only {names[0]}, and a test file is not trained on. Add the training file.")


def _refuse_overlap(readings: Mapping[str, _Reading]) -> None:
    """The very same data for both is the user's choice. A validation file within the training folder is a slip."""
    train = readings.get("train", _Reading()).local_files
    for channel, reading in readings.items():
        if train != reading.local_files and (both := train & reading.local_files):
            raise DataError(
                f"{min(both)} is in both the train and the {channel} channel, so the scores would be of "
                f"trained rows. Move it out of the training folder, or put {channel} in its name."
            )


def _is_small(place: object) -> bool:
    files = data_files(Path(place)).values() if isinstance(place, str) and os.access(place, os.R_OK) else ()
    return 0 < sum(path.stat().st_size for path in files) <= _BRIEF_BYTES


def _label_warnings(task: str, readings: Mapping[str, _Reading]) -> list[Finding]:
    """Labels can be judged only against all of the training data."""
    if not TASKS[task].has_labels or not readings.get("train", _Reading()).is_whole:
        return []
    for channel, reading in readings.items():
        if reading.shape and readings["train"].shape:
            refuse_other_shape(readings["train"].shape, reading.shape, channel)
    _, warnings = label_names(task, readings["train"].labels, readings.get("validation", _Reading()).labels)
    return [_finding("warning", text) for text in warnings]


def _finding(severity: Literal["error", "warning"], text: str) -> Finding:
    """The readers' messages end with their fix, as the last sentence."""
    message, stop, fix = text.rpartition(". ")
    return Finding(severity, f"{message}.", fix, "data") if stop else Finding(severity, text, "Check the data.", "data")
