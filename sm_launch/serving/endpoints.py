"""The endpoints that this machine has on record: which one a name means, and which are being billed."""

import shlex
from dataclasses import dataclass, replace

from sm_launch import names
from sm_launch.backends import Unreachable
from sm_launch.console import Console
from sm_launch.costs import dollars
from sm_launch.errors import JobError, refusal
from sm_launch.home import home
from sm_launch.runs import records
from sm_launch.serving import endpoint_record
from sm_launch.serving.endpoint_record import Deployment

# The status of an endpoint about which AWS could not be asked.
_UNKNOWN = "Unknown"


@dataclass(frozen=True)
class Endpoint:
    """As ``runs`` and ``status`` show it."""

    name: str
    run: str
    status: str
    instance: str
    region: str
    usd_per_hour: float | None
    usd_per_day: float | None
    undeploy: str

    def __str__(self) -> str:
        cost = "billed at a price that is not known"
        if self.usd_per_day is not None:
            cost = f"{dollars(self.usd_per_day)} a day"
        status = "as last recorded" if self.status == _UNKNOWN else self.status
        return f"{self.name} ({status}), one {self.instance} in {self.region}: {cost}. To remove it: {self.undeploy}"


def named(name: str, verb: str) -> list[Deployment]:
    """The deployments of this endpoint or run, a successor first. A name that is neither's is refused."""
    if names.is_run_name(name):
        endpoint_record.of_run(name)  # It refuses a record that cannot be read, which the search below passes over.
    recorded = endpoint_record.everything()
    meant = [each for each in recorded if each.answers_to(name)]
    if (count := len({each.place for each in meant})) > 1:
        choices = "; ".join(f"{_own_name(each, recorded)} for {_described(each)}" for each in meant)
        raise refusal(f"{name} could mean {count} endpoints.", f"Give {verb} one of these names: {choices}.")
    if meant:
        return sorted(meant, key=lambda each: not each.replaces)
    if name not in records.all_names():
        elsewhere = "`aws sagemaker list-endpoints` also lists those that were made elsewhere."
        message = f"there is no run named {name} in {home()}, and no endpoint of that name."
        raise refusal(message, f"{on_record()} {elsewhere}")
    return []


def on_record() -> str:
    """A sentence that names every endpoint that may be billed."""
    billed = [_described(each) for each in endpoint_record.everything() if each.is_billed]
    return f"On record here: {'; '.join(billed)}." if billed else "No endpoint is on record here."


def live(console: Console, run: str | None = None) -> list[Endpoint]:
    """One run's, or all. An endpoint is left out only if AWS says that it is gone."""

    def warn(error: JobError) -> None:
        console.say("\n".join(str(replace(finding, severity="warning")) for finding in error.findings))

    recorded, found = endpoint_record.everything(warn), []
    unreachable: set[str] = set()
    for each in recorded:
        if not each.is_billed or run not in (None, each.run):
            continue
        status: str | None = _UNKNOWN
        try:
            if each.region not in unreachable:
                status = _status(each, console)
        except JobError as error:
            warn(error)
            if isinstance(error, Unreachable):
                unreachable.add(each.region)
        if status:
            hourly = 0.0 if status == "Failed" else each.usd_per_hour
            daily = None if hourly is None else round(24 * hourly, 4)
            undeploy = f"sm-launch undeploy {_own_name(each, recorded)}"
            found.append(
                Endpoint(each.host_name, each.run, status, each.instance, each.region, hourly, daily, undeploy)
            )
    return found


def _status(made: Deployment, console: Console) -> str | None:
    # These are imported only now, since boto3 is slow to import and most runs have no endpoint.
    from sm_launch.aws import clients
    from sm_launch.serving.hosting import Hosting

    with clients.refusing(f"the endpoint {made.endpoint} could not be looked up", Unreachable):
        host = Hosting(made, console)
        host.refuse_another_account()
        endpoint = host.named(made.host_name)
    return endpoint.status if endpoint and not host.is_superseded(endpoint) else None


def _own_name(made: Deployment, recorded: list[Deployment]) -> str:
    """A name that means no other deployment, quoted for a shell."""
    others = [each for each in recorded if each.name != made.name]
    free = (name for name in (made.endpoint, made.run) if not any(each.answers_to(name) for each in others))
    return shlex.quote(next(free, made.name))


def _described(made: Deployment) -> str:
    return f"the endpoint {made.host_name} of the run {made.run}, in {made.region}"
