import pytest

from sm_launch.catalog.endpoint_sizes import Weights, endpoint_size
from sm_launch.catalog.images import Image
from sm_launch.errors import JobError

IMAGE = Image("4.51.3", "2.6.0", "py312")


def size_for(billions, instance=None, loading="as told", had_gpus=True, width=4, image=IMAGE):
    return endpoint_size(Weights(int(billions * 1e9), width), loading, image, had_gpus, instance)


@pytest.mark.parametrize(
    ("billions", "settings", "expected"),
    [
        (0, {}, ("ml.g4dn.xlarge", "float32", False, None)),
        (0.1, {"had_gpus": False}, ("ml.m5.xlarge", "float32", False, None)),
        # A copy for each of the four cores would not fit.
        (1.3, {"had_gpus": False}, ("ml.m5.xlarge", "float32", False, 2)),
        (7, {"had_gpus": False}, ("ml.g5.2xlarge", "bfloat16", False, None)),
        (4, {}, ("ml.g5.xlarge", "bfloat16", False, None)),
        (4, {"instance": "ml.g4dn.xlarge"}, ("ml.g4dn.xlarge", "float16", False, None)),
        (13, {"instance": "ml.g4dn.12xlarge"}, ("ml.g4dn.12xlarge", "float16", True, 1)),
        (7, {"instance": "ml.r5.2xlarge"}, ("ml.r5.2xlarge", "float32", False, 2)),
        (7, {"image": Image("4.17.0", "1.10.2", "py38")}, ("ml.g6e.2xlarge", None, False, None)),
        (7, {"loading": "float32"}, ("ml.g6e.2xlarge", None, False, None)),
        (7, {"loading": "unknown", "width": 2}, ("ml.g5.2xlarge", None, False, None)),
        (7, {"loading": "unknown", "instance": "ml.g4dn.xlarge"}, ("ml.g4dn.xlarge", None, False, 1)),
    ],
)
def test_the_instance_the_precision_and_the_copies(billions, settings, expected):
    size = size_for(billions, **settings)
    assert (size.instance, size.dtype, size.spans_gpus, size.workers) == expected


@pytest.mark.parametrize(
    ("billions", "settings", "said"),
    [
        (7, {"instance": "ml.g4dn.xlarge"}, "ml.g4dn.xlarge cannot hold .* 7.0 billion(?s:.*)--instance ml.g5.2xlarge"),
        (7, {"instance": "ml.m5.xlarge"}, "ml.m5.xlarge cannot hold"),
        (66, {"instance": "ml.g4dn.xlarge", "loading": "unknown"}, "cannot hold"),
        (66, {"loading": "float32"}, "in fp32 on one device"),
        (700, {}, "none of the usual instance types"),
    ],
)
def test_a_model_that_cannot_be_held_is_refused(billions, settings, said):
    with pytest.raises(JobError, match=said):
        size_for(billions, **settings)


def test_the_volume_the_driver_and_the_patience():
    small, large = size_for(0.1, had_gpus=False), size_for(7, "ml.r5.2xlarge")
    assert (small.volume_gb, small.ami, small.environment) == (None, None, {"SM_LAUNCH_DTYPE": "float32"})
    assert (large.volume_gb, large.environment["SAGEMAKER_MODEL_SERVER_TIMEOUT"]) == (61, str(large.startup_seconds))
    assert small.download_seconds < large.download_seconds < size_for(66).download_seconds == 3600
    assert (size_for(7).volume_gb, size_for(7).ami) == (None, "al2-ami-sagemaker-inference-gpu-3-1")
    assert size_for(1, image=Image("4.28.1", "2.0.0", "py310")).ami is None
