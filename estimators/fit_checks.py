"""Checking an estimator's job: when it is made, and again at each ``fit``, which brings its inputs."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sm_launch import costs
from sm_launch.analysis.process_model import read_processes
from sm_launch.analysis.program import Program, read_program
from sm_launch.bundle import packing, selection
from sm_launch.checks import pretrained_model
from sm_launch.checks.hardware import gpus, storage
from sm_launch.checks.leaks import exposed_secrets, shipped_credentials
from sm_launch.checks.review import offline_findings
from sm_launch.config.layers import combine
from sm_launch.console import Console
from sm_launch.describe_plans import describe_cost, describe_data, describe_processes
from sm_launch.errors import Finding, JobError, collecting, refusal
from sm_launch.plan import Plan
from sm_launch.planning.draft import Draft, downloaded
from sm_launch.planning.steps import process_count
from sm_launch.planning.survey import Network, channel_place
from sm_launch.redaction import secrets_in
from sm_launch.spec import JobSpec, local_path

if TYPE_CHECKING:
    import boto3
    from botocore.client import BaseClient

# Stands for an input that has no path or prefix, or none before its pipeline runs.
_ELSEWHERE = "s3://not-known/"
# CreateTrainingJob itself refuses these, at once and at no cost, so `fit` leaves it the last word.
_LEFT_TO_SAGEMAKER = ("role", "quota", "data", "bucket-region")


class EstimatorCheck:
    """Prints what it has not said before, and raises ``JobError`` for errors."""

    def __init__(self, spec: JobSpec) -> None:
        # Holds no console, since an estimator may be copied, or outlive a notebook cell's streams.
        self._spec = spec
        self._read_before: dict[Any, Any] = {}
        self._said: set[str] = set()

    def when_made(self, job: Draft) -> Plan:
        job = dataclasses.replace(job, is_complete=False)
        plan = job.plan.with_findings([*job.plan.findings, *offline_findings(job)]).unless_refused()
        plan = downloaded(plan, job, Console())
        self._finish(dataclasses.replace(job, plan=plan), {} if plan.uses_sample else plan.channels, None)
        return storage.with_volume(dataclasses.replace(job, plan=plan), in_s3=0)

    def with_processes(self, plan: Plan, deferred: frozenset[str]) -> Plan:
        """The plan with its number of processes decided anew, for the script and the options as they are now."""
        program = _program(plan)
        if not program:
            return plan
        # A list of words stands for a value that is not known yet.
        options = {**plan.options, **dict.fromkeys(deferred, ())}
        return process_count.decide(plan, self._spec, read_processes(program, options))

    def to_rehearse(self, plan: Plan, inputs: Mapping[str, object], changes: Mapping[str, object]) -> JobSpec:
        """The job for these inputs, with the ``changes`` that were made to the estimator since it was made."""
        data = {name: _place(given, name) for name, given in inputs.items()}
        if unread := [name for name, place in data.items() if not isinstance(place, str)]:
            raise refusal(f"a rehearsal cannot read the channel {unread[0]}.", "Give a local path or an S3 prefix.")
        now = {"instance": plan.instance, "nodes": plan.nodes, "data": data, **changes}
        if not plan.task:
            # These are the files that fit ships, though the working folder or a repository's branch may have moved.
            now.update(source_dir=plan.source_dir, script=Path(plan.source_dir or "", plan.script))
            now["dependencies"] = [path if name else f"{path}/" for path, name in plan.dependencies.items()]
        return combine(self._spec.model_copy(update={"git_config": None}), now)

    def of_source(self, plan: Plan) -> None:
        """For tuners and pipelines too, which ship the source as it is then, with no ``fit`` of ours."""
        job = Draft(plan.model_copy(update={"channels": {}}), _program(plan), packing.collect(plan), self._spec._where)
        self._say(*map(str, plan.with_findings(shipped_credentials.findings(job)).unless_refused().findings))

    def at_fit(
        self,
        plan: Plan,
        inputs: Mapping[str, object],
        deferred: frozenset[str],
        network: Network,
        session: boto3.Session | None,
    ) -> Plan:
        """The plan for these inputs. AWS is asked only with a ``session``."""
        _refuse_past_budget(plan)
        found: list[Finding] = []
        places: dict[str, object] = {}
        for name, given in inputs.items():
            places[name] = _ELSEWHERE
            with collecting(found):
                places[name] = _place(given, name)
        known = {name: place for name, place in places.items() if isinstance(place, str) and place != _ELSEWHERE}
        channels = {**(plan.channels if plan.task else {}), **dict.fromkeys(places, _ELSEWHERE), **known}
        whole = plan.model_copy(update={"channels": channels, "findings": ()})
        job = Draft(whole, _program(plan), packing.collect(plan), self._spec._where, deferred=deferred)
        job = dataclasses.replace(job, network=network)
        if session:
            job = pretrained_model.ask_hub(dataclasses.replace(job, purpose="start"))
        found += [*job.plan.findings, *offline_findings(job)]
        s3, in_s3 = None, 0
        if session:
            from sm_launch.checks.account import online_checks

            # The plan's name is only the base of the job's.
            skipped = (*plan.skip_checks, "name")
            if any(map(_is_not_copied, inputs.values())):
                skipped += ("volume",)
            asked = plan.model_copy(update={"channels": known, "skip_checks": skipped})
            answers = online_checks.ask(dataclasses.replace(job, plan=asked), session)
            found += map(_softened, answers.findings)
            s3, in_s3 = answers.s3, answers.bytes_in_s3
            self._say(*answers.notes, f"cost: {describe_cost(plan)}")
        plan = plan.model_copy(update={"sagemaker": storage.with_volume(job, in_s3).sagemaker})
        return self._finish(dataclasses.replace(job, plan=plan.with_findings(found)), places, s3)

    def _finish(self, job: Draft, places: Mapping[str, object], s3: BaseClient | None) -> Plan:
        from sm_launch.checks.data.data_check import DataCheck

        plan = job.plan.unless_refused()
        readable = {name: None if place == _ELSEWHERE else place for name, place in places.items()}
        plan = DataCheck(Console(), self._read_before).run(plan, readable, s3)
        plan = plan.with_findings([*plan.findings, *gpus.of_memory(dataclasses.replace(job, plan=plan))])
        self._say(describe_data(plan), describe_processes(plan) if plan.gpus > 1 else "", *map(str, plan.findings))
        return plan

    def _say(self, *texts: str) -> None:
        for text in texts:
            if text and text not in self._said:
                self._said.add(text)
                Console().say(text)


def refuse_leaks(
    plan: Plan,
    environment: Mapping[str, object] | None,
    tags: dict[str, object] | list[dict[str, object]] | None,
    packed: Iterable[object],
) -> None:
    """The attributes may have changed since the job was checked. A pipeline's parameters have no value yet."""
    pairs = tags.items() if isinstance(tags, dict) else [(tag["Key"], tag["Value"]) for tag in tags or ()]
    plain_tags = [
        {"Key": key, "Value": value} for key, value in pairs if isinstance(key, str) and isinstance(value, str)
    ]
    variables = {name: value for name, value in (environment or {}).items() if isinstance(value, str)}
    now = plan.model_copy(
        update={"environment": variables, "sagemaker": plan.sagemaker.model_copy(update={"tags": plain_tags})}
    )
    found = [finding for finding in exposed_secrets.of_settings(now) if finding.severity == "error"]
    now.with_findings([*found, *_of_packed(packed)]).unless_refused()


