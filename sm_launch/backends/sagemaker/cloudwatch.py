"""Reading a training job's log from CloudWatch, all hosts together, with one page a stream in memory."""

import heapq
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from botocore.exceptions import ClientError

from sm_launch.aws import clients

GROUP = "/aws/sagemaker/TrainingJobs"
_LINES_A_WRITE = 500


@dataclass
class _Stream:
    name: str
    host: str
    token: str | None = None
    # The events that have been read, and not yet written.
    waiting: deque[tuple[int, str]] = field(default_factory=deque)
    # A token lasts only a day, so the place is also kept as a time and a count of the events read at that time.
    time: int = 0
    count: int = 0
    to_skip: int = 0


class LogReader:
    def __init__(self, client: Any, job_name: str, say: Callable[[str], None], following: bool) -> None:
        self._client, self._prefix, self._say, self._following = client, f"{job_name}/", say, following
        self._streams: dict[str, _Stream] = {}

    def write_new(self, write: Callable[[bytes], None], running: bool) -> int:
        """Write the events since the last call, and count them. After an error the next call takes up from there."""
        self._find_streams()
        # A host that prints without a break would otherwise keep this call from ever ending.
        until = time.time() * 1000 if running else math.inf
        batch: list[str] = []
        count = 0
        try:
            for _, _, stream in heapq.merge(*(self._times(*each, until) for each in enumerate(self._streams.values()))):
                batch.append(_marked(stream.waiting.popleft()[1], stream.host))
                count += 1
                if len(batch) >= _LINES_A_WRITE:
                    full, batch = batch, []
                    write("".join(full).encode(errors="backslashreplace"))
        finally:
            if batch:
                write("".join(batch).encode(errors="backslashreplace"))
        return count

    def leaders_end(self) -> str:
        """The last page of the leader's newest stream. A stream's name ends with the time at which it began."""
        self._find_streams()
        name = max((each.name for each in self._streams.values() if each.host == "algo-1"), default=None)
        events = self._call(self._client.get_log_events, logStreamName=name)["events"] if name else []
        return "\n".join(event["message"] for event in events)

    def _find_streams(self) -> None:
        """Hosts start at different times, and each spot restart brings new streams."""
        place: dict[str, str] = {}
        while True:
            try:
                page = self._call(self._client.describe_log_streams, logStreamNamePrefix=self._prefix, **place)
            except ClientError as error:
                # The group does not exist before an account's first line of log.
                if clients.code(error) == "ResourceNotFoundException":
                    return
                raise
            for name in (each["logStreamName"] for each in page["logStreams"]):
                self._streams.setdefault(name, _Stream(name, name.removeprefix(self._prefix).rsplit("-", 1)[0]))
            if not page.get("nextToken"):
                return
            place = {"nextToken": page["nextToken"]}

    def _times(self, order: int, stream: _Stream, until: float) -> Iterator[tuple[int, int, _Stream]]:
        """The time of the stream's first waiting event, again and again as the caller takes it."""
        more = True
        while stream.waiting or more:
            if stream.waiting:
                yield stream.waiting[0][0], order, stream
            else:
                more = self._read_page(stream) and not (stream.waiting and stream.time > until)

    def _read_page(self, stream: _Stream) -> bool:
        """Whether there may be another. An empty page is not the end; the same token twice is."""
        place = {"nextToken": stream.token} if stream.token else {"startTime": stream.time} if stream.count else {}
        try:
            page = self._call(self._client.get_log_events, logStreamName=stream.name, startFromHead=True, **place)
        except ClientError as error:
            if clients.code(error) == "ResourceNotFoundException":
                return False
            if clients.code(error) != "InvalidParameterException" or not stream.token:
                raise
            stream.token, stream.to_skip = None, stream.count
            return True
        for event in page["events"]:
            if event["timestamp"] == stream.time and stream.to_skip:
                stream.to_skip -= 1
                continue
            stream.count = stream.count + 1 if event["timestamp"] == stream.time else 1
            stream.time, stream.to_skip = event["timestamp"], 0
            stream.waiting.append((event["timestamp"], event["message"]))
        before, stream.token = stream.token, page["nextForwardToken"]
        return stream.token != before

    def _call(self, operation: Callable[..., Any], **parameters: Any) -> Any:
        return clients.patiently(lambda: operation(logGroupName=GROUP, **parameters), self._say, self._following)


def _marked(message: str, host: str) -> str:
    lines = message.removesuffix("\n").split("\n")
    return "".join(
        f"{line}\n" if line.startswith((f"[{host}]", f"[{host} ")) else f"[{host}] {line}\n" for line in lines
    )
