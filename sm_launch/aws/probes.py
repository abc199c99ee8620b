"""Questions to AWS that a job can do without: asked side by side, once each, and given up at a deadline."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import TypeVar

import boto3
import botocore.session
from botocore.client import BaseClient
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from sm_launch.aws import clients

DEADLINE_SECONDS = 5.0
T = TypeVar("T")


class Skipped(Exception):
    """A question has no answer that can be relied on. Its text is the cause."""


def signed_in(session: boto3.Session | None = None) -> boto3.Session:
    """The session, or boto3's default one, with its credentials at hand. Raises if there are none."""
    if session is None:
        if boto3.DEFAULT_SESSION is None:
            boto3.setup_default_session()
        session = boto3.DEFAULT_SESSION

    def fetch() -> None:
        credentials = session.get_credentials()
        if credentials is None:
            raise NoCredentialsError
        credentials.get_frozen_credentials()

    profile = botocore.session.Session().full_config["profiles"].get(session.profile_name, {})
    # These may ask the user for a code, which takes as long as it takes.
    if {"mfa_serial", "credential_process"} & set(profile):
        fetch()
    else:
        side_by_side([fetch])[0].result(timeout=0)
    return session


def client(session: boto3.Session, service: str, region: str | None) -> BaseClient:
    """Sessions are not safe across threads, so make each client before the questions start."""
    retries = {"mode": "standard", "total_max_attempts": 1}
    config = Config(connect_timeout=DEADLINE_SECONDS / 2, read_timeout=DEADLINE_SECONDS, retries=retries)
    return session.client(service, region_name=region, config=config)


def side_by_side(questions: Iterable[Callable[[], T]], share: float = 1) -> list[Future[T]]:
    """Wait for that share of the deadline. ``result(timeout=0)`` raises for a question that is still unanswered."""

    def ask(question: Callable[[], T], answer: Future[T]) -> None:
        try:
            answer.set_result(question())
        except Exception as error:
            answer.set_exception(error)

    answers: list[Future[T]] = []
    for question in questions:
        answers.append(Future())
        # An executor's threads would be waited for at exit.
        threading.Thread(target=ask, args=(question, answers[-1]), daemon=True).start()
    wait(answers, share * DEADLINE_SECONDS)
    return answers


def time_left() -> Callable[[], bool]:
    """For a question of many pages, which should end by itself before it is given up."""
    end = time.monotonic() + 0.8 * DEADLINE_SECONDS
    return lambda: time.monotonic() < end


def cause(error: Exception) -> str:
    """Why there is no answer, in words that are the same for every service."""
    if brief := clients.fault_of(error).brief:
        return brief
    if isinstance(error, ClientError):
        return f"AWS answered {clients.code(error)}"
    if isinstance(error, Skipped | BotoCoreError | ValueError):
        return " ".join(str(error).split())[:200].rstrip(".")
    return "AWS's answer could not be read"
