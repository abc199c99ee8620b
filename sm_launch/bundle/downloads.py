"""Fetching a job's HTTPS files to this machine, so that a bad download stops the job before it is paid for."""

from __future__ import annotations

import hashlib
import http.client
import os
import posixpath
import re
import shutil
import string
import tempfile
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from sm_launch import names
from sm_launch.console import Console
from sm_launch.entry_points.shared.unpacking import SPARE_BYTES
from sm_launch.errors import refusal
from sm_launch.home import home

SILENCE_SECONDS = 30.0
_THIS_MACHINE = ("127.0.0.1", "localhost", "::1")
# The parts of a query that S3, CloudFront, Google and Azure renew with a signature.
_SIGNING = re.compile(r"(?i)(x-(amz|goog)-[\w-]+|awsaccesskeyid|signature|expires|policy|key-pair-id|sig|s[et])=")


def is_url(place: str) -> bool:
    """Plain HTTP only from this machine: anyone on the way could swap the weights."""
    try:
        parts = urlsplit(place)
    except ValueError:
        return False
    return bool(parts.hostname) and (
        parts.scheme == "https" or (parts.scheme == "http" and parts.hostname in _THIS_MACHINE)
    )


def shown(url: str) -> str:
    """Without the password or the signature that it may carry."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def file_name(url: str) -> str:
    name = posixpath.basename(unquote(urlsplit(url).path))
    return name if names.is_run_name(name) else "download"


def fetch(url: str, what: str, console: Console) -> Path:
    """The whole file, under ``$SM_LAUNCH_HOME/downloads``. Each version has its own place, as a run may be resumed."""
    try:
        if urlsplit(url).username:
            raise ValueError("a name and password in an address are not supported")
        # A browser shows an address with its letters as they are, and a request is ASCII.
        parts = urlsplit(url)
        sent = parts._replace(**{key: quote(getattr(parts, key), string.punctuation) for key in ("path", "query")})
        with urllib.request.build_opener(_SafeRedirects).open(sent.geturl(), timeout=SILENCE_SECONDS) as response:
            return _store(response, url, console)
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = str(getattr(error, "reason", error))
        if isinstance(error, urllib.error.HTTPError):
            cause = f"the server answered {error.code} {error.reason}"
        elif isinstance(error, http.client.IncompleteRead):
            cause = "it was cut off"
        elif isinstance(error, http.client.InvalidURL):  # its text repeats the query
            cause = "the address has a bad host or port"
        fix = "Check the address and run again, or download it yourself and give its path."
        raise refusal(f"{what}, {shown(url)}, was not downloaded: {cause.rstrip('.')}.", fix) from None


def _store(response: Any, url: str, console: Console) -> Path:
    root, name, size = home() / "downloads", file_name(url), response.length
    if response.status != 200:
        raise ValueError(f"the server answered {response.status} {response.reason}")
    if response.headers.get_content_type() == "text/html" and not name.endswith((".html", ".htm")):
        raise ValueError("the server sent a web page, such as a login or a preview, and not the file")
    tag = response.headers.get("ETag")
    # A tag tells versions of one file apart, and the query may say which file.
    query = [part for part in urlsplit(url).query.split("&") if part and not _SIGNING.match(part)]
    known = root / hashlib.sha256(f"{'&'.join([shown(url), *query])} {tag} {size}".encode()).hexdigest()[:32] / name
    if tag and known.is_file() and known.stat().st_size == size:
        return known
    root.mkdir(parents=True, exist_ok=True)
    room = shutil.disk_usage(root).free - SPARE_BYTES
    digest, received = hashlib.sha256(), 0
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=root) as scratch:
        with open(Path(scratch, name), "wb") as file, console.transfer(f"downloading {name}", size) as advance:
            while block := response.read(1 << 20):
                received += len(block)
                if max(received, size or 0) > room:
                    raise ValueError(f"it is larger than the free space in {root}")
                file.write(block)
                digest.update(block)
                advance(len(block))
        if size and received < size:
            raise ValueError(f"it was cut off after {received:,} of {size:,} bytes")
        if not received:
            raise ValueError("it is empty")
        path = known if tag and size else root / digest.hexdigest()[:32] / name
        path.parent.mkdir(exist_ok=True)
        os.replace(Path(scratch, name), path)
    return path


class _SafeRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, request: Any, *answer: Any) -> Any:
        target = answer[-1]
        if not is_url(target) or (request.type == "https" and not target.startswith("https:")):
            raise ValueError(f"it leads on to {shown(target)}, which is not HTTPS")
        return super().redirect_request(request, *answer)
