"""Fetching a job's HTTPS files to this machine, so that a bad download stops the job before it is paid for."""

from __future__ import annotations

import hashlib
import http.client
import os
import posixpath
import re
import shutil
import ssl
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from sm_launch import names
from sm_launch.console import Console
from sm_launch.entry_points.shared.unpacking import SPARE_BYTES
from sm_launch.errors import refusal
from sm_launch.home import home

if TYPE_CHECKING:
    from requests import Response

SILENCE_SECONDS = 30.0
_MOST_REDIRECTS = 10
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
    from urllib3.exceptions import HTTPError

    try:
        with _get(url) as response:
            return _store(response, url, console)
    except (OSError, ValueError, HTTPError) as error:
        fix = "Check the address and run again, or download it yourself and give its path."
        raise refusal(f"{what}, {shown(url)}, was not downloaded: {_cause(error).rstrip('.')}.", fix) from None


def _get(url: str) -> Response:
    """Redirects are followed one by one, since none may lead away from HTTPS."""
    import requests

    if urlsplit(url).username:
        raise ValueError("a name and password in an address are not supported")
    trusted = ssl.get_default_verify_paths()
    for _ in range(_MOST_REDIRECTS + 1):
        response = requests.get(
            url,
            headers={"Accept-Encoding": "identity"},
            # Otherwise requests would send a password from ~/.netrc.
            auth=lambda request: request,
            # The system's certificates may include a company's own.
            verify=trusted.cafile or trusted.capath or True,
            timeout=SILENCE_SECONDS,
            allow_redirects=False,
            stream=True,
        )
        if not (response.next and (target := response.next.url)):
            break
        if not is_url(target) or urlsplit(target).scheme not in ("https", urlsplit(url).scheme):
            raise ValueError(f"it leads on to {shown(target)}, which is not HTTPS")
        url = target
    return response


def _cause(error: BaseException) -> str:
    """The libraries' own texts repeat the address with its query, so the error that they wrap speaks instead."""
    while type(error).__module__.startswith(("requests", "urllib3")):
        if isinstance(error, ValueError):
            return "the address has a bad host or port"
        if not (wrapped := error.__cause__ or error.__context__):
            return type(error).__name__
        error = wrapped
    return "it was cut off" if isinstance(error, http.client.IncompleteRead) else str(error)


def _store(response: Response, url: str, console: Console) -> Path:
    root, name, size = home() / "downloads", file_name(url), response.raw.length_remaining
    if response.status_code != 200:
        raise ValueError(f"the server answered {response.status_code} {response.reason}")
    is_page = response.headers.get("Content-Type", "").lower().startswith("text/html")
    if is_page and not name.endswith((".html", ".htm")):
        raise ValueError("the server sent a web page, such as a login or a preview, and not the file")
    tag = response.headers.get("ETag")
    # A tag tells versions of one file apart, and the query may say which file.
    query = [part for part in urlsplit(url).query.split("&") if part and not _SIGNING.match(part)]
    known = root / hashlib.sha256(f"{'&'.join([shown(url), *query])} {tag} {size}".encode()).hexdigest()[:32] / name
    if tag and known.is_file() and known.stat().st_size == size:
        return known
    root.mkdir(parents=True, exist_ok=True)
    room = shutil.disk_usage(root).free - SPARE_BYTES
    # The length is checked below, where the message can say how much arrived.
    response.raw.enforce_content_length = False
    digest, received = hashlib.sha256(), 0
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=root) as scratch:
        with open(Path(scratch, name), "wb") as file, console.transfer(f"downloading {name}", size) as advance:
            while block := response.raw.read(1 << 20):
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
