"""A user's script that trains under FSDP. Each case is trained twice, and the second breaks down at the first start.

Accelerate builds FSDP only on accelerators, although torch's runs on gloo, so this tells it that the CPU is one.
"""

import contextlib
import json
import os
import sys
import zlib
from pathlib import Path

import accelerate
import peft
import torch
import transformers
from torch.distributed.fsdp import FullyShardedDataParallel

if transformers.__version__ == "5.3.0":
    # That interpreter lies over today's packages, and this one needs a newer huggingface_hub.
    sys.modules["datasets"] = None
IS_FIRST_START = not any(Path(os.environ["SM_LAUNCH_CHECKPOINT_DIR"]).iterdir())
create_state = accelerate.state.AcceleratorState.__init__


def create_state_with_fsdp(state, *arguments, fsdp_plugin=None, **keywords):
    create_state(state, *arguments, fsdp_plugin=fsdp_plugin, **keywords)
    if fsdp_plugin:
        state.distributed_type = accelerate.PartialState().distributed_type = accelerate.DistributedType.FSDP
        state.fsdp_plugin = fsdp_plugin


accelerate.state.AcceleratorState.__init__ = create_state_with_fsdp


class Breakdown(Exception):
    pass


class Watch(transformers.TrainerCallback):
    def __init__(self, breaks):
        self.breaks, self.steps = breaks, []

    def on_step_end(self, args, state, control, **_):
        self.steps.append(state.global_step)
        if self.breaks and state.global_step == 3:
            raise Breakdown


def train(case, watch):
    version, kind, trained = case.split("-")
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(os.environ["SM_CHANNEL_DECODER"])
    if trained == "adapters":
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM"))
    usual = {"max_steps": 4, "learning_rate": 0.01, "save_strategy": "no", "report_to": "none"}
    args = transformers.TrainingArguments("out", per_device_train_batch_size=2, **usual)
    os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_VERSION=version, FSDP_STATE_DICT_TYPE=f"{kind}_STATE_DICT")
    os.environ.update(FSDP_AUTO_WRAP_POLICY="TRANSFORMER_BASED_WRAP", FSDP_USE_ORIG_PARAMS="true")
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 50, (16, 8)).tolist()]
    trainer = transformers.Trainer(model, args, train_dataset=rows, callbacks=[watch])
    trainer.train()
    shards = [each.to_local() if version == "2" else each for each in trainer.model.parameters()]
    assert version == "2" or isinstance(trainer.model, FullyShardedDataParallel)
    return [zlib.crc32(torch.cat([each.detach().flatten() for each in shards]).numpy()), watch.steps]


seen = {}
for case in sys.argv[sys.argv.index("--cases") + 1].split(","):
    seen[case] = [train(case, Watch(False))]
    with contextlib.suppress(Breakdown):
        seen[case].append(train(case, Watch(IS_FIRST_START)))
name = f"{'first' if IS_FIRST_START else 'second'}-{os.environ['RANK']}.json"
Path(os.environ["SM_OUTPUT_DATA_DIR"], name).write_text(json.dumps(seen))
torch.distributed.barrier()
if IS_FIRST_START:
    sys.exit("The host was lost.")
