# These start first, so that no worker is left alone with one of them at the end.
LONGEST = [
    "test_kills.py",
    "test_slurm.py",
    "test_trainer_versions.py",
    "test_mlperf.py",
    "test_install.py",
    "test_zero.py",
    "test_images.py",
]


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [*LONGEST, item.path.name].index(item.path.name))
