"""The files of a job's ``git_config`` or of its archive in S3, fetched once for each version."""

import hashlib
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path
from urllib.parse import unquote

from botocore.client import BaseClient

from sm_launch.aws import clients
from sm_launch.aws.s3 import split_uri
from sm_launch.entry_points.shared.secret_values import shaped_secrets
from sm_launch.entry_points.shared.unpacking import unpack
from sm_launch.errors import refusal
from sm_launch.home import home
from sm_launch.runs import locks
from sm_launch.spec import GitConfig, local_path, without_login

# The login reaches git through variables, since any user of this machine can read a command line.
_HELPER = r"""!f() { printf 'username=%s\npassword=%s\n' "$SM_LAUNCH_GIT_USER" "$SM_LAUNCH_GIT_PASSWORD"; }; f"""
_WHOLE_HISTORY = ("--depth=2147483647", "--tags", "--force", "origin", "refs/heads/*:refs/heads/*")


def check_out(config: GitConfig) -> Path:
    """A folder that is named for the commit, and has its files."""
    repo = str(local_path(config.repo)) if os.path.exists(local_path(config.repo)) else config.repo
    store = home() / "repositories" / _digest(without_login(repo))
    user, secret = config.username, config.token or config.password
    password = secret.get_secret_value() if secret else None
    login = re.match(r"https?://([^/\s:]*)(?::([^/\s]+))?@", repo)
    # A lone name is a token, or else the user for whom git's own helpers have a password.
    if login and (login[2] or shaped_secrets(login[1])):
        repo, user, password = without_login(repo), unquote(login[1]), unquote(login[2] or login[1])
    command = ["git", f"--git-dir={store / 'git'}", "-c", f"remote.origin.url={repo}"]
    variables = {**os.environ, "GIT_TERMINAL_PROMPT": "0"}
    if password:
        # The empty value keeps the user's own helpers from storing it. No other host is given it.
        helper = f"credential.{'/'.join(without_login(repo).split('/')[:3])}.helper"
        command += ["-c", "credential.helper=", "-c", f"{helper}={_HELPER}"] if repo.startswith("http") else []
        variables.update(SM_LAUNCH_GIT_USER=user or password, SM_LAUNCH_GIT_PASSWORD=password)

    def git(*words: str) -> str:
        ran = subprocess.run([*command, *words], env=variables, input="", capture_output=True, text=True)
        if ran.returncode:
            cause = re.search(r"(?m)^(?:fatal|error): (.*)", ran.stderr)
            why = cause[1] if cause else ran.stderr.strip() or "it has no such commit"
            message = f"git cannot get {config.commit or config.branch or 'the files'} of {repo}: {why.rstrip('.')}."
            raise refusal(without_login(message), "Check git_config. A private repository needs a token or an SSH key.")
        return ran.stdout.strip()

    if not shutil.which("git"):
        raise refusal("git_config needs git, which is not here.", "Install it.")
    with _locked(store):
        if config.commit and (store / config.commit / ".git").exists():
            return store / config.commit
        git("init", "--bare")
        # A server hands out one commit only by its whole hash.
        if config.commit and not re.fullmatch(r"[0-9a-f]{40}", config.commit):
            git("fetch", "--update-head-ok", *_WHOLE_HISTORY)
            wanted = config.commit
        else:
            git("fetch", "--depth=1", "origin", config.commit or config.branch or "HEAD")
            wanted = "FETCH_HEAD"
        folder = store / git("rev-parse", "--quiet", "--verify", f"{wanted}^{{commit}}")
        if not folder.exists():
            shutil.rmtree(store / "partial", ignore_errors=True)
            git("worktree", "add", "--force", "--force", "--detach", str(store / "partial"), folder.name)
            (store / "partial").rename(folder)
    return folder


def download(uri: str, s3: BaseClient) -> Path:
    """A folder with the files of the archive that is at ``uri`` now."""
    bucket, key = split_uri(uri)
    if not key or key.endswith("/"):
        raise refusal(f"the source_dir {uri} is a prefix.", "Name the archive, as in s3://bucket/sourcedir.tar.gz.")
    store = home() / "repositories" / _digest(uri)
    with _locked(store), clients.refusing(f"the source_dir {uri} cannot be read"):
        folder = store / _digest(s3.head_object(Bucket=bucket, Key=key)["ETag"])
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=store) as scratch:
                s3.download_file(bucket, key, f"{scratch}/archive")
                try:
                    unpack(Path(scratch, "archive"), Path(scratch, "files"))
                except tarfile.TarError as error:
                    raise refusal(f"the source_dir {uri} cannot be unpacked: {error}.", "Pack it anew.") from None
                Path(scratch, "files").rename(folder)
    return folder


def _locked(store: Path) -> AbstractContextManager[object]:
    store.mkdir(parents=True, exist_ok=True)
    lock = locks.take(store, patience=float("inf"))
    assert lock
    return lock


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
