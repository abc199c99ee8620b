"""A model archive's ``code/sitecustomize.py``, which the Python of an endpoint's model server imports as it starts.

The SDK's HuggingFaceModel sets SAGEMAKER_PROGRAM to "" unless it is given an entry point. AWS's toolkits read that as
"no handlers", and would pass over those in this folder without a word. The folder ``_releases``, which a job in a VPC
leaves beside this file, has the Transformers that saved the model.
"""

import importlib.machinery
import importlib.util
import os
import sys


def _run_the_images_own() -> None:
    """This file hides any other of its name."""
    here = os.path.dirname(os.path.realpath(__file__))
    places = [os.path.realpath(place) for place in sys.path]
    later = places[places.index(here) :] if here in places else []
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", [place for place in later if place != here])
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    if os.environ.get("SAGEMAKER_PROGRAM") == "":
        os.environ["SAGEMAKER_PROGRAM"] = "inference.py"
    _packed = os.path.join(os.path.dirname(os.path.realpath(__file__)), "_releases")
    if os.path.isdir(_packed):
        sys.path.insert(0, _packed)
    _run_the_images_own()
