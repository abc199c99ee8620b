"""Telling the files that hold credentials, by name and by content. What is done with them is for the caller."""

from __future__ import annotations

import codecs
import fnmatch
import functools
import os
import re
from typing import Iterator, NamedTuple

from .secret_values import TOKENS, is_random, is_secret

# These match a path in lower case, with slashes.
_FOLDER = re.compile(r"(^|/)\.(aws|ssh|gnupg|azure|kube|kaggle|oci|secrets|envs?|config/(gcloud|gh|rclone))/")
_IN_FOLDER = ("/.docker/config.json", "huggingface/token", "huggingface/stored_tokens", "/git/credentials")
_FILE = re.compile(
    r"\.env([._-].*)?|\.(envrc|flaskenv|renviron|secrets?|git-credentials|npmrc|pypirc|s3cfg|boto|dockercfg|my\.cnf"
    r"|mylogin\.cnf|htpasswd|passwd-s3fs|databrickscfg|comet\.config|terraformrc|(\w+[_-])?token|\w+_history)"
    r"|[._]?netrc(\.(txt|bak|old))?|\.?pgpass(\.conf)?|kaggle( ?\(\d+\))?\.json|rclone\.conf|\.?credentials(\.txt)?"
    r"|id_(rsa|dsa|ecdsa|ed25519)([_-]\w+)?(\.(txt|bak|old))?|kubeconfig(\.ya?ml)?|client_secrets?(_.*)?\.json"
    r"|(application_default_)?credentials\.(json|ya?ml|ini|toml|db)|\.?secrets?\.(json|ya?ml|ini|toml)"
    r"|(?!.*trust).*\.(env|env\.(local|bak|old)|p12|pfx|jks|keystore|ppk|p8|pk8|kdbx|keytab|kubeconfig|tfstate)"
)
_NAMED_FOR_A_SECRET = re.compile(r"(token|(\b|_|api|access)key|secret|passw(or)?d|credential|creds|wandb)s?([\W_]|$)")
_NAMED_FOR_A_SPLIT = re.compile(r"(^|[\W_])(train(ing)?|val(id(ation)?)?|dev|eval|test|corpus)([\W_\d]|$)")
_NAMED_AS_NOTES = re.compile(r"\.|(readme|notes?|todo|requirements|constraints|config|dockerfile|makefile)([\W_]|$)")

_KEYS = (".pem", ".key", ".der")
# The Trainer pickles its arguments, hub_token among them, beside each model that it saves. Vim's swap file holds
# the text that is being edited.
_BINARY = (*_KEYS, "training_args.bin", ".swp", ".swo")
_TABLES = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".conll", ".conllu", ".bio", ".iob", ".iob2")
_PROSE = (".txt", ".text", ".md", ".xml", ".html", "")
_SETTINGS = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".conf", ".cnf", ".properties", ".tfvars", ".sh", "")
_CODE = (".py", ".ipynb")
_NOT_TEXT = tuple(
    """.jpg .jpeg .png .gif .bmp .webp .tif .tiff .dcm .wav .flac .mp3 .ogg .opus .mp4 .avi .mkv .webm .npy .npz .h5
    .parquet .arrow .tfrecord .safetensors .pt .pth .ckpt .onnx .gguf .gz .zip .tar .zst .whl .so .pdf""".split()
)
PRIVATE_KEY = "a private key"
MOST_READ = 8 << 20
# A notebook's pictures come between its cells.
_MOST_READ_OF_NOTEBOOK = 64 << 20
# A larger file is not one of settings.
MOST_SETTINGS_BYTES = 128 << 10

