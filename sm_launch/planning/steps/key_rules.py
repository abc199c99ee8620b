"""What a job's keys may not say together, and what its instance cannot do."""

from collections.abc import Iterator

from sm_launch import names
from sm_launch.catalog.images import COMPILER_FAMILIES, RETIRED_FAMILIES
from sm_launch.entry_points.shared.arguments import pieces_of
from sm_launch.entry_points.shared.instances import INSTANCES, Instance
from sm_launch.errors import CheckName, Finding, suggestion
from sm_launch.plan import Plan
from sm_launch.planning.survey import Survey
from sm_launch.spec import JobSpec


def apply(plan: Plan, spec: JobSpec, survey: Survey) -> Plan:
    found = [*_of_keys(plan, spec), *_deprecations(spec, plan.hardware)]
    if plan.hardware:
        found += [*_of_instance(spec, plan.hardware), *_of_account(plan, spec)]
    return plan.adding(findings=found)


def _error(message: str, fix: str, check: CheckName | None = None) -> Finding:
    return Finding("error", message, fix, check)


def _of_keys(plan: Plan, spec: JobSpec) -> Iterator[Finding]:
    if spec.script and (spec.task or spec.model):
        fix = "Drop the script to use the built-in trainer, or pass the script its option with --hp."
        yield _error(f"a script and {'--task' if spec.task else '--model'} were both given.", fix)
    if not spec.script and not all(piece.key for piece in pieces_of(spec.arguments)):
        yield _error("the built-in trainer takes only options after --.", "Put a script's name before the --.")
    if spec.source_dir and not spec.script:
        yield _error("a source folder was given without a script.", "Name the script in it that trains.")
    if not plan.traits.is_rehearsal and spec.interrupt_after and "interrupt_after" not in spec._origins:
        yield _error("--interrupt-after is for rehearsals, and this job would be submitted.", "Add --backend local.")
    if spec.smtc and spec.smddp:
        yield _error("the Training Compiler does not work with SMDDP.", "Drop --smtc or --smddp.", "compiler")
    if bool(spec.subnets) != bool(spec.security_group_ids):
        yield _error("a VPC needs both subnets and security_group_ids.", "Set the other one too.")
    if spec.spot and spec.keep_alive_period_in_seconds:
        yield _error("spot instances cannot be kept warm.", "Drop --spot or keep_alive_period_in_seconds.", "spot")
    if spec.spot and spec.training_plan:
        yield _error("a training plan's instances are reserved, not spot.", "Drop --spot or training_plan.", "spot")
    if spec.max_wait and not spec.spot:
        message = f"max_wait applies only to spot jobs{spec._where('max_wait')}."
        yield _error(message, "Add --spot, or drop it.", "spot")
    if not spec.script and spec.input_mode == "Pipe":
        yield _error("the built-in trainer reads files, not pipes.", "Set input_mode to File or FastFile.")
    if not spec.script and any(spec.data.values()) and not spec.data.get("train"):
        yield _error("the built-in trainer reads the channel train, which is not given.", "Add --data train=PATH.")
    if any(set(definition) != {"Name", "Regex"} for definition in spec.metric_definitions):
        yield _error("a metric definition lacks its Name or its Regex.", "Give each one both.")
    if spec.name and not (names.is_run_name(spec.name) and (names.is_job_name(spec.name) or not plan.instance)):
        yield _error(
            f"{spec.name!r} cannot be a job's name{spec._where('name')}.",
            f"SageMaker takes up to 63 letters, digits and inner hyphens, such as {names.tidy(spec.name)}.",
            # The check cannot be skipped for a name that no folder can have.
            "name" if names.is_run_name(spec.name) else None,
        )


def _of_account(plan: Plan, spec: JobSpec) -> Iterator[Finding]:
    if plan.role and not names.ROLE.fullmatch(plan.role):
        yield _error(f"{plan.role} is not an IAM role{spec._where('role')}.", names.ROLE_FIX)
    if plan.region and not names.is_region(plan.region):
        yield _error(f"{plan.region} is not an AWS region{spec._where('region')}.", "Give one such as us-east-1.")
    elif spec.training_plan and plan.region not in (None, region := spec.training_plan.split(":")[3]):
        message = f"the training plan{spec._where('training_plan')} is in {region}, and the job in {plan.region}."
        yield _error(message, f"Add --region {region}.")


def _of_instance(spec: JobSpec, instance: Instance) -> Iterator[Finding]:
    if spec.smtc and spec.image:
        yield _error("the Training Compiler runs only in AWS's own images.", "Drop image or --smtc.", "compiler")
    if instance.name not in INSTANCES:
        fix = suggestion(instance.name, INSTANCES, "Name a SageMaker training instance, such as ml.g5.xlarge.")
        yield _error(f"{spec.instances[0]} is not a known instance type{spec._where('instance')}.", fix, "instance")
        return
    if spec.procs and instance.gpus and spec.procs > instance.gpus and not spec.is_kept_local:
        message = f"{instance.name} has {instance.gpus} GPUs, too few for {spec.procs} workers."
        yield _error(message, "Lower --procs.", "instance")
    if spec.volume_kms_key and instance.nvme_gb:
        message = f"SageMaker refuses volume_kms_key{spec._where('volume_kms_key')} on {instance.name}."
        yield _error(message, "Drop it: the instance has NVMe disks, which its hardware encrypts.", "volume")
    if spec.smtc and instance.family not in COMPILER_FAMILIES:
        fix = f"Use one of the families {', '.join(COMPILER_FAMILIES)}, or drop --smtc."
        yield _error(f"the Training Compiler does not run on {instance.name}.", fix, "compiler")
    if spec.smddp and not instance.smddp:
        fix = f"Use {', '.join(name for name, row in INSTANCES.items() if row.smddp)}, or drop --smddp."
        yield _error(f"SageMaker's data parallel library does not run on {instance.name}.", fix, "smddp")
    elif spec.smddp and spec.procs not in (None, instance.gpus) and not spec.is_kept_local:
        yield _error(f"SMDDP always uses all {instance.gpus} GPUs of an instance.", "Drop --procs.", "smddp")


def _deprecations(spec: JobSpec, instance: Instance | None) -> Iterator[Finding]:
    ended = {}
    if instance and instance.family in RETIRED_FAMILIES:
        successors = "ml.g5 or ml.g6e (ml.p4d.24xlarge for the largest jobs)"
        if spec.smtc:
            successors = "ml.g4dn.12xlarge or ml.g5.12xlarge, which the compiler supports"
        ended[f"AWS has deprecated {instance.family} instances, so SageMaker may never find one"] = successors
    if spec.smtc:
        ended["the Training Compiler gets no more releases"] = "torch.compile on a current image"
    if ended:
        fix = f"Today's alternative: {', and '.join(ended.values())}."
        yield Finding("warning", "; ".join(ended) + ".", fix, "deprecated")
