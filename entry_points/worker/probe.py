"""For `sm-launch rehearse`: telling which stage a worker is in, and holding it where it is to be interrupted."""

from __future__ import annotations

import ast
import contextlib
import functools
import json
import os
import re
import signal
import sys
import time
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any, Callable, Iterator, NamedTuple

from ..checkpoints import saving as launchers_saving
from ..shared import failure_reasons, folders
from . import absent_gpu
from .short_loops import SAVING_STEP, ShortLoops
from .small_models import SmallModels
from .trainer_checkpoints import NOTE

EVENTS = "events.jsonl"
_MOST_SAMPLE = 1 << 20
_MOST_WAIT_SECONDS = 30.0
_CHECKPOINT_FILE = re.compile(r"checkpoint|ckpt|state|step|epoch|last|\.(pt|pth|bin|safetensors|pkl|npz|tar)$")
# For each stage, the names of functions that do its work, and the words that give it away in a line or a message.
_SIGNS = {
    "checkpoint": (r"(save|write)_\w*(checkpoint|ckpt|state$)", r"(?<!gradient_)checkpoint|ckpt"),
    "evaluate": (r"(run_|do_)?(eval|test|predict|compute_metrics|validat(e$|ion))", r"(?<![a-z])eval|validation"),
    "save": (r"save|export", r"(?<![a-z])sav(e|ing)|model_dir"),
}


class Order(NamedTuple):
    """What one start of the job is for."""

    folder: str
    # The job is killed once it has a checkpoint, is stopped after its first step, or runs to its end.
    goal: str
    resumes: bool
    may_use_gpus: bool


class Event(NamedTuple):
    worker: str
    time: float
    kind: str
    text: str


def holds_checkpoint(folder: str) -> bool:
    files = (path.relative_to(folder) for path in Path(folder).rglob("*") if path.is_file())
    return any(_CHECKPOINT_FILE.search(str(file)) for file in files)


