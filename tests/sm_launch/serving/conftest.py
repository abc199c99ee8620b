import functools
from types import SimpleNamespace

import botocore.handlers
import pytest

from sm_launch.serving import hosting
from tests.sm_launch.serving.serving_runs import command, error


@pytest.fixture
def run(capsys):
    return functools.partial(command, capsys)


@pytest.fixture
def gaps(aws, monkeypatch):
    """What moto lacks. Maps an operation to a function, which may raise, or give an answer in moto's place."""
    hooks = {}

    def before(model, **_):
        answer = hooks.get(model.name, lambda: None)()
        if answer is not None:
            status = 400 if "Error" in answer else 200
            return SimpleNamespace(status_code=status), {**answer, "ResponseMetadata": {"HTTPStatusCode": status}}
        return None

    def after(model, parsed, **_):
        hooks.get(f"after {model.name}", lambda parsed: None)(parsed)

    def note(params, model, **_):
        aws[model.name] = dict(params)

    ours = [("before-call", before), ("after-call", after), ("provide-client-params.sagemaker-runtime", note)]
    handlers = [*botocore.handlers.BUILTIN_HANDLERS, *ours]
    monkeypatch.setattr(botocore.handlers, "BUILTIN_HANDLERS", handlers)
    monkeypatch.setattr(hosting, "POLL_SECONDS", 0)
    hooks["GetProducts"] = error("AccessDeniedException")
    return hooks
