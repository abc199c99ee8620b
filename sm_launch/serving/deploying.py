"""``deploy`` and ``undeploy``: a run's endpoint on SageMaker, from the check of its archive to its removal."""

import shlex

from botocore.exceptions import ClientError

from sm_launch import control, names
from sm_launch.aws import clients
from sm_launch.catalog import images, prices
from sm_launch.console import Console
from sm_launch.costs import dollars
from sm_launch.errors import refusal
from sm_launch.runs import records
from sm_launch.runs.status import Run
from sm_launch.serving import archive_check, endpoint_record, endpoints, hosting
from sm_launch.serving.endpoint_record import Deployment
from sm_launch.serving.endpoint_requests import Proposal, Wishes, hosting_type, propose
from sm_launch.serving.hosting import Hosting
from sm_launch.serving.model_process import Answer, failure

_NOT_DEPLOYED = "nothing was deployed"


def dry_run(name: str, wishes: Wishes, console: Console) -> dict[str, object]:
    record = records.load(name)
    is_in_s3 = record.plan.traits.keeps_files_in_s3
    if is_in_s3 and not record.archive.exists():
        console.say("The archive is in S3, so it is not checked.")
        framework = record.plan.image.framework if record.plan.image else "pytorch"
        found = archive_check.Contents(record.plan.entry_point, framework, None)
    else:
        archive = record.archive if is_in_s3 else control.archive(control.current(name), console)
        found = archive_check.check(archive, record.plan)
    proposal = propose(record, found, wishes)
    parts = proposal.role.split(":")
    account = parts[4] if len(parts) > 5 else "ACCOUNT"
    planned = _announce(proposal, account, console, online=False)
    role = proposal.role if len(parts) > 5 else f"arn:aws:iam::{account}:role/{proposal.role}"
    return {**_result(planned, None), "requests": proposal.requests(planned, role)}


def deploy(name: str, wishes: Wishes, wait: bool, console: Console) -> dict[str, object]:
    record = control.current(name)
    if record.run.status == "InProgress":
        control.archive(record, console)  # It refuses, and says how to wait.
    with endpoint_record.locked(name):
        if earlier := _earlier(record.run, wishes, console):
            return _finish(earlier, wait, console, is_new=False)
        archive = control.archive(record, console)
        proposal = propose(record, archive_check.check(archive, record.plan), wishes)
        if record.run.status != "Completed":
            console.say(f"warning: the run ended as {record.run.status}, so its model may be unfinished.")
        with clients.refusing(_NOT_DEPLOYED):
            host = Hosting(_announce(proposal, hosting.account(proposal.region), console, online=True), console)
            role = proposal.role
            if not role.startswith("arn:"):
                role = clients.client("iam", proposal.region).get_role(RoleName=role)["Role"]["Arn"]
            requests = proposal.requests(host.deployment, role)
            if host.named():
                message = f"there is already an endpoint named {proposal.endpoint}, which this run did not make."
                raise refusal(message, "Choose another --name.")
        try:
            if proposal.uploads:
                host.upload(archive, proposal.job.output_key, is_default_bucket=not proposal.output_path)
            host.create(requests)
        except KeyboardInterrupt:
            return _give_up(host, "Stopped", "the deploy was interrupted", console)
        except clients.aws_errors() as error:
            refused = clients.as_refusal("the deploy failed", error)
            if host.remove():
                raise refused from None
            console.say(str(refused))
            return _result(host.deployment, "Failed", refused.findings[0].message)
        except BaseException:
            host.remove()
            raise
        return _finish(host, wait, console, is_new=True)


def undeploy(name: str, console: Console) -> dict[str, object]:
    """``name`` is an endpoint's or a run's."""
    meant = endpoints.named(name, "undeploy")
    run = meant.run if meant else name
    with endpoint_record.locked(run):
        found = endpoint_record.load(run)
        if not found:
            _refuse_unrecorded(run)
            console.say(f"The run {run} has no endpoint, so there is nothing to remove. {endpoints.on_record()}")
            return {"name": run, "endpoint": None, "left": []}
        with clients.refusing(f"the endpoint {found.endpoint} was not removed"):
            host = Hosting(found, console)
            host.refuse_another_account()
        host.remove()
        return {"name": run, "endpoint": found.endpoint, "left": [found.describe(part) for part in found.parts]}


def invoke(name: str, body: bytes, headers: dict[str, str]) -> Answer:
    found = endpoints.named(name, "predict")
    if not (found and "endpoint" in found.parts):
        run = found.run if found else name
        raise refusal(f"the run {run} has no endpoint.", f"Make one: sm-launch deploy {shlex.quote(run)}")
    with clients.refusing(f"the endpoint {found.endpoint} did not answer"):
        try:
            answer = clients.client("sagemaker-runtime", found.region).invoke_endpoint(
                EndpointName=found.endpoint, Body=body, ContentType=headers["content-type"], Accept=headers["accept"]
            )
        except ClientError as error:
            if clients.code(error) != "ModelError":
                raise
            details = error.response
            return failure(details.get("OriginalStatusCode") or 500, details.get("OriginalMessage") or str(error))
        return Answer(200, answer.get("ContentType", ""), answer["Body"].read())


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


