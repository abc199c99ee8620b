"""Keeping secrets out of what is shown or stored. The rule is in ``entry_points/shared/secret_values.py``."""

import os
import re
from collections.abc import Collection, Iterator, Mapping

from sm_launch.entry_points.shared.arguments import Value
from sm_launch.entry_points.shared.secret_values import HIDDEN as HIDDEN
from sm_launch.entry_points.shared.secret_values import Mask, is_secret, may_be_secret, shaped_secrets
from sm_launch.errors import refusal

# An option's value may hold settings of its own, as JSON or as key=value.
_SETTING = re.compile(r"""["']([\w.-]{1,64})["']\s*:\s*["']([^"']*)["']|(?:^|(?<=,))([\w.-]{1,64})=([^,\s]*)""")


def hide_secrets(environment: dict[str, str]) -> dict[str, str]:
    return {
        name: HIDDEN if may_be_secret(name, value) or any(secrets_in(name, value)) else value
        for name, value in environment.items()
    }


def from_shell(names: Collection[str]) -> dict[str, str]:
    """The values of a job's ``secrets`` for a rehearsal or for Slurm, which have no Secrets Manager."""
    if missing := [name for name in names if not os.environ.get(name)]:
        message = f"a rehearsal and Slurm take the secret {', '.join(missing)} from this shell, where it is not set."
        raise refusal(message, f"Run `export {'=... '.join(missing)}=...`, and then the command again.")
    return {name: os.environ[name] for name in names}


def secrets_in(key: str, value: Value) -> Iterator[str]:
    """The secrets in an option's value."""
    for word in [value] if isinstance(value, str) else value or ():
        settings = [(match[1] or match[3], match[2] or match[4] or "") for match in _SETTING.finditer(word)]
        yield from (text for name, text in [(key, word), *settings] if is_secret(name, text))


def scrub(text: str, environment: Mapping[str, str], options: Mapping[str, Value]) -> str:
    """A message without the secrets of a job's environment and options, or anything else that has a secret's form."""
    for secret in sorted((s for key, value in options.items() for s in secrets_in(key, value)), key=len, reverse=True):
        for form in (secret, repr(secret)[1:-1]):
            # As a whole word only, since a short password could be part of any other.
            text = re.sub(rf"(?<![\w<]){re.escape(form)}(?!\w)", HIDDEN, text) if form in text else text
    text = Mask(environment).text(text)
    for secret in shaped_secrets(text):
        text = text.replace(f":{secret}@", f":{HIDDEN}@") if f":{secret}@" in text else text.replace(secret, HIDDEN)
    return text
