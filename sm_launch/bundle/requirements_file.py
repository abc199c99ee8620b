"""The lines of a bundle's ``requirements.txt`` that pip would refuse, and the packages that the others name.

``packaging`` reads requirements and markers. pip has no API for the rest of the file: options, paths and includes.
"""

import optparse
import posixpath
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NoReturn

from packaging.markers import Marker
from packaging.requirements import Requirement

from sm_launch.analysis.program import read_bytes
from sm_launch.bundle.packing import Bundle
from sm_launch.entry_points.data.charsets import decode

_FILE = "requirements.txt"
_MOST_BYTES, _MOST_LINE, _MOST_DEPTH = 4 << 20, 4000, 20
# The options of any pip that an image may have.
_WITH_VALUE = """-i/--index-url/--pypi-url --extra-index-url -c/--constraint -r/--requirement -e/--editable
    -f/--find-links --no-binary --only-binary --trusted-host --use-feature --all-releases --only-final --hash
    --global-option --install-option -C/--config-settings""".split()
_SWITCHES = "--no-index --prefer-binary --require-hashes --no-require-hashes --pre".split()
_URL = re.compile(r"(https?|file|ftp|(git|hg|svn|bzr)(\+\w+)?):", re.IGNORECASE)
_ARCHIVE = re.compile(r"\.(whl|zip|tar|tgz|tbz|txz|tlz|tar\.(gz|bz2|xz|lz|lzma))$", re.IGNORECASE)
# A bound that is no version, such as >=1.9.*, which pip took until 24.1.
_LOOSE_BOUND = re.compile(r"([<>]=?|!=)\s*\w[^,;\s)]*")
_EXTRAS = re.compile(r"\[[^\]]+\]$")
_SHIP_IT = "Put it in the source folder, and see that no ignore file lists it."


@dataclass
class Fault(Exception):
    reason: str
    fix: str = "Write one requirement a line, such as datasets>=2.14."
    is_certain: bool = True


@dataclass(frozen=True)
class Line:
    place: str
    text: str
    # Set for a package that the line asks for by name.
    requirement: Requirement | None = None
    fault: Fault | None = None


class _Options(optparse.OptionParser):
    def __init__(self) -> None:
        super().__init__(add_help_option=False)
        for flags in _WITH_VALUE:
            self.add_option(*flags.split("/"), action="append")
        for flag in _SWITCHES:
            self.add_option(flag, action="store_true")

    def error(self, msg: str) -> NoReturn:
        raise Fault(msg, "Drop it: pip takes only some of its options in a requirements file.")


def read(contents: Bundle) -> Iterator[Line]:
    """The lines that install something or have a fault, of the file and of those that it includes."""
    return _read(contents, (_FILE,), set(), only_constrains=False) if _FILE in contents else iter(())


def _read(contents: Bundle, chain: tuple[str, ...], seen: set[str], only_constrains: bool) -> Iterator[Line]:
    name, parser = chain[-1], _Options()
    seen.add(name)
    content = contents[name]
    source = content if isinstance(content, bytes) else read_bytes(content, _MOST_BYTES)
    for number, text in _joined(decode(source or b"")[0]):
        place = f"{name}, line {number}"
        if re.search(r"\$\{[A-Z0-9_]+\}", text):  # pip fills these in from the job's environment
            yield Line(place, text)
            continue
        try:
            wanted, options = _split(text, parser)
            if wanted:
                requirement = _requirement(wanted, contents)
                yield Line(place, text, None if only_constrains else requirement)
            elif options.editable:
                if not (_URL.match(target := options.editable[0]) or "@" in target):
                    _check_path(_EXTRAS.sub("", target), contents)
                yield Line(place, text)
            elif targets := options.requirement or options.constraint:
                included = _included(targets[0], chain, contents)
                if included and included not in seen and len(chain) < _MOST_DEPTH:
                    yield from _read(contents, (*chain, included), seen, not options.requirement)
                elif not included:
                    yield Line(place, text)
        except Fault as fault:
            yield Line(place, text, fault=fault)


