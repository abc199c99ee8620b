"""The endpoints that ``deploy`` has made on other machines for the account's runs."""

import re

from sm_launch import control, names
from sm_launch.aws import clients, configuration
from sm_launch.backends.sagemaker import account_runs
from sm_launch.backends.sagemaker.training_jobs import CloudJobs
from sm_launch.catalog import prices
from sm_launch.console import Console
from sm_launch.errors import JobError
from sm_launch.runs import records
from sm_launch.serving import endpoint_record, hosting
from sm_launch.serving.endpoint_record import Deployment


def look_for(name: str, console: Console) -> None:
    """For a name that may be a run's or an endpoint's."""
    known = [each.region for each in endpoint_record.everything() if each.answers_to(name)]
    if known:
        return
    if name not in records.all_names():
        adopt({name}, configuration.configured_region(), console)
    elif (record := records.load(name)).request:
        adopt({name}, record.plan.region, console)


def adopt(wanted: set[str], region: str | None, console: Console) -> None:
    """Put on record the endpoints that have one of these names, or are of a run that has."""
    if not region:
        return
    try:
        with clients.refusing("endpoints from other machines were not looked for"):
            cloud = CloudJobs(region)
            for endpoint in cloud.client.get_paginator("list_endpoints").paginate().search("Endpoints[].EndpointName"):
                _adopt(endpoint, wanted, region, cloud)
    except JobError as error:
        console.warn(error)


def _adopt(endpoint: str, wanted: set[str], region: str, cloud: CloudJobs) -> None:
    """Only ``deploy`` names a configuration and its one model alike, after the endpoint and with a stamp."""
    state = hosting.look_up(cloud.client, endpoint)
    name = state.configuration if state else endpoint
    is_ours = name != endpoint and name == names.stamped(names.unstamped(endpoint), name[-len(names.new_stamp()) :])
    if not is_ours or name == names.unstamped(name) or name in (each.name for each in endpoint_record.everything()):
        return
    variant = cloud.call(cloud.client.describe_endpoint_config, name, "EndpointConfigName")["ProductionVariants"][0]
    if variant.get("ModelName") != name:
        return
    container = cloud.call(cloud.client.describe_model, name, "ModelName").get("PrimaryContainer", {})
    archive = container.get("ModelDataUrl", "")
    match = re.search(r"/([A-Za-z0-9-]+)/output/model\.tar\.gz$", archive)
    job = cloud.describe(match[1]) if match else None
    run = account_runs.run_of(job, cloud) if job else None
    if not (job and run and wanted & {run, endpoint}):
        return
    record = control.current(run)
    if record.request and job["TrainingJobName"] in (*record.jobs.earlier, record.job_name):
        instance, is_latest = variant["InstanceType"], archive == record.run.model_dir
        price = prices.find(instance, region, "hosting", online=False)
        place = hosting.account(region), region, endpoint, name
        made = Deployment(run, *place, instance, container["Image"], archive, price.usd_per_hour if price else None)
        made.parts, made.trained = ["model", "configuration"], endpoint_record.training_of(record) if is_latest else ""
        made.add("endpoint")
