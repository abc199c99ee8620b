"""The packages in AWS's images, from the Dockerfiles and lock files of aws/deep-learning-containers."""

from sm_launch.catalog.images import Image, Scope
from sm_launch.entry_points.hf.releases import release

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

# These are modules, with those that only come as dependencies. Each list errs towards having one, so that an import
# which they lack is sure to fail.
_IN_ALL = """
    aiobotocore aiohttp aioitertools aiosignal alembic annotated_types antlr4 anyio apsw attr attrs bcrypt beartype
    blinker blis bokeh boto3 botocore brotli bs4 cachetools catalogue certifi cffi charset_normalizer click cloudpathlib
    cloudpickle colorama confection contourpy cpuinfo cryptography cuda cycler cymem databricks dateutil deepdiff dill
    distutils docker dotenv einops fastai fastapi fastcore fastdownload fasthtml fastprogress filelock flash_attn flask
    flatbuffers fontTools frozenlist fsspec functional functorch gevent git gitdb google graphene graphql greenlet
    gunicorn h11 hjson httpcore httpx idna imageio importlib_metadata invoke itsdangerous jinja2 jmespath joblib json5
    jsonschema kiwisolver llvmlite mako markdown_it markupsafe matplotlib ml_dtypes mlflow mmh3 mock mpi4py mpl_toolkits
    mpmath msgpack multidict multipart murmurhash nacl narwhals nest_asyncio networkx ninja numba numpy nvidia oauthlib
    omegaconf onnx onnxruntime onnxscript opentelemetry packaging pandas paramiko PIL pip pkg_resources platformdirs
    plotly pluggy plum preshed prettytable psutil pyarrow pyasn1 pycparser pydantic pydantic_core pygments pyiceberg
    pylab pyparsing pytest pytz rapidjson referencing requests retrying rich s3fs s3transfer sagemaker sagemaker_core
    sagemaker_mlflow sagemaker_pytorch_container sagemaker_training schema scipy seaborn setuptools shap shellingham six
    sklearn skops smart_open smclarify smdebug_rulesconfig soupsieve spacy sqlalchemy sqlparse srsly starlette
    strictyaml sympy tabulate tblib tenacity thinc threadpoolctl torch torchaudio torchgen torchvision tornado tqdm
    transformer_engine triton tritonclient typer typing_extensions tzdata urllib3 uvicorn uvloop wasabi watchfiles
    wcwidth weasel websockets werkzeug wheel wrapt yaml yarl zipp zope zstandard
""".split()
_IN_UBUNTU = """
    absl accelerate awscli chardet cmake comm conda cv2 Cython cython debugpy decorator docutils future grpc h5py hf_xet
    huggingface_hub importlib_resources ipykernel IPython jedi jupyter_client jupyter_core langcodes markdown mkl
    multiprocess OpenSSL parso pathos pexpect pox ppft prompt_toolkit pybind11 pyre_extensions rsa ruamel
    s3torchconnector safetensors smdistributed smexperiments tensorboard tensorboardX toml tomli toolz torchdata
    torchtext torchtnt traitlets typing_inspect zmq
""".split()
_UNTIL_TORCH_2_3 = """
    apex awsio black deepspeed dgl horovod lit pyinstrument smart_sifting smdebug smppy torchnet visdom
""".split()
_IN_HUGGING_FACE = """
    audioread av bitsandbytes blobfile codecarbon datasets diffusers docstring_parser evaluate gradio gradio_client
    hf_transfer hypothesis kenlm kernels lazy_loader librosa lxml mistral_common optuna orjson peft phonemizer pooch
    pyctcdecode pydub regex responses sacremoses sentencepiece soundfile soxr tiktoken timm tokenizers trackio
    transformers trl tyro xxhash
""".split()
_IN_COMPILER = """
    fugashi ipadic librosa nltk rouge_score sacrebleu sentence_transformers soundfile torch_xla torch_xla_py
""".split()
KNOWN_MODULES = frozenset([*_IN_ALL, *_IN_UBUNTU, *_UNTIL_TORCH_2_3, *_IN_HUGGING_FACE, *_IN_COMPILER])


def modules_in(image: Image, has_gpus: bool) -> set[str]:
    """The top-level modules that a training image may have, beside the standard library."""
    modules = set(_IN_ALL)
    # From 2.11 on the images are built on Amazon Linux, with fewer packages.
    if release(image.torch) < (2, 11):
        modules.update(_IN_UBUNTU)
    else:
        modules.update(["deepspeed"] if has_gpus else ["deepspeed", "cv2"])
    if release(image.torch) < (2, 4):
        modules.update(_UNTIL_TORCH_2_3)
    if image.transformers:
        modules.update(_IN_HUGGING_FACE)
        modules -= {"trl", "peft", "diffusers"} - pinned_packages(image).keys()
    if image.xla_spawner:
        modules.update(_IN_COMPILER)
    return modules


def pinned_packages(image: Image, scope: Scope = "training") -> dict[str, str]:
    """The releases of Transformers and its companions that the image is built with, by their names on PyPI.

    It is empty for a PyTorch image. Python and torch are the image's own fields, and no image pins tokenizers.
    """
    if not image.transformers:
        return {}
    rows = {first: rest for first, *rest in map(str.split, _PINS[scope].strip().splitlines())}
    pins = zip(_COMPANIONS, rows.get(image.transformers, ()), strict=False)
    return {"transformers": image.transformers, **{name: version for name, version in pins if version != "-"}}