class Probe:
    def __init__(self, order: str, local_rank: int, is_users: bool) -> None:
        self._order, self._pid = Order(*json.loads(order)), os.getpid()
        self._worker = f"{os.environ['SM_CURRENT_HOST']}/{local_rank}"
        self._leads = self._worker == "algo-1/0"
        self._told: set[tuple[str, str]] = set()
        self._stage = self._broken_stage = ""
        self._steps, self._stepper = 0, ""
        self._outermost: list[object] = []
        self._checkpoints, self._model = (os.path.realpath(str(f)) for f in (folders.checkpoints(), folders.model()))
        all_starts = os.path.dirname(self._order.folder)
        self._loops = ShortLoops(all_starts, lambda: self._steps, self._telling("cut")) if is_users else None
        # A width that the script spells out, as in Linear(768, 2), has to stay.
        self._models = SmallModels(self._loops.numbers if self._loops else (), self._telling("shrunk"), is_users)
        self._enter(self._working_stage)
        if is_users:
            # What we add to a script's Trainer has this module under the launcher's name for it.
            self._watch_checkpoints(launchers_saving)
        sys.addaudithook(self._on_audit)

    def changes(self) -> list[tuple[str, Callable[[ModuleType], None]]]:
        return [
            ("torch", self._watch_torch),
            ("transformers.trainer_callback", self._hurry_trainer),
            ("sm_launch.entry_points.checkpoints.saving", self._watch_checkpoints),
            *self._models.changes().items(),
        ]

    def rewrite(self, tree: ast.Module, path: str) -> ast.Module:
        return self._loops.rewrite(tree, path) if self._loops else tree

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if isinstance(error, SystemExit) and error.code in (None, 0, 128 + signal.SIGTERM):
                self._tell("ended")
            else:
                self._tell("raised", failure_reasons.shorten(f"{type(error).__name__}: {error}"))
                self._tell("failed", self._stage_of(error))
            raise
        self._tell("ended")

    @property
    def _working_stage(self) -> str:
        return "resume" if self._order.resumes and not self._steps else "train"

    def _telling(self, kind: str) -> Callable[[str], None]:
        return functools.partial(self._tell, kind)

    def _tell(self, kind: str, text: str = "") -> None:
        if os.getpid() == self._pid and (kind == "stage" or (kind, text) not in self._told):
            self._told.add((kind, text))
            with open(os.path.join(self._order.folder, EVENTS), "ab", buffering=0) as file:
                file.write(json.dumps(Event(self._worker, time.time(), kind, text)).encode() + b"\n")

    def _enter(self, stage: str) -> None:
        if stage != self._stage:
            self._stage = stage
            self._tell("stage", stage)

    def _stage_of(self, error: BaseException) -> str:
        # The first start got past whatever comes before a step, so there only resuming can be at fault.
        if self._broken_stage or self._working_stage == "resume":
            return self._broken_stage or "resume"
        frames = traceback.extract_tb(error.__traceback__)
        # torch.save writes checkpoints and models alike.
        for frame in (each for each in frames if not each.filename.endswith("/torch/serialization.py")):
            for stage, (function, _) in _SIGNS.items():
                if re.match(function, frame.name.lstrip("_")):
                    return stage
        lines = [frame.line or "" for frame in frames if not failure_reasons.is_library(frame.filename)]
        text = f"{lines[-1:]} {error}".lower() if self._loops else ""
        # A mistake in the options, before the first step, may well name evaluating or saving.
        said = (stage for stage, (_, words) in _SIGNS.items() if self._steps and re.search(words, text))
        return next(said, self._stage)

    def _step(self, stepper: str) -> None:
        """A script may tell of a step both through its optimizer and through `Checkpoints`. The first one counts."""
        self._stepper = self._stepper or stepper
        if stepper != self._stepper:
            return
        self._steps += 1
        self._enter("train")
        self._tell("stepped")
        if self._leads and self._order.goal == "kill" and holds_checkpoint(self._checkpoints):
            self._tell("waiting")
            time.sleep(_MOST_WAIT_SECONDS)
        elif self._leads and self._order.goal == "stop" and ("waiting", "") not in self._told:
            self._wait_for_stop()

    def _wait_for_stop(self) -> None:
        handler = signal.getsignal(signal.SIGTERM)
        if not callable(handler):
            return
        heard: list[object] = []
        signal.signal(signal.SIGTERM, lambda number, frame: heard.append(frame))
        self._tell("waiting")
        until = time.monotonic() + _MOST_WAIT_SECONDS
        while not heard and time.monotonic() < until:
            time.sleep(0.02)
        signal.signal(signal.SIGTERM, handler)
        if heard:
            handler(signal.SIGTERM, None)

    def _on_audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not isinstance(arguments[0], (str, os.PathLike)):
            return
        if arguments[2] & (os.O_WRONLY | os.O_RDWR):
            if self._stage != "checkpoint" and os.path.realpath(str(arguments[0])).startswith(self._model):
                self._enter("save")
        elif self._working_stage == "resume":
            self._on_read(os.path.realpath(str(arguments[0])))

    def _on_read(self, path: str) -> None:
        if not path.startswith(self._checkpoints) or folders.JOB_NOTES in path:
            return
        if path.endswith(NOTE):
            self._tell("sought")
        # `Checkpoints.latest` reads the files too, to verify them.
        elif not any(frame.f_code.co_name == "latest" for frame, _ in traceback.walk_stack(sys._getframe())):
            self._tell("resumed")

    def _watch_torch(self, torch: Any) -> None:
        is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", bool)

        def before_forward(module: Any, inputs: tuple[Any, ...]) -> None:
            if is_compiling():
                return
            if len(self._outermost) < 2:
                # The second is the model itself where the first is DDP's wrapper.
                self._outermost.append(module)
                if len(inputs) == 1 and torch.is_tensor(inputs[0]) and inputs[0][:1].numel() < _MOST_SAMPLE:
                    self._tell("input", json.dumps(inputs[0][:1].tolist()))
            if torch.is_grad_enabled() and module.training:
                self._enter(self._working_stage)
            elif not torch.is_grad_enabled() and (not module.training or module in self._outermost):
                self._enter("evaluate")

        if self._loops and self._order.may_use_gpus:
            absent_gpu.stand_in(self._telling("shrunk"), torch)
        torch.nn.modules.module.register_module_forward_pre_hook(before_forward)
        if register := getattr(sys.modules["torch.optim.optimizer"], "register_optimizer_step_post_hook", None):
            register(lambda *_: self._step("optimizer"))

    def _hurry_trainer(self, module: Any) -> None:
        """A Trainer that evaluates or saves at all does so early, and not only after hundreds of steps."""
        on_step_end = module.DefaultFlowCallback.on_step_end

        def hurried(callback: object, args: Any, state: Any, control: Any, **keywords: object) -> object:
            if state.global_step == SAVING_STEP:
                evaluation = getattr(args, "eval_strategy", None) or args.evaluation_strategy
                control.should_evaluate |= evaluation != "no"
                control.should_save |= args.save_strategy != "no"
            return on_step_end(callback, args, state, control, **keywords)

        module.DefaultFlowCallback.on_step_end = hurried

    def _watch_checkpoints(self, module: Any) -> None:
        due, saving = module.Checkpoints.due, module.Checkpoints.saving
        asked = 0

        def due_early(*arguments: object, **keywords: object) -> bool:
            nonlocal asked
            asked += 1
            self._step("due")
            return due(*arguments, **keywords) or (asked == SAVING_STEP and not self._order.resumes)

        @contextlib.contextmanager
        def watched_saving(checkpoints: Any, step: int) -> Iterator[Path]:
            # Some libraries open files unseen. Then it shows in the step, which is further on than this start has got.
            if self._order.resumes and checkpoints._good and step > max(self._steps, asked) + 1:
                self._tell("resumed")
            self._step("saving")
            self._enter("checkpoint")
            with saving(checkpoints, step) as folder:
                try:
                    yield folder
                except BaseException:
                    self._broken_stage = "checkpoint"
                    raise
                # In a job that is being stopped, the model is saved as the block ends.
                self._enter("train")
            # The built-in trainer goes on while it writes. The kill at its next step has to find a seal.
            if getattr(checkpoints, "unsealed_step", None):
                self._broken_stage = "checkpoint"
                checkpoints.finish()
                self._broken_stage = ""

        module.Checkpoints.due, module.Checkpoints.saving = due_early, watched_saving
