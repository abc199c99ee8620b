"""``--zero``: how DeepSpeed and its configuration reach the built-in trainer or a user's script."""

import json

from sm_launch.entry_points.hf.options.extra_packages import wants_quantization
from sm_launch.entry_points.hf.releases import release
from sm_launch.entry_points.worker.deepspeed_hooks import VARIABLE
from sm_launch.errors import refusal
from sm_launch.plan import Plan
from sm_launch.planning.builtin_trainer import DEEPSPEED_PIN
from sm_launch.planning.survey import Survey
from sm_launch.planning.workload import LOWEST_STAGE
from sm_launch.spec import JobSpec

CONFIGURATION = "_sm_launch/deepspeed.json"
# DeepSpeed's own bucket of 5e8 elements takes gigabytes of a GPU, and `auto` needs a model with a hidden_size.
_BUCKET = 50_000_000
_REHEARSED_BUCKET = 2_000_000
_OLDEST_TORCH = (2, 1)
# These optimizers take a norm or a factor over each layer's matrix.
_BY_LAYER = ("lamb", "adafactor", "galore", "apollo", "lomo", "adalomo", "muon")


def apply(plan: Plan, spec: JobSpec, survey: Survey) -> Plan:
    if plan.zero is None:
        return plan
    _refuse_conflicts(plan, plan.zero)
    options, environment, written = {}, {VARIABLE: CONFIGURATION}, configuration(plan)
    if not plan.task:
        if not survey.script:
            return plan
        _refuse_script(plan, survey)
        if survey.facts.parses_training_arguments:
            options["deepspeed"] = CONFIGURATION
        else:
            # For an Accelerator. A TrainingArguments gets the file from the worker, as it is made.
            environment.update(ACCELERATE_USE_DEEPSPEED="true", ACCELERATE_DEEPSPEED_CONFIG_FILE=CONFIGURATION)
            # DeepSpeed clips within the backward pass, so it never hears of the script's own call.
            if survey.facts.clips_at is None:
                note = "In a loop of your own with an Accelerator, DeepSpeed clips gradients at 1.0."
                plan = plan.adding(notes=[note])
            else:
                written["gradient_clipping"] = survey.facts.clips_at
    text = json.dumps(written, indent=2) + "\n"
    return plan.adding(generated={CONFIGURATION: text}, options=options, environment=environment)


def configuration(plan: Plan) -> dict[str, object]:
    """Transformers or Accelerate fills in each ``auto`` from the job's own arguments."""
    on_cpu = plan.is_rehearsed_on_cpu
    bucket = _REHEARSED_BUCKET if on_cpu else _BUCKET
    zero: dict[str, object] = {"stage": plan.zero, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
    # Overlap needs all workers to use the same weights. Later stages need that anyway, and our trainer sees to it.
    if plan.zero in (2, 3) or (plan.zero == 1 and plan.task):
        zero["overlap_comm"] = True
    if plan.zero == 3:
        zero.update(
            stage3_prefetch_bucket_size=bucket,
            stage3_param_persistence_threshold=10_000,
            stage3_max_live_parameters=4 * bucket,
            stage3_max_reuse_distance=4 * bucket,
            stage3_gather_16bit_weights_on_model_save=True,
        )
    host = {"device": "cpu", "pin_memory": not on_cpu}
    if plan.offload != "none":
        zero["offload_optimizer"] = host
    if plan.offload == "all":
        zero["offload_param"] = host
    return {
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "fp16": {"enabled": "auto"},
        "bf16": {"enabled": "auto"},
        "zero_optimization": zero,
        # The job's own optimizer also runs in host memory. DeepSpeed's would be compiled on the paid instance.
        "zero_force_ds_cpu_optimizer": False,
        "checkpoint": {"use_node_local_storage": not plan.traits.shares_disk},
    }


def _refuse_conflicts(plan: Plan, stage: int) -> None:
    flag = f"--zero {stage}"
    if plan.launcher == "smtc" or plan.smddp:
        other = "--smddp" if plan.smddp else "--smtc"
        raise refusal(f"{flag} cannot be combined with {other}: DeepSpeed runs on plain NCCL.", "Drop one of them.")
    own: list[str] = [name for name in ("deepspeed", "deepspeed_config", "fsdp") if name in plan.options]
    own += [name for name in ("ACCELERATE_DEEPSPEED_CONFIG_FILE", "ACCELERATE_USE_FSDP") if name in plan.environment]
    if own:
        raise refusal(f"{flag} writes DeepSpeed's configuration, and the job also gives {own[0]}.", "Drop one of them.")
    least = LOWEST_STAGE[plan.offload]
    if stage < least:
        fix = f"Use --zero {least}{' or higher' if least < 3 else ''}, or drop --offload."
        raise refusal(f"ZeRO stage {stage} has no --offload {plan.offload}.", fix)
    if plan.task and wants_quantization(plan.options):
        raise refusal(
            f"{flag} cannot be combined with quantization: DeepSpeed cannot shard packed weights.",
            "Drop one of them. The adapters' optimizer is too small to be worth sharding.",
        )
    optimizer = str(plan.options.get("optim", ""))
    if optimizer.lower().startswith(_BY_LAYER):
        raise refusal(
            f"the optimizer {optimizer} needs each layer's weights whole, and DeepSpeed gives it flat pieces.",
            "Leave out --zero, or use --hp optim=adamw_torch.",
        )
    if plan.image and not plan.sagemaker.image_uri and release(plan.image.torch) < _OLDEST_TORCH:
        message = f"{flag} needs torch 2.1 or later, and the image has {plan.image.torch}."
        raise refusal(message, "Choose a newer image.")


def _refuse_script(plan: Plan, survey: Survey) -> None:
    if not survey.facts.uses_accelerate:
        raise refusal(
            f"--zero needs a script that trains with Transformers' Trainer or an Accelerator, and {plan.script} "
            "shows neither.",
            "Drop --zero. A script that calls deepspeed.initialize itself runs without it.",
        )
    image = plan.image
    if image and not (survey.has_requirements or plan.sagemaker.image_uri):
        raise refusal(
            f"--zero needs DeepSpeed, which the image ({image}) lacks.",
            f"Put {DEEPSPEED_PIN} in a requirements.txt beside the script.",
        )
