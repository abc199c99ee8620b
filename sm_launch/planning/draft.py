"""A job as far as it can be decided before it is checked. This is what every check is given."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from packaging.utils import canonicalize_name
from packaging.version import Version

from sm_launch.analysis.program import Program
from sm_launch.bundle import downloads, packing, requirements_file
from sm_launch.catalog.images import TRAINING_IMAGES
from sm_launch.catalog.model_shapes import ModelShape, shape_of
from sm_launch.console import Console
from sm_launch.errors import collecting
from sm_launch.plan import MODEL_CHANNEL, Plan
from sm_launch.planning import builtin_trainer
from sm_launch.planning.fallbacks import resolve_all
from sm_launch.planning.named_model import NamedModel, named_model
from sm_launch.planning.survey import Network, Purpose, survey
from sm_launch.planning.workload import GivenOptions, model_shape
from sm_launch.spec import JobSpec


@dataclass(frozen=True, eq=False)
class Draft:
    # It may have faults already: with an instance its image can be None, and a channel's path need not exist.
    plan: Plan
    # None for the built-in trainer, and for a script that is not there.
    program: Program | None
    # Empty if it could not be collected.
    contents: packing.Bundle
    # Given a dotted job key, " (job.yaml, line 9)" or nothing.
    where: Callable[[str], str]
    # The channels that are not downloaded yet, as the survey has them.
    urls: dict[str, tuple[str, str]] = field(default_factory=dict)
    # False for an estimator before its ``fit``: more options and channels may come, so none counts as missing.
    is_complete: bool = True
    # Options whose values only a pipeline's execution will give.
    deferred: frozenset[str] = frozenset()
    purpose: Purpose = "dry-run"
    network: Network = field(default_factory=Network)
    # The model's config.json, if the hub was asked for it.
    hub_config: dict[str, object] = field(default_factory=dict)

    @functools.cached_property
    def model(self) -> NamedModel | None:
        return named_model(self.plan, self.program)

    @functools.cached_property
    def shape(self) -> ModelShape | None:
        """Of the built-in trainer's model. The hub's answer counts for more than a size that the name gives."""
        here = model_shape(GivenOptions(self.plan.options), self.plan.channels.get(MODEL_CHANNEL))
        return here if here and here.layers else shape_of(self.hub_config) or here

    @property
    def choices(self) -> list["Draft"]:
        """The job on each of its instance types."""
        return [replace(self, plan=each) for each in self.plan.choices] if self.plan.fallbacks else [self]


def draft(spec: JobSpec, purpose: Purpose = "dry-run") -> Draft:
    """Whatever stood in the way of a decision is among the plan's findings."""
    spec = builtin_trainer.settle(spec)
    surveyed = survey(spec, purpose)
    plan = resolve_all(spec, surveyed, purpose)
    found, contents = list(plan.findings), {}
    with collecting(found):
        contents = packing.collect(plan)
    required = {"required_transformers": _required_release(plan, contents), "pinned": tuple(_pinned(contents))}
    plan = plan.with_findings(found).model_copy(update={} if plan.task else required)
    return Draft(
        plan, surveyed.program, contents, spec._where, surveyed.urls, purpose=purpose, network=surveyed.network
    )


def _required_release(plan: Plan, contents: packing.Bundle) -> str | None:
    """The Transformers that a script's requirements put in place of the image's, or the nearest that an image has."""
    if not plan.transformers:
        return None
    for line in requirements_file.read(contents):
        wanted = line.requirement
        if wanted and wanted.name.lower() == "transformers" and plan.transformers not in wanted.specifier:
            named = [each.version for each in wanted.specifier if each.operator == "==" and "*" not in each.version]
            known = [image.transformers for image in TRAINING_IMAGES if image.transformers]
            return max(wanted.specifier.filter(named or known), key=Version, default=None)
    return None


def _pinned(contents: packing.Bundle) -> Iterator[str]:
    for wanted in filter(None, (line.requirement for line in requirements_file.read(contents))):
        limits = (each for each in wanted.specifier if each.operator in ("==", "~=", "<", "<="))
        yield from (f"{canonicalize_name(wanted.name)}{limit}" for limit in limits)


def downloaded(plan: Plan, job: Draft, console: Console) -> Plan:
    """The plan with the job's web addresses fetched, and their files as its channels."""
    return plan.adding(channels={name: str(downloads.fetch(*url, console)) for name, url in job.urls.items()})
