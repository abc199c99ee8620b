"""Whether a new endpoint answers, and its container's log if it does not. ``InService`` only means that /ping did."""

import contextlib
import json
import re
import time

from botocore.client import BaseClient
from botocore.exceptions import ClientError, ReadTimeoutError

from sm_launch.aws import clients
from sm_launch.serving import hosting
from sm_launch.serving.endpoint_record import Takes
from sm_launch.serving.handler_worker import JSON
from sm_launch.serving.model_process import Answer, failure

REQUESTS: dict[Takes, object] = {
    "mask": {"inputs": "The sky is [MASK]."},
    "prompt": {"inputs": "The sky is", "parameters": {"max_new_tokens": 2}},
    "text": {"inputs": "The sky is blue."},
}
_MASK_TOKEN = re.compile(r"No mask_token \((.+?)\) found")
# Both of AWS's toolkits load the model, then decode a JSON request as UTF-8, and only then call a handler. So this
# body gets this complaint from a model that has loaded and from no other, whatever requests its handlers take.
UNDECODABLE, COMPLAINT = b" " * 41 + b"\xfa", "decode byte 0xfa in position 41"
# No worker took the request, as while the model loads.
_UNANSWERED = (502, 503, 504)
_LOAD_FAILED = re.compile("Load model failed|Failed to load model")
_NOISE = re.compile(r"/ping|(\t|#011)at |_METRICS|\[DEBUG\]|\[INFO \] \S+ \S+\.wlm\.WorkerThread")
_CONTEXT_LINES = 30


def send(runtime: BaseClient, endpoint: str, body: bytes, kind: str = JSON, accept: str = JSON) -> Answer:
    try:
        answer = runtime.invoke_endpoint(EndpointName=endpoint, Body=body, ContentType=kind, Accept=accept)
    except ClientError as error:
        if clients.code(error) != "ModelError":
            raise
        cause = error.response.get("OriginalMessage") or str(error)
        # Hugging Face's model server wraps the cause in JSON.
        with contextlib.suppress(ValueError, LookupError, TypeError):
            cause = str(json.loads(cause)["message"])
        # SageMaker reports its own time-out with the status 0.
        return failure(error.response.get("OriginalStatusCode") or 504, cause)
    return Answer(200, answer.get("ContentType", ""), answer["Body"].read())


def fault(region: str, endpoint: hosting.State, takes: Takes | None, patience: float) -> str | None:
    """Why the endpoint does not answer, or None if it does. It raises if AWS does not let it be asked."""
    runtime = clients.client("sagemaker-runtime", region, retries=0)
    body = json.dumps(REQUESTS[takes or "text"]).encode()
    deadline, failures = time.monotonic() + patience, 0
    while True:
        try:
            answer, failures = send(runtime, endpoint.name, body), 0
        except ReadTimeoutError:
            answer = failure(504, "no answer came within 60 s")
        except clients.aws_errors() as error:
            # A new endpoint may be unknown for a moment to the service that passes requests on.
            failures += 1
            is_passing = clients.is_passing(error) or clients.code(error) == "ValidationError"
            if not is_passing or failures >= hosting.MOST_FAILED_POLLS:
                raise
            time.sleep(hosting.POLL_SECONDS)
            continue
        if answer.status == 200:
            return None
        cause = json.loads(answer.body)["error"]
        # A failure to load is never reported as a wrong content type.
        if not takes and (COMPLAINT in cause or answer.status in (406, 415)):
            return None
        if not takes and body != UNDECODABLE:
            # The request was a guess, so its refusal says nothing yet.
            body = UNDECODABLE
            continue
        if (better := corrected(body, cause)) != body:
            body = better
            continue
        if answer.status not in _UNANSWERED or time.monotonic() >= deadline:
            first_line = cause.strip().partition("\n")[0]
            return f"the model does not answer ({answer.status}): {first_line.rstrip('.')}"
        # TorchServe keeps requests waiting while it starts worker after worker.
        if sum(1 for line in log(region, endpoint) if _LOAD_FAILED.search(line)) > 2:
            return "the model does not load"
        time.sleep(hosting.POLL_SECONDS)


def corrected(body: bytes, complaint: str) -> bytes:
    """The request with the model's own mask token, or with a pair of texts, if the complaint asks for that."""
    if "trained on pairs" in complaint:
        return json.dumps({"inputs": {"text": "The sky is blue.", "text_pair": "It is day."}}).encode()
    mask = _MASK_TOKEN.search(complaint)
    return body.replace(b"[MASK]", json.dumps(mask[1])[1:-1].encode()) if mask else body


def log_group(endpoint: str) -> str:
    return f"/aws/sagemaker/Endpoints/{endpoint}"


def log(region: str, endpoint: hosting.State) -> list[str]:
    """The end of the newest container's log, without health checks and Java's stacks. Empty if it cannot be read."""
    logs, group = clients.client("logs", region), log_group(endpoint.name)
    try:
        streams = logs.describe_log_streams(logGroupName=group, orderBy="LastEventTime", descending=True)["logStreams"]
        if not streams:
            return []
        newest = max(streams, key=lambda stream: stream["creationTime"])["logStreamName"]
        # The group outlives an endpoint, so it may hold the log of an earlier one with this name.
        start = int(1000 * (endpoint.created - 60))
        events = logs.get_log_events(logGroupName=group, logStreamName=newest, startTime=start, limit=2000)["events"]
    except clients.aws_errors():
        return []
    return [event["message"].rstrip() for event in events if not _NOISE.search(event["message"])]


def log_ending(region: str, endpoint: hosting.State) -> str:
    """As it is shown after a failure."""
    lines, group = log(region, endpoint), log_group(endpoint.name)
    if not lines:
        return f"No log of the container could be read. If there is one, it is in CloudWatch, in {group}.\n"
    # A model server goes on writing after the error that matters, and TorchServe follows it with one of its own.
    last = max((at for at, line in enumerate(lines) if "Traceback (most recent" in line), default=len(lines))
    shown = lines[max(last - _CONTEXT_LINES, 0) : last + _CONTEXT_LINES]
    return f"From the container's log, in CloudWatch's {group}:\n" + "".join(f"  {line}\n" for line in shown)
