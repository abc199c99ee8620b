"""``deploy`` and ``undeploy``: a run's endpoint on SageMaker, from the check of its archive to its removal."""

import contextlib
import shlex

from sm_launch import control, names
from sm_launch.aws import clients, configuration, s3
from sm_launch.catalog import images, prices
from sm_launch.console import Console
from sm_launch.costs import dollars
from sm_launch.errors import refusal
from sm_launch.runs import records
from sm_launch.runs.records import Record
from sm_launch.serving import (
    account_endpoints,
    archive_check,
    endpoint_record,
    endpoints,
    first_request,
    hosting,
    rollout,
    saved_model,
)
from sm_launch.serving.endpoint_record import Deployment
from sm_launch.serving.endpoint_requests import Proposal, Wishes, hosting_type, propose
from sm_launch.serving.hosting import Hosting
from sm_launch.serving.model_process import Answer

_NOT_DEPLOYED = "nothing was deployed"
_ENDED = ("Failed", "Deleting")
# An archive in S3 is downloaded to be checked only up to the first size. Of a larger one, the second is read.
MOST_CHECKED_BYTES, START_BYTES = 64 << 20, 16 << 20


def dry_run(record: Record, wishes: Wishes, console: Console) -> dict[str, object]:
    name, is_in_s3 = record.run.name, record.plan.traits.keeps_files_in_s3
    if is_in_s3 and not record.archive.exists():
        console.say("The archive is in S3, so it is not checked, and the model's size is the plan's.")
        found = archive_check.presume(record)
    else:
        if not (is_in_s3 or record.scratch):
            record = control.current(name)
        found = archive_check.check(record.archive if is_in_s3 else control.archive(record, console), record.plan)
    live = [each for each in endpoint_record.of_run(name) or _holders(record, wishes) if "endpoint" in each.parts]
    is_update = live and (live[-1].run != name or _is_outdated(live[-1], record, wishes))
    proposal = propose(record, found, wishes, live[-1] if is_update else None)
    parts = proposal.role.split(":")
    account = parts[4] if len(parts) > 5 else "ACCOUNT"
    planned = _announce(proposal, account, console, online=False)
    role = proposal.role if len(parts) > 5 else f"arn:aws:iam::{account}:role/{proposal.role}"
    return {**_result(planned, None), "requests": proposal.requests(planned, role)}


def deploy(record: Record, wishes: Wishes, wait: bool, console: Console) -> dict[str, object]:
    name = record.run.name
    if record.run.status == "InProgress":
        control.archive(record, console)  # It refuses, and says how to wait.
    if record.request:
        account_endpoints.adopt({name, wishes.name or name}, record.plan.region, console)
    with contextlib.ExitStack() as locks:
        locks.enter_context(endpoint_record.locked(name))
        others = _holders(record, wishes)
        # An update changes the record of the run that has the endpoint, too.
        earlier = filter(None, map(endpoint_record.predecessor, endpoint_record.of_run(name)))
        for run in {each.run for each in (*others, *earlier)} - {name}:
            locks.enter_context(endpoint_record.locked(run))
        own = _living(endpoint_record.of_run(name), name, console)
        if own:
            made = own.deployment
            _refuse_second_endpoint(made, wishes)
            is_outdated = _is_outdated(made, record, wishes)
            # An update that is under way has to end before another can begin.
            if made.replaces or not is_outdated:
                console.say(f"The run {name} already has the endpoint {made.host_name}, so no other is made.")
                outcome = rollout.finish(own, wait, False, console)
                if made.replaces or outcome.failure_reason or not is_outdated:
                    return _result(made, *outcome)
        live = own or _living(_holders(record, wishes), name, console)
        proposal = propose(record, _contents(record, console), wishes, live.deployment if live else None)
        return _make(proposal, wait, console)


def undeploy(name: str, console: Console) -> dict[str, object]:
    """``name`` is an endpoint's or a run's."""
    account_endpoints.look_for(name, console)
    with contextlib.ExitStack() as locks:
        for run in {each.run for each in endpoints.named(name, "undeploy")} or {name}:
            locks.enter_context(endpoint_record.locked(run))
        meant = endpoints.named(name, "undeploy")
        if not meant:
            _refuse_unrecorded(name)
            console.say(f"The run {name} has no endpoint, so there is nothing to remove. {endpoints.on_record()}")
            return {"name": name, "endpoint": None, "left": []}
        for found in meant:
            with clients.refusing(f"the endpoint {found.endpoint} was not removed"):
                host = Hosting(found, console)
                host.refuse_another_account()
            is_with_predecessor = any(each.name == found.replaces for each in meant)
            if not (host.remove() if is_with_predecessor else rollout.withdraw(host, console)) and found.is_billed:
                break
        left = [found.describe(part) for found in meant for part in found.parts]
        return {"name": meant[0].run, "endpoint": meant[0].endpoint, "left": left}


