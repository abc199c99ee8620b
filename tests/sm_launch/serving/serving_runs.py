"""Finished runs with archives of the tests' own making, and the command line in this process."""

import io
import json
import tarfile
import textwrap
from types import SimpleNamespace

import boto3

from sm_launch.plan import Plan
from sm_launch.runs import records
from sm_launch.runs.status import Run
from tests import cloud
from tests.support import ENTRY_POINTS

MODEL_FN = "def model_fn(model_dir): return None\n"
OURS = (ENTRY_POINTS / "inference.py").read_text()


def pack(path, files):
    with tarfile.open(path, "w:gz") as tar:
        for name, text in files.items():
            member, content = tarfile.TarInfo(name), textwrap.dedent(text).encode()
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path


def archive_with(handlers=MODEL_FN, **more):
    launcher = (ENTRY_POINTS / "ddp_launcher.py").read_text()
    if handlers == OURS:
        more.update(
            {f"code/default_handlers/{p.name}": p.read_text() for p in ENTRY_POINTS.glob("default_handlers/*.py")}
        )
    return {"weights.bin": "w", "code/ddp_launcher.py": launcher, "code/inference.py": handlers, **more}


def finished(files, name="r", request=None, model_dir="", **settings):
    backend = "sagemaker" if request else "slurm" if "allocation" in settings else "local"
    plan = Plan(name=name, backend=backend, launcher="ddp", script="train.py", **settings)
    record = records.Record(Run(name, backend, "Completed", None, model_dir, "", ""), plan, request)
    record.update()
    if files is not None:
        pack(record.archive, files)
    return record


def command(capture, *words):
    status, out, err = cloud.command(capture, *words)
    data = json.loads(out) if "--json" in words else None
    return SimpleNamespace(status=status, out=out, text=out + err, json=data)


def error(code, message="no", **more):
    return lambda: {"Error": {"Code": code, "Message": message}, **more}


def in_account():
    sagemaker, s3 = boto3.client("sagemaker"), boto3.client("s3")
    buckets = [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]]
    counts = {
        "endpoints": len(sagemaker.list_endpoints()["Endpoints"]),
        "configurations": len(sagemaker.list_endpoint_configs()["EndpointConfigs"]),
        "models": len(sagemaker.list_models()["Models"]),
        "buckets": len(buckets),
        "objects": sum(s3.list_objects_v2(Bucket=name)["KeyCount"] for name in buckets),
    }
    return {kind: count for kind, count in counts.items() if count}
