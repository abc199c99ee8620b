"""Answers that classify: masked words, whole texts, and the words of a text as entities."""

from __future__ import annotations

import itertools
import sys
from typing import TYPE_CHECKING, Any, Iterator, Sequence

from .payloads import BadRequest, keywords_of, refuse_unknown, texts_of, whole_number
from .sentences import Splitter, entities, tag_parts, windows
from .tokens import QUIET, ending_of, padded, shortened, special_tokens, tokenise
from .trained_settings import training_of

if TYPE_CHECKING:
    from transformers import Pipeline

# Every word of a text is tagged, and an endpoint has 60 s for an answer.
_MOST_TAGGED_CHARACTERS = 500_000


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
        settings["return_token_type_ids"] = trained.token_types
    if trained.task == "regression":  # Older releases would put the number through a sigmoid.
        settings.setdefault("function_to_apply", "none")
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

    texts, is_one = texts_of(inputs, list, dict), not isinstance(inputs, list)
    if trained.pairs:
        texts = list(map(_pair, texts))
    if not (trained.task and config.problem_type == "multi_label_classification"):
        if "threshold" in settings:
            raise BadRequest('"threshold" is for a model that was trained on several labels for a text. Leave it out.')
        if not trained.pairs:
            return pipeline(cut(inputs), **settings)
        answers = pipeline(cut(texts), **settings)
        return answers[0] if is_one and "top_k" in settings else answers
    threshold = settings.pop("threshold", 0 if "top_k" in settings else 0.5)
    if isinstance(threshold, bool) or not isinstance(threshold, (int, float)) or not 0 <= threshold <= 1:
        raise BadRequest('"threshold" takes a number from 0 to 1.')
    scored = pipeline(cut(texts), **{"top_k": None, **settings})
    answers = [[label for label in labels if not threshold or label["score"] >= threshold] for labels in scored]
    return answers[0] if is_one else answers


def _pair(given: object) -> object:
    pair = dict(zip(("text", "text_pair"), given)) if isinstance(given, list) and len(given) == 2 else given
    if not (isinstance(pair, dict) and all(isinstance(pair.get(key), str) for key in ("text", "text_pair"))):
        raise BadRequest('The model was trained on pairs. Send {"inputs": {"text": "...", "text_pair": "..."}}.')
    return pair


def tag_texts(pipeline: Pipeline, inputs: object, parameters: dict[str, Any]) -> object:
    is_split = parameters.get("is_split_into_words")
    texts = texts_of(inputs, list) if is_split else texts_of(inputs)
    is_one = isinstance(texts[0], str) if is_split else isinstance(inputs, str)
    texts = [inputs] if is_one else texts
    if is_split and not all(isinstance(text, list) and all(isinstance(word, str) for word in text) for text in texts):
        raise BadRequest('With "is_split_into_words", "inputs" is a list of words, or a list of such lists.')
    texts = [" ".join(text) for text in texts] if is_split else texts
    if max(map(len, texts)) > _MOST_TAGGED_CHARACTERS:
        raise BadRequest(f"A text has over {_MOST_TAGGED_CHARACTERS:,} characters to tag. Send it in parts.", 413)

    tokenizer, trained = pipeline.tokenizer, training_of(pipeline)
    ours = {"aggregation_strategy", "ignore_labels", "stride", "is_split_into_words", "batch_size", "num_workers"}
    strategy = str(parameters.get("aggregation_strategy", "first")).lower()
    if not tokenizer.is_fast or strategy != "first" or parameters.keys() - ours:
        takes_stride = "stride" in keywords_of(pipeline._sanitize_parameters)
        if takes_stride and tokenizer.is_fast and strategy not in ("first", "none"):
            parameters = {"stride": min(trained.stride, tokenizer.model_max_length // 4), **parameters}
        tokenizer.padding_side = "right"
        return pipeline(inputs, **parameters)

    splitter = Splitter((), (), False) if is_split else Splitter(**trained.splitter or {})
    splitter = splitter._replace(whole=frozenset(splitter.whole))
    spans = [list(splitter.spans(text)) for text in texts]
    sentences = [[text[start:end] for start, end, _ in places] for text, places in zip(texts, spans)]
    ignored = parameters.get("ignore_labels")
    ignored = ["O"] if ignored is None else ignored
    answers = [
        [entity for entity in _grouped(text, places, tagged) if entity["entity_group"] not in ignored]
        for text, places, tagged in zip(texts, spans, _tagged_words(pipeline, sentences, parameters))
    ]
    return answers[0] if is_one else answers


def _tagged_words(
    pipeline: Pipeline, sentences: Sequence[Sequence[str]], parameters: dict[str, object]
) -> list[list[tuple[int, str, float]]]:
    """For each sentence: the index, the tag and the tag's probability of each word that gives a token."""
    import torch

    tokenizer, trained = pipeline.tokenizer, training_of(pipeline)
    opening, closing = special_tokens(tokenizer)
    room = (trained.max_length or tokenizer.model_max_length) - len(opening) - len(closing)
    stride, size = whole_number(parameters, "stride", trained.stride, 0), whole_number(parameters, "batch_size", 1)
    waiting = (
        (number, window)
        for number, words in enumerate(sentences)
        for window in windows(words, tokenise(tokenizer, [" ".join(words)])[0], min(room, 1 << 30), stride)
    )
    tagged: list[list[tuple[int, str, float]]] = [[] for _ in sentences]
    while batch := list(itertools.islice(waiting, size)):
        rows = [[*opening, *window.ids, *closing] for _, window in batch]
        with torch.no_grad():
            best = pipeline.model(**padded(pipeline, rows, left=False))[0].float().softmax(-1).max(-1)
        for (number, window), scores, classes in zip(batch, best.values.tolist(), best.indices.tolist()):
            for position, word in window.words:
                at = len(opening) + position
                tagged[number].append((word, pipeline.model.config.id2label[classes[at]], scores[at]))
    return tagged


def _grouped(
    text: str, spans: Sequence[tuple[int, int, bool]], tagged: Sequence[tuple[int, str, float]]
) -> Iterator[dict[str, object]]:
    """The entities in the text's order, and between them the runs of other words, as the group O."""
    tags = [tag if spans[word][2] else "O" for word, tag, _ in tagged]
    outside = entities(["outside" if tag_parts(tag)[1] is None else "O" for tag in tags])
    for first, last, kind in sorted([*entities(tags), *((first, last, "O") for first, last, _ in outside)]):
        start, end = spans[tagged[first][0]][0], spans[tagged[last - 1][0]][1]
        score = sum(score for _, _, score in tagged[first:last]) / (last - first)
        yield {"entity_group": kind or tags[first], "score": score, "word": text[start:end], "start": start, "end": end}