def _joined(text: str) -> Iterator[tuple[int, str]]:
    """Each line with its continuations and without its comment, and the number of its first part."""
    parts: list[str] = []
    for number, line in enumerate([*text.splitlines(), ""], 1):
        is_comment = line.lstrip().startswith("#")
        if line.endswith("\\") and not is_comment:
            parts.append(line.strip("\\"))
            continue
        whole = re.split(r"(?:^|\s)#", "".join([*parts, " " if is_comment else "", line]), maxsplit=1)[0].strip()
        if whole:
            yield number - len(parts), whole
        parts = []


def _split(text: str, parser: _Options) -> tuple[str, optparse.Values]:
    start = re.search(r"(^| )-", text)
    wanted, rest = (text[: start.start()], text[start.start() :]) if start else (text, "")
    try:
        options = parser.parse_args(shlex.split(rest))[0]
    except ValueError:
        raise Fault("a quotation is not closed") from None
    if not all(re.match(r"sha(256|384|512):", each) for each in options.hash or ()):
        raise Fault("a hash lacks its algorithm", "Write it as --hash=sha256:DIGEST.")
    return wanted, options


def _requirement(text: str, contents: Bundle) -> Requirement | None:
    if len(text) > _MOST_LINE or _URL.match(text):
        return None
    wanted, _, marker = (part.strip() for part in text.partition(";"))
    try:
        condition = Marker(marker) if marker else None
    except (ValueError, RecursionError):
        fix = 'Write one such as ; python_version < "3.10".'
        raise Fault("what follows the semicolon is not a marker", fix) from None
    path = _EXTRAS.sub("", wanted)
    if not re.match(r"[^/@.][^/@]*@", wanted) and ("/" in path or path.startswith(".") or _ARCHIVE.search(path)):
        if not condition:
            _check_path(path, contents)
        return None
    try:
        requirement = Requirement(wanted)
    except ValueError:
        raise _diagnosis(wanted) from None
    requirement.marker = condition
    return requirement


def _diagnosis(text: str) -> Fault:
    if command := re.match(r"[!%]?(?:python3? -m )?(?:pip3?|conda) install\b(.*)", text):
        return Fault("it is a command", f"Write only the packages, one a line: {command[1].strip() or 'datasets'}.")
    if conda := re.fullmatch(r"([\w.\[\]-]+)\s*=\s*(\d[\w.*]*)(=\w+)?", text):
        return Fault("= is conda's operator", f"Write {conda[1]}=={conda[2]}.")
    try:
        Requirement(_LOOSE_BOUND.sub(">=1", text))
    except ValueError:
        return Fault("it is not a requirement")
    return Fault("its bound is not a version, which only a pip before 24.1 takes", "Write one such as >=1.9.", False)


def _check_path(path: str, contents: Bundle) -> None:
    name = _in_bundle(path)
    if name is None or (name in contents and _ARCHIVE.search(name)):
        return
    if not any(posixpath.normpath(f"{name}/{file}") in contents for file in ("setup.py", "pyproject.toml")):
        fault = "is not in the bundle" if _ARCHIVE.search(name) else "has no setup.py or pyproject.toml in the bundle"
        raise Fault(f"{path} {fault}", _SHIP_IT)


def _included(target: str, chain: tuple[str, ...], contents: Bundle) -> str | None:
    if _URL.match(target):
        return None
    name = _in_bundle(posixpath.join(posixpath.dirname(chain[-1]), target))
    if name in chain:
        raise Fault(f"{name} includes itself", "Drop the line.")
    if name and name not in contents:
        raise Fault(f"{name} is not in the bundle", _SHIP_IT)
    return name


def _in_bundle(path: str) -> str | None:
    """A path as the bundle would name it, or None for one that the image or a channel may have."""
    name = posixpath.normpath(path)
    return None if name.startswith(("/", "../input/", "../code")) else name
