"""Published runs on GPUs. The forecast's constants are fitted to `CALIBRATION`, and never to `HELD_OUT`."""

from typing import NamedTuple


class Published(NamedTuple):
    name: str
    source: str
    # The instance type that has the run's GPUs. Not every run was on AWS.
    instance: str
    # A name that catalog/model_shapes.py knows, or the values of its keys.
    model: str | tuple[object, ...]
    batch: int
    length: int
    # So many examples took so many seconds.
    examples: float
    seconds: float
    # Some of: classifies, scores (attention writes them out), kernels (fused or compiled), fp32, checkpointing, 4bit,
    # sharded, billed (the seconds are those of the whole job on SageMaker).
    traits: str = ""
    accumulation: int = 1
    workers: int = 1
    nodes: int = 1
    lora_r: int = 0
    # Examples that were evaluated within those seconds.
    evaluated: int = 0


def _mpt(layers: int, width: int) -> tuple[object, ...]:
    return ("gpt_neox", layers, width, 50368, 4 * width, width // 64, width // 64, True)


_FOUNDRY = "mosaicml/llm-foundry at 061f2c7, scripts/train/benchmarking/README.md"
_NVIDIA = "NVIDIA/DeepLearningExamples at 729963d, PyTorch/LanguageModeling/BERT/README.md"
_SAMPLE = "philschmid/llm-sagemaker-sample at 51a08a4, notebooks/train-evalaute-llms-2024-trl.ipynb"
_SCHMID = "philschmid/deep-learning-pytorch-huggingface at 59b3797, training/"
_AWS = "aws-samples/amazon-sagemaker-training-jobs-benchmarks at 870e2d4, instance_types_RoBERTa_benchmark"
_P4, _P5, _SHARDED = "ml.p4d.24xlarge", "ml.p5.48xlarge", "kernels sharded"
_BASE, _LARGE, _OLD = "bert-base-uncased", "bert-large-uncased", "classifies scores"

CALIBRATION = (
    Published("MPT 125M", _FOUNDRY, _P4, _mpt(12, 768), 26, 2048, 1090678 / 2048, 1, _SHARDED, 3, 8),
    Published("MPT 1B", _FOUNDRY, _P4, _mpt(24, 2048), 32, 512, 174256 / 512, 1, _SHARDED, 8, 8),
    Published("MPT 7B", _FOUNDRY, _P4, _mpt(32, 4096), 16, 2048, 58322 / 2048, 1, f"{_SHARDED} checkpointing", 1, 8, 2),
    Published("MPT 760M", _FOUNDRY, _P5, _mpt(24, 1536), 96, 512, 669998 / 512, 1, _SHARDED, 2, 8),
    Published("MPT 7B", _FOUNDRY, _P5, _mpt(32, 4096), 6, 2048, 85144 / 2048, 1, _SHARDED, 1, 8),
    Published("BERT large", _NVIDIA, "ml.p4de.24xlarge", _LARGE, 32, 384, 846.7, 1, _OLD, 1, 8),
    Published("BERT large", _NVIDIA, "ml.p3dn.24xlarge", _LARGE, 16, 384, 382, 1, _OLD, 1, 8),
    Published("BERT large, fp32", _NVIDIA, "ml.p3dn.24xlarge", _LARGE, 8, 384, 12, 1, f"{_OLD} fp32"),
    Published("BERT base", f"{_SCHMID}pytorch-2-0-bert-text-classification.ipynb", "ml.g5.xlarge", _BASE, 16, 512,
              3 * 10003, 696.3, _OLD, evaluated=3 * 3080),
    Published("BERT base, compiled", f"{_SCHMID}pytorch-2-0-bert-text-classification.ipynb", "ml.g5.xlarge", _BASE, 16,
              512, 3 * 10003, 457.8, f"{_OLD} kernels", evaluated=3 * 3080),
    Published("CodeLlama 7B, QLoRA", _SAMPLE, "ml.g5.2xlarge", "llama-2-7b", 1, 3072, 312 * 4, 5679.8,
              "4bit checkpointing", 4, lora_r=16),
    Published("Llama 3.1 8B, QLoRA", f"{_SCHMID}fine-tune-llms-in-2024-with-trl.ipynb", "ml.g6.2xlarge",
              ("llama", 32, 4096, 128256, 14336, 32, 8), 1, 2048, 186 * 8, 8368, "4bit checkpointing", 8, lora_r=256),
)  # fmt: skip

HELD_OUT = (
    Published("RoBERTa base", _AWS, "ml.p3.2xlarge", "roberta-base", 18, 512, 4 * 67349, 4372, f"{_OLD} billed"),
    Published("RoBERTa base", _AWS, "ml.g5.2xlarge", "roberta-base", 18, 512, 4 * 67349, 5836, f"{_OLD} billed"),
    Published("RoBERTa base, batch 24", _AWS, "ml.g5.xlarge", "roberta-base", 24, 512, 4 * 67349, 5438, _OLD),
    Published("DistilBERT", "huggingface/notebooks at 5068b11, sagemaker/05_spot_instances", "ml.p3.2xlarge",
              "distilbert-base-uncased", 32, 512, 16000, 874, f"{_OLD} billed", evaluated=2000),
    Published("BERT base", f"{_SCHMID}fine-tune-modern-bert-in-2025.ipynb", "ml.g6.xlarge", _BASE, 32, 512, 5 * 15000,
              1048, "classifies"),
    Published("GPT-2 124M", "karpathy/nanoGPT, README.md and config/train_gpt2.py", _P4, "gpt2", 12, 1024,
              600_000 * 480, 4 * 86400, "kernels", 5, 8),
    Published("TinyLlama 1.1B", "jzhang38/TinyLlama at 026587c, README.md", _P4,
              ("llama", 22, 2048, 32000, 5632, 32, 4), 8, 2048, 3e12 / 2048, 90 * 86400, _SHARDED, 8, 8, 2),
)  # fmt: skip
