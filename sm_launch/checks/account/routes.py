"""Whether a job in a VPC can reach the hub."""

from botocore.client import BaseClient

from sm_launch.aws import probes
from sm_launch.checks import pretrained_model
from sm_launch.errors import Finding
from sm_launch.planning.draft import Draft


def findings(ec2: BaseClient, job: Draft) -> list[Finding]:
    subnets = ec2.describe_subnets(SubnetIds=list(job.network.subnets))["Subnets"]
    in_vpcs = [{"Name": "vpc-id", "Values": sorted({subnet["VpcId"] for subnet in subnets})}]
    tables = ec2.get_paginator("describe_route_tables").paginate(Filters=in_vpcs).build_full_result()["RouteTables"]
    # A subnet without a table of its own has the main table of its VPC.
    leads_out = {
        link.get("SubnetId") or table["VpcId"]: any(map(_may_lead_out, table["Routes"]))
        for table in tables
        for link in table["Associations"]
        if link.get("SubnetId") or link.get("Main")
    }
    verdicts = {each["SubnetId"]: leads_out.get(each["SubnetId"], leads_out.get(each["VpcId"])) for each in subnets}
    if None in verdicts.values():
        raise probes.Skipped("the VPC's route tables are another account's")
    closed = [name for name, is_open in verdicts.items() if not is_open]
    if not closed:
        return []
    cause = f"no route leads from {', '.join(closed)} to a NAT gateway or another network"
    # SageMaker may choose any of the subnets.
    return [pretrained_model.unreachable(job, cause, is_sure=len(closed) == len(verdicts))]


def _may_lead_out(route: dict[str, str]) -> bool:
    """A job has no public address, so an internet gateway is of no use to it. S3's endpoint is a gateway too."""
    is_useless = route.get("GatewayId", "").startswith(("local", "igw-")) or "DestinationPrefixListId" in route
    return not is_useless and route.get("State") != "blackhole"