def invoke(name: str, body: bytes, headers: dict[str, str]) -> Answer:
    account_endpoints.look_for(name, Console())
    meant = endpoints.named(name, "predict")
    found = next((each for each in meant if "endpoint" in each.parts), None)
    if not found:
        run = meant[0].run if meant else name
        raise refusal(f"the run {run} has no endpoint.", f"Make one: sm-launch deploy {shlex.quote(run)}")
    with clients.refusing(f"the endpoint {found.endpoint} did not answer"):
        runtime = clients.client("sagemaker-runtime", found.region)
        return first_request.send(runtime, found.endpoint, body, headers["content-type"], headers["accept"])


def _contents(record: Record, console: Console) -> archive_check.Contents:
    if record.plan.traits.keeps_files_in_s3 and not (record.archive.exists() or record.plan.is_throughput_run):
        bucket, key = s3.split_uri(record.run.model_dir)
        # The download below says why an archive cannot be read.
        with contextlib.suppress(*clients.aws_errors()):
            client = clients.client("s3", record.plan.region)
            size = client.head_object(Bucket=bucket, Key=key)["ContentLength"]
            if size > MOST_CHECKED_BYTES:
                with clients.refusing(f"{record.run.model_dir} could not be read"):
                    start = client.get_object(Bucket=bucket, Key=key, Range=f"bytes=0-{START_BYTES - 1}")["Body"].read()
                if not saved_model.has_adapter(start):
                    return archive_check.presume(record, start, size)
    return archive_check.check(control.archive(record, console), record.plan)


def _make(proposal: Proposal, wait: bool, console: Console) -> dict[str, object]:
    record = proposal.record
    if record.run.status != "Completed":
        console.say(f"warning: the run ended as {record.run.status}, so its model may be unfinished.")
    with clients.refusing(_NOT_DEPLOYED):
        host = Hosting(_announce(proposal, hosting.account(proposal.region), console, online=True), console)
        role = proposal.role
        if not role.startswith("arn:"):
            role = clients.client("iam", proposal.region).get_role(RoleName=role)["Role"]["Arn"]
        requests = proposal.requests(host.deployment, role)
        if not proposal.predecessor and (taken := host.named()):
            fix = "Choose another --name."
            if host.is_superseded(taken):
                fix = f"To update it with this run's model, give --name {proposal.endpoint}; or choose another name."
            raise refusal(f"there is already an endpoint named {proposal.endpoint}, which this run did not make.", fix)
    archive = control.archive(record, console) if proposal.uploads else None
    try:
        if archive:
            host.upload(archive, proposal.job.output_key, is_default_bucket=not proposal.output_path)
        host.create(requests)
    except KeyboardInterrupt:
        stopped = rollout.Outcome("Stopped", "the deploy was interrupted")
        return _result(host.deployment, *rollout.give_up(host, stopped, console))
    except clients.aws_errors() as error:
        refused = clients.as_refusal("the deploy failed", error)
        if host.remove():
            raise refused from None
        console.say(str(refused))
        return _result(host.deployment, "Failed", refused.findings[0].message)
    except BaseException:
        host.remove()
        raise
    return _result(host.deployment, *rollout.finish(host, wait, True, console))


def _refuse_unrecorded(run: str) -> None:
    """A job on SageMaker may have been deployed under its name by the SDK, or from another machine."""
    record, endpoint = records.load(run), names.tidy(run)
    if not record.plan.traits.keeps_files_in_s3:
        return
    with clients.refusing(f"it is not known whether there is an endpoint named {endpoint}"):
        found = hosting.look_up(clients.client("sagemaker", record.plan.region), endpoint)
    if found and found.status != "Deleting":
        message = f"there is an endpoint named {endpoint}, which is billed, but this run's deploy did not make it."
        raise refusal(message, f"To remove it: {hosting.deletion(endpoint, record.plan.region)}")


