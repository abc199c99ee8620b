"""The one rule for what is a secret, and the masking of an environment's secrets in output."""

from __future__ import annotations

import functools
import json
import os
import re
from typing import Iterable, Iterator, Mapping, TextIO

HIDDEN = "<hidden>"
# Names the variables that were given with --secret, whose values are secret whatever they are called.
SECRETS_VARIABLE = "SM_LAUNCH_SECRETS"
# The tokens that their issuers mark.
TOKENS = [
    ("a Hugging Face token", r"hf_[A-Za-z0-9]{30,}"),
    ("a Hugging Face token", r"api_org_[A-Za-z0-9]{30,}"),
    ("an AWS key", r"AKIA[A-Z0-9]{16}(?![A-Za-z0-9])"),
    ("an AWS key", r"ASIA(?=[A-Z]{0,15}\d)[A-Z0-9]{16}(?![A-Za-z0-9])"),
    ("a GitHub token", r"gh[pousr]_[A-Za-z0-9]{30,}"),
    ("a GitHub token", r"github_pat_[\w-]{20,}"),
    ("a GitLab token", r"glpat-[\w-]{20,}"),
    ("a W&B key", r"wandb_v1_[\w-]{20,}"),
    ("a Kaggle token", r"KGAT_[A-Za-z0-9]{20,}"),
    ("a Slack token", r"xox[abprs]-[\w-]{20,}"),
    ("a Slack webhook", r"hooks\.slack\.com/services/\w+/\w+/\w{20,}"),
    ("an API key", r"sk-(?:(?:proj|ant|svcacct|or)-[\w-]{20,}|[A-Za-z0-9]{20,})"),
    ("an API key", r"sk_live_[A-Za-z0-9]{20,}"),
    ("an API key", r"gsk_[A-Za-z0-9]{40,}"),
    ("an API key", r"r8_[A-Za-z0-9]{37}"),
    ("a private key", r"AGE-SECRET-KEY-1[A-Z0-9]{58}"),
    ("an NVIDIA key", r"nvapi-[\w-]{40,}"),
    ("a Google key", r"AIza[\w-]{35}"),
    ("a Google key", r"GOCSPX-[\w-]{24,}"),
    ("a Google token", r"ya29\.[\w-]{30,}"),
    ("an Azure key", r"AccountKey=[A-Za-z0-9+/]{20,}"),
    ("a Databricks token", r"dapi[0-9a-f]{32}"),
    ("a Docker token", r"dckr_pat_[\w-]{20,}"),
    ("an npm token", r"npm_[A-Za-z0-9]{30,}"),
    ("a PyPI token", r"pypi-Ag[\w-]{30,}"),
    ("a signed token", r"eyJ(?<![\w-]eyJ)[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,}"),
]
_SHAPES = re.compile(
    rf"(?<![A-Za-z0-9])(?:{'|'.join(pattern for _, pattern in TOKENS)})"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY[\s\S]*"
    r"|(?<=X-Amz-Signature=)\w{16,}"
    r"|://[^\s/:@]*:(?![$<{*])(?P<password>[^\s/@]+)@(?!sha256:)"
)
# These match the words of a name, in lower case and joined by underscores.
_MAY_BE_SECRET = re.compile(r"(^|_)(token|secret|\w*password|passwd|passphrase|pass|key|apikey|credentials?)(_|$)")
_IS_SECRET = re.compile(
    r"(^|_)(\w*password|passwd|passphrase|secret|apikey|access_key_id"
    r"|(api|access|secret|private|auth|account|license|subscription|storage|encryption|signing|master"
    r"|wandb|openai|anthropic|comet|hf|kaggle)_key|key_data"
    r"|(hf|hub|hugging_?face|api|auth|oauth|access|bearer|session|refresh|security|secret|git_?hub|gh|git_?lab|slack"
    r"|wandb|neptune|tracking|databricks|sas|pypi|npm|vault|bot)_token)$"
)
_IS_A_CURSOR = re.compile(r"(next|prev(ious)?|page|pagination|continuation|request|change|idempotency|sample)_token$")
_NAMES_A_PLACE = re.compile(r"_(file|path|dir|name|arn|uri|url|env|var)$|(^|_)kms_")
# A switch, a tokenizer's token, or a pointer to the secret: a variable, a path or an ARN.
_NO_SECRET = re.compile(
    r"(?i:|true|false|yes|no|on|off|none|null|auto|default|(en|dis)abled|required|optional|-?[01])|<.*>|\[\w*\]"
    r"|\$\{\w+\}|\$[A-Z_]+|[A-Z]+(_[A-Z]+)+|(arn:|s3://|file://|~/|\.\.?/).*|[a-z0-9_.-]*(/[a-z0-9_.-]+)+/?"
    r"|[\w./-]+\.(json|txt|pem|ya?ml|env|key)"
)
_TOO_COMMON = re.compile(r".{0,5}|[A-Za-z]{0,7}|[\d.]{0,7}|(?i:password)", re.DOTALL)
_TOO_SHORT = re.compile(r".{0,3}|[\d.]{0,7}", re.DOTALL)
_FIELD = re.compile(r'"([\w.-]{1,64})"\s*:\s*"([^"]+)"')
_MOST_NAME = 256


def shaped_secrets(text: str) -> list[str]:
    """The parts of a text that are tokens, keys or passwords by their form alone."""
    return [match["password"] or match[0] for match in _SHAPES.finditer(text)]


