"""The default handlers of an endpoint, for a Transformers model or a TorchScript ``model.pt``.

Requests are JSON as the Hugging Face inference toolkit takes it: ``{"inputs": ..., "parameters": {...}}``.
This file goes into the model archive alone, so it imports nothing of ours, and torch only when a model is loaded.
The built-in trainer imports its tokens, windows and entities from here, so that what it scores is what is served.
"""

from __future__ import annotations

import bisect
import collections
import contextlib
import copy
import difflib
import importlib
import inspect
import io
import itertools
import json
import os
import re
import sys
import zlib
from array import array
from typing import Any, Callable, Collection, Iterable, Iterator, NamedTuple, Sequence, Tuple

# What the SDK's PyTorchPredictor sends and accepts.
_NUMPY = "application/x-npy"
_MOST_NEW_TOKENS = 256
# Every word of a text is tagged, and an endpoint has 60 s for an answer.
_MOST_TAGGED_CHARACTERS = 500_000
_TRAINING = "sm_launch.json"
_OF_CHATS = ("tools", "documents", "chat_template_kwargs")
_OF_GENERATED_TEXT = (
    *("return_full_text", "return_text", "return_tensors", "skip_special_tokens", "clean_up_tokenization_spaces"),
    *("prefix", "add_special_tokens", "continue_final_message", "stop_sequence", "batch_size", "num_workers"),
    # Prompts are always padded, and cut where they have to be.
    *("padding", "truncation", "handle_long_generation"),
    *_OF_CHATS,
)
_OF_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p")
_ROLES = {"human": "user", "gpt": "assistant"}
_TASKS = {
    "ForMaskedLM": "fill-mask",
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForImageClassification": "image-classification",
    "ForConditionalGeneration": "text2text-generation",
    "Model": "feature-extraction",
}
# AWS's PyTorch toolkit answers 500 to any exception but its own, which carries a status.
_ToolkitError: Any = getattr(sys.modules.get("sagemaker_inference.errors"), "BaseInferenceToolkitError", Exception)


class BadRequest(ValueError, _ToolkitError):
    def __init__(self, message: str, status_code: int = 400) -> None:
        Exception.__init__(self, message)
        self.message, self.status_code, self.phrase = message, status_code, "Bad Request"


class Training(NamedTuple):
    """What the built-in trainer saves beside a model. The defaults stand for a model that another script saved."""

    task: str = ""
    max_length: int = 0
    longest_answer: int = 0
    # The tokens that neighbouring windows of a long sentence share.
    stride: int = 64
    # The fields of a `Splitter`.
    splitter: dict[str, Any] | None = None

    def save(self, model_dir: str | os.PathLike[str]) -> None:
        os.makedirs(model_dir, exist_ok=True)
        with open(os.path.join(model_dir, _TRAINING), "w", encoding="utf-8") as file:
            json.dump(self._asdict(), file)

    @classmethod
    def load(cls, model_dir: str) -> Training:
        if not os.path.exists(os.path.join(model_dir, _TRAINING)):
            return cls()
        with open(os.path.join(model_dir, _TRAINING), encoding="utf-8") as file:
            return cls(**json.load(file))


def model_fn(model_dir: str, context: Any = None) -> Callable[..., Any]:
    torch = importlib.import_module("torch")
    # A model server starts one process a GPU, and tells each its own.
    gpu = int(getattr(context, "system_properties", {}).get("gpu_id") or 0) if torch.cuda.is_available() else -1
    if os.path.exists(os.path.join(model_dir, "config.json")):
        transformers = importlib.import_module("transformers")
        pipeline = transformers.pipeline(_task(model_dir), model=model_dir, device=gpu)
        _limit_length(pipeline)
        pipeline.trained = Training.load(model_dir)
        saved = getattr(pipeline.model, "generation_config", None)
        if pipeline.trained.task and saved is not None:
            # The base model's beams, penalties and banned words had no part in the score.
            kept = ("bos_token_id", "eos_token_id", "pad_token_id", "max_new_tokens", "do_sample", *_OF_SAMPLING)
            pipeline.model.generation_config = type(saved)(**{name: getattr(saved, name, None) for name in kept})
        return pipeline
    if not os.path.exists(os.path.join(model_dir, "model.pt")):
        raise FileNotFoundError(
            f"{model_dir} holds neither a Transformers model (config.json) nor a TorchScript model.pt. "
            "Save one of those, or put an inference.py with model_fn beside the training script."
        )
    device = f"cuda:{gpu}" if gpu >= 0 else "cpu"
    try:
        module = torch.jit.load(os.path.join(model_dir, "model.pt"), map_location=device).eval()
    except RuntimeError as error:
        raise ValueError(
            "model.pt is not TorchScript. Save it with torch.jit.save, or put an inference.py with model_fn beside "
            "the training script."
        ) from error

    def run(inputs: Any) -> Any:
        try:
            batch = torch.as_tensor(inputs, device=device)
        except (TypeError, ValueError, RuntimeError) as error:
            raise BadRequest(f'"inputs" is not an array of numbers ({error}). Send {{"inputs": [[...]]}}.') from None
        # JSON writes 1.0 as 1, so whole numbers do not prove that the model wants indices.
        takes_indices = any("Embedding" in getattr(part, "original_name", "") for part in module.modules())
        with torch.no_grad():
            return module(batch if takes_indices else batch.float())

    return run


