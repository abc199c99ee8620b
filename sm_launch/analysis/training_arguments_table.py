"""The fields of ``Seq2SeqTrainingArguments``, as ``tests/real_training_arguments.py`` prints them in each release.

A row starts with the first and the last release that it holds for. An indented line continues the one above.
"""

RELEASES = "4.11.0 4.17.0 4.21.1 4.26.0 4.28.1 4.36.0 4.46.1 4.48.0 4.49.0 4.55.0 4.56.2 5.3.0 5.27.1".split()
DASHES_SINCE = "4.46.1"

# The annotation's words, the parser's type, its nargs and any marks; then the fields that are so.
FIELDS = """
4.11.0 4.17.0 any,any,1 evaluation_strategy hub_strategy logging_strategy lr_scheduler_type save_strategy
4.11.0 4.17.0 str,any,1 logging_nan_inf_filter
4.11.0 4.28.1 int,int,1 eval_steps logging_steps save_steps
4.11.0 4.28.1 str,any,1 debug sharded_ddp xpu_backend
4.11.0 4.36.0 list,any,+ report_to
4.11.0 4.36.0 str,any,1 deepspeed
4.11.0 4.48.0 str,any,1,required output_dir
4.11.0 4.56.2 bool,truth,? adafactor group_by_length no_cuda overwrite_output_dir tpu_metrics_debug
    use_legacy_prediction_loop
4.11.0 4.56.2 int,int,1 past_index per_gpu_eval_batch_size per_gpu_train_batch_size tpu_num_cores warmup_steps
4.11.0 4.56.2 str,any,1 fp16_backend fp16_opt_level mp_parameters push_to_hub_model_id
    push_to_hub_organization push_to_hub_token
4.11.0 5.3.0 float,float,1 warmup_ratio
4.11.0 5.3.0 str,any,1 logging_dir
4.11.0 5.27.1 bool,truth,1 ddp_find_unused_parameters disable_tqdm greater_is_better
4.11.0 5.27.1 bool,truth,? dataloader_drop_last do_eval do_predict do_train fp16 fp16_full_eval gradient_checkpointing
    ignore_data_skip load_best_model_at_end logging_first_step prediction_loss_only push_to_hub save_on_each_node
4.11.0 5.27.1 bool,truth,?,negatable dataloader_pin_memory log_on_each_node remove_unused_columns skip_memory_metrics
4.11.0 5.27.1 bool,truth,?,seq2seq predict_with_generate sortish_sampler
4.11.0 5.27.1 float,float,1 adam_beta1 adam_beta2 adam_epsilon label_smoothing_factor learning_rate max_grad_norm
    num_train_epochs weight_decay
4.11.0 5.27.1 int,int,1 dataloader_num_workers eval_accumulation_steps gradient_accumulation_steps local_rank max_steps
    per_device_eval_batch_size per_device_train_batch_size save_total_limit seed
4.11.0 5.27.1 int,int,1,seq2seq generation_max_length generation_num_beams
4.11.0 5.27.1 list,any,+ label_names
4.11.0 5.27.1 str,any,1 hub_model_id hub_token length_column_name log_level log_level_replica metric_for_best_model
    resume_from_checkpoint run_name
4.17.0 4.17.0 any,any,1 optim
4.17.0 4.17.0 bool,truth,? tf32
4.17.0 4.56.2 str,any,1 half_precision_backend
4.17.0 5.27.1 bool,truth,? bf16 bf16_full_eval
4.17.0 5.27.1 int,int,1 ddp_bucket_cap_mb
4.21.1 4.28.1 str,any,1 fsdp
4.21.1 4.46.1 bool,truth,? hub_private_repo
4.21.1 4.49.0 str,any,1 evaluation_strategy
4.21.1 4.56.2 bool,truth,? include_inputs_for_metrics jit_mode_eval use_ipex
4.21.1 4.56.2 int,int,1 fsdp_min_num_params
4.21.1 4.56.2 str,any,1 fsdp_transformer_layer_cls_to_wrap ray_scope torchdynamo
4.21.1 5.27.1 bool,truth,1 tf32
4.21.1 5.27.1 bool,truth,? auto_find_batch_size full_determinism
4.21.1 5.27.1 bool,truth,?,negatable logging_nan_inf_filter
4.21.1 5.27.1 float,float,1 eval_delay
4.21.1 5.27.1 int,int,1 data_seed
4.21.1 5.27.1 str,any,1 hub_strategy logging_strategy lr_scheduler_type optim save_strategy
4.26.0 4.56.2 bool,truth,? use_mps_device
4.26.0 5.27.1 bool,truth,? torch_compile
4.26.0 5.27.1 int,int,1 ddp_timeout
4.26.0 5.27.1 str,any,1 optim_args torch_compile_backend torch_compile_mode
4.28.1 4.28.1 bool,truth,? save_safetensors
4.28.1 4.36.0 str,any,1 fsdp_config
4.28.1 5.27.1 str,any,1,seq2seq generation_config
4.36.0 4.36.0 bool,truth,? split_batches
4.36.0 4.36.0 dict,any,1 gradient_checkpointing_kwargs lr_scheduler_kwargs
4.36.0 4.49.0 bool,truth,1 dispatch_batches
4.36.0 4.56.2 bool,truth,? include_num_input_tokens_seen include_tokens_per_second
4.36.0 4.56.2 bool,truth,?,negatable save_safetensors
4.36.0 5.3.0 list|str,any,1 fsdp
4.36.0 5.27.1 bool,truth,1 ddp_broadcast_buffers
4.36.0 5.27.1 bool,truth,? dataloader_persistent_workers hub_always_push save_only_model use_cpu
4.36.0 5.27.1 float,float,1 eval_steps logging_steps neftune_noise_alpha save_steps
4.36.0 5.27.1 list|str,any,+ debug
4.36.0 5.27.1 str,any,1 ddp_backend
4.46.1 4.49.0 bool,truth,1 split_batches
4.46.1 5.27.1 bool,truth,? batch_eval_metrics eval_on_start eval_use_gather_object
    restore_callback_states_from_checkpoint use_liger_kernel
4.46.1 5.27.1 bool,truth,?,negatable eval_do_concat_batches
4.46.1 5.27.1 dict|str,any,1 accelerator_config deepspeed fsdp_config gradient_checkpointing_kwargs lr_scheduler_kwargs
4.46.1 5.27.1 int,int,1 dataloader_prefetch_factor torch_empty_cache_steps
4.46.1 5.27.1 list,any,+ include_for_metrics
4.46.1 5.27.1 list|str,any,1 optim_target_modules report_to
4.46.1 5.27.1 str,any,1 eval_strategy
4.48.0 4.49.0 bool,truth,? average_tokens_across_devices
4.48.0 5.27.1 bool,truth,1 hub_private_repo
4.49.0 5.27.1 str,any,1 output_dir
4.55.0 5.27.1 bool,truth,?,negatable average_tokens_across_devices
4.55.0 5.27.1 bool|dict|str,any,1 liger_kernel_config
4.55.0 5.27.1 str,any,1 hub_revision
4.56.2 5.27.1 any,any,1 parallelism_config
5.3.0 5.27.1 bool,truth,? enable_jit_checkpoint use_cache
5.3.0 5.27.1 bool|str,truth,? include_num_input_tokens_seen
5.3.0 5.27.1 float,float,1 warmup_steps
5.3.0 5.27.1 str,any,1 project trackio_space_id train_sampling_strategy
5.27.1 5.27.1 bool,truth,1 ddp_static_graph
5.27.1 5.27.1 bool,truth,? activation_checkpointing
5.27.1 5.27.1 bool,truth,?,negatable dataloader_in_order
5.27.1 5.27.1 dict|str,any,1 activation_checkpointing_kwargs
5.27.1 5.27.1 str,any,1 dataloader_multiprocessing_context trackio_bucket_id trackio_static_space_id
5.27.1 5.27.1 str,any,? fsdp
"""

