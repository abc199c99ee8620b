"""The jobs and contenders that the ledger counts and that `make bench-gpu` times. Each runs its own real trainer."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import math
import os
import random
import statistics
import string
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

OURS, OURS_STOCK, TRAINER, TRL, TRL_LIGER = "ours", "ours-stock", "trainer", "trl", "trl-liger"
# TRL with Liger, within the context in which peft leaves out its casts of the adapters' inputs. TRL has no such option.
TRL_UNCAST = "trl-uncast"
CONTENDERS = (OURS, OURS_STOCK, TRAINER, TRL, TRL_LIGER, TRL_UNCAST)
BATCHES = (8, 32)
# The tokens of each example's question and answer.
Examples = list[list[list[int]]]
# The median and the spread of the logarithm of GSM8K's lengths in tokens.
_QUESTION, _ANSWER = (52, 0.36), (89, 0.45)
_LONGEST = 1024
# One letter is one token, also where Transformers puts a family's own tokenizer over this vocabulary.
LETTERS = dict(enumerate(string.ascii_letters, 2))
_SIZES = """model_type num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim
    vocab_size tie_word_embeddings""".split()


@dataclass(frozen=True)
class Job:
    sizes: tuple[Any, ...]
    lora_r: int = 0
    batch: int = BATCHES[0]
    # With a length, every example has that many tokens, and all but the first are labelled.
    length: int = 0
    checkpointing: bool = False
    accumulation: int = 1

    @property
    def config(self) -> dict[str, Any]:
        fixed = {"max_position_embeddings": 8192, "dtype": "bfloat16", "bos_token_id": 1, "eos_token_id": 1}
        return dict(zip(_SIZES, self.sizes, strict=True)) | fixed

    def tiny(self) -> Job:
        return replace(self, sizes=(self.sizes[0], 2, 64, 128, 4, 2, 16, 256, self.sizes[-1]))

    def lengths(self, number: int) -> list[tuple[int, int]]:
        """The tokens of each question and answer of a batch, one from each of as many quantiles as it has examples."""
        if self.length:
            return [(1, self.length - 1)] * self.batch
        draw = random.Random(number)
        # The ledger counts one of the first batches, so these are the typical one.
        offset = 0.5 if number < 3 * self.accumulation else draw.uniform(0.1, 0.9)
        scores = [statistics.NormalDist().inv_cdf((row + offset) / self.batch) for row in range(self.batch)]
        questions, answers = ([round(mid * math.exp(wide * z)) for z in scores] for mid, wide in (_QUESTION, _ANSWER))
        random.Random(0).shuffle(questions)
        return list(zip(questions, answers, strict=True))


JOBS = {
    "llama-3.2-1b": Job(("llama", 16, 2048, 8192, 32, 8, 64, 128256, True)),
    "qwen3-1.7b": Job(("qwen3", 28, 2048, 6144, 16, 8, 128, 151936, True)),
    "llama-2-7b-lora": Job(("llama", 32, 4096, 11008, 32, 32, 128, 32000, False), lora_r=16),
}


class _Enough(BaseException):
    """Ends a trainer before it evaluates and saves."""


def train(contender: str, job: Job, steps: int, device: str, between_steps: Callable[[int], None]) -> None:
    """Take so many steps from random weights made on `device`. `between_steps` is told how many are done."""
    import transformers

    begin = transformers.trainer_callback.CallbackHandler.on_step_begin

    def on_step_begin(handler: Any, args: Any, state: Any, control: Any) -> Any:
        between_steps(state.global_step)
        if state.global_step == steps:
            raise _Enough
        return begin(handler, args, state, control)

    # Two more are read ahead, and the last step of an epoch or a run is unlike the others.
    batches = [job.lengths(number) for number in range((steps + 2) * job.accumulation)]
    draw = random.Random(0)
    examples = [[draw.choices(list(LETTERS), k=count) for count in pair] for batch in batches for pair in batch]
    options = {
        "per_device_train_batch_size": job.batch,
        "gradient_accumulation_steps": job.accumulation,
        "gradient_checkpointing": job.checkpointing,
        "train_sampling_strategy": "sequential",
        "optim": "adamw_torch_fused",
        "max_grad_norm": 1.0,
        "logging_steps": 1000,
        "save_strategy": "no",
        "use_cpu" if device == "cpu" else "bf16": True,
    }
    with (
        tempfile.TemporaryDirectory() as scratch,
        _random_weights(device),
        mock.patch.object(transformers.trainer_callback.CallbackHandler, "on_step_begin", on_step_begin),
        contextlib.suppress(_Enough),
    ):
        write_tokenizer(Path(scratch, "start"))
        transformers.AutoConfig.for_model(**job.config).save_pretrained(Path(scratch, "start"))
        run = _ours if contender in (OURS, OURS_STOCK) else _peer
        run(contender, job, examples, options, Path(scratch))
        raise RuntimeError(f"{contender} ended before step {steps}")


def write_tokenizer(folder: Path) -> None:
    import tokenizers
    import transformers

    vocabulary = {"[PAD]": 0, "[EOS]": 1} | {letter: token for token, letter in LETTERS.items()}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]", eos_token="[EOS]")
    wrapped.save_pretrained(folder)


@contextlib.contextmanager
def _random_weights(device: str) -> Iterator[None]:
    import torch
    import transformers

    models = []

    def from_pretrained(kind: Any, folder: str, config: Any = None, **asked: Any) -> Any:
        config = config or transformers.AutoConfig.from_pretrained(folder)
        dtype = asked.get("dtype") or asked.get("torch_dtype") or "auto"
        attention = {name: asked[name] for name in ("attn_implementation",) if name in asked}
        with torch.device(device):
            model = kind._from_config(config, dtype=config.dtype if dtype == "auto" else dtype, **attention).eval()
        models.append(model)
        return (model, {"missing_keys": [], "mismatched_keys": []}) if asked.get("output_loading_info") else model

    with mock.patch.object(transformers.PreTrainedModel, "from_pretrained", classmethod(from_pretrained)):
        try:
            yield
        finally:  # Our trainer expects its process to end, and would keep its weights during the next job.
            while models:
                models.pop().to("meta")


def _ours(contender: str, job: Job, examples: Examples, options: dict[str, Any], scratch: Path) -> None:
    options |= {"fast_path": "on" if contender == OURS else "off", "max_seq_length": max(job.length, _LONGEST)}
    if job.lora_r:
        options |= {"lora_r": job.lora_r, "lora_alpha": 2 * job.lora_r, "lora_dropout": 0}
    # Before the first step the trainer would read the whole frozen base, to know it again at a resume.
    with mock.patch("sm_launch.entry_points.hf.loop.saved_state.base_digest", return_value="random"):
        train_ours(examples, options, scratch)


def train_ours(examples: Examples, options: dict[str, Any], scratch: Path) -> None:
    """A job of the built-in trainer in this process, from the model in the folder `start`."""
    from sm_launch.entry_points.hf import train

    def text(tokens: list[int]) -> str:
        return "".join(LETTERS[token] for token in tokens)

    # The trainer ends each answer with a token of its own.
    rows = [json.dumps({"prompt": text(question), "completion": text(answer[:-1])}) for question, answer in examples]
    (scratch / "train.jsonl").write_text("\n".join(rows))
    (scratch / "validation.jsonl").write_text(rows[0])
    places = {
        "SM_CHANNEL_TRAIN": "train.jsonl",
        "SM_CHANNEL_VALIDATION": "validation.jsonl",
        "SM_MODEL_DIR": "model",
        "SM_OUTPUT_DATA_DIR": "output",
        "SM_LAUNCH_CHECKPOINT_DIR": "checkpoints",
        "SM_LAUNCH_CACHE_DIR": "cache",
    }
    options = {"task": "sft", "model": scratch / "start", "report_to": "none", **options}
    with mock.patch.dict(os.environ, {name: str(scratch / place) for name, place in places.items()}):
        train.train([f"--{name}={value}" for name, value in options.items()], scratch)


def _peer(contender: str, job: Job, examples: Examples, options: dict[str, Any], scratch: Path) -> None:
    """With the quickest of their usual settings: no recomputation, no filter of losses, copies that do not wait."""
    import datasets
    import peft.helpers
    import torch
    import transformers

    on_gpu = "bf16" in options
    has_flash = on_gpu and importlib.util.find_spec("flash_attn")
    attention = "flash_attention_2" if has_flash and contender != TRAINER else "sdpa"
    dtype = torch.bfloat16 if on_gpu and job.lora_r else torch.float32
    tokenizer = transformers.AutoTokenizer.from_pretrained(scratch / "start")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        scratch / "start", dtype=dtype, attn_implementation=attention
    )
    model.config.use_cache = False
    if job.lora_r:
        adapters = peft.LoraConfig(
            task_type="CAUSAL_LM", r=job.lora_r, lora_alpha=2 * job.lora_r, target_modules="all-linear"
        )
        model = peft.get_peft_model(model, adapters)
    rows = [{"input_ids": asked + answer, "labels": [-100] * len(asked) + answer} for asked, answer in examples]
    options |= {"output_dir": str(scratch / "output"), "report_to": "none", "disable_tqdm": True, "bf16": on_gpu}
    options |= {"logging_nan_inf_filter": False, "accelerator_config": {"non_blocking": on_gpu}}
    if "activation_checkpointing" in transformers.TrainingArguments.__dataclass_fields__:
        options["activation_checkpointing"] = options.pop("gradient_checkpointing")
    if contender == TRAINER:
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        trainer = transformers.Trainer(model, transformers.TrainingArguments(**options), collator, rows)
    else:
        import trl

        args = trl.SFTConfig(padding_free=True, max_length=None, use_liger_kernel=contender != TRL, **options)
        trainer = trl.SFTTrainer(model, args, None, datasets.Dataset.from_list(rows), processing_class=tokenizer)
    with peft.helpers.disable_input_dtype_casting(model, active=contender == TRL_UNCAST):
        trainer.train()
