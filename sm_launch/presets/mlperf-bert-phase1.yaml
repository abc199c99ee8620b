# Phase 1 of mlperf-bert: BERT-large from scratch at length 128, in one run. Its model is phase 2's checkpoint.
extends: mlperf-base
hyperparameters:
  from_scratch: true
  max_seq_length: 128
  num_positions: 512  # as many as phase 2 needs
  max_predictions_per_seq: 20