def input_fn(body: str | bytes, content_type: str | None) -> dict[str, Any]:
    kind = (content_type or "application/json").split(";")[0].strip().lower()
    if kind not in ("application/json", "text/plain", _NUMPY):
        raise BadRequest(f"The content type {content_type} is not supported. Send application/json or text/plain.", 415)
    raw = body.encode() if isinstance(body, str) else bytes(body)
    try:
        if kind == "text/plain":
            return {"inputs": raw.decode()}
        if kind == _NUMPY:
            return {"inputs": importlib.import_module("numpy").load(io.BytesIO(raw), allow_pickle=False).tolist()}
        data = json.loads(raw)
    except (ValueError, EOFError, RecursionError) as error:
        wanted = {"text/plain": "UTF-8", _NUMPY: "a NumPy array"}.get(kind, "JSON")
        raise BadRequest(f'The request is not {wanted} ({error}). Send {{"inputs": ...}} as JSON.') from None
    return data if isinstance(data, dict) and "inputs" in data else {"inputs": data}


def predict_fn(data: dict[str, Any], model: Callable[..., Any]) -> Any:
    inputs, parameters = data["inputs"], data.get("parameters") or {}
    if not isinstance(parameters, dict):
        raise BadRequest('"parameters" is not an object. Send it as in {"inputs": ..., "parameters": {"top_k": 3}}.')
    kind = type(model).__name__[: -len("Pipeline")]
    known = _parameters_of(model, kind)
    # A row of chat data has these beside its messages.
    beside = {name: data[name] for name in _OF_CHATS if name in data and name in known}
    for name in data:
        if name in known and name not in beside:
            raise BadRequest(f'The request has "{name}" beside "inputs". Put it under "parameters".')
    _refuse_unknown(data, {"inputs", "parameters", *beside}, "The request")
    _refuse_unknown(parameters, known, '"parameters"')
    parameters = {**beside, **parameters}
    answers = {"FillMask": _fill, "TextClassification": _classify, "TokenClassification": _tag}
    answer = _generate if kind == "TextGeneration" else answers.get(kind)
    try:
        return answer(model, inputs, parameters) if answer else model(inputs, **parameters)
    except BadRequest:
        raise
    except Exception as error:
        # A pipeline raises the first for input that it cannot use, such as text without a mask token.
        if type(error).__name__ == "PipelineException" or (parameters and isinstance(error, (TypeError, ValueError))):
            raise BadRequest(str(error)) from error
        raise


def output_fn(prediction: Any, accept: str | None) -> str | bytes:
    if accept == _NUMPY and hasattr(prediction, "numpy"):
        buffer = io.BytesIO()
        importlib.import_module("numpy").save(buffer, prediction.cpu().numpy())
        return buffer.getvalue()
    if not any(kind in (accept or "*/*") for kind in ("application/json", "application/*", "*/*")):
        raise BadRequest(f"Answers are application/json, and the request accepts only {accept}.", 406)
    return json.dumps(prediction, default=lambda array: array.tolist())


def _limit_length(pipeline: Any) -> None:
    """Pipelines cut input to the tokenizer's limit, and many tokenizers have none, or one past the model's."""
    positions = getattr(pipeline.model.config, "max_position_embeddings", None) or 0
    if positions > 0 and pipeline.tokenizer is not None:
        # RoBERTa's kin count positions from after the padding token's id.
        table = getattr(getattr(pipeline.model.base_model, "embeddings", None), "position_embeddings", None)
        padding = getattr(table, "padding_idx", None)
        positions -= 0 if padding is None else padding + 1
        pipeline.tokenizer.model_max_length = min(pipeline.tokenizer.model_max_length, positions)


