"""Answers for masked words and for whole texts."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from .payloads import BadRequest, refuse_unknown, texts_of, whole_number
from .tokens import QUIET, ending_of, shortened
from .trained_settings import training_of

if TYPE_CHECKING:
    from transformers import Pipeline


def fill(pipeline: Pipeline, inputs: object, parameters: dict[str, object]) -> object:
    tokenizer, most = pipeline.tokenizer, pipeline.tokenizer.model_max_length
    texts = [text.strip() if training_of(pipeline).task else text for text in texts_of(inputs)]
    texts = [shortened(tokenizer, text, min(most + 1, sys.maxsize)) for text in texts]
    if any(len(tokenizer(text, **QUIET)["input_ids"]) > most for text in texts):
        raise BadRequest(f"The text has too many tokens: the model takes {most:,}. Send a shorter one.")
    tokenizer.padding_side = "right"
    return pipeline(texts if isinstance(inputs, list) else texts[0], **parameters)


def classify(pipeline: Pipeline, inputs: object, parameters: dict[str, object]) -> object:
    tokenizer, config, trained = pipeline.tokenizer, pipeline.model.config, training_of(pipeline)
    most = min(whole_number(parameters, "max_length", trained.max_length or sys.maxsize), tokenizer.model_max_length)
    settings: dict[str, object] = {"truncation": True, **parameters}
    if most < sys.maxsize:
        settings["max_length"] = most
    if trained.task:
        tokenizer.truncation_side = "right"
        settings["return_token_type_ids"] = False
    # Padding on the left would move the positions. A decoder finds a text's end by the padding token, and XLNet
    # reads the last position whatever it holds.
    tokenizer.padding_side = "right"
    if config.pad_token_id is None or config.pad_token_id != tokenizer.pad_token_id or config.model_type == "xlnet":
        settings.pop("batch_size", None)

    def cut(text: object) -> object:
        if isinstance(text, dict):
            refuse_unknown(text, ("text", "text_pair"), "A text")
            return {name: cut(part) for name, part in text.items()}
        if not isinstance(text, str):
            return [cut(part) for part in text] if isinstance(text, list) else text
        keep = ending_of if getattr(tokenizer, "truncation_side", "") == "left" else shortened
        return keep(tokenizer, text.strip() if trained.task else text, min(most + 1, sys.maxsize))

    texts_of(inputs, list, dict)
    return pipeline(cut(inputs), **settings)
