"""Tiny random models of each family and head, and their stock loss."""

import copy

import torch
import transformers

from sm_launch.entry_points.hf.dataset.batches import IGNORED
from sm_launch.entry_points.hf.fast.twin_check import fast_forward
from sm_launch.entry_points.hf.model.families import ENCODERS, INNER_SIZES, is_decoder

WORDS, CLASSES, PAD = 40, 5, 1
FAMILIES = list(INNER_SIZES)
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {**GROUPED, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
# Each is a family and settings that published models of it have.
VARIANTS = {
    **{name: (name, {}) for name in FAMILIES},
    "llama": ("llama", {"num_key_value_heads": 2}),
    "llama-tied": ("llama", {"num_key_value_heads": 4, "tie_word_embeddings": True}),
    "opt": ("opt", {"word_embed_proj_dim": 16}),
    "opt-350m": ("opt", {"word_embed_proj_dim": 8, "do_layer_norm_before": False}),
    "distilbert-untied": ("distilbert", {"tie_word_embeddings": False}),
}
DECODERS = {
    "qwen2": ("qwen2", {**GROUPED, "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    "qwen3": ("qwen3", {**GROUPED, "tie_word_embeddings": True}),
    "mistral": ("mistral", {**GROUPED, "sliding_window": 4}),
    "gemma2": (
        "gemma2",
        {**GROUPED, "sliding_window": 4, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    ),
    "gemma3": ("gemma3_text", {**GROUPED, "sliding_window": 4, "sliding_window_pattern": 2}),
    "phi3": ("phi3", {"sliding_window": 4, "eos_token_id": 2}),
    "phi": ("phi", {}),  # Its head has a bias.
    "gpt_neox": ("gpt_neox", {"rotary_pct": 0.5}),
    "granite": ("granite", {"logits_scaling": 4.0, "attention_multiplier": 0.3}),
    "mixtral": ("mixtral", {**EXPERTS, "num_local_experts": 4}),
    # It tells attention of its window only through the mask.
    "phimoe": ("phimoe", {**EXPERTS, "num_local_experts": 4, "sliding_window": 4}),
}
CASES = [
    (variant, head)
    for variant in VARIANTS
    for head in ("vocabulary", "example", "token")
    if not (variant.startswith("opt") and head == "token")
]
CASES += [*((variant, "vocabulary") for variant in DECODERS), ("qwen3", "example"), ("gemma2", "token")]


def make_model(variant, head, **changes):
    family, settings = {**VARIANTS, **DECODERS}.get(variant, (variant, {}))
    inner = INNER_SIZES.get(family, "intermediate_size")
    sizes = {"vocab_size": WORDS, "hidden_size": 16, "num_attention_heads": 4, "num_hidden_layers": 3, inner: 20}
    settings = {**sizes, "num_labels": CLASSES, "pad_token_id": PAD, **settings, **changes}
    language = "MaskedLM" if family in (*ENCODERS, "electra") else "CausalLM"
    kind = {"vocabulary": language, "example": "SequenceClassification", "token": "TokenClassification"}[head]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(config, experts_implementation="eager")
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.3)
    return model.double().eval()


def make_batch(model, head, layout):
    """`layout` says, for each token of each example, whether it is labelled."""
    width, lengths = max(map(len, layout)), torch.tensor([[len(row)] for row in layout])
    real = torch.arange(width) < lengths
    if head == "example":
        wanted = torch.arange(width) == (lengths - 1) * is_decoder(model.config)
    else:
        wanted = torch.tensor([row + [False] * (width - len(row)) for row in layout])
    # The padding token occurs within the text too, where RoBERTa gives it no position.
    input_ids = torch.randint(8, real.shape).masked_fill(torch.arange(width) == lengths - 1, 9).masked_fill(~real, PAD)
    labels = torch.randint(WORDS if head == "vocabulary" else CLASSES, real.shape).masked_fill(~wanted, IGNORED)
    return input_ids, real.long(), labels


def stock_loss(model, input_ids, attention_mask, labels, smoothing=0.0):
    """The summed loss, and the logits of classes or the predicted tokens."""
    # In fp64, padding that is further from its example than a window reaches would give NaN.
    mask = None if getattr(model.config, "sliding_window", None) else attention_mask
    logits, wanted = model(input_ids=input_ids, attention_mask=mask).logits, labels != IGNORED
    logits = logits if logits.dim() == 2 else logits[wanted]
    loss = torch.nn.functional.cross_entropy(logits, labels[wanted], reduction="sum", label_smoothing=smoothing)
    return loss, logits.argmax(1) if logits.shape[1] != CLASSES else logits


def fast_copy(model, head, packs=True):
    """A copy of the model, and its fast forward pass, which changes a decoder for good."""
    twin = copy.deepcopy(model)
    return twin, fast_forward(model, head, packs=packs, twin=twin).forward


def fast_outcome(model, head, batch, scale=1.0, smoothing=0.0, packs=True):
    twin, forward = fast_copy(model, head, packs)
    return with_gradients(twin, forward(*batch, scale, smoothing)[0])


def with_gradients(model, loss):
    # allow_unused is left off: DDP waits for a gradient of every weight.
    return loss, torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad])
