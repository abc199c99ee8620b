"""Train each case in a JSON file for two steps, and write the most bytes that this rank's live tensors held.

It is run by torchrun. Cases without a stage train on each rank alone.
"""

import gc
import json
import os
import sys
from pathlib import Path

import peft
import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook

# DeepSpeed's buckets have a fixed size, and so are no part of a model's state.
BUCKET = 20_000


def live_bytes():
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    tensors += [each.grad for each in tensors if each.is_leaf and each.grad is not None]
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())


def make_model(case):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**case["config"]))
    if case["lora_r"]:
        peft.inject_adapter_in_model(peft.LoraConfig(r=case["lora_r"], target_modules="all-linear"), model)
    for weight in model.parameters():
        if case["half"] and not weight.requires_grad:
            weight.data = weight.data.bfloat16()
    return model


def with_deepspeed(model, optimizer, case):
    import deepspeed

    # Otherwise it spends a minute compiling an operator that only inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    zero = {"stage": case["stage"], "reduce_bucket_size": BUCKET, "stage3_param_persistence_threshold": 1000}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,
        "bf16": {"enabled": case["half"]},
        "zero_optimization": zero,
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def measure(case):
    gc.collect()
    gc.freeze()  # what earlier cases left is not looked at again
    model, seen = make_model(case), []
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    engine = None if case["stage"] is None else with_deepspeed(model, optimizer, case)
    with register_optimizer_step_post_hook(lambda *_: seen.append(live_bytes())):
        for turn in range(4):
            tokens = torch.arange(4)[None] + turn
            with torch.autocast("cpu", enabled=case["half"] and not engine):
                loss = (engine or model)(input_ids=tokens, labels=tokens, use_cache=False).loss
            engine.backward(loss) if engine else loss.backward()
            seen.append(live_bytes())
            if engine:
                engine.step()
            elif turn % 2:
                optimizer.step()
                optimizer.zero_grad()
    if engine:
        engine.destroy()
    return max(seen)


if __name__ == "__main__":
    gc.set_threshold(700)  # Python's own, since the tests' rarer collections would leave dead tensors to be counted
    cases = Path(sys.argv[1])
    sizes = [measure(case) for case in json.loads(cases.read_text())]
    cases.with_name(f"rank-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(sizes))
