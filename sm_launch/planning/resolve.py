"""``resolve``: each decision about a job, made once, without network or disk."""

from pathlib import PurePosixPath

from sm_launch import names
from sm_launch.catalog.images import instance_named
from sm_launch.entry_points.shared.instances import Instance
from sm_launch.entry_points.shared.tasks import TASKS
from sm_launch.entry_points.worker import trainer_hooks
from sm_launch.errors import JobError
from sm_launch.plan import TRAINER, Plan, SdkSettings
from sm_launch.planning import builtin_trainer
from sm_launch.planning.steps import (
    compilation,
    deepspeed_config,
    image,
    inputs,
    key_rules,
    lr_scaling,
    nccl,
    process_count,
    throughput_run,
    time_limit,
    trial_seeds,
    zero_stage,
)
from sm_launch.planning.survey import Survey, choose_backend
from sm_launch.runs import metrics
from sm_launch.spec import JobSpec, SdkKeys
from sm_launch.traits import BACKENDS, backend_package, traits_of

# These steps decide what a backend needs to know before it places the job on hosts.
FIRST_STEPS = (key_rules, image, time_limit, compilation)
# These follow, since they depend on the hosts and their workers.
LAST_STEPS = (process_count, inputs, lr_scaling, nccl, zero_stage, deepspeed_config, throughput_run, trial_seeds)


def resolve(spec: JobSpec, survey: Survey) -> Plan:
    """Never refuses. What could not be decided is left out, and the cause is among the plan's findings."""
    plan = _as_asked(spec, survey)
    # Every backend sees the job, so that a rehearsal finds the mistakes in another backend's keys.
    placing = [backend_package(name).place for name in BACKENDS]
    for apply in [step.apply for step in FIRST_STEPS] + placing + [step.apply for step in LAST_STEPS]:
        try:
            plan = apply(plan, spec, survey)
        except JobError as error:
            plan = plan.adding(findings=error.findings)
    plan = plan.model_copy(update={"notes": (*_notes(plan), *plan.notes)})
    return builtin_trainer.with_requirements(plan, None)


def _as_asked(spec: JobSpec, survey: Survey) -> Plan:
    """What follows from the job's keys and the survey alone."""
    backend = choose_backend(spec, survey.role)
    traits = traits_of(backend)
    instance = instance_named(spec.instances[0]) if spec.instance and traits.has_sagemaker_containers else None
    is_default_job = survey.uses_sample and not spec.task
    nodes = builtin_trainer.DEFAULT_JOB_HOSTS if is_default_job and traits.is_rehearsal and not instance else 1
    task = None if spec.script else spec.task or builtin_trainer.DEFAULT_TASK
    return Plan(
        name=spec.name or names.stamped(task or PurePosixPath(survey.script or "").stem, survey.stamp),
        backend=backend,
        launcher="smtc" if spec.smtc else "ddp",
        task=task,
        source_dir=survey.source_dir,
        dependencies=survey.dependencies,
        repository=survey.repository,
        script=survey.script or spec.script or TRAINER,
        handlers=survey.handlers,
        taken_names=survey.taken_names,
        libraries=tuple(sorted(survey.facts.libraries)),
        options=builtin_trainer.options(spec, is_default_job) if task else spec.hyperparameters,
        declared=survey.facts.declared_for(spec.arguments),
        as_typed=() if task else spec.arguments,
        environment=_environment(spec, instance),
        secrets={name: secret_id for name, secret_id in spec.secrets.items() if secret_id},
        compile=spec.compile,
        channels=survey.channels,
        output_dir=survey.output_dir,
        timeouts=spec.launcher,
        instance=instance.name if instance else None,
        nodes=spec.nodes or nodes,
        procs=spec.procs,
        smddp=spec.smddp,
        role=survey.role,
        region=survey.region,
        sagemaker=_sdk_settings(spec),
        has_closed_network=survey.network.is_closed,
        price=survey.price,
        budget=spec.budget,
        skip_checks=spec.skip_checks,
        is_kept_local=spec.is_kept_local,
        uses_sample=survey.uses_sample,
        is_default_job=is_default_job,
        findings=survey.findings,
    )


def _environment(spec: JobSpec, instance: Instance | None) -> dict[str, str]:
    ours = {"SM_LAUNCH_SPOT": "1"} if spec.spot else {}
    if spec.auto_checkpoints is not True:
        ours[trainer_hooks.VARIABLE] = f"{spec.auto_checkpoints:g}"
    if spec.smtc and instance:
        ours["GPU_NUM_DEVICES"] = str(spec.procs or instance.gpus)
    return {**ours, **{name: value for name, value in spec.environment.items() if value is not None}}


def _sdk_settings(spec: JobSpec) -> SdkSettings:
    keywords = spec.model_dump(include=set(SdkKeys.model_fields), exclude_none=True)
    given = {each["Name"]: each["Regex"] for each in spec.metric_definitions if len(each) == 2}
    task = TASKS[spec.task or builtin_trainer.DEFAULT_TASK]
    tested = (*task.metrics, "f1_micro") if spec.data.get("test") else ()
    patterns = metrics.definitions(bool(spec.script), given, tested)
    optional = {
        "use_spot_instances": spec.spot,
        "image_uri": spec.image,
        "tags": [{"Key": key, "Value": value} for key, value in spec.tags.items()],
        "metric_definitions": [{"Name": name, "Regex": regex} for name, regex in patterns.items()],
    }
    return SdkSettings.model_validate(keywords | {key: value for key, value in optional.items() if value})


def _notes(plan: Plan) -> tuple[str, ...]:
    notes = []
    if kept_back := [key for key in plan.options if key.startswith("sagemaker_")]:
        notes.append(f"{', '.join(kept_back)} will not reach the script: such names are for AWS's toolkit.")
    if plan.uses_sample:
        notes.append("No data was given, so this trains on Python's language reference. Add yours with --data.")
    if plan.running_size != (plan.nodes, plan.workers):
        hosts, workers = plan.running_size
        notes.append(
            f"The rehearsal is scaled down from {plan.nodes} x {plan.workers} workers to "
            f"{hosts} x {workers}; the flags --nodes and --procs change that."
        )
    if plan.traits.is_rehearsal and plan.smddp:
        notes.append("SMDDP exists only in AWS's images, so the rehearsal uses plain DDP.")
    return tuple(notes)