def may_be_secret(name: str, value: str) -> bool:
    """The wide rule, for what is shown or stored: there, hiding too much costs little."""
    return bool(_MAY_BE_SECRET.search(_words(name)) or is_secret(name, value))


def is_secret(name: str, value: str) -> bool:
    """The narrow rule, for refusing an option."""
    if shaped_secrets(value):
        return True
    words = _words(name)
    if _NO_SECRET.fullmatch(value):
        return False
    is_vague = re.search(r"(^|_)(token|credentials?|pass|pwd|pat)$", words) and not _IS_A_CURSOR.search(words)
    # As MISTRAL_KEY. The key of a cache, of S3 or of a mapping has one case, or separators, or one number at most.
    is_mixed = value.isalnum() and value not in (value.lower(), value.upper()) and len(re.findall(r"\d+", value)) > 1
    is_key = is_mixed and re.fullmatch(r"[A-Z0-9_]+_KEY", name)
    return bool(_IS_SECRET.search(words) or ((is_vague or is_key) and is_random(value)))


def is_random(value: str) -> bool:
    """Whether a value looks made by a machine."""
    return bool(re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=~-]{20,}", value) and re.search(r"[A-Za-z0-9]{12}", value))


def secret_values(environment: Mapping[str, str]) -> set[str]:
    """The values, and parts of values, that are surely secret."""
    declared, found = environment.get(SECRETS_VARIABLE, "").split(), set()
    for name, value in environment.items():
        found.update(shaped_secrets(value))
        if name in declared:
            found.update([value.strip(), *_secret_fields(value)])
        elif is_secret(name, value) and not shaped_secrets(value):
            found.add(value.strip())
    return found


def _secret_fields(value: str) -> list[str]:
    """A secret may be a JSON object, of which a script uses one field."""
    return [text for name, text in _FIELD.findall(value) if may_be_secret(name, text)]


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name[-_MOST_NAME:]).lower()


class Mask:
    """Replaces the secrets among some variables. One that could be an ordinary word is replaced only after its name."""

    def __init__(self, *variables: Mapping[str, str]) -> None:
        pairs = {pair for each in variables for name, value in each.items() for pair in _replacements(name, value)}
        for each in variables:
            for name in set(each.get(SECRETS_VARIABLE, "").split()).intersection(each):
                pairs.update(_declared_replacements(name, each[name].strip()))
        encoded = [(_encode(secret), _encode(shown)) for secret, shown in pairs]
        self._pairs = sorted(encoded, key=lambda pair: (-len(pair[0]), pair))

    def __bool__(self) -> bool:
        return bool(self._pairs)

    def data(self, data: bytes) -> bytes:
        for secret, shown in self._pairs:
            data = data.replace(secret, shown)
        return data

    def text(self, text: str) -> str:
        return self.data(_encode(text)).decode(errors="replace") if self._pairs else text

    def unfinished(self, data: bytes) -> int:
        """How many of the last bytes could be the start of a secret."""
        longest = 0
        for secret, _ in self._pairs:
            start = data.find(secret[:1], max(0, len(data) - len(secret) + 1))
            while start >= 0 and not secret.startswith(data[start:]):
                start = data.find(secret[:1], start + 1)
            longest = max(longest, len(data) - start if start >= 0 else 0)
        return longest


@functools.lru_cache(maxsize=None)
def own_mask() -> Mask:
    """For this process's environment, as it was at the first call."""
    return Mask(os.environ)


class MaskedStream:
    """Stands in for ``sys.stdout`` or ``sys.stderr`` where no supervisor relays them."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(own_mask().text(text) if isinstance(text, str) else text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


def _replacements(name: str, value: str) -> Iterator[tuple[str, str]]:
    value = value.strip()
    # The toolkit's variables repeat the options, among which key and eos_token are common.
    is_toolkits = name.startswith("SM_") and not name.startswith("SM_LAUNCH_")
    if not (is_secret if is_toolkits else may_be_secret)(name, value) or HIDDEN.startswith(value):
        return
    parts = shaped_secrets(value)
    is_plain = _NO_SECRET.fullmatch(value) or _NAMES_A_PLACE.search(_words(name))
    if not parts and is_plain:
        return
    is_word = re.fullmatch(r"[a-z_]{0,15}", value) and not is_secret(name, value)
    if not parts and (is_word or _TOO_COMMON.fullmatch(value)):
        yield from _beside_its_name(name, value)
        return
    for part in parts if is_toolkits and parts else [value, *parts]:
        yield from ((form, HIDDEN) for form in _as_printed(part) if not _TOO_COMMON.fullmatch(form))


def _declared_replacements(name: str, value: str) -> Iterator[tuple[str, str]]:
    if value and _TOO_SHORT.fullmatch(value):
        yield from _beside_its_name(name, value)
    for part in (value, *_secret_fields(value)):
        yield from ((form, HIDDEN) for form in _as_printed(part) if not (_TOO_SHORT.fullmatch(form) or form in HIDDEN))


def _beside_its_name(name: str, value: str) -> Iterator[tuple[str, str]]:
    for form in ("{}={}", "{} {}", "{}: {}", "{} = {}", "'{}': '{}'", '"{}": "{}"', "'{}', '{}'"):
        yield form.format(name, value), form.format(name, HIDDEN)


def _as_printed(secret: str) -> list[str]:
    """Output is relayed line by line, and a printed dictionary has its values escaped."""
    return [form.strip() for form in (*secret.splitlines(), repr(secret)[1:-1], json.dumps(secret)[1:-1])]


def _encode(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="replace")
