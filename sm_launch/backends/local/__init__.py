"""The rehearsal: the real bundle and launchers on this machine, scaled down, with no Docker, no root and no AWS."""

import re
from typing import Literal

from sm_launch.catalog.images import TRAINING_IMAGES, Image
from sm_launch.errors import refusal
from sm_launch.plan import Plan, Rehearsal
from sm_launch.planning.survey import Survey
from sm_launch.spec import JobSpec
from sm_launch.traits import Traits

TRAITS = Traits("this machine", is_rehearsal=True)
MOST_REHEARSED_WORKERS = 32
_AWS_TAG = re.compile(r"pytorch-(?:trcomp-)?training:(\d+(?:\.\d+)+)-(?:transformers(\d+(?:\.\d+)+)-)?[cg]pu-(py3\d+)")
_NEWER_AWS_TAG = re.compile(r"/pytorch:(\d+(?:\.\d+)+)-\w+-amzn2023-sagemaker")


def place(plan: Plan, spec: JobSpec, survey: Survey) -> Plan:
    if plan.backend != "local":
        return plan

    def from_flag(key: Literal["nodes", "procs"]) -> int | None:
        return None if key in spec._origins else getattr(spec, key)

    hosts, workers = from_flag("nodes") or min(plan.nodes, 1 if survey.xla_is_single else 2), from_flag("procs") or 1
    if survey.xla_is_single and hosts * workers > 1:
        raise refusal("this torch-xla lacks AWS's spawners, so it rehearses one process.", "Drop --nodes and --procs.")
    if hosts * workers > MOST_REHEARSED_WORKERS:
        raise refusal(
            f"a rehearsal has at most {MOST_REHEARSED_WORKERS} workers, not {hosts * workers}.",
            "Put nodes in a job file or give it with --set nodes=N: the rehearsal is then scaled down.",
        )
    uses_gpus = from_flag("procs") and len(survey.gpus) >= hosts * workers
    # A process that spreads its model or starts its own workers gets all of its host's share.
    needs_all = workers == 1 and (survey.processes.spreads or survey.processes.spawns or survey.processes.may_spread)
    each = len(survey.gpus) // hosts if needs_all else workers
    gpus = survey.gpus[: hosts * each] if uses_gpus else ()
    rehearsal = Rehearsal(
        hosts=hosts,
        workers=workers,
        python=survey.python,
        gpus=gpus,
        interrupt_after=spec.interrupt_after,
        image=_image(plan, spec),
        is_python_given=bool(spec.python),
        has_time_limit=bool(plan.instance) or "max_run" in spec.model_fields_set,
        is_single_process=survey.xla_is_single,
    )
    return plan.model_copy(update={"rehearsal": rehearsal})


def _image(plan: Plan, spec: JobSpec) -> Image | None:
    """The image that the job names, by its address, its instance or a release. Only AWS's tags tell what is in one."""
    if spec.image:
        if newer := _NEWER_AWS_TAG.search(spec.image):
            return _newest(None, newer[1], has_transformers=False)
        tag = _AWS_TAG.search(spec.image)
        return tag and (_newest(tag[2], tag[1], bool(tag[2])) or Image(tag[2], tag[1], tag[3]))
    if plan.instance or not (spec.transformers_version or spec.pytorch_version):
        return plan.image
    has_transformers = bool(spec.transformers_version or spec.framework == "huggingface" or plan.task)
    found = _newest(spec.transformers_version, spec.pytorch_version, has_transformers)
    found = found or _newest(spec.transformers_version, spec.pytorch_version, not has_transformers)
    if not (found or spec.python):
        fix = "Add --instance to see the choices, or rehearse on releases of your own with --python."
        raise refusal("no training image has the releases that transformers_version and pytorch_version name.", fix)
    return found


def _newest(transformers: str | None, torch: str | None, has_transformers: bool) -> Image | None:
    fitting = (
        image
        for image in reversed(TRAINING_IMAGES)
        if bool(image.transformers) == has_transformers
        and f"{image.transformers}.".startswith(f"{transformers}." if transformers else "")
        and f"{image.torch}.".startswith(f"{torch}." if torch else "")
    )
    return next(fitting, None)
