"""Reading a training job's log from CloudWatch, all hosts together."""

from __future__ import annotations

from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from sm_launch.console import Console

GROUP = "/aws/sagemaker/TrainingJobs"


class LogReader:
    def __init__(self, client: Any, job_name: str) -> None:
        self._client, self._prefix = client, f"{job_name}/"
        self._tokens: dict[str, str] = {}
        self._warned = False

    def print_new(self, console: Console) -> None:
        """Print what has come since the last call. After an error, the next call takes up where this one stopped."""
        lines: list[tuple[int, str]] = []
        try:
            pages = self._client.get_paginator("describe_log_streams")
            for page in pages.paginate(logGroupName=GROUP, logStreamNamePrefix=self._prefix):
                for stream in page["logStreams"]:
                    self._read(stream["logStreamName"], lines)
        except (BotoCoreError, ClientError) as error:
            # The group does not exist before an account's first line of log.
            if "ResourceNotFound" not in str(error) and not self._warned:
                self._warned = True
                console.say(f"warning: the log cannot be read just now: {error}")
        console.log("".join(line for _, line in sorted(lines, key=lambda pair: pair[0])))

    def _read(self, stream: str, lines: list[tuple[int, str]]) -> None:
        host = stream.removeprefix(self._prefix).rpartition("-")[0]
        while True:
            position = {"nextToken": self._tokens[stream]} if stream in self._tokens else {}
            page = self._client.get_log_events(logGroupName=GROUP, logStreamName=stream, startFromHead=True, **position)
            for event in page["events"]:
                for line in event["message"].splitlines():
                    marked = line if line.startswith(f"[{host}") else f"[{host}] {line}"
                    lines.append((event["timestamp"], marked + "\n"))
            # An empty page is not the end. The same token twice is.
            if page["nextForwardToken"] == self._tokens.get(stream):
                return
            self._tokens[stream] = page["nextForwardToken"]