def _task(model_dir: str) -> str:
    if os.environ.get("HF_TASK"):
        return os.environ["HF_TASK"]
    with open(os.path.join(model_dir, "config.json"), encoding="utf-8") as file:
        architecture = (json.load(file).get("architectures") or [""])[0]
    for ending, task in _TASKS.items():
        if architecture.endswith(ending):
            return task
    raise ValueError(f"No task is known for the architecture {architecture!r}. Deploy with env={{'HF_TASK': ...}}.")


# Requests


def _parameters_of(model: Any, kind: str) -> set[str]:
    """Pipelines pass on what they do not know, and most of it is then ignored."""
    steps = [getattr(model, name, None) for name in ("_sanitize_parameters", "preprocess", "postprocess")]
    known: set[str] = set()
    if kind == "TextGeneration":
        known.update(_OF_GENERATED_TEXT)
    elif all(steps):
        known.update(_keywords(steps[0]) or [name for step in steps[1:] for name in _keywords(step)[1:]])
        known.update(("batch_size", "num_workers"))
    if kind == "TextClassification":
        known.update(("truncation", "max_length", "padding", "add_special_tokens"))
    elif kind == "TokenClassification":
        known.update(("stride", "is_split_into_words"))
    elif kind.endswith(("Generation", "Summarization", "Translation", "ToText")):
        config = getattr(importlib.import_module("transformers"), "GenerationConfig", None)
        known.update(vars(config()) if config else _keywords(model.model.generate))
    return {name for name in known if not name.startswith("_")}


def _keywords(function: Any) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]


def _refuse_unknown(given: Iterable[str], known: Collection[str], where: str) -> None:
    for name in given:
        if name not in known:
            nearest = difflib.get_close_matches(name[:100], known, n=1)
            fix = f'Did you mean "{nearest[0]}"?' if nearest else f"It takes {', '.join(sorted(known)) or 'none'}."
            raise BadRequest(f"{where} has the unknown key {json.dumps(name[:100])}. {fix}")


def _texts(inputs: Any, *shapes: type) -> list[Any]:
    """The request's texts, each a string or one of `shapes`."""
    if isinstance(inputs, dict) and not (dict in shapes and "text" in inputs):
        keys = f", only the keys {json.dumps(list(inputs)[:5])}" if inputs else ""
        raise BadRequest(f'The request has no text under "inputs"{keys}. Send {{"inputs": "some text"}}.')
    texts = inputs if isinstance(inputs, list) else [inputs]
    if not texts or not all(isinstance(text, (str, *shapes)) for text in texts):
        raise BadRequest('"inputs" is neither text nor a list of texts. Send {"inputs": "some text"}.')
    return texts


def _whole_number(parameters: dict[str, Any], name: str, default: int, least: int = 1) -> int:
    number = default if parameters.get(name) is None else parameters[name]
    if type(number) is not int or number < least:
        raise BadRequest(f'"{name}" takes a whole number from {least} up, not {json.dumps(number)}.')
    return number


def _trained(pipeline: Any) -> Training:
    return getattr(pipeline, "trained", Training())


def _padded(pipeline: Any, rows: Sequence[Sequence[int]], left: bool) -> dict[str, Any]:
    torch, width = importlib.import_module("torch"), max(map(len, rows))

    def tensor(lists: Iterable[Sequence[int]], filler: int) -> Any:
        pairs = ((list(row), [filler] * (width - len(row))) for row in lists)
        return torch.tensor([pad + row if left else row + pad for row, pad in pairs], device=pipeline.device)

    mask = tensor(([1] * len(row) for row in rows), 0)
    return {"input_ids": tensor(rows, pipeline.tokenizer.pad_token_id or 0), "attention_mask": mask}


# Tokens

# An id, and the start and end of its characters. One that is longer than a stretch seems to end with that.
Token = Tuple[int, int, int]
# A tokenizer takes over a hundred bytes for each character, so a longer text is given to it in stretches.
STRETCH = 16_384
# How many characters away a token may depend on, on either side.
_REACH = 1024
QUIET = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}


def special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before a text, and after it."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, mask = encoded["input_ids"], encoded["special_tokens_mask"]
    return ids[: mask.index(0)], ids[len(ids) - mask[::-1].index(0) :]