# A field, then choices of it.
CHOICES = """
4.11.0 4.17.0 fp16_backend amp
4.11.0 4.28.1 xpu_backend ccl mpi
4.11.0 4.49.0 evaluation_strategy epoch no steps
4.11.0 4.56.2 fp16_backend apex auto
4.11.0 5.27.1 hub_strategy all_checkpoints checkpoint end every_save
4.11.0 5.27.1 log_level critical debug error info passive warning
4.11.0 5.27.1 log_level_replica critical debug error info passive warning
4.11.0 5.27.1 logging_strategy epoch no steps
4.11.0 5.27.1 lr_scheduler_type constant constant_with_warmup cosine cosine_with_restarts linear polynomial
4.11.0 5.27.1 save_strategy epoch no steps
4.17.0 4.17.0 half_precision_backend amp
4.17.0 4.49.0 optim adamw_hf
4.17.0 4.56.2 half_precision_backend apex auto
4.17.0 5.3.0 optim adamw_apex_fused
4.17.0 5.27.1 optim adafactor adamw_torch adamw_torch_xla
4.21.1 4.21.1 torchdynamo fx2trt-fp16
4.21.1 4.26.0 torchdynamo eager fx2trt nvfuser
4.21.1 4.28.1 fp16_backend cuda_amp
4.21.1 4.28.1 half_precision_backend cuda_amp
4.21.1 4.56.2 fp16_backend cpu_amp
4.21.1 4.56.2 half_precision_backend cpu_amp
4.21.1 5.27.1 optim adagrad adamw_bnb_8bit sgd
4.26.0 4.26.0 torch_compile_backend aot_cudagraphs aot_eager aot_nvfuser eager fx2trt inductor ipex nvfuser ofi onnxrt
4.26.0 4.26.0 torch_compile_mode default max-autotune reduce-overhead
4.26.0 4.26.0 torchdynamo aot_cudagraphs aot_eager aot_nvfuser inductor ipex ofi onnxrt
4.26.0 4.28.1 xpu_backend gloo
4.26.0 5.27.1 optim adamw_anyprecision
4.28.1 5.27.1 lr_scheduler_type inverse_sqrt
4.28.1 5.27.1 optim adamw_torch_fused
4.36.0 4.56.2 ddp_backend ccl
4.36.0 5.27.1 ddp_backend gloo hccl mpi nccl
4.36.0 5.27.1 log_level detail
4.36.0 5.27.1 log_level_replica detail
4.36.0 5.27.1 lr_scheduler_type reduce_lr_on_plateau
4.36.0 5.27.1 optim adamw_8bit adamw_torch_npu_fused lion_32bit lion_8bit paged_adamw_32bit paged_adamw_8bit
    paged_lion_32bit paged_lion_8bit rmsprop
4.46.1 5.27.1 ddp_backend cncl mccl
4.46.1 5.27.1 eval_strategy epoch no steps
4.46.1 5.27.1 lr_scheduler_type cosine_with_min_lr warmup_stable_decay
4.46.1 5.27.1 optim adalomo adamw_torch_4bit ademamix ademamix_8bit galore_adafactor galore_adafactor_layerwise
    galore_adamw galore_adamw_8bit galore_adamw_8bit_layerwise galore_adamw_layerwise grokadamw lomo
    paged_ademamix_32bit paged_ademamix_8bit rmsprop_bnb rmsprop_bnb_32bit rmsprop_bnb_8bit schedule_free_adamw
    schedule_free_sgd
4.48.0 5.27.1 save_strategy best
4.49.0 5.27.1 optim adamw_torch_8bit apollo_adamw apollo_adamw_layerwise schedule_free_radam
4.55.0 5.27.1 lr_scheduler_type cosine_warmup_with_min_lr
4.55.0 5.27.1 optim stable_adamw
5.3.0 5.27.1 ddp_backend xccl
5.3.0 5.27.1 train_sampling_strategy group_by_length random sequential
5.27.1 5.27.1 dataloader_multiprocessing_context fork forkserver spawn
5.27.1 5.27.1 lr_scheduler_type greedy
5.27.1 5.27.1 train_sampling_strategy batch_rebalance
"""
