# Time to accuracy in MLPerf's style: BERT-large, phase 2, from the weights that --input checkpoint=PATH gives.
extends: mlperf-base
trials: 5
inputs: {checkpoint: null}  # a place to fill: the plan warns while it is empty
hyperparameters:
  max_seq_length: 512
  max_predictions_per_seq: 76
  target_mlm_accuracy: 0.720
  save_strategy: "no"