# A program that only mentions a key's first line has no body after it.
_BEFORE_BODY = r"""(?:[\s"'+,]|\\[rn]|(?:Proc-Type|DEK-Info|Version|Comment): [^\n\\]*(?:\n|\\n)){0,80}"""
# Each begins with plain text, which the regular expression engine finds many times faster than an alternation.
_MARKS = [
    (PRIVATE_KEY, rf"PRIVATE KEY(?: BLOCK)?-----{_BEFORE_BODY}[A-Za-z0-9+/]{{16}}(?:[A-Za-z0-9+/=\s]|\\[rn])*"),
    (PRIVATE_KEY, r"PuTTY-User-Key-File-\d:"),
    # The start of a PEM key in base64, as Kubernetes keeps it.
    (PRIVATE_KEY, r"LS0tLS1CRUdJTiB(?:QUklWQVRF|SU0EgUFJJVkFUR|FQyBQUklWQVRF|PUEVOU1NIIFBSSVZBVEU)"),
    ("a password", r"://(?P<user>[^\s/:@\"']{0,99}):(?P<secret>[^\s/@\"']{1,999})@(?!sha256:|localhost|127\.)"),
    ("a password", r"machine\s+\S+\s+login\s+\S+\s+password\s+(?P<secret>\S+)"),
    ("an Azure key", r"8Q~[\w.~-]{31,34}"),
    ("a token", r"Bearer (?P<secret>(?=[\w.+/=-]*\d)[\w.+/=-]{24,})"),
]
_SETTING = re.compile(
    r"(token|secret|password|passwd|passphrase|key|key_id|key-data|auth)\\?[\"']?\]?(?:: str)?[ \t]*[:=][ \t]*"
    r"(?P<quote>\\?[\"'])?(?P<value>[^\s\"'\\,;]+)"
)
_NAME_BEFORE = re.compile(r"[\w.-]*\Z")
_LOGIN = re.compile(r"(?i)((db|database|pg|mysql|postgres|mongo|redis|admin|root|smtp|ftp)[_.-]?)?passw(or)?d")
_ACCOUNT = re.compile(r"""(user(name)?|host|login|email|server)["']?\s*[:=]""")
_LABEL = re.compile(r"[^\x00-@\[-^`{-\x7f]+[.:!?]?|[\d.-]+|[A-Z_-]+\d*")
_WANDB_KEY = re.compile(r"""wandb(?: login +(?:--\S+ +)*|(?:_api_key" value)?["']? *[:=] *["']?)[0-9a-f]{40}""")
_PLACEHOLDER = re.compile(
    r"(?i)your|example|change.?me|placeholder|redacted|xxxx|\.\.\.|[<>{}]|^[$*\[]|^%\(?\w*\)?s$"
    r"|^(my_?)?(pass(word|wd)?|pwd?|secret|token)$"
)
# A job file's key secrets holds the names of secrets, which look much like passwords.
_SECRET_IDS = re.compile(r"(?m)^secrets:.*(\n[ \t]+.*)*")
_AWS_EXPORT = re.compile(r"(?i).*(secret access key|awssecretkey|console (login|sign-in))|awsaccesskeyid=")
_ROWS_OF_JSON = re.compile(r"\A\s*\[|\A\s*\{[^{\[]*\[\s*\{\s*\"|\}\r?\n\{")
# An ASN.1 sequence that starts with a version number. A certificate's starts with another sequence.
_DER_KEY = re.compile(rb"\x30(\x82..|\x81.|.)\x02\x01[\x00\x01]", re.DOTALL)


class Credential(NamedTuple):
    kind: str
    # None where the whole file is the credential.
    line: int | None = None
    # Whether the file is a table, or is named for a split, so that the rest of it is surely data.
    is_in_rows: bool = False
    # Whether it is running text, which may be data and may be someone's notes.
    is_in_prose: bool = False


BY_NAME = Credential("credentials")


def is_named_as_credential(name: str) -> bool:
    """``name`` is a path with slashes. A data set's folder named ``secrets`` or its ``keys.json`` is none."""
    name = "/" + name.lower()
    if _FILE.fullmatch(name.rpartition("/")[2]) or name.endswith(_IN_FOLDER):
        return True
    return "/." in name and bool(_FOLDER.search(name))


