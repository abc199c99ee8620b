"""From a deployment whose parts are made to an endpoint that answers, or else back to what there was before.

An update would send a live endpoint's requests to the new model as soon as its container answered /ping, loaded or
not. So a successor first has to answer on a trial endpoint of its own. Any step can be taken up again later.
"""

import shlex
from typing import NamedTuple

from sm_launch.aws import clients
from sm_launch.console import Console
from sm_launch.serving import endpoint_record, first_request, hosting
from sm_launch.serving.hosting import Hosting

# An endpoint that has answered before has had its time to load.
_PROVEN_PATIENCE_SECONDS = 120


class Outcome(NamedTuple):
    status: str
    failure_reason: str | None = None


class _CannotAsk(Exception):
    """Nothing is known against the endpoint."""


def finish(host: Hosting, wait: bool, is_new: bool, console: Console) -> Outcome:
    """``is_new`` is whether this command made the deployment, and so undoes it when it is interrupted."""
    made, run = host.deployment, shlex.quote(host.deployment.run)
    unwatched: tuple[type[BaseException], ...] = (KeyboardInterrupt, _CannotAsk, *clients.aws_errors())
    try:
        if not wait and (status := _unfinished(host, is_new)):
            step = f"To check it, and then update {made.endpoint}" if made.replaces else "To wait for it and check it"
            console.say(f"It is {status}, and has not been asked yet. {step}: {made.deploy}")
            console.say(f"To remove it: {made.undeploy}")
            return Outcome(status)
        fault = None
        if "trial" in made.parts:
            fault = _fault(host, made.name, console) or _switch(host, console)
        fault = fault or _fault(host, made.endpoint, console)
    except unwatched as error:
        status, reason = "Stopped", "the deploy was interrupted"
        if isinstance(error, _CannotAsk):
            status, reason = "Failed", f"the endpoint could not be asked: {error}"
        elif isinstance(error, Exception):
            status, reason = "Failed", f"the deploy could not go on: {clients.explain(error)[0]}"
        may_be_in_use = "endpoint" in made.parts and (made.replaces or isinstance(error, _CannotAsk))
        if is_new and not may_be_in_use:
            return give_up(host, Outcome(status, reason), console)
        console.say(f"error: {reason}. What was made stays, and is billed. To go on: {made.deploy}")
        return Outcome("Unknown", reason)
    if fault and made.is_unproven:
        return give_up(host, Outcome("Failed", fault), console)
    if fault:
        console.say(f"error: {fault}. It has answered before, so it stays. To remove it: {made.undeploy}")
        return Outcome("Failed", fault)
    _retire_predecessor(host, console)
    console.say(f"{made.endpoint} is InService, and its model has responded.")
    console.say(f"To ask it: sm-launch predict {run} INPUT --endpoint\nTo remove it: {made.undeploy}")
    return Outcome("InService")


def give_up(host: Hosting, outcome: Outcome, console: Console) -> Outcome:
    console.say(f"error: {outcome.failure_reason}. Removing what was made.")
    withdraw(host, console)
    return outcome


def withdraw(host: Hosting, console: Console) -> bool:
    """Remove a deployment, and leave its predecessor serving. Returns whether nothing is left."""
    made = host.deployment
    if made.replaces and "endpoint" in made.parts:
        unwatched: tuple[type[BaseException], ...] = (KeyboardInterrupt, *clients.aws_errors())
        try:
            cause = _put_back(host, console)
        except unwatched as error:
            cause = clients.explain(error)[0] if isinstance(error, Exception) else "that was interrupted"
        if cause:
            again = f"To try again: {made.undeploy}"
            console.say(f"error: {made.endpoint} did not get its earlier model back: {cause}. {again}")
            return False
    return host.remove()


def _unfinished(host: Hosting, is_new: bool) -> str | None:
    """The status of a deployment that could only be checked after a wait."""
    if is_new:
        return "Creating"
    if host.deployment.replaces:
        return "Updating"
    endpoint = host.named()
    return endpoint.status if endpoint and endpoint.status in hosting.BUSY else None


def _fault(host: Hosting, name: str, console: Console) -> str | None:
    made = host.deployment
    console.say(f"Waiting for {name} to answer, which can take some minutes.")
    endpoint = host.settled(name)
    if not endpoint or endpoint.status == "Deleting":
        return "the endpoint failed: someone else removed it"
    fault: str | None
    if endpoint.status != "InService" or endpoint.configuration != made.name:
        cause = endpoint.failure_reason or f"it is {endpoint.status}, with the configuration {endpoint.configuration}"
        fault = f"the {'update' if made.replaces else 'endpoint'} failed: {cause.strip().rstrip('.')}"
    else:
        patience = made.startup_seconds if made.is_unproven else _PROVEN_PATIENCE_SECONDS
        try:
            fault = first_request.fault(made.region, endpoint, made.takes, patience)
        except clients.aws_errors() as error:
            raise _CannotAsk(clients.explain(error)[0]) from None
    if fault:
        console.log(first_request.log_ending(made.region, endpoint))
    return fault


def _switch(host: Hosting, console: Console) -> str | None:
    """The trial goes first, so that the update needs no more of the account's quota than any other."""
    made = host.deployment
    console.say(f"The new model answers. Updating {made.endpoint}, which goes on serving meanwhile.")
    if not host.remove(only="trial"):
        return "the trial endpoint could not be removed"
    live = host.settled(made.endpoint)
    if not live or live.configuration != made.replaces:
        return f"someone else has removed or changed {made.endpoint}"
    try:
        host.take_over()
    except clients.aws_errors():
        # If the answer was lost, the endpoint's state will tell whether the update began.
        if "endpoint" not in made.parts:
            raise
    return None


def _put_back(host: Hosting, console: Console) -> str | None:
    """Why the predecessor could not be given its endpoint again, or None if the successor can now be removed."""
    made = host.deployment
    earlier, live = endpoint_record.predecessor(made), host.settled(made.endpoint)
    if earlier and live and (live.status, live.configuration) == ("InService", made.name):
        console.say(f"Giving {made.endpoint} its earlier model back.")
        host.point_at(earlier.name)
        live = host.settled(made.endpoint)
        if live and live.configuration == made.name:
            return live.failure_reason or f"it is {live.status}"
    if live and live.status == "UpdateRollbackFailed":
        return f"it is {live.status}, and serves both"
    if live and live.configuration != made.name:
        made.drop("endpoint")
    return None


def _retire_predecessor(host: Hosting, console: Console) -> None:
    made = host.deployment
    earlier = endpoint_record.predecessor(made)
    made.mark_proven()
    if not earlier:
        return
    if "endpoint" in earlier.parts:
        earlier.drop("endpoint")
    if "bucket" in earlier.parts and "archive" in made.parts and earlier.bucket == made.bucket:
        made.add("bucket")
        earlier.drop("bucket")
    Hosting(earlier, console).remove()