def _holders(record: Record, wishes: Wishes) -> list[Deployment]:
    """Other runs' deployments of the endpoint that --name names. Nothing is updated for a mere likeness of names."""
    region = wishes.region or record.plan.region or configuration.configured_region()
    others = (each for each in endpoint_record.everything() if each.run != record.run.name)
    return [each for each in others if each.place[1:] == (region, (wishes.name or "").lower())]


def _living(recorded: list[Deployment], run: str, console: Console) -> Hosting | None:
    """The first that has an endpoint. What is left of one that failed, or was never finished, is removed."""
    living: list[Hosting] = []
    for found in recorded:
        for each in endpoint_record.everything():
            if each.run != run and each.replaces and found.name in (each.name, each.replaces):
                message = f"{found.endpoint} is being updated with the model of the run {each.run}."
                raise refusal(message, f"Finish that first: {each.deploy}")
        with clients.refusing(_NOT_DEPLOYED):
            host = Hosting(found, console)
            host.refuse_another_account()
            endpoint = host.named(found.host_name) if found.is_billed else None
        # Until an update is over, neither the successor nor what it would fall back on can be spared.
        is_in_update = "endpoint" in found.parts and (found.replaces or any(h.deployment.replaces for h in living))
        if not endpoint or endpoint.status in _ENDED or (host.is_superseded(endpoint) and not is_in_update):
            if not host.remove():
                raise refusal("an earlier deploy's parts are in the way.", f"Remove them: {found.undeploy}")
        elif endpoint.configuration != found.name and not is_in_update:
            message = (
                f"the run {found.run} already has the endpoint {found.endpoint}, with a configuration from elsewhere."
            )
            raise refusal(message, f"Remove it first: {found.undeploy}")
        else:
            living.append(host)
    return living[0] if living else None


def _refuse_second_endpoint(made: Deployment, wishes: Wishes) -> None:
    if wishes.region not in (None, made.region) or (wishes.name or made.endpoint).lower() != made.endpoint.lower():
        message = f"the run {made.run} already has the endpoint {made.endpoint}, in {made.region}."
        raise refusal(message, f"Remove it first: {made.undeploy}")


def _is_outdated(made: Deployment, record: Record, wishes: Wishes) -> bool:
    """Whether the run has been resumed since, or another instance is wanted."""
    is_stale = made.trained not in (None, endpoint_record.training_of(record))
    return is_stale or bool(wishes.instance and hosting_type(wishes.instance) != made.instance)


def _announce(proposal: Proposal, account: str, console: Console, online: bool) -> Deployment:
    price = prices.find(proposal.instance, proposal.region, "hosting", online)
    planned = proposal.deployment(account, price.usd_per_hour if price else None)
    cost = "the price of an hour is not known"
    if price:
        cost = f"{dollars(price.usd_per_hour)} an hour, {dollars(price.usd_per_hour * 24)} a day ({price.source})"
    console.say(f"Endpoint {planned.endpoint}: one {planned.instance} in {planned.region}")
    console.say(f"  image   {proposal.image}\n  model   {planned.model_data}")
    if proposal.contents.model.weights.parameters >= 1e6:
        size, millions = proposal.size, proposal.contents.model.weights.parameters / 1e6
        how = (f", in {size.dtype}" if size.dtype else "") + (", across its GPUs" if size.spans_gpus else "")
        console.say(f"  size    about {millions:,.0f} million parameters{how}")
    if proposal.predecessor:
        console.say(
            f"  update  of the model of {proposal.predecessor.run}, once this one has answered on a trial endpoint"
        )
    console.say(f"  cost    {cost}; it is billed, used or not, until `{planned.undeploy}`")
    hardware = images.instance_named(proposal.instance)
    if hardware.gpu and not images.has_kernels(proposal.image, hardware):
        console.say(f"warning: this image is not known to have kernels for the {hardware.gpu.name}.")
    return planned


def _result(made: Deployment, status: str | None, reason: str | None = None) -> dict[str, object]:
    keys = ("endpoint", "region", "instance", "image", "model_data", "usd_per_hour")
    left = [made.describe(part) for part in made.parts] if reason else []
    details = {key: getattr(made, key) for key in keys}
    return {"name": made.run, "status": status, "failure_reason": reason, **details, "left": left}
