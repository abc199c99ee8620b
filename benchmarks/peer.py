"""A peer's run, with our allocator settings: python -m benchmarks.peer PEER TOKENS.json <TrainingArguments' flags>"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sm_launch.entry_points.hf.fast import allocator

if __name__ == "__main__":
    allocator.ask_for_huge_pages()
    # As in our trainer. Accelerate would import it for nothing, and that would count against the peer.
    sys.modules["deepspeed"] = None  # type: ignore[assignment]

import transformers

Features = dict[str, Any]
IGNORED = -100
MLM_PROBABILITY = 0.15
MODELS = {
    "mlm": transformers.AutoModelForMaskedLM,
    "sft": transformers.AutoModelForCausalLM,
    "classification": transformers.AutoModelForSequenceClassification,
    "regression": transformers.AutoModelForSequenceClassification,
    "token-classification": transformers.AutoModelForTokenClassification,
}
QUIET = ["--report_to=none", "--disable_tqdm=True", "--logging_strategy=no", "--prediction_loss_only=True"]


def initial_model(task: str, folder: Path, labels: Sequence[str], seed: int) -> Any:
    """Seeded just before loading, as our trainer's is, so that a new head starts the same for all."""
    transformers.set_seed(seed)
    names = {"id2label": dict(enumerate(labels)), "label2id": {name: at for at, name in enumerate(labels)}}
    return MODELS[task].from_pretrained(folder, dtype="float32", **(names if labels else {}))


def model_to_train(tokens: dict[str, Any], seed: int, lora_rank: int) -> Any:
    model = initial_model(tokens["task"], tokens["model"], tokens["labels"], seed)
    model.config.use_cache = False  # With a cache, packed examples would attend to each other.
    for weight in model.parameters():  # This moves them out of the mapped file into huge pages.
        weight.data = weight.data.clone()
    allocator.keep_freed()
    if not lora_rank:
        return model
    import peft

    adapters = peft.LoraConfig(
        task_type="CAUSAL_LM", r=lora_rank, lora_alpha=2 * lora_rank, target_modules="all-linear"
    )
    return peft.get_peft_model(model, adapters)


def collator(task: str, tokenizer: Any) -> Any:
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if task == "mlm":
        return transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=MLM_PROBABILITY)
    if task in ("classification", "regression"):
        return transformers.DataCollatorWithPadding(tokenizer)
    if task == "sft":
        return transformers.DataCollatorForSeq2Seq(tokenizer)
    return transformers.DataCollatorForTokenClassification(tokenizer)


def stock_trainer(tokens: dict[str, Any], tokenizer: Any, flags: list[str], lora_rank: int) -> Any:
    (args,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses(flags)
    return transformers.Trainer(
        model_to_train(tokens, args.seed, lora_rank),
        args,
        data_collator=collator(tokens["task"], tokenizer),
        train_dataset=tokens["train"],
        eval_dataset=tokens["validation"],
    )


def trl_trainer(tokens: dict[str, Any], tokenizer: Any, flags: list[str], lora_rank: int) -> Any:
    # Imported here, so that they add nothing to the stock Trainer's memory.
    import datasets
    import trl

    # TRL's default recomputes each layer in the backward pass, which costs a third more arithmetic.
    flags = ["--activation_checkpointing=False", "--eval_packing=False", *flags]
    (args,) = transformers.HfArgumentParser(trl.SFTConfig).parse_args_into_dataclasses(flags)
    # Its default pads to multiples of 128, which suits only a GPU's attention.
    args.pad_to_multiple_of, args.max_length = None, args.max_length or None
    return trl.SFTTrainer(
        model_to_train(tokens, args.seed, lora_rank),
        args,
        train_dataset=datasets.Dataset.from_list(tokens["train"]),
        eval_dataset=datasets.Dataset.from_list(tokens["validation"]),
        processing_class=tokenizer,
    )


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--lora_r", type=int, default=0)
    own, (peer, path, *flags) = parser.parse_known_args()
    tokens = json.loads(Path(path).read_text())
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokens["model"])
    trainer = (trl_trainer if peer.startswith("trl") else stock_trainer)(
        tokens, tokenizer, [*QUIET, *flags], own.lora_r
    )
    trainer.evaluate()
    metrics = {**trainer.train().metrics, "global_step": trainer.state.global_step}
    output = Path(trainer.args.output_dir)
    model = trainer.model.merge_and_unload() if own.lora_r else trainer.model
    model.save_pretrained(output / "model")
    (output / "metrics.json").write_text(json.dumps(metrics))


if __name__ == "__main__":
    main()