def is_asked_for(pattern: str, name: str) -> bool:
    """Whether a ``!`` line of ``.smignore`` that matches a file means that very file, as ``!*.json`` does not."""
    last = re.sub(r"(/\*+)?/?\s*$", "", pattern).lstrip("!").rpartition("/")[2].replace("\\", "")
    *folders, file = name.split("/")
    if last in folders:
        return is_named_as_credential(f"{last}/a") or is_named_as_credential(f".config/{last}/a")
    is_specific = re.match(r"[^*?\[]*\w", last) or last.endswith(_KEYS) or is_named_as_credential(last)
    return bool(is_specific) and (last == file or fnmatch.fnmatchcase(file, last))


def may_be_text(name: str) -> bool:
    return not name.lower().endswith(_NOT_TEXT)


def in_file(path: str) -> Credential | None:
    """The first credential in the file's content. A file is read again only when it has changed."""
    if not may_be_text(path):
        return None
    try:
        status = os.stat(path)
        return _in_file(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except OSError:
        return None


@functools.lru_cache(maxsize=100_000)
def _in_file(path: str, size: int, *times: int) -> Credential | None:
    name = os.path.basename(path).lower()
    with open(path, "rb") as file:
        data = file.read(4096)
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        if b"\0" in data and not is_utf16:
            return _in_binary(name, data + file.read(MOST_SETTINGS_BYTES)) if name.endswith(_BINARY) else None
        data += file.read(min(size, _MOST_READ_OF_NOTEBOOK if name.endswith(".ipynb") else MOST_READ))
    # Credentials are ASCII, so the rest of the text need not be read rightly.
    text = data.replace(b"\0", b"").decode("latin-1").lstrip("\xef\xbb\xbf\xff\xfe")
    return _as_a_whole(name, text) or _in_text(name, text)


def _in_binary(name: str, data: bytes) -> Credential | None:
    if name.endswith(_KEYS):
        return Credential(PRIVATE_KEY) if len(data) < 4096 and (name.endswith(".key") or _DER_KEY.match(data)) else None
    return next((Credential(kind) for _, _, kind in tokens_in(data.decode("latin-1"))), None)


def _as_a_whole(name: str, text: str) -> Credential | None:
    start = text[:8192].strip()
    if re.match(r"-----BEGIN [A-Z0-9 ]*PRIVATE KEY|---- BEGIN SSH2 ENCRYPTED", start):
        return Credential(PRIVATE_KEY)
    if name.endswith((".pem", ".key")):
        is_public = "-----BEGIN " in text or start.startswith(("ssh-", "ecdsa-"))
        # A data set's answer key is a table.
        is_table = name.endswith(".key") and len(re.findall(r"(?m)^\S+[ \t,]\S", start)) > 1
        if "PRIVATE KEY" in text or not (is_public or is_table):
            return Credential(PRIVATE_KEY)
    if name in ("pip.conf", "pip.ini") and re.search(r"://[^\s/]+@", text):
        return BY_NAME
    if name.endswith(".csv") and _AWS_EXPORT.match(start):
        return Credential("an AWS key")
    if name.endswith(".json") and "private_key" in start and re.search(r'"type"\s*:\s*"service_account"', start):
        return None if _ROWS_OF_JSON.search(start) else Credential("a service account's key")
    if is_random(start) and _NAMED_FOR_A_SECRET.search(name) and not name.endswith((".md5", ".sha1", ".sha256")):
        return Credential("a token")
    return None


def _in_text(name: str, text: str) -> Credential | None:
    suffix, is_small = os.path.splitext(name)[1], len(text) <= MOST_SETTINGS_BYTES
    is_rows = _is_rows(name, suffix, text, is_small)
    is_telling = bool(_NAMED_FOR_A_SECRET.search(name)) and not _NAMED_FOR_A_SPLIT.search(name)
    found = sorted(tokens_in(text))
    if suffix in _CODE or (is_small and (is_telling or not is_rows)):
        found += _settings_in(text, suffix, is_settings=is_telling or suffix in _SETTINGS)
    if not found:
        return None
    lines = sum(1 for line in text[:MOST_SETTINGS_BYTES].splitlines() if line.strip())
    # A list of someone's keys has few lines without one. A data set's tokens.csv has many.
    is_mostly_other = not is_small or lines >= (10 if is_telling else 3) * len({start for start, _, _ in found})
    is_rows = is_rows and (is_mostly_other or not is_telling)
    is_prose = suffix in _PROSE and is_mostly_other and not _NAMED_AS_NOTES.match(name)
    is_prose = is_prose or not (is_small or suffix in _CODE)
    place, _, kind = found[0]
    return Credential(kind, text.count("\n", 0, place) + 1, is_rows, is_prose)


def _is_rows(name: str, suffix: str, text: str, is_small: bool) -> bool:
    if suffix == ".json":
        return bool(not is_small or _NAMED_FOR_A_SPLIT.fullmatch(name[:-4]) or _ROWS_OF_JSON.search(text))
    return suffix in _TABLES or (suffix in (".txt", ".text") and bool(_NAMED_FOR_A_SPLIT.search(name)))


def tokens_in(text: str) -> Iterator[tuple[int, int, str]]:
    """The start, end and kind of what is a credential by its form alone. What documentation prints is not."""
    for kind, pattern, is_token in _patterns():
        for match in pattern.finditer(text):
            start, parts = match.start(), match.groupdict()
            # In a notebook or a row of JSON, a line starts after the two characters \n.
            if is_token and text[start - 1 : start].isalnum() and text[start - 2 : start] not in ("\\n", "\\t"):
                continue
            secret = parts.get("secret", match[0])
            if _is_placeholder(secret) or secret == parts.get("user"):
                continue
            start, end = match.span("secret" if "secret" in parts else 0)
            yield start, end, kind


@functools.lru_cache(maxsize=None)
def _patterns() -> list[tuple[str, re.Pattern[str], bool]]:
    tokens = [(kind, re.compile(pattern, re.ASCII), True) for kind, pattern in TOKENS]
    return tokens + [(kind, re.compile(pattern, re.ASCII), False) for kind, pattern in _MARKS]


def _settings_in(text: str, suffix: str, is_settings: bool) -> Iterator[tuple[int, int, str]]:
    """Values that only their names show to be secret, as in ``WANDB_API_KEY: ...``."""
    lower = text.lower()
    names_an_account = (is_settings or suffix in _CODE) and bool(_ACCOUNT.search(lower))
    has_plain_keys, is_dockers = '"username"' in lower or "wandb" in lower, '"auths"' in lower
    ids = _SECRET_IDS.search(text) if suffix in (".yaml", ".yml") else None
    for match in _SETTING.finditer(lower):
        start, end = match.span("value")
        value, before = text[start:end], _NAME_BEFORE.search(text, max(0, match.start() - 40), match.start())
        name = text[before.start() if before else match.start() : match.end(1)]
        is_expression = suffix in _CODE and not match["quote"] and (suffix == ".py" or not is_random(value))
        if len(value) < 6 or is_expression or _is_placeholder(value) or (ids and ids.start() <= start < ids.end()):
            continue
        if text.endswith(f"--secret {name}", 0, match.end(1)):
            continue
        if name.lower() == "auth":
            is_found = is_dockers
        elif name.lower() == "key":
            # Kaggle's and W&B's, which could as well be checksums.
            is_found = has_plain_keys and bool(re.fullmatch(r"[0-9a-f]{32}|[0-9a-f]{40}", value))
        elif is_random(value):
            is_found = is_secret(name, value)
        else:
            # A password may be any text, but so may the label or the translation of "reset_password".
            is_login = names_an_account and bool(_LOGIN.fullmatch(name))
            is_sentence = _LABEL.fullmatch(value) or re.match(r" +[^\s#]", text[end : end + 9]) or "(" in value
            is_found = (is_login or (is_settings and name.isupper())) and not is_sentence and is_secret(name, value)
        if is_found:
            yield start, end, "a key or password"
    for match in _WANDB_KEY.finditer(lower):
        yield match.end() - 40, match.end(), "a W&B key"


def _is_placeholder(secret: str) -> bool:
    # A long random text may spell a word somewhere by chance.
    return bool(_PLACEHOLDER.search(secret[:64]))
