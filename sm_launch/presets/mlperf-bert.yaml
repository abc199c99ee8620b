# Time to accuracy in MLPerf's style: BERT-large, phase 2, from the weights that --input checkpoint=PATH gives.
task: mlm
model: google-bert/bert-large-uncased
trials: 5
inputs: {checkpoint: null}  # a place to fill: the plan warns while it is empty
hyperparameters:
  max_seq_length: 512
  max_predictions_per_seq: 76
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
  target_mlm_accuracy: 0.720
  eval_iter_start_samples: 500000
  eval_iter_samples: 500000
  per_device_eval_batch_size: 16
  max_eval_examples: 10000
  max_samples_termination: 14000000
  max_steps: 1536000
  save_strategy: "no"
