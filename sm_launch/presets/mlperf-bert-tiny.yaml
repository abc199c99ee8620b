# mlperf-bert for 2 CPU cores: a pretrained BERT of 2 layers, with a target for WikiText-2's validation text.
extends: mlperf-base
model: google/bert_uncased_L-2_H-128_A-2
trials: 5
hyperparameters:
  max_seq_length: 128
  max_predictions_per_seq: 20
  target_mlm_accuracy: 0.45
  eval_iter_start_samples: 200
  eval_iter_samples: 200
  max_samples_termination: 6000
  max_steps: 400
  save_strategy: "no"
