"""For `sm-launch rehearse`: a large Transformers model gives way to one with few, narrow layers and random weights.

Its configuration is changed as it is read, so the architecture, the tokenizer and the template stay the model's own.
"""

from __future__ import annotations

import atexit
import copy
import functools
import os
import shutil
import sys
import tempfile
from types import ModuleType
from typing import Any, Callable, Container, Dict

from .deepspeed_hooks import unsharded

Config = Dict[str, Any]
# Two workers on two cores train and save a model of up to this many weights within seconds.
MOST_WEIGHTS = 30_000_000
LAYERS, WIDTH, HEADS, INNER = 2, 64, 2, 128
RANDOM = "Its weights are random, and none were read."
_LAYERS = "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers".split()
_WIDTHS = "hidden_size n_embd n_embed dim d_model word_embed_proj_dim embedding_size pooler_hidden_size".split()
_HEADS = "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads".split()
_KEY_HEADS = ("num_key_value_heads", "num_kv_heads")
_INNERS = """intermediate_size n_inner hidden_dim ffn_dim ffn_hidden_size d_ff encoder_ffn_dim decoder_ffn_dim
    moe_intermediate_size shared_expert_intermediate_size""".split()
# Each of these depends on the size of a head, which then has to stay.
_OF_A_HEAD = ("rotary_dim", "long_factor", "mrope_section")
_WHERE_FROM = ("cache_dir", "revision", "subfolder", "token", "local_files_only")
_FOR_A_GPU = ("device_map", "quantization_config", "load_in_4bit", "load_in_8bit", "attn_implementation")
_FOR_ANY_DEVICE = (None, False, "eager", "sdpa", "cpu")
_BATCHES = ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps")


def smaller(config: Config, kept_widths: Container[int] = ()) -> Config | None:
    """None for a model that is small enough, or whose sizes have names that are not known."""
    small = _shrunk(config, kept_widths)
    return small if _weights(config) > MOST_WEIGHTS and small != config else None


def _size(config: Config, names: list[str]) -> int:
    return next((config[name] for name in names if type(config.get(name)) is int), 0)


def _weights(config: Config) -> int:
    width, parts = _size(config, _WIDTHS), (part for part in config.values() if isinstance(part, dict))
    return 12 * _size(config, _LAYERS) * width**2 + _size(config, ["vocab_size"]) * width + sum(map(_weights, parts))


def _shrunk(config: Config, kept_widths: Container[int]) -> Config:
    small = {name: _shrunk(part, kept_widths) if isinstance(part, dict) else part for name, part in config.items()}
    layers, width, heads = (_size(config, names) for names in (_LAYERS, _WIDTHS, _HEADS))
    if not (layers and width):
        return small
    # Each kind of layer is kept, as where sliding windows alternate with full attention.
    kinds = list(dict.fromkeys(config.get("layer_types") or ()))
    count = min(layers, max(LAYERS, len(kinds)))
    if count < layers:
        for name, values in config.items():
            if isinstance(values, list) and len(values) == layers and "layer" in name:
                small[name] = (kinds * count if name == "layer_types" else values)[:count]
        if "attention_types" in config:
            small["attention_types"] = [[small["attention_layers"], 1]]
    sizes = dict.fromkeys(_LAYERS, count)
    if width > WIDTH and heads >= HEADS and width not in kept_widths:
        keeps_head = any(name in str(config) for name in _OF_A_HEAD)
        head = width // heads if keeps_head else WIDTH // HEADS
        sizes.update(dict.fromkeys(_WIDTHS, HEADS * head), **dict.fromkeys(_HEADS, HEADS))
        sizes.update(dict.fromkeys(_INNERS, INNER))
        sizes.update((name, HEADS if config.get(name) == heads else 1) for name in _KEY_HEADS)
        if not keeps_head:
            sizes.update(head_dim=head, d_kv=head)
    return {**small, **{name: size for name, size in sizes.items() if type(config.get(name)) is int}}


def _described(config: Config, small: Config) -> str:
    text, small_text = (each.get("text_config") or each.get("decoder") or each for each in (config, small))
    layers, width = (f"{_size(small_text, names):,}, not {_size(text, names):,}" for names in (_LAYERS, _WIDTHS))
    narrowed = f", and its width is {width}" if _size(text, _WIDTHS) != _size(small_text, _WIDTHS) else ""
    return f"keeps its architecture ({config.get('model_type')}), but its layers are {layers}{narrowed}"


