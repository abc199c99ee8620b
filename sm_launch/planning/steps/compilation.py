"""``--compile``: how the wish for ``torch.compile`` reaches the built-in trainer or a user's script."""

from sm_launch.entry_points.hf.releases import release
from sm_launch.entry_points.shared.arguments import FALSE_WORDS
from sm_launch.errors import refusal
from sm_launch.plan import Plan
from sm_launch.planning.survey import Survey
from sm_launch.spec import JobSpec

_BACKEND_VARIABLE = "ACCELERATE_DYNAMO_BACKEND"


def apply(plan: Plan, spec: JobSpec, survey: Survey) -> Plan:
    is_script_missing = spec.script and not survey.script
    if not spec.compile or is_script_missing:
        return plan
    facts, image = survey.facts, plan.image
    if spec.smtc:
        raise refusal("--compile and --smtc are two compilers, and a job takes one.", "Drop one of them.")
    if image and not spec.image and release(image.torch) < (2, 0):
        fix = "Drop --compile, or choose a version and an instance that have torch 2."
        raise refusal(f"torch.compile needs torch 2, and this job's image has {image}.", fix)
    if facts.compile_option:
        return _by_option(plan, spec, *facts.compile_option)
    if plan.task or facts.parses_training_arguments:
        return _by_option(plan, spec, "torch_compile", "true")
    if facts.uses_accelerate:
        if (spec.environment.get(_BACKEND_VARIABLE) or "").lower() == "no":
            raise refusal(f"--compile was given, but {_BACKEND_VARIABLE} turns compiling off.", "Drop one of them.")
        return (
            plan if _BACKEND_VARIABLE in plan.environment else plan.adding(environment={_BACKEND_VARIABLE: "inductor"})
        )
    if facts.calls_compile:
        message = f"--compile changes nothing: {spec.script} decides by itself whether to call torch.compile."
        return plan.with_warning(message, "If an option of it does that, set it with --hp.")
    raise refusal(
        f"--compile cannot reach {spec.script}, which has no --compile option and uses neither Trainer nor Accelerate.",
        "Give it a switch --compile that runs model = torch.compile(model), or drop --compile.",
    )


def _by_option(plan: Plan, spec: JobSpec, key: str, value: str | None) -> Plan:
    spellings = [name for name in spec.hyperparameters if name.replace("-", "_") == key.replace("-", "_")]
    for name in spellings:
        if spec.hyperparameters[name] is None or str(spec.hyperparameters[name]).lower() in FALSE_WORDS:
            where = spec._where(f"hyperparameters.{name}")
            raise refusal(f"--compile was given, but the option {name}{where} turns it off.", "Drop one of them.")
    if spellings:
        return plan
    if value is None:
        raise refusal(f"the option --{key} of {spec.script} takes one of its own choices.", f"Add --hp {key}=CHOICE.")
    return plan.adding(options={key: value})