def refuse_leaks_of_model(
    environment: Mapping[str, object], packed: Iterable[object], skipped: Collection[str]
) -> None:
    found = list(_of_packed(packed))
    for name, value in environment.items():
        if "secrets" not in skipped and isinstance(value, str) and any(secrets_in(name, value)):
            message = (
                f"env's {name} holds a token, key or password, which anyone who may describe the model could read."
            )
            fix = 'Have your handlers read it from Secrets Manager. To send it as it is, add skip_checks=["secrets"].'
            found.append(Finding("error", message, fix, "secrets"))
    if found:
        raise JobError(*found)


def _of_packed(places: Iterable[object]) -> Iterator[Finding]:
    """The SDK packs these files and folders whole, so nothing can be left out of them."""
    for given in places:
        if not isinstance(given, str | os.PathLike) or not os.path.exists(given):
            continue
        place = local_path(str(given))
        files = selection.data_folder(place)
        held = {**files.left_out, **files.needed}
        if names := [name for name, found in held.items() if found != selection.HISTORY]:
            message = f"{place} holds credentials, and the SDK would upload it whole: {', '.join(names[:20])}."
            yield Finding("error", message, "Take them out of it, or add a line !NAME to its .smignore to send one.")


def _program(plan: Plan) -> Program | None:
    """The source is shipped as it is now."""
    script = Path(plan.source_dir or "", plan.script)
    is_there = plan.source_dir and script.suffix == ".py" and script.is_file()
    return read_program(script, Path(plan.source_dir or ""), plan.dependencies) if is_there else None


def _refuse_past_budget(plan: Plan) -> None:
    """The time limit was worked out for the instances that the estimator was made with."""
    most = costs.ceiling(plan)
    if plan.budget and (most is None or round(most - plan.budget, 6) > 0):
        message = f"the instances or their time have been changed, so {costs.dollars(plan.budget)} is no ceiling."
        raise refusal(message, "Give the new values and the budget to make_estimator.")


def _softened(finding: Finding) -> Finding:
    return dataclasses.replace(finding, severity="warning") if finding.check in _LEFT_TO_SAGEMAKER else finding


def _place(given: object, channel: str) -> object:
    """The path or URI of an input, or the input itself if it has neither, as a manifest or a file system has not."""
    if isinstance(given, str | Path):
        return channel_place(str(given), channel)
    source = _s3_source(given)
    return source["S3Uri"] if source.get("S3DataType") == "S3Prefix" else given


def _is_not_copied(given: object) -> bool:
    """Whether an input is streamed or shared out, so that no host stores the whole of it."""
    config = getattr(given, "config", None)
    is_sharded = _s3_source(given).get("S3DataDistributionType") == "ShardedByS3Key"
    return is_sharded or (isinstance(config, dict) and config.get("InputMode") in ("FastFile", "Pipe"))


def _s3_source(given: object) -> dict[str, object]:
    config = getattr(given, "config", None)
    return config.get("DataSource", {}).get("S3DataSource", {}) if isinstance(config, dict) else {}