class SmallModels:
    def __init__(self, kept_widths: Container[int], on_shrunk: Callable[[str], None], is_users: bool) -> None:
        self._kept_widths, self._on_shrunk, self._is_users = kept_widths, on_shrunk, is_users
        self._large: set[str] = set()

    def changes(self) -> dict[str, Callable[[ModuleType], None]]:
        return {
            "transformers.configuration_utils": self._shrink_configs,
            "transformers.modeling_utils": self._stand_in,
            "huggingface_hub.hf_api": self._hold_uploads,
            "transformers.training_args": self._shorten_steps,
            "transformers.trainer": self._hold_pushes,
            "peft.utils.other": _prepare_as_quantized,
        }

    def _shorten_steps(self, module: Any) -> None:
        finish = module.TrainingArguments.__post_init__

        def with_small_batches(args: Any) -> None:
            # DeepSpeed's configuration and the groups of GRPO have to agree with these sizes.
            if self._is_users and not (args.deepspeed or hasattr(args, "num_generations")):
                vars(args).update({name: min(getattr(args, name), 2) for name in _BATCHES})
                self._on_shrunk("The Trainer takes batches of 2 at most, and accumulates 2 at most.")
            if getattr(args, "optim", None) == "adamw_apex_fused":
                args.optim = "adamw_torch"
                self._on_shrunk("Torch's AdamW stands in for Apex's, which would need a GPU.")
            finish(args)

        module.TrainingArguments.__post_init__ = with_small_batches

    def _hold_uploads(self, module: Any) -> None:
        """A model of a few steps or of random weights must never take the place of the user's on the hub."""

        def held(*arguments: object, run_as_future: bool = False, **keywords: object) -> object:
            self._on_shrunk("Nothing is uploaded to the hub.")
            return module.api.run_as_future(str) if run_as_future else None

        for name in ("create_commit", "upload_file", "upload_folder", "upload_large_folder"):
            setattr(module, name, held)
            setattr(module.HfApi, name, held)

    def _hold_pushes(self, module: Any) -> None:
        """Before 4.32 the Trainer pushes with git, and not through the calls that are held above."""
        if hasattr(module.Trainer, "init_git_repo") and not hasattr(module.Trainer, "init_hf_repo"):
            for name in ("init_git_repo", "_push_from_checkpoint", "push_to_hub"):
                setattr(module.Trainer, name, lambda *_, **__: self._on_shrunk("Nothing is uploaded to the hub."))

    def _shrink_configs(self, module: Any) -> None:
        read = module.PretrainedConfig.get_config_dict.__func__

        def get_config_dict(cls: type, name: object, **keywords: object) -> tuple[Config, object]:
            config, unused = read(cls, name, **keywords)
            small = smaller(config, self._kept_widths)
            if small:
                self._large.add(str(name))
                called = "The model" if os.path.exists(str(name)) else str(name)
                self._on_shrunk(f"{called} {_described(config, small)}. {RANDOM}")
            return small or config, unused

        module.PretrainedConfig.get_config_dict = classmethod(get_config_dict)

    def _stand_in(self, module: Any) -> None:
        load = module.PreTrainedModel.from_pretrained.__func__

        def from_pretrained(cls: Any, pretrained_model_name_or_path: object, *more: object, **keywords: Any) -> object:
            name, config = pretrained_model_name_or_path, keywords.get("config")
            if name and not hasattr(config, "to_dict") and cls.config_class:
                config, _ = cls.config_class.from_pretrained(name, **{**keywords, "return_unused_kwargs": True})
            if str(name) not in self._large:
                return load(cls, name, *more, **keywords)
            asked = {"attn_implementation": getattr(config, "_attn_implementation", None), **keywords}
            dropped = [key for key in _FOR_A_GPU if self._is_users and asked.get(key) not in _FOR_ANY_DEVICE]
            if dropped:
                self._on_shrunk(f"The model is loaded without {' and '.join(dropped)}, which would need a GPU.")
            if "attn_implementation" in dropped:
                config._attn_implementation = None  # type: ignore[union-attr]
            # The real loader opens the stand-in, so that it still judges the script's keywords.
            folder = _random_weights(cls, config, more)
            loaded = load(cls, folder, *more, **{k: keywords[k] for k in keywords if k not in (*_WHERE_FROM, *dropped)})
            model = loaded[0] if isinstance(loaded, tuple) else loaded
            if self._is_users:
                # Few CPUs are built for half precision, in which a step can take a minute.
                model.float()
            model._stands_for_quantized = any(key.startswith(("quantization", "load_in")) for key in dropped)
            model.name_or_path = model.config.name_or_path = str(name)
            return loaded

        module.PreTrainedModel.from_pretrained = classmethod(from_pretrained)


def _prepare_as_quantized(module: Any) -> None:
    """PEFT lets gradients through checkpointed layers only in a quantized model, which a stand-in is not."""

    def prepare_stand_in(prepare: Any, model: Any, *arguments: object, **keywords: object) -> object:
        if getattr(model, "_stands_for_quantized", False):
            model.enable_input_require_grads()
        return prepare(model, *arguments, **keywords)

    for name in {"prepare_model_for_int8_training", "prepare_model_for_kbit_training"} & vars(module).keys():
        setattr(module, name, functools.partial(prepare_stand_in, getattr(module, name)))


def _random_weights(model_class: Any, config: object, more: tuple[object, ...]) -> str:
    folder, torch = tempfile.mkdtemp(prefix="sm-launch-model-"), sys.modules["torch"]
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with unsharded():
        # As with real weights, every worker and every start gets the same ones.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            model = model_class(copy.deepcopy(config), *more)
        # Transformers 5 writes only on rank 0 of a group, and each worker needs its own copy.
        model.config.to_json_file(os.path.join(folder, "config.json"))
        weights = {name: weight.clone() for name, weight in model.state_dict().items()}
        sys.modules["safetensors.torch"].save_file(weights, os.path.join(folder, "model.safetensors"), {"format": "pt"})
    return folder
