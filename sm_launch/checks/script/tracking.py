"""Whether a job that reports to MLflow or Weights & Biases has the package, and somewhere to report."""

import ast
import re
from collections.abc import Iterator

from sm_launch.analysis.program import text_of
from sm_launch.bundle import requirements_file
from sm_launch.checks.options.transformers_release import installs_more
from sm_launch.entry_points.hf.options import extra_packages
from sm_launch.errors import Finding
from sm_launch.planning.draft import Draft

_OF_THIS_MACHINE = re.compile(r"sqlite:|file:|[./~]|\w+://(localhost|127\.[\d.]+|0\.0\.0\.0)([:/]|$)")


def findings(job: Draft) -> Iterator[Finding]:
    plan, program = job.plan, job.program
    # A cluster's job has the variables and the logins of the shell that submits it.
    if not plan.traits.has_sagemaker_containers:
        return
    asked = extra_packages.trackers(plan.options)
    keywords = (node for node in (program.nodes() if program else ()) if isinstance(node, ast.keyword))
    written = {text_of(part) for each in keywords if each.arg == "report_to" for part in ast.walk(each.value)}
    used, given = {*asked, *written}, {*plan.environment, *plan.secrets}
    # A script may set these up in any way.
    given |= {*program.names, *program.texts} if program else set()

    def finding(message: str, fix: str) -> Finding:
        return Finding("error" if plan.task else "warning", message, fix, "trackers")

    uri = plan.environment.get("MLFLOW_TRACKING_URI", "")
    if "mlflow" in used and not given & {"MLFLOW_TRACKING_URI", "set_tracking_uri"}:
        yield finding("MLflow has no server, so its run would be lost.", "Add --env MLFLOW_TRACKING_URI=URL_OR_ARN.")
    elif "mlflow" in used and plan.traits.is_billed and _OF_THIS_MACHINE.match(uri) and "/opt/ml/" not in uri:
        yield finding("MLFLOW_TRACKING_URI is a place on this machine.", "Name a server that the job can reach.")
    is_online = plan.environment.get("WANDB_MODE", "online") == "online" and "WANDB_DISABLED" not in given
    # A rehearsal has the user's home folder, and so the key that `wandb login` has left there.
    if "wandb" in used and is_online and plan.instance and not given & {"WANDB_API_KEY", "login"}:
        fix = "Add --secret WANDB_API_KEY=SECRET_ID, or --env WANDB_MODE=offline."
        yield finding("Weights & Biases has no key on SageMaker, so the job would fail.", fix)
    is_listed = plan.sagemaker.image_uri or any("wandb" in line.text for line in requirements_file.read(job.contents))
    if "wandb" in used and program and plan.instance and not (is_listed or installs_more(job)):
        fix = "Add wandb to a requirements.txt in the source folder."
        yield Finding("error" if "wandb" in asked else "warning", "AWS's images lack wandb.", fix, "trackers")