def tokenise(tokenizer: Any, texts: Sequence[str]) -> list[Iterator[Token]]:
    """Each text's tokens, without the special ones. Of a long text, no more is tokenised than is read."""

    def encode(stretches: list[str]) -> Iterable[tuple[list[int], list[tuple[int, int]]]]:
        encoded = tokenizer(stretches, add_special_tokens=False, return_offsets_mapping=True, **QUIET)
        return zip(encoded["input_ids"], encoded["offset_mapping"])

    def stream(text: str, ids: list[int], offsets: list[tuple[int, int]]) -> Iterator[Token]:
        # A token is taken from the stretch in which it starts, which is tokenised with what lies around it.
        left = 0
        for start in range(0, len(text), STRETCH):
            if start:
                # Beginning where a token begins keeps a long run of one character in step.
                starts = (left + first for first, _ in reversed(offsets))
                left = next((at for at in starts if start - 2 * _REACH <= at <= start - _REACH), start - _REACH)
                ((ids, offsets),) = encode([text[left : start + STRETCH + _REACH]])
            end = start + STRETCH if start + STRETCH < len(text) else sys.maxsize
            for token, (first, last) in zip(ids, offsets):
                if start <= left + first < end:
                    yield token, left + first, left + last

    beginnings = encode([text[: STRETCH + _REACH] for text in texts]) if texts else ()
    return [stream(text, *beginning) for text, beginning in zip(texts, beginnings)]


def shortened(tokenizer: Any, text: str, most: int) -> str:
    """A text that is quick to tokenise, and has the same first `most` tokens."""
    if len(text) <= STRETCH:
        return text
    if not tokenizer.is_fast:  # it does not say where its tokens are
        size = STRETCH
        while size < len(text) and len(tokenizer.tokenize(text[:size])) < most + _REACH:
            size *= 2
        return text[:size]
    starts = [start for _, start, _ in itertools.islice(tokenise(tokenizer, [text])[0], most)]
    bounds = [0, *starts, starts[-1] + 2 * _REACH if len(starts) == most else len(text)]
    # A long way between two tokens is white space, or the inside of a word that is unknown as a whole.
    gaps = (text[start:end] for start, end in zip(bounds, bounds[1:]))
    return "".join(gap if len(gap) <= 2 * _REACH else gap[:_REACH] + gap[-_REACH:] for gap in gaps)


def _ending(tokenizer: Any, text: str, most: int) -> str:
    """An end of the text that has the same last `most` tokens."""
    size = STRETCH
    while size < len(text):
        ending = text[-size:]
        if len(tokenizer(shortened(tokenizer, ending, most + _REACH), **QUIET)["input_ids"]) >= most + _REACH:
            return ending
        size *= 4
    return text


# Masked words and classes


def _fill(pipeline: Any, inputs: Any, parameters: dict[str, Any]) -> Any:
    tokenizer, most = pipeline.tokenizer, pipeline.tokenizer.model_max_length
    texts = [text.strip() if _trained(pipeline).task else text for text in _texts(inputs)]
    texts = [shortened(tokenizer, text, min(most + 1, sys.maxsize)) for text in texts]
    if any(len(tokenizer(text, **QUIET)["input_ids"]) > most for text in texts):
        raise BadRequest(f"The text has too many tokens: the model takes {most:,}. Send a shorter one.")
    tokenizer.padding_side = "right"
    return pipeline(texts if isinstance(inputs, list) else texts[0], **parameters)


def _classify(pipeline: Any, inputs: Any, parameters: dict[str, Any]) -> Any:
    tokenizer, config, trained = pipeline.tokenizer, pipeline.model.config, _trained(pipeline)
    most = min(_whole_number(parameters, "max_length", trained.max_length or sys.maxsize), tokenizer.model_max_length)
    settings: dict[str, Any] = {"truncation": True, **parameters}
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

    def cut(text: Any) -> Any:
        if isinstance(text, dict):
            _refuse_unknown(text, ("text", "text_pair"), "A text")
            return {name: cut(part) for name, part in text.items()}
        if not isinstance(text, str):
            return [cut(part) for part in text] if isinstance(text, list) else text
        keep = _ending if getattr(tokenizer, "truncation_side", "") == "left" else shortened
        return keep(tokenizer, text.strip() if trained.task else text, min(most + 1, sys.maxsize))

    _texts(inputs, list, dict)
    return pipeline(cut(inputs), **settings)


# Entities

_OPENS, _CLOSES = "BSU", "ELSU"
_OUTSIDE = ("O", "o", "0")
# Chinese and Japanese, which are written without spaces.
IDEOGRAPH = re.compile("[\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]")
_ABBREVIATION = re.compile(r"([^\W\d]\.){2,}|[A-Z]\.")
LEADING = (*"\"'([{\u201c\u2018\u201e\u00ab\u00bb\u00bf\u00a1\u300c\uff08",)
TRAILING = (
    *".,;:!?\"')]}\u201c\u201d\u2019\u00ab\u00bb\u2026\u3001\u3002\u300d\uff01\uff09\uff0c\uff1f",
    "'s",
    "\u2019s",
)
LONGEST_MARK = 3
_LONGEST_SPLIT_WORD = 200