def _earlier(run: Run, wishes: Wishes, console: Console) -> Hosting | None:
    """The run's live endpoint. What is left of one that failed, or was never finished, is removed."""
    name, found = run.name, endpoint_record.load(run.name)
    if not found:
        return None
    with clients.refusing(_NOT_DEPLOYED):
        host = Hosting(found, console)
        host.refuse_another_account()
        endpoint = host.named() if "endpoint" in found.parts else None
    if not endpoint or host.is_another_runs(endpoint) or endpoint.status in ("Failed", "Deleting"):
        if not host.remove():
            raise refusal("an earlier deploy's parts are in the way.", f"Remove them: {found.undeploy}")
        return None
    wanted = wishes.instance and hosting_type(wishes.instance), wishes.region, wishes.name
    has = found.instance, found.region, found.endpoint
    is_changed = endpoint.configuration != found.name
    is_stale = found.trained not in (None, endpoint_record.training_of(run))
    if is_changed or is_stale or any(wish not in (None, now) for wish, now in zip(wanted, has, strict=True)):
        how = "with a configuration from elsewhere" if is_changed else f"on {found.instance} in {found.region}"
        if is_stale:
            how += ", with the model from before the run was resumed"
        message = f"the run {name} already has the endpoint {found.endpoint}, {how}."
        raise refusal(message, f"Remove it first: {found.undeploy}")
    console.say(f"The run {name} already has the endpoint {found.endpoint}, so no other is made.")
    return host


def _announce(proposal: Proposal, account: str, console: Console, online: bool) -> Deployment:
    price = prices.find(proposal.instance, proposal.region, "hosting", online)
    planned = proposal.deployment(account, price.usd_per_hour if price else None)
    cost = "the price of an hour is not known"
    if price:
        cost = f"{dollars(price.usd_per_hour)} an hour, {dollars(price.usd_per_hour * 24)} a day ({price.source})"
    console.say(f"Endpoint {planned.endpoint}: one {planned.instance} in {planned.region}")
    console.say(f"  image   {proposal.image}\n  model   {planned.model_data}")
    console.say(f"  cost    {cost}; it is billed, used or not, until `{planned.undeploy}`")
    hardware = images.instance_named(proposal.instance)
    if hardware.gpu and not images.has_kernels(proposal.image, hardware):
        console.say(f"warning: this image is not known to have kernels for the {hardware.gpu.name}.")
    return planned


def _finish(host: Hosting, wait: bool, console: Console, is_new: bool) -> dict[str, object]:
    made, run = host.deployment, shlex.quote(host.deployment.run)
    if is_new and not wait:
        console.say(f"It is being created. To wait for it: sm-launch deploy {run}\nTo remove it: {made.undeploy}")
        return _result(made, "Creating")
    unwatched: tuple[type[BaseException], ...] = (KeyboardInterrupt, *clients.aws_errors())
    try:
        if is_new:
            console.say("Waiting for the endpoint, which takes some minutes.")
        endpoint = host.settled(hosting.BUSY if wait else ())
    except unwatched as error:
        interrupted, reason = isinstance(error, KeyboardInterrupt), "the deploy was interrupted"
        if isinstance(error, Exception):
            reason = f"the endpoint could not be watched: {clients.explain(error)[0]}"
        if is_new:
            return _give_up(host, "Stopped" if interrupted else "Failed", reason, console)
        console.say(f"error: {reason}. The endpoint stays, and is billed. To remove it: {made.undeploy}")
        return _result(made, "Unknown", reason)
    status = endpoint.status if endpoint else "Deleting"
    if status in ("Failed", "Deleting"):
        cause = (endpoint and endpoint.failure_reason) or "someone else removed or changed it"
        logs = f"Its log is in CloudWatch, in /aws/sagemaker/Endpoints/{made.endpoint}"
        return _give_up(host, "Failed", f"the endpoint failed: {cause.strip().rstrip('.')}. {logs}", console)
    console.say(f"{made.endpoint} is {status}.\nTo ask it: sm-launch predict {run} INPUT --endpoint")
    console.say(f"To remove it: {made.undeploy}")
    return _result(made, status)


def _give_up(host: Hosting, status: str, reason: str, console: Console) -> dict[str, object]:
    console.say(f"error: {reason}. Removing what was made.")
    host.remove()
    return _result(host.deployment, status, reason)


def _result(made: Deployment, status: str | None, reason: str | None = None) -> dict[str, object]:
    keys = ("endpoint", "region", "instance", "image", "model_data", "usd_per_hour")
    left = [made.describe(part) for part in made.parts] if reason else []
    details = {key: getattr(made, key) for key in keys}
    return {"name": made.run, "status": status, "failure_reason": reason, **details, "left": left}
