"""Values that are wrapped in quotes for the shell of AWS's toolkit. Here no shell takes those off."""

import shlex
from collections.abc import Iterator

from sm_launch.errors import Finding
from sm_launch.planning.draft import Draft
from sm_launch.redaction import secrets_in

_MOST_SHOWN = 200


def findings(job: Draft) -> Iterator[Finding]:
    for key, value in job.plan.options.items():
        for word in [value] if isinstance(value, str) else value or ():
            bare = unwrapped(word)
            if bare is None:
                continue
            message = f"the value of {key}{job.where(f'hyperparameters.{key}')} is wrapped in quotes, which "
            message += "the script gets too: no shell takes them off here, as the SDK's toolkit would."
            fix = "Leave them out."
            if isinstance(value, str) and len(bare) <= _MOST_SHOWN and not any(secrets_in(key, bare)):
                fix = f"Write --hp {shlex.quote(f'{key}={bare}')}, or in Python or a job file {key!r}: {bare!r}."
            yield Finding("warning", message, fix, "quotes")


def unwrapped(word: str) -> str | None:
    """What a shell would make of a value that is one quoted word."""
    word = word.strip()
    if len(word) < 2 or word[0] not in "\"'" or word[-1] != word[0]:
        return None
    if word[1] in "{[" and word[0] == '"' and '\\"' not in word and word[-2] in "}]":
        # JSON whose own quotes were not escaped, which is meant to stay JSON.
        return word[1:-1]
    try:
        words = shlex.split(word)
    except ValueError:
        return None
    return words[0] if len(words) == 1 else None