class Splitter(NamedTuple):
    """Finds a text's words: at white space, and then as the training data did with the punctuation around a word."""

    leading: Collection[str] = LEADING
    trailing: Collection[str] = TRAILING
    splits_ideographs: bool = True
    # The marks that were trained as words, if that is known. The model's tag for any other means nothing.
    tagged: Collection[str] | None = None
    # The checksums of the data's words that the rules would split, such as "Inc.". The words stay out of the archive.
    whole: Collection[int] = ()

    @staticmethod
    def checksum(word: str) -> int:
        return zlib.crc32(word.encode(errors="replace"))

    def spans(self, text: str) -> Iterator[tuple[int, int, bool]]:
        """The start and end of each word, and whether it is for the model to tag."""
        for match in re.finditer(r"\S+", text):
            start, pieces = match.start(), self.split(match[0])
            for piece in pieces:
                is_mark = len(pieces) > 1 and (piece in self.leading or piece in self.trailing)
                yield start, start + len(piece), not is_mark or self.tagged is None or piece in self.tagged
                start += len(piece)

    def split(self, word: str) -> list[str]:
        if self.splits_ideographs and len(word) > 1 and IDEOGRAPH.search(word) and not self._is_whole(word):
            pieces = filter(None, re.split(f"({IDEOGRAPH.pattern})", word))
            return [part for piece in pieces for part in self.split(piece)]
        if word.isalnum() or len(word) > _LONGEST_SPLIT_WORD or self._is_whole(word):
            return [word]
        sizes = range(min(LONGEST_MARK, len(word) - 1), 0, -1)
        for size in sizes:
            if word[:size] in self.leading:
                return [word[:size], *self.split(word[size:])]
        for size in sizes:
            if word[-size:] in self.trailing:
                return [*self.split(word[:-size]), word[-size:]]
        return [word]

    def _is_whole(self, word: str) -> bool:
        return word in self.trailing or self.checksum(word) in self.whole or bool(_ABBREVIATION.fullmatch(word))


class Window(NamedTuple):
    """As much of a sentence as the model reads at once, without the special tokens."""

    ids: Sequence[int]
    # The position of the first token, and the index in the sentence, of each word that is tagged in this window.
    words: Sequence[tuple[int, int]]


