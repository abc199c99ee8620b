"""What a job for the built-in trainer gets: its task, model, options and the packages that its container installs."""

from collections.abc import Sequence

from sm_launch.entry_points.hf.options import extra_packages
from sm_launch.entry_points.hf.releases import release, requirements, tensorboard_requirements
from sm_launch.entry_points.shared.arguments import FALSE_WORDS, TRUE_WORDS
from sm_launch.entry_points.shared.instances import INSTANCES
from sm_launch.entry_points.shared.tasks import TASKS
from sm_launch.errors import refusal
from sm_launch.plan import Plan
from sm_launch.spec import JobSpec, Option, make_spec

DEFAULT_TASK = "mlm"
DEEPSPEED_PIN = "deepspeed==0.20.3"
# The trainer launches one of its kernels directly, so another release needs a look at hf/kernels/cross_entropy.py.
LIGER_PIN = "liger-kernel==0.8.7"
# With no task and no data, a job adapts DistilBERT to the sample text.
DEFAULT_JOB_HOSTS = 2
_DEFAULT_JOB_OPTIONS = {
    "max_steps": "24",
    "per_device_train_batch_size": "8",
    "max_seq_length": "64",
    "learning_rate": "5e-5",
    "max_eval_examples": "128",
}


def settle(spec: JobSpec) -> JobSpec:
    """The trainer's options ``task`` and ``model`` are the job keys of those names, however they were given."""
    given = {key: value for key, value in spec.hyperparameters.items() if key in ("task", "model")}
    if spec.script or not given:
        return spec
    values, origins = spec.model_dump(exclude_unset=True), dict(spec._origins)
    for key, value in given.items():
        del values["hyperparameters"][key]
        if value is None:
            continue
        if getattr(spec, key) not in (None, value):
            other = f"the hyperparameter {key} is {value}{spec._where(f'hyperparameters.{key}')}"
            raise refusal(f"the {key} is {getattr(spec, key)}{spec._where(key)}, but {other}.", f"Give only --{key}.")
        values[key] = value
        if f"hyperparameters.{key}" in origins:
            origins[key] = origins[f"hyperparameters.{key}"]
    return make_spec(values, origins)


def options(spec: JobSpec, is_default_job: bool) -> dict[str, Option]:
    task = spec.task or DEFAULT_TASK
    model = spec.model or TASKS[task].default_model
    defaults = _DEFAULT_JOB_OPTIONS if is_default_job else {}
    if "num_train_epochs" in spec.hyperparameters:
        defaults = {key: value for key, value in defaults.items() if key != "max_steps"}
    return {"task": task, "model": model, **defaults, **spec.hyperparameters}


def refuse_without_data(plan: Plan) -> None:
    if plan.task and "train" not in plan.channels:
        served = " and ".join(name for name, task in TASKS.items() if not task.data_wanted)
        fix = f"Add --data PATH, with {TASKS[plan.task].data_wanted}."
        raise refusal(f"the task {plan.task} needs data: the sample text serves only {served}.", fix)


def with_requirements(plan: Plan, file_names: Sequence[str] | None, is_read: bool = False) -> Plan:
    """The plan with what its container has to install to read these files, or with None, any files.

    If the data ``is_read`` whole on this machine, the job has no encoding left to guess.
    """
    image = plan.image
    if not (plan.task and image):
        return plan
    from sm_launch.entry_points.data.discovery import guessing_packages, packages_for

    python = (3, image.python_minor)
    if plan.sagemaker.image_uri:
        # The user's own image gets only what the job is known to need.
        lines = list(packages_for(file_names or [], python))
    else:
        lines = [*requirements(image.torch, image.transformers), *packages_for(file_names, python)]
        lines += tensorboard_requirements(image.torch, image.transformers)
        if not (is_read or plan.options.get("encoding")):
            lines += guessing_packages(python)
    lines += extra_packages.requirements(plan.options, image.torch)
    if "mlflow" in lines and plan.environment.get("MLFLOW_TRACKING_URI", "").startswith("arn:"):
        lines.append("sagemaker-mlflow")
    if installs_liger(plan):
        lines.append(LIGER_PIN)
    if plan.zero is not None:
        lines.append("deepspeed" if plan.sagemaker.image_uri else DEEPSPEED_PIN)
    if TASKS[plan.task].reads_chats:
        # Chat templates are written in Jinja.
        lines.append("jinja2>=3.1")
    return plan.model_copy(update={"requirements": tuple(lines)})


def installs_liger(plan: Plan) -> bool:
    """Unasked, only where it is sure to help and pip is sure to find it: a failed installation would end the job."""
    instance, image = INSTANCES.get(plan.instance or ""), plan.image
    if not (plan.task and image and instance and instance.gpu):
        return False
    if instance.gpu.capability < (8, 0) or release(image.torch) < (2, 5):
        return False
    options = {name.replace("-", "_"): str(value).lower() for name, value in plan.options.items()}
    if options.get("use_liger_kernel") in TRUE_WORDS + FALSE_WORDS:
        return options["use_liger_kernel"] in TRUE_WORDS
    is_stock = options.get("fast_path") in FALSE_WORDS
    return TASKS[plan.task].generates and not (is_stock or plan.sagemaker.image_uri or plan.has_closed_network)
