import boto3
import pytest

from sm_launch.aws import s3
from sm_launch.console import Console
from sm_launch.estimators.session import make_session
from tests.support import write


@pytest.mark.parametrize(("bucket", "owner"), [("sagemaker-us-east-1-123456789012", "123456789012"), ("team", None)])
def test_an_upload_to_a_default_bucket_names_the_owner_that_it_expects(aws, tmp_path, bucket, owner):
    boto3.client("s3").create_bucket(Bucket=bucket)
    session, sent = make_session("us-east-1"), []
    events = session.s3_client.meta.events
    events.register("provide-client-params.s3.PutObject", lambda params, **_: sent.append(params))
    s3.upload(session, {"a.txt": write(tmp_path / "a.txt", "a")}, f"s3://{bucket}/job/", None, "uploading", Console())
    assert [(each["Key"], each.get("ExpectedBucketOwner")) for each in sent] == [("job/a.txt", owner)]
