"""A resumed job goes on in the runs that it began in MLflow and in Weights & Biases, whoever starts them."""

from __future__ import annotations

import contextlib
import functools
import os
import uuid
from pathlib import Path
from types import ModuleType
from typing import Any, Callable, Iterable

from ..checkpoints.provenance import STARTED_VARIABLE
from ..shared import folders


def changes() -> dict[str, Callable[[ModuleType], None]]:
    """What to do to each module, by its name."""
    return {"mlflow": _continue_mlflow, "wandb": _continue_wandb} if folders.checkpoints() else {}


class _Turn:
    """One start of a tracker's run. The ids are kept with the checkpoints, since nothing else outlasts a host."""

    def __init__(self, tracker: str) -> None:
        worker = os.environ.get("RANK") or os.environ.get("SM_CURRENT_HOST")
        self._file = Path(str(folders.checkpoints()), folders.JOB_NOTES, f"{tracker}-{worker}.log")
        self._start = os.environ.get(STARTED_VARIABLE, "-")
        lines = self._file.read_text().splitlines() if self._file.exists() else []
        rows = [row for row in map(str.split, lines) if len(row) == 3]
        # A script may make several runs, one after another, and makes them in the same order when it is resumed.
        self._number = str(sum(start == self._start for start, _, _ in rows))
        self.earlier = {number: run_id for _, number, run_id in rows}.get(self._number)

    def keep(self, run_id: str) -> None:
        with contextlib.suppress(OSError):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("a") as file:
                file.write(f"{self._start} {self._number} {run_id}\n")


def _continue_mlflow(mlflow: Any) -> None:
    if not hasattr(mlflow, "start_run"):  # It is a module of the user's own.
        return
    start_run, log_params, log_metrics = mlflow.start_run, mlflow.log_params, mlflow.log_metrics
    started: list[str] = []
    logged: dict[str, Iterable[str]] = {}

    @functools.wraps(start_run)
    def start_or_resume(run_id: str | None = None, *rest: object, **keywords: object) -> object:
        if run_id or rest or mlflow.active_run() or "MLFLOW_RUN_ID" in os.environ:
            return start_run(run_id, *rest, **keywords)
        turn, run = _Turn("mlflow"), None
        try:
            run = turn.earlier and start_run(turn.earlier, **{**keywords, "run_name": None})
        except mlflow.exceptions.MlflowException as error:
            print(f"sm-launch: warning: MLflow gets a new run, since the last cannot go on: {error}", flush=True)
        run = run or start_run(**{**keywords, "run_name": keywords.get("run_name") or os.getenv("TRAINING_JOB_NAME")})
        turn.keep(run.info.run_id)
        started.append(run.info.run_id)
        logged[run.info.run_id] = run.data.params
        return run

    def log_new_params(params: dict[str, object], *rest: object, **keywords: object) -> object:
        """MLflow refuses another value for a parameter, and some differ at each start, such as logging_dir."""
        old = logged.get(mlflow.active_run().info.run_id, ()) if mlflow.active_run() else ()
        return log_params({key: value for key, value in params.items() if key not in old}, *rest, **keywords)

    def log_new_param(key: str, value: object, *rest: object, **keywords: object) -> object:
        return log_new_params({key: value}, *rest, **keywords) or value

    def log_to_last_run(*arguments: object, **keywords: object) -> object:
        """The Trainer ends its run with training, and would leave the final scores in one that never ends."""
        is_over = started and not (mlflow.active_run() or keywords.get("run_id"))
        with start_run(started[-1]) if is_over else contextlib.nullcontext():
            return log_metrics(*arguments, **keywords)

    mlflow.start_run, mlflow.log_metrics = start_or_resume, log_to_last_run
    mlflow.log_params, mlflow.log_param = log_new_params, log_new_param


def _continue_wandb(wandb: Any) -> None:
    if not (init := getattr(wandb, "init", None)):
        return
    if os.environ.get("WANDB_MODE") in ("offline", "dryrun") and (output := folders.output_data()):
        # The working folder is gone with the host.
        os.environ.setdefault("WANDB_DIR", str(output))

    @functools.wraps(init)
    def start_or_resume(*arguments: object, **keywords: object) -> object:
        is_chosen = any(map(keywords.get, ("id", "resume_from", "fork_from"))) or keywords.get("resume") == "must"
        is_chosen |= "WANDB_RUN_ID" in os.environ or "WANDB_SWEEP_ID" in os.environ
        if is_chosen or (wandb.run and not keywords.get("reinit")):
            return init(*arguments, **keywords)
        turn = _Turn("wandb")
        run_id = turn.earlier or uuid.uuid4().hex[:12]
        turn.keep(run_id)
        if not (turn.earlier or keywords.get("name") or "WANDB_NAME" in os.environ):
            keywords["name"] = os.environ.get("TRAINING_JOB_NAME")
        # On SageMaker, wandb makes up an id in place of any that is not in this variable.
        os.environ["WANDB_RUN_ID"] = run_id
        try:
            return init(*arguments, **{**keywords, "id": run_id, "resume": "allow" if turn.earlier else None})
        finally:
            os.environ.pop("WANDB_RUN_ID", None)

    wandb.init = start_or_resume
