"""The configuration that the options ask for: a model's dropout, and for a start from scratch its sizes."""

from __future__ import annotations

from sm_launch.entry_points.hf.fast.families import FAMILIES
from sm_launch.entry_points.hf.model.pretrained import Source
from sm_launch.entry_points.hf.options import contradictions
from sm_launch.entry_points.hf.options.parsing import Options
from sm_launch.entry_points.hf.usage_error import UsageError


def reshape(source: Source, options: Options) -> None:
    config = source.config
    if options.dropout is not None:
        rates = {name: rate for name, rate in config.to_dict().items() if "dropout" in name or name.endswith("pdrop")}
        names = [name for name, rate in rates.items() if type(rate) in (int, float)]
        if not names:
            raise UsageError(f"{source.name} has no dropout to set. Leave out --dropout.")
        config.update(dict.fromkeys(names, options.dropout))
    if options.from_scratch:
        _resize(source, options)


def _resize(source: Source, options: Options) -> None:
    config, family = source.config, FAMILIES.get(source.config.model_type)
    if family is None:
        raise UsageError(
            f"--from_scratch knows {', '.join(FAMILIES)}, and {source.name} is {config.model_type}. "
            "Choose a --model such as openai-community/gpt2."
        )
    old_width, old_heads = config.hidden_size, config.num_attention_heads
    width, heads = options.hidden_size or old_width, options.num_heads or old_heads
    contradictions.check_heads(width, heads)
    old_inner = getattr(config, family.inner_size) or 4 * old_width
    sizes = {
        "num_hidden_layers": options.num_layers or config.num_hidden_layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        family.inner_size: options.inner_size or max(old_inner * width // old_width, 1),
    }
    if (width, heads) != (old_width, old_heads):
        if family.rotary and width // heads % 2:
            raise UsageError(
                f"rotary positions need heads of an even size, and {width} / {heads} is {width // heads}. "
                "Change --hidden_size or --num_heads."
            )
        group = old_heads // (getattr(config, "num_key_value_heads", None) or old_heads)
        keys = heads if heads % group else heads // group
        sizes.update(head_dim=width // heads, word_embed_proj_dim=width, num_key_value_heads=keys)
    positions = options.num_positions or options.max_seq_length
    if positions:
        unused = config.pad_token_id + 1 if "roberta" in config.model_type else 0  # its positions start after that row
        sizes.update(max_position_embeddings=positions + unused, n_ctx=positions)
        source.tokenizer.model_max_length = source.tokenizer.init_kwargs["model_max_length"] = positions
    config.update({name: size for name, size in sizes.items() if hasattr(config, name)})