def windows(words: Sequence[str], tokens: Iterable[Token], room: int, stride: int) -> Iterator[Window]:
    """`tokens` are those of the words between single spaces. A word that has any is tagged in just one window."""
    next_starts = array("q", itertools.accumulate(len(word) + 1 for word in words))
    ids, firsts, owners = array("i"), array("i"), array("i")
    for token, start, end in tokens:
        word = bisect.bisect_right(next_starts, end - 1)
        is_space = end == next_starts[word]
        if start < end and not is_space and (not owners or word > owners[-1]):
            firsts.append(len(ids))
            owners.append(word)
        ids.append(token)
    # A word near a window's edge is left to the neighbour, which sees both of its sides.
    margin, done = min(stride // 2, room // 4), 0
    while done < len(firsts):
        is_first = not done and firsts[0] < room - margin
        start = 0 if is_first else firsts[bisect.bisect_left(firsts, firsts[done] - margin)]
        upto = len(firsts) if start + room >= len(ids) else bisect.bisect_left(firsts, start + room - margin)
        yield Window(ids[start : start + room], [(firsts[at] - start, owners[at]) for at in range(done, upto)])
        done = upto


def tag_parts(tag: str) -> tuple[str, str | None]:
    """A tag's prefix, if it has one, and its type of entity, which is None outside of any."""
    if tag[:1] in _OPENS + _CLOSES + "I" and tag[1:2] in ("-", "_", ""):
        return tag[:1], tag[2:]
    return "", None if tag in _OUTSIDE else tag


def entities(tags: Sequence[str]) -> set[tuple[int, int, str]]:
    """Start, end and type of each entity, read as the CoNLL evaluation does: a stray I- opens one."""
    found, start, open_kind = set(), 0, None
    for position, tag in enumerate([*tags, "O"]):
        prefix, kind = tag_parts(tag)
        if open_kind is not None and (kind != open_kind or (prefix and prefix in _OPENS)):
            found.add((start, position, open_kind))
            open_kind = None
        if kind is not None and open_kind is None:
            start, open_kind = position, kind
        if open_kind is not None and prefix and prefix in _CLOSES:
            found.add((start, position + 1, open_kind))
            open_kind = None
    return found


def _tag(pipeline: Any, inputs: Any, parameters: dict[str, Any]) -> Any:
    is_split = parameters.get("is_split_into_words")
    texts = _texts(inputs, list) if is_split else _texts(inputs)
    is_one = isinstance(texts[0], str) if is_split else isinstance(inputs, str)
    texts = [inputs] if is_one else texts
    if is_split and not all(isinstance(text, list) and all(isinstance(word, str) for word in text) for text in texts):
        raise BadRequest('With "is_split_into_words", "inputs" is a list of words, or a list of such lists.')
    texts = [" ".join(text) for text in texts] if is_split else texts
    if max(map(len, texts)) > _MOST_TAGGED_CHARACTERS:
        raise BadRequest(f"A text has over {_MOST_TAGGED_CHARACTERS:,} characters to tag. Send it in parts.", 413)

    tokenizer, trained = pipeline.tokenizer, _trained(pipeline)
    ours = {"aggregation_strategy", "ignore_labels", "stride", "is_split_into_words", "batch_size", "num_workers"}
    strategy = str(parameters.get("aggregation_strategy", "first")).lower()
    if not tokenizer.is_fast or strategy != "first" or parameters.keys() - ours:
        if (
            tokenizer.is_fast
            and strategy not in ("first", "none")
            and "stride" in _keywords(pipeline._sanitize_parameters)
        ):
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
    pipeline: Any, sentences: Sequence[Sequence[str]], parameters: dict[str, Any]
) -> list[list[tuple[int, str, float]]]:
    """For each sentence: the index, the tag and the tag's probability of each word that gives a token."""
    tokenizer, trained = pipeline.tokenizer, _trained(pipeline)
    opening, closing = special_tokens(tokenizer)
    room = (trained.max_length or tokenizer.model_max_length) - len(opening) - len(closing)
    stride, size = _whole_number(parameters, "stride", trained.stride, 0), _whole_number(parameters, "batch_size", 1)
    waiting = (
        (number, window)
        for number, words in enumerate(sentences)
        for window in windows(words, tokenise(tokenizer, [" ".join(words)])[0], min(room, 1 << 30), stride)
    )
    tagged: list[list[tuple[int, str, float]]] = [[] for _ in sentences]
    while batch := list(itertools.islice(waiting, size)):
        rows = [[*opening, *window.ids, *closing] for _, window in batch]
        with importlib.import_module("torch").no_grad():
            best = pipeline.model(**_padded(pipeline, rows, left=False))[0].float().softmax(-1).max(-1)
        for (number, window), scores, classes in zip(batch, best.values.tolist(), best.indices.tolist()):
            for position, word in window.words:
                at = len(opening) + position
                tagged[number].append((word, pipeline.model.config.id2label[classes[at]], scores[at]))
    return tagged


def _grouped(
    text: str, spans: Sequence[tuple[int, int, bool]], tagged: Sequence[tuple[int, str, float]]
) -> Iterator[dict[str, Any]]:
    """The entities in the text's order, and between them the runs of other words, as the group O."""
    tags = [tag if spans[word][2] else "O" for word, tag, _ in tagged]
    outside = entities(["outside" if tag_parts(tag)[1] is None else "O" for tag in tags])
    for first, last, kind in sorted([*entities(tags), *((first, last, "O") for first, last, _ in outside)]):
        start, end = spans[tagged[first][0]][0], spans[tagged[last - 1][0]][1]
        score = sum(score for _, _, score in tagged[first:last]) / (last - first)
        yield {"entity_group": kind or tags[first], "score": score, "word": text[start:end], "start": start, "end": end}


# Generated text


class _Prompt(NamedTuple):
    given: str | list[dict[str, Any]]
    ids: list[int]
    new_tokens: int


