"""Direct preference optimisation with TRL. It knows nothing of sm-launch, and still resumes and leaves a model."""

import os

from datasets import load_dataset
from trl import DPOConfig, DPOTrainer, ModelConfig, TrlParser, get_peft_config

training, model = TrlParser((DPOConfig, ModelConfig)).parse_args_and_config()
pairs = load_dataset("json", data_dir=os.environ["SM_CHANNEL_TRAIN"], split="train")


def as_chat(pair):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return {key: [{"role": role, "content": pair[key]}] for key, role in roles.items()}


trainer = DPOTrainer(
    model=model.model_name_or_path,
    args=training,
    train_dataset=pairs.map(as_chat),
    peft_config=get_peft_config(model),
)
trainer.train()
trainer.save_model(training.output_dir)
