# Teaches a small chat model to prefer short answers. The pairs are model-written, and too few for more than a trial.
# sm-launch train -f examples/dpo/job.yaml              rehearses it here
# sm-launch train -f examples/dpo/job.yaml --role ARN   submits it
script: src/train.py
instance: ml.g5.xlarge
spot: true
max_run: 1800
data: {train: pairs.jsonl}

hyperparameters:
  model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  output_dir: out
  use_peft: true
  lora_r: 8
  lora_target_modules: all-linear
  learning_rate: 1e-4
  per_device_train_batch_size: 2
  max_steps: 8
  logging_steps: 2
  bf16: false
  gradient_checkpointing: false
  report_to: none
