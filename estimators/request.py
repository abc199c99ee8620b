"""The exact CreateTrainingJob body for a plan, made offline by v2's real estimator or v3's ModelTrainer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from sm_launch.aws import s3
from sm_launch.errors import JobError, refusal
from sm_launch.estimators.factory import build
from sm_launch.estimators.private_names import credentials_put_off
from sm_launch.estimators.sdk import image_uri, import_sdk, major_version, offline_defaults, quiet
from sm_launch.plan import Plan

if TYPE_CHECKING:
    from sm_launch.estimators.session import RecordingSession, Session

# What a request shows where nothing is configured. Nothing can be submitted with these.
_NO_ACCOUNT, _NO_REGION, _NO_ROLE = "000000000000", "us-east-1", "YOUR-EXECUTION-ROLE"


def render(plan: Plan, session: Session | None = None, upload_folder: str | None = None) -> dict[str, Any]:
    """With a real ``session``, its default bucket, role and defaults files take the place of what can be guessed."""
    upload_folder = upload_folder or s3.new_upload_folder()
    import_sdk()
    from sm_launch.estimators.session import RecordingSession

    role = plan.role or _NO_ROLE
    account = role.split(":")[4] if role.startswith("arn:") else _NO_ACCOUNT
    region = plan.region or _NO_REGION
    assert plan.image and plan.instance
    image = plan.sagemaker.image_uri or image_uri(plan.image, region, plan.instance, "training")
    with quiet():
        with offline_defaults():
            recorder = RecordingSession(region, account, session.sagemaker_config if session else None)
        root = plan.sagemaker.output_path or s3.default_root(session or recorder)
        places = {
            "role": session.expand_role(role) if session else role,
            "output_path": root,
            "source_dir": s3.bundle_uri(root, plan.name, upload_folder),
            # Every run has one, since any run may be resumed.
            "checkpoint_s3_uri": plan.sagemaker.checkpoint_s3_uri or s3.job_place(root, plan.name, "checkpoints"),
        }
        channels = {
            name: place if place.startswith("s3://") else s3.channel_uri(root, plan.name, upload_folder, name)
            for name, place in plan.channels.items()
        }
        try:
            with credentials_put_off():
                return _request(plan.model_copy(update={"channels": channels}), recorder, image, places)
        except JobError:
            raise
        except ValueError as error:
            problem = str(error).split(". ")[0].splitlines()[0].rstrip(".")
            if isinstance(error, ValidationError):
                first = error.errors()[0]
                problem = f"{error.title}.{first['loc'][0]}: {first['msg']}" if first["loc"] else first["msg"]
            raise refusal(f"the SageMaker SDK refuses the job: {problem}.", "Change that setting.") from None


def _request(plan: Plan, recorder: RecordingSession, image: str, places: dict[str, str]) -> dict[str, object]:
    if major_version() == 3:
        from sm_launch.estimators.model_trainer import trainer_request

        return trainer_request(plan, recorder, image, **places)
    # The estimator finds the same image, and would not take it together with the compiler.
    build(plan, recorder, True, **places).fit(wait=False, job_name=plan.name)
    if plan.fallbacks and all(each.hardware and each.hardware.nvme_gb for each in plan.choices):
        # The SDK leaves its defaults' key out for such instances only if the request names a single type.
        recorder.request["ResourceConfig"].pop("VolumeKmsKeyId", None)
    return recorder.request
