"""One call of a user's `Trainer.train`: resuming it, saving between its steps, and ending it at a stop."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import signal
import zlib
from pathlib import Path
from typing import Any, Callable
from unittest import mock

from ..checkpoints.seals import BEGUN
from ..shared import folders
from ..shared.wording import duration
from .trainer_checkpoints import Note, TrainerCheckpoints
from .trainer_position import Position, release
from .trainer_progress import Callback, say, say_metrics

_OFF = "--set auto_checkpoints=false"


def obstacle(module: Any, trainer: Any) -> str | None:
    """Why this trainer is left as it is."""
    if getattr(trainer, "fsdp", None) and not getattr(trainer, "is_fsdp_enabled", False):
        return "under FSDP, this release of Transformers saves only one worker's part of the optimizer"
    if release(module) < (4, 21):
        return "that needs Transformers 4.21 or later"
    if trainer.hp_search_backend:
        return "it is in a hyperparameter search"
    if trainer.args.device.type == "xla" or module.is_sagemaker_mp_enabled():
        return "it runs under XLA or SageMaker's model parallelism"
    if trainer.args.world_size != int(os.environ.get("WORLD_SIZE") or 1):
        return "it does not train on all of the job's workers"
    if type(getattr(signal.getsignal(signal.SIGTERM), "__self__", None)).__name__ == "Checkpoints":
        return "the script has its own `Checkpoints`"
    try:
        getattr(module, "check_torch_load_is_safe", bool)()
    except ValueError:
        return f"Transformers {module.__version__} cannot resume on a torch before 2.6"
    return None


class Run(Callback):
    def __init__(self, module: Any, trainer: Any, named: object, seconds: float) -> None:
        self._module, self._trainer, self._args = module, trainer, trainer.args
        self._checkpoints = TrainerCheckpoints(trainer, seconds)
        self._gather = self._checkpoints.ranks.gather
        self._start, self._note = self._checkpoints.resume_point(named)
        self._length = [self._args.max_steps, self._args.num_train_epochs]
        self._is_over = bool(self._note and self._note.finished == self._length)
        self._position = Position(module, trainer, self._start, self._note, self._is_over)
        self._is_due = self._has_epoch_ended = self._is_written = False
        self._scripts_step = 0

    def train(self, train: Callable[[object], Any]) -> object:
        trainer = self._trainer
        after_step, save = trainer._maybe_log_save_evaluate, trainer._save_checkpoint

        def after_step_or_epoch(loss: Any, *arguments: object, **keywords: object) -> None:
            if not self._is_over:
                after_step(loss, *arguments, **keywords)
                self._save_if_due(loss)

        def save_in_place(*arguments: object, **keywords: object) -> None:
            self._checkpoints.make_way(trainer.state.global_step)
            # The Trainer would remove the last whole checkpoint before the next is sealed.
            with mock.patch.dict(vars(self._args), save_total_limit=None):
                save(*arguments, **keywords)

        self._write = save
        with contextlib.ExitStack() as patches:
            patches.enter_context(mock.patch.object(trainer, "_maybe_log_save_evaluate", after_step_or_epoch))
            if self._checkpoints.is_in_place:
                patches.enter_context(mock.patch.object(trainer, "_save_checkpoint", save_in_place))
            self._position.install(patches)
            for callback in (self, self._position):
                trainer.callback_handler.callbacks.insert(0, callback)
                patches.callback(trainer.remove_callback, callback)
            return self._finish(train(self._start))

    def on_train_begin(self, args: Any, state: Any, control: object, **_: object) -> None:
        self._trained = {name: each for name, each in self._trainer.model.named_parameters() if each.requires_grad}
        if self._note:
            self._restore(self._note, state)
        say(
            state,
            f"sm-launch: added to {type(self._trainer).__name__}: checkpoints in {self._checkpoints.folder} (the next "
            f"in {duration(self._checkpoints.start_timer())}), resuming, and a model at a stop. {_OFF} turns this off.",
        )

    def on_step_end(self, args: object, state: Any, control: object, **_: object) -> None:
        self._has_epoch_ended = self._is_written = False
        self._is_due |= self._checkpoints.due(state.global_step, state.max_steps)

    def on_epoch_end(self, *_: object, **__: object) -> None:
        self._has_epoch_ended = True

    def on_evaluate(self, *_: object, **__: object) -> None:
        self._is_written = False

    def on_save(self, args: object, state: Any, control: object, **_: object) -> None:
        self._is_due, self._is_written, self._scripts_step = True, self._checkpoints.is_in_place, state.global_step

    def _save_if_due(self, loss: Any) -> None:
        trainer, checkpoints, state = self._trainer, self._checkpoints, self._trainer.state
        # A resumed Trainer would leave out the evaluation that ends an epoch, so the checkpoint comes after it.
        if not self._has_epoch_ended and (trainer.control.should_training_stop or float(state.epoch).is_integer()):
            return
        # A script may also stop its trainer because time is short, and then has to go on at the next start.
        is_finished = state.global_step >= state.max_steps or any(
            each.early_stopping_patience_counter >= each.early_stopping_patience
            for each in trainer.callback_handler.callbacks
            if hasattr(each, "early_stopping_patience_counter")
        )
        if not (self._is_due or trainer.control.should_training_stop):
            return
        if self._is_written or checkpoints.has_room():
            self._save(loss, is_finished)
        self._is_due = False
        checkpoints.start_timer()
        if checkpoints.is_stopping and not is_finished:
            self._stop()

    def _save(self, loss: Any, is_finished: bool) -> None:
        state, position = self._trainer.state, self._position
        bests, losses, randoms = zip(*self._gather([state.best_model_checkpoint, loss.item(), position.epoch_random]))
        best_step = str(bests[0]).rpartition("checkpoint-")[2]
        note = Note(
            trainer=self._checkpoints.name,
            is_scripts=self._checkpoints.is_in_place and self._scripts_step == state.global_step,
            finished=self._length if is_finished else None,
            best_step=int(best_step) if best_step.isdecimal() else None,
            loss_sum=self._loss_sum() + sum(losses) / len(losses),
            weights=self._checksums(),
            epoch=position.epoch,
            epoch_step=position.epoch_step,
            epoch_random=list(randoms),
        )
        self._checkpoints.save(state.global_step, note, None if self._is_written else self._write_checkpoint)
        # A host that lacks rank 0's files may know of no best checkpoint, and then leaves out a collective.
        state.best_model_checkpoint = bests[0]

    def _write_checkpoint(self) -> None:
        state = self._trainer.state
        whole = {"save_total_limit": None, "save_only_model": False, "push_to_hub": False}
        # A metric may be an array, which a script that saves no checkpoints has never had to write.
        text = json.dumps([state.log_history, state.best_metric], default=lambda each: each.tolist())
        plain = mock.patch.dict(vars(state), zip(("log_history", "best_metric"), json.loads(text)))
        with mock.patch.dict(vars(self._args), whole, output_dir=str(self._checkpoints.folder)), plain:
            self._write_together(lambda: self._write(self._trainer.model_wrapped, None))

    def _write_together(self, write: Callable[[], None]) -> None:
        """Rank 0 alone writes the weights. If it cannot, it must still meet the others in the Trainer's barrier."""
        model, save, errors = self._trainer.model, self._trainer._save, []

        def save_weights(*arguments: object, **keywords: object) -> None:
            try:
                # safetensors refuses tied weights, and only Transformers' own models know how to leave them out.
                if not (self._checkpoints.is_sharded or hasattr(model, "save_pretrained")):
                    weights = model.state_dict().items()
                    keywords["state_dict"] = {name: each.to("cpu", copy=True).contiguous() for name, each in weights}
                save(*arguments, **keywords)
            except Exception as error:
                errors.append(error)

        with mock.patch.object(self._trainer, "_save", save_weights):
            write()
        if errors:
            raise errors[0]

    def _stop(self) -> None:
        """What follows `train()` in a script takes the model for finished, so it is never reached."""
        trainer, model = self._trainer, folders.model()
        say(trainer.state, f"stopping as asked, at step {trainer.state.global_step}")
        self._report({})
        self._args.push_to_hub, trainer.push_to_hub = False, lambda *_, **__: None
        if getattr(trainer, "is_fsdp_enabled", False):
            trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
        if model:
            self._checkpoints.attempt("the model", lambda: self._write_together(lambda: trainer.save_model(str(model))))
        self._checkpoints.exit()

    def _restore(self, note: Note, state: Any) -> None:
        model, start = self._trainer.model, str(self._start)
        if self._differing(note) and hasattr(model, "peft_config"):
            model.load_adapter(start, "default", is_trainable=True)
        elif self._differing(note) and hasattr(model, "from_pretrained"):
            # Some models are saved under other names than their own, and the Trainer passes those weights over.
            model.load_state_dict(type(model).from_pretrained(start).state_dict(), strict=False)
        if names := self._differing(note):
            raise RuntimeError(f"The Trainer did not load {names[0]} from {start}. To start again, use {_OFF}.")
        for callback in self._trainer.callback_handler.callbacks:
            saved = getattr(state, "stateful_callbacks", {}).get(type(callback).__name__)
            if isinstance(saved, dict):
                vars(callback).update(saved.get("attributes", {}))
        if note.best_step and self._checkpoints.bring_back(note.best_step, Path(self._args.output_dir)):
            state.best_model_checkpoint = os.path.join(self._args.output_dir, f"checkpoint-{note.best_step}")
        elif note.best_step and not self._gather(_is_elsewhere(state.best_model_checkpoint))[0]:
            say(state, f"warning: the best model so far, checkpoint-{note.best_step}, is not whole and is passed over")
            state.best_model_checkpoint = state.best_metric = state.best_global_step = None

    def _finish(self, result: Any) -> object:
        trainer = self._trainer
        if self._is_over:
            trainer._load_rng_state(self._start)
        if self._args.load_best_model_at_end and self._args.world_size > 1 and not self._checkpoints.is_sharded:
            # Only rank 0's host has the best weights, and all workers are to score and predict with them.
            for weight in self._trained.values():
                importlib.import_module("torch.distributed").broadcast(weight.data, 0)
        self._checkpoints.end(trainer.state.global_step)
        if not self._note:
            self._report(result.metrics)
            return result
        # The Trainer knows only the losses since it resumed, and some releases divide them by all steps.
        result.metrics["train_loss"] = self._loss_sum() / trainer.state.global_step
        self._report({name: result.metrics[name] for name in ("train_loss", "train_runtime")})
        return result._replace(training_loss=result.metrics["train_loss"])

    def _report(self, metrics: dict[str, float]) -> None:
        state = self._trainer.state
        # The scores that count are those of the model that is kept, which may date from before a restart.
        best = state.best_model_checkpoint if self._args.load_best_model_at_end and metrics else None
        rows = [row for row in state.log_history if not best or best.endswith(f"checkpoint-{row['step']}")]
        scores = {name: value for row in rows for name, value in row.items() if name.startswith("eval_")}
        say_metrics(state, {**scores, **metrics, "global_step": state.global_step, "epochs": float(state.epoch)})

    def _loss_sum(self) -> float:
        return float(self._trainer._total_loss_scalar + (self._note.loss_sum if self._note else 0.0))

    def _checksums(self) -> dict[str, int]:
        """Of the first values of each weight that is trained, where every worker has it whole."""
        plain = (each for each in self._trained.items() if type(each[1].data).__name__ == "Tensor")
        starts = (
            {} if self._checkpoints.is_sharded else {name: weight.data.reshape(-1)[:4096] for name, weight in plain}
        )
        return {name: zlib.crc32(start.float().cpu().numpy()) for name, start in starts.items()}

    def _differing(self, note: Note) -> list[str]:
        return [name for name, checksum in self._checksums().items() if note.weights.get(name, checksum) != checksum]


def _is_elsewhere(checkpoint: str | None) -> bool:
    """Whether it is at hand and none of ours, as the best of the run that the script began from may be."""
    return bool(checkpoint and Path(checkpoint, "trainer_state.json").exists() and not Path(checkpoint, BEGUN).exists())
