# What the mlperf presets share: BERT-large's masked language modelling with LAMB, measured in samples.
task: mlm
model: google-bert/bert-large-uncased
hyperparameters:
  optim: lamb
  learning_rate: 4e-3
  adam_beta1: 0.9
  adam_beta2: 0.999
  weight_decay: 0.01
  warmup_steps: 0
  start_warmup_step: 0
  per_device_train_batch_size: 10
  gradient_accumulation_steps: 2
  fp16: true
  allreduce_16bit: true
  ddp_bucket_cap_mb: 2048  # all of BERT-large's gradients, so that a step has one all-reduce
  eval_iter_start_samples: 500000
  eval_iter_samples: 500000
  per_device_eval_batch_size: 16
  max_eval_examples: 10000
  max_samples_termination: 14000000
  max_steps: 1536000
