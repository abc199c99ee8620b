"""The packages in AWS's images, from the Dockerfiles and lock files of aws/deep-learning-containers."""

from sm_launch.catalog.images import Image, Scope

# A row is a release of Transformers, and then those of _COMPANIONS that its image pins. A dash is no pin.
_COMPANIONS = ("huggingface_hub", "accelerate", "peft", "datasets", "trl", "evaluate", "diffusers")
_PINS = {
    "training": """
        4.11.0  -       -       -       1.12.1  -       -      -
        4.17.0  -       -       -       1.18.4  -       -      -
        4.21.1  -       -       -       1.18.4  -       -      -
        4.26.0  -       -       -       2.16.1  -       -      0.27.2
        4.28.1  -       0.19.0  -       2.16.1  -       0.4.0  0.16.1
        4.36.0  0.25.2  0.26.0  0.7.1   2.18.0  0.7.4   0.4.3  0.24.0
        4.46.1  0.25.1  1.1.0   0.13.2  3.1.0   0.11.4  0.4.3  0.31.0
        4.48.0  0.25.1  1.1.0   0.13.2  3.1.0   0.11.4  0.4.3  0.31.0
        4.49.0  0.29.1  1.4.0   0.14.0  3.3.2   0.15.2  0.4.3  0.32.2
        4.55.0  0.34.0  1.4.0   0.17.0  4.0.0   0.21.0  0.4.3  0.34.0
        4.56.2  0.35.3  1.10.1  0.17.1  4.1.0   0.23.0  0.4.3  0.35.1
        5.3.0   1.10.0  1.12.0  0.18.1  4.5.0   0.28.0  0.4.6  0.38.0
    """,
    "inference": """
        4.26.0  -       -       -       -       -       -      0.27.2
        4.28.1  -       -       -       -       -       -      0.23.1
        4.37.0  -       -       0.7.1   -       -       -      0.24.0
        4.48.0  0.25.1  1.0.1   0.13.2  -       -       -      0.31.0
        4.49.0  0.29.1  1.4.0   0.14.0  -       -       -      0.32.2
        4.51.3  0.30.0  1.6.0   0.14.0  -       -       -      0.33.1
        5.5.3   1.10.0  1.12.0  0.18.1  -       -       -      0.38.0
    """,
}


def pinned_packages(image: Image, scope: Scope = "training") -> dict[str, str]:
    """The releases of Transformers and its companions that the image is built with, by their names on PyPI.

    It is empty for a PyTorch image. Python and torch are the image's own fields, and no image pins tokenizers.
    """
    if not image.transformers:
        return {}
    rows = {first: rest for first, *rest in map(str.split, _PINS[scope].strip().splitlines())}
    pins = zip(_COMPANIONS, rows.get(image.transformers, ()), strict=False)
    return {"transformers": image.transformers, **{name: version for name, version in pins if version != "-"}}