def _generate(pipeline: Any, inputs: Any, parameters: dict[str, Any]) -> Any:
    """The pipeline's answers. Its releases differ in how they pad, sample, tokenise and decode, so it is not called."""
    is_one = isinstance(inputs, str) or (isinstance(inputs, list) and inputs and isinstance(inputs[0], dict))
    prompts = [_prompt(pipeline, given, parameters) for given in ([inputs] if is_one else _texts(inputs, list))]
    settings, size = _generation_settings(pipeline, parameters), _whole_number(parameters, "batch_size", 1)
    ends = settings["eos_token_id"] if isinstance(settings["eos_token_id"], list) else [settings["eos_token_id"]]
    # Only prompts with the same room for an answer share a batch, so that none depends on its neighbours.
    by_room = collections.defaultdict(list)
    for number, prompt in enumerate(prompts):
        by_room[prompt.new_tokens].append(number)
    answers: list[list[dict[str, Any]]] = [[] for _ in prompts]
    for new_tokens, numbers in by_room.items():
        for batch in (numbers[at : at + size] for at in range(0, len(numbers), size)):
            tensors = _padded(pipeline, [prompts[number].ids for number in batch], left=True)
            rows = pipeline.model.generate(**tensors, **settings, max_new_tokens=new_tokens)
            for at, row in enumerate(rows[:, tensors["input_ids"].shape[1] :].tolist()):
                number = batch[at * len(batch) // len(rows)]
                length = next((place + 1 for place, token in enumerate(row) if token in ends), len(row))
                answers[number].append(_answer(pipeline, prompts[number], row[:length], ends, parameters))
    return answers[0] if is_one else answers


def _generation_settings(pipeline: Any, parameters: dict[str, Any]) -> dict[str, Any]:
    """A score counts the likeliest tokens, so those are the answer unless the request asks for sampling."""
    model, tokenizer = pipeline.model, pipeline.tokenizer
    saved = getattr(model, "generation_config", None) or model.config
    settings = {name: value for name, value in parameters.items() if name not in _OF_GENERATED_TEXT}
    for name in ("max_length", "max_new_tokens"):  # each prompt has its own
        settings.pop(name, None)
    if settings.get("temperature") == 0:
        settings.update(temperature=None, do_sample=False)
    settings.setdefault("do_sample", any(settings.get(name) is not None for name in _OF_SAMPLING))
    if parameters.get("stop_sequence"):
        settings["stop_strings"] = parameters["stop_sequence"]
    if settings.get("stop_strings"):
        settings["tokenizer"] = tokenizer
    settings.setdefault("eos_token_id", tokenizer.eos_token_id if saved.eos_token_id is None else saved.eos_token_id)
    padding = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    return {"pad_token_id": padding, **settings, "return_dict_in_generate": False}


def _prompt(pipeline: Any, given: Any, parameters: dict[str, Any]) -> _Prompt:
    tokenizer, trained = pipeline.tokenizer, _trained(pipeline)
    context, opening = min(tokenizer.model_max_length, 1 << 30), []
    if isinstance(given, str):
        if any(parameters.get(name) for name in _OF_CHATS):
            raise BadRequest(f"Only a chat takes {', '.join(_OF_CHATS)}. Send the prompt as a list of messages.")
        text = (parameters.get("prefix") or "") + (given.lstrip() if trained.task == "causal-lm" else given)
        # Not the end token that some tokenizers add: in training, the answer follows the prompt at once.
        opening = special_tokens(tokenizer)[0] if parameters.get("add_special_tokens", True) else []
    else:
        given = [_message(message) for message in given]
        text = _chat_text(tokenizer, given, parameters)
    ids = opening + tokenizer(_ending(tokenizer, text, context), add_special_tokens=False, **QUIET)["input_ids"]
    if not ids and tokenizer.bos_token_id is None:
        raise BadRequest("The prompt is empty. Send some text.")
    ids = ids or [tokenizer.bos_token_id]

    saved = getattr(getattr(pipeline.model, "generation_config", None), "max_new_tokens", None)
    usual = max(min(saved or _MOST_NEW_TOKENS, context // 4), trained.longest_answer)
    if parameters.get("max_length") is not None and parameters.get("max_new_tokens") is None:
        usual = _whole_number(parameters, "max_length", 0, len(ids) + 1) - len(ids)
    wanted = _whole_number(parameters, "max_new_tokens", usual)
    # A prompt that training would have kept whole stays so. A longer one gives its beginning for the answer's room.
    kept = context - min(wanted, context // 2)
    if len(ids) > kept and len(ids) >= trained.max_length:
        ids = opening + ids[len(ids) - kept + len(opening) :]
    return _Prompt(given, ids, min(wanted, context - len(ids)))


def _message(given: Any) -> dict[str, Any]:
    """In the form that the trainer gives to the template, from OpenAI's or ShareGPT's."""
    pairs: Iterable[tuple[str, Any]] = given.items() if isinstance(given, dict) else ()
    message = {{"from": "role", "value": "content"}.get(key, key): value for key, value in pairs if value is not None}
    if not isinstance(message.get("role"), str) or not message.keys() & {"content", "tool_calls"}:
        raise BadRequest('A message lacks its role or its content. Send each as {"role": ..., "content": ...}.')
    message.update(role=_ROLES.get(message["role"], message["role"]), content=message.get("content", ""))
    try:
        if isinstance(message["content"], list):
            message["content"] = "".join(part["text"] for part in message["content"])
        calls = [_as_function(call) for call in message.pop("tool_calls", ())]
        return _with_arguments({**message, "tool_calls": calls}, as_text=False) if calls else message
    except (AttributeError, LookupError, TypeError, ValueError):
        raise BadRequest("A message has a part that is not text, or a call whose arguments are not JSON.") from None


def _as_function(given: dict[str, Any]) -> dict[str, Any]:
    """A tool or a call, which some give without its wrapping."""
    if "function" in given:
        return {"type": "function", **given}
    around = {key: value for key, value in given.items() if key in ("id", "type")}
    return {"type": "function", **around, "function": {key: given[key] for key in given if key not in around}}


def _with_arguments(message: dict[str, Any], as_text: bool) -> dict[str, Any]:
    """With the arguments of its calls as JSON text, or else as a mapping."""
    message = copy.deepcopy(message)
    for function in (call["function"] for call in message.get("tool_calls", ())):
        arguments = function.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        function["arguments"] = json.dumps(arguments, ensure_ascii=False) if as_text else arguments
    return message


def _continues(messages: Sequence[dict[str, Any]], parameters: dict[str, Any]) -> bool:
    """Whether the model goes on with the last message, rather than answering it."""
    return bool(parameters.get("continue_final_message", messages[-1]["role"] == "assistant"))


def _chat_text(tokenizer: Any, messages: list[dict[str, Any]], parameters: dict[str, Any]) -> str:
    if not getattr(tokenizer, "chat_template", None):
        raise BadRequest("This model has no chat template, so it cannot take messages. Send the prompt as a string.")

    options = dict(parameters.get("chat_template_kwargs") or {})
    for name in options.keys() & set(_keywords(tokenizer.apply_chat_template)):
        raise BadRequest(f'"chat_template_kwargs" has "{name}", which is no variable of a template. Leave it out.')
    options["continue_final_message" if _continues(messages, parameters) else "add_generation_prompt"] = True
    calls = [call["function"]["arguments"] for message in messages for call in message.get("tool_calls", ())]

    def write(**extras: Any) -> str:
        # A template that wants a call's arguments as JSON text fails on a mapping, or spells it as Python does.
        with contextlib.suppress(Exception):
            text = tokenizer.apply_chat_template(messages, tokenize=False, **options, **extras)
            if not any(arguments and repr(arguments) in text for arguments in calls):
                return text
        spelled = [_with_arguments(message, as_text=True) for message in messages]
        return tokenizer.apply_chat_template(spelled, tokenize=False, **options, **extras)

    try:
        extras = {name: parameters[name] for name in ("tools", "documents") if parameters.get(name)}
        if "tools" in extras:
            extras["tools"] = [_as_function(tool) for tool in extras["tools"]]
        text = write(**extras)
        is_ignored = extras and text == write()
    except ImportError:
        raise
    except Exception as error:  # a template is a program, and may raise anything
        raise BadRequest(f"The model's chat template cannot write this conversation: {error}") from error
    if is_ignored:
        raise BadRequest(f"The model's chat template has no place for {' or '.join(extras)}. Leave them out.")
    return text


def _answer(
    pipeline: Any, prompt: _Prompt, new: list[int], ends: Collection[int], parameters: dict[str, Any]
) -> dict[str, Any]:
    if parameters.get("return_tensors"):
        return {"generated_token_ids": prompt.ids + new}
    tokenizer, skips = pipeline.tokenizer, parameters.get("skip_special_tokens")
    if skips is not False:
        # Other special tokens, such as the one that opens a tool call, are part of the answer.
        named = (getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
        hidden = {*ends, *named}
        new = [token for token in new if token not in hidden]
    cleans = bool(parameters.get("clean_up_tokenization_spaces"))
    # Decoded after the prompt, since a tokenizer may leave out the space before a text's first word.
    before, whole = (
        tokenizer.decode(ids, skip_special_tokens=bool(skips), clean_up_tokenization_spaces=cleans)
        for ids in (prompt.ids, prompt.ids + new)
    )
    text = whole[len(before) :]
    # A template may close an answer with text that is no token to stop at.
    ending = getattr(pipeline.model.config, "answer_ending", "")
    if ending and text.endswith(ending) and not isinstance(prompt.given, str):
        text = text[: -len(ending)]
    is_new_message = not isinstance(prompt.given, str) and not _continues(prompt.given, parameters)
    if is_new_message and text.startswith(" ") and not before[-1:].isspace():
        text = text[1:]  # the template's space, as in "Assistant: ..."
    if parameters.get("return_full_text") is False:
        return {"generated_text": text}
    if isinstance(prompt.given, str):
        return {"generated_text": prompt.given + text}
    if is_new_message:
        return {"generated_text": [*prompt.given, {"role": "assistant", "content": text}]}
    *earlier, last = prompt.given
    return {"generated_text": [*earlier, {**last, "content": last["content"] + text}]}
