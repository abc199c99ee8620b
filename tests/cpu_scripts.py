"""Scripts as people write them for GPUs, and what has to hold when they run on CPUs."""

import json
from pathlib import Path

TRAINER = """
import json, os, torch
from accelerate import Accelerator, PartialState
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType
from transformers import Trainer, TrainingArguments

seen = {"asked early": PartialState().num_processes, "trainer": [], "accelerator": []}

class Line(torch.nn.Linear):
    def forward(self, x):
        seen[user] += x.flatten().tolist()
        return {"loss": super().forward(x.to(self.weight)).pow(2).mean()}

rows = [{"x": torch.tensor([float(number)])} for number in range(8)]
user, model = "trainer", Line(1, 1)
for_gpus = {"bf16": True, "fsdp": "full_shard auto_wrap"}
args = TrainingArguments("o", num_train_epochs=1, per_device_train_batch_size=2, report_to="none", **for_gpus)
Trainer(model, args, train_dataset=rows).train()
with FullyShardedDataParallel.state_dict_type(model, StateDictType.FULL_STATE_DICT):
    seen.update(world_size=args.world_size, weights=[model.state_dict()["weight"].item()])

user, model, accelerator = "accelerator", Line(1, 1), Accelerator()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
wrapped, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(rows, 2))
for batch in loader:
    accelerator.backward(wrapped(**batch)["loss"])
    optimizer.step()
seen["weights"].append(model.weight.item())
"""
TRL = """
from datasets import Dataset
from trl import SFTTrainer

texts = Dataset.from_dict({"text": ["the cat sat on the mat"] * 32})
trainer = SFTTrainer(os.environ["SM_CHANNEL_BASE"], train_dataset=texts)
seen["sft steps"] = trainer.train().global_step
seen["weights"].append(sum(weight.sum().item() for weight in trainer.model.parameters()))
"""
REPORT = """
with open(f"{os.environ['SM_OUTPUT_DATA_DIR']}/seen-{os.environ['RANK']}.json", "w") as file:
    json.dump(seen, file)
"""


def assert_one_group(output, size):
    """Returns what rank 0 saw."""
    seen = [json.loads(Path(output, f"seen-{rank}.json").read_text()) for rank in range(size)]
    for each in seen:
        assert (each["world_size"], each["asked early"], each["weights"]) == (size, size, seen[0]["weights"])
    for user in ("trainer", "accelerator"):
        assert sorted(row for each in seen for row in each[user]) == list(range(8))
    return seen[0]
