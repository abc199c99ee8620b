# What the sft presets share: instruction tuning with ZeRO only where the job does not fit without.
task: sft
zero: auto
scale_lr: {base_lr: 2e-5, base_batch: 128, rule: sqrt}
hyperparameters:
  per_device_train_batch_size: 4
  gradient_checkpointing: true
  num_train_epochs: 2
  lr_scheduler_type: cosine
  warmup_ratio: 0.03
