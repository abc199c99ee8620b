"""Tiny random models of each family and head, and their stock loss."""

import torch
import transformers

from sm_launch.entry_points.hf.dataset.batches import IGNORED
from sm_launch.entry_points.hf.model.families import FAMILIES

WORDS, CLASSES, PAD = 40, 5, 1
# Each is a family and settings that published models of it have.
VARIANTS = {
    **{name: (name, {}) for name in FAMILIES},
    "llama": ("llama", {"num_key_value_heads": 2}),
    "llama-tied": ("llama", {"num_key_value_heads": 4, "tie_word_embeddings": True}),
    "opt": ("opt", {"word_embed_proj_dim": 16}),
    "opt-350m": ("opt", {"word_embed_proj_dim": 8, "do_layer_norm_before": False}),
    "distilbert-untied": ("distilbert", {"tie_word_embeddings": False}),
}
CASES = [
    (variant, head)
    for variant in VARIANTS
    for head in ("vocabulary", "example", "token")
    if not (variant.startswith("opt") and head == "token")
]


def make_model(variant, head, **changes):
    family, settings = VARIANTS.get(variant, (variant, {}))
    inner = FAMILIES[family].inner_size if family in FAMILIES else "intermediate_size"
    sizes = {"vocab_size": WORDS, "hidden_size": 16, "num_attention_heads": 4, "num_hidden_layers": 3, inner: 20}
    settings = {**sizes, "num_labels": CLASSES, "pad_token_id": PAD, **settings, **changes}
    language = "CausalLM" if family in FAMILIES and FAMILIES[family].causal else "MaskedLM"
    kind = {"vocabulary": language, "example": "SequenceClassification", "token": "TokenClassification"}[head]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.3)
    return model.double().eval()


def make_batch(model, head, layout):
    """`layout` says, for each token of each example, whether it is labelled."""
    width, lengths = max(map(len, layout)), torch.tensor([[len(row)] for row in layout])
    real = torch.arange(width) < lengths
    if head == "example":
        wanted = torch.arange(width) == (lengths - 1) * FAMILIES[model.config.model_type].causal
    else:
        wanted = torch.tensor([row + [False] * (width - len(row)) for row in layout])
    # The padding token occurs within the text too, where RoBERTa gives it no position.
    input_ids = torch.randint(8, real.shape).masked_fill(torch.arange(width) == lengths - 1, 9).masked_fill(~real, PAD)
    labels = torch.randint(WORDS if head == "vocabulary" else CLASSES, real.shape).masked_fill(~wanted, IGNORED)
    return input_ids, real.long(), labels


def stock_loss(model, input_ids, attention_mask, labels, smoothing=0.0):
    """The summed loss and the predictions."""
    logits, wanted = model(input_ids=input_ids, attention_mask=attention_mask).logits, labels != IGNORED
    logits = logits if logits.dim() == 2 else logits[wanted]
    loss = torch.nn.functional.cross_entropy(logits, labels[wanted], reduction="sum", label_smoothing=smoothing)
    return loss, logits.argmax(1)


def with_gradients(model, loss):
    # allow_unused is left off: DDP waits for a gradient of every weight.
    return loss, torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad])
