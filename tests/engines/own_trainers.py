"""A user's script that knows nothing of sm-launch, in the styles of run_glue.py, run_clm.py and TRL's DPO.

Each case is trained twice. The second trainer breaks down at the job's first start, as if its host had been lost.
"""

import contextlib
import json
import os
import random
import sys
import zlib
from pathlib import Path

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

SYNCED, OUTPUT = Path(os.environ["SM_LAUNCH_CHECKPOINT_DIR"]), Path(os.environ["SM_OUTPUT_DATA_DIR"])
ENCODER, DECODER = os.environ["SM_CHANNEL_ENCODER"], os.environ["SM_CHANNEL_DECODER"]
IS_FIRST_START = not any(SYNCED.iterdir())
draw = random.Random(0)
TEXTS = [" ".join(draw.choices(["the", "cat", "dog", "sat", "red", "sky"], k=draw.randint(2, 9))) for _ in range(20)]


class Breakdown(Exception):
    pass


class Watch(transformers.TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action, self.steps = step, action, []

    def on_step_end(self, args, state, control, **_):
        self.steps.append(state.global_step)
        if state.global_step == self.step:
            self.action()


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows, self.epoch = rows, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(self.rows, len(self.rows)))


def arguments(folder, kind=transformers.TrainingArguments, **options):
    usual = {"per_device_train_batch_size": 2, "learning_rate": 0.01, "report_to": "none", "save_strategy": "no"}
    return kind(str(folder), **{**usual, **options})


def glue(folder, callbacks=(), **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(ENCODER)
    rows = [{**tokenizer(text), "label": int("cat" in text)} for text in TEXTS]
    data = {"train_dataset": rows, "eval_dataset": rows[:8], "processing_class": tokenizer}
    return transformers.Trainer(model, arguments(folder, **options), callbacks=list(callbacks), **data)


def clm(folder, source=DECODER):
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 50, (12, 8)).tolist()]
    return transformers.Trainer(model, arguments(folder, max_steps=10), train_dataset=Stream(rows))


class Wrapper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tied = transformers.AutoModelForMaskedLM.from_pretrained(ENCODER)

    def forward(self, input_ids, labels):
        return self.tied(input_ids, labels=labels)[:2]


def custom(folder):
    """The Trainer by itself could save neither this model nor this metric."""
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(5, 50, (8, 4)).tolist()]
    data = {"train_dataset": rows, "eval_dataset": rows, "compute_metrics": lambda found: {"each": found.label_ids[0]}}
    return transformers.Trainer(Wrapper(), arguments(folder, eval_strategy="epoch"), **data)


def dpo(folder, **options):
    import datasets
    import peft
    import trl

    pairs = [{"prompt": text, "chosen": " cat", "rejected": " dog sat"} for text in TEXTS[:12]]
    args = arguments(folder, trl.DPOConfig, num_train_epochs=2, gradient_checkpointing=False, **options)
    adapters = peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM") if not options else None
    tokenizer = transformers.AutoTokenizer.from_pretrained(DECODER)
    tokenizer.pad_token = tokenizer.eos_token
    data = {"train_dataset": datasets.Dataset.from_list(pairs), "processing_class": tokenizer}
    return trl.DPOTrainer(DECODER, args=args, peft_config=adapters, **data)


# The highest loss counts as the best, so that the best model is an early one.
BEST = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
BY_EPOCH = {"eval_strategy": "epoch", "save_strategy": "epoch", **BEST}
BY_LENGTH = (
    {"group_by_length": True} if transformers.__version__ < "5" else {"train_sampling_strategy": "group_by_length"}
)
# Each case's trainer, and the step in which it breaks down. An epoch of `glue` has 5 batches, and one of `clm` has 3.
CASES = {
    "mid-epoch": (lambda name: glue(name, gradient_accumulation_steps=2), 5),
    "by-length": (lambda name: glue(name, save_only_model=True, save_strategy="epoch", **BY_LENGTH), 8),
    "best": (lambda name: glue(name, save_total_limit=1, **BY_EPOCH), 11),
    "patience": (lambda name: glue(name, [transformers.EarlyStoppingCallback(2)], num_train_epochs=9, **BY_EPOCH), 12),
    "synced": (lambda name: glue(SYNCED / name, save_strategy="steps", save_steps=4, save_total_limit=3), 10),
    # Transformers 5 saves these weights under other names than the model's.
    "experts": (lambda name: clm(name, os.environ["SM_CHANNEL_EXPERTS"]), 8),
    "stream's end": (clm, 7),
    "custom": (custom, 4),
    "dpo": (dpo, 5),
    # Without adapters, the reference is the model as it was before its first step.
    "precomputed": (lambda name: dpo(name, precompute_ref_log_probs=True), 5),
}


def break_down():
    raise Breakdown


def train(make, name, watch):
    transformers.set_seed(0)
    trainer = make(name)
    trainer.add_callback(watch)
    folder = trainer.args.output_dir
    result = trainer.train(resume_from_checkpoint=get_last_checkpoint(folder) if os.path.isdir(folder) else None)
    weights = zlib.crc32(torch.cat([each.detach().flatten() for each in trainer.model.parameters()]).numpy())
    found = {"weights": weights, "step": trainer.state.global_step}
    return {
        "result": {**found, "next random": torch.rand(1).item()},
        "steps": watch.steps,
        "loss": result.training_loss,
    }


seen = {}
for case in sys.argv[sys.argv.index("--cases") + 1].split(","):
    make, step = CASES[case]
    seen[case] = train(make, f"{case}-whole", Watch(None, None))
    with contextlib.suppress(Breakdown):
        seen[f"{case}, broken"] = train(make, case, Watch(step if IS_FIRST_START else None, break_down))
(OUTPUT / f"{'first' if IS_FIRST_START else 'second'}-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(seen))
if IS_FIRST_START:
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    sys.exit("The host was lost.")

last = glue("last", max_steps=10**6)
last.add_callback(Watch(3, lambda: (OUTPUT / "training").touch()))
last.train()
(OUTPUT / "published").touch()
