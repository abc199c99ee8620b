"""NCCL's tuning, under the names that the image's NCCL reads."""

import re

from sm_launch.errors import refusal, suggestion
from sm_launch.plan import Plan
from sm_launch.planning.survey import Survey
from sm_launch.spec import JobSpec

# Each key's variables, and its highest value.
_KEYS = {
    "rings": (("NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS"), 64),
    "buffer_bytes": (("NCCL_BUFFSIZE",), 2**30),
    "socket_threads": (("NCCL_SOCKET_NTHREADS",), 16),
    "sockets_per_thread": (("NCCL_NSOCKS_PERTHREAD",), 64),
}
# NCCL 2.5 renamed rings to channels. Every image in the catalog (torch 1.9 or later) has a later one.
_FORMER = {"NCCL_MIN_NCHANNELS": "NCCL_MIN_NRINGS", "NCCL_MAX_NCHANNELS": "NCCL_MAX_NRINGS"}


def apply(plan: Plan, spec: JobSpec, survey: Survey) -> Plan:
    variables = {}
    for key, value in spec.nccl.items():
        where = spec._where(f"nccl.{key}")
        if key not in _KEYS:
            fix = f"The keys are {', '.join(_KEYS)}; NCCL's other variables go under environment."
            raise refusal(f"there is no job key nccl.{key[:80]}{where}.", suggestion(key, _KEYS, fix))
        if value is None:
            continue
        names, most = _KEYS[key]
        if not (re.fullmatch("[1-9][0-9]{0,9}", value) and int(value) <= most):
            raise refusal(f"nccl.{key} cannot be {value[:80]!r}{where}.", f"Give a whole number from 1 to {most}.")
        for name in names:
            spellings = [name, _FORMER.get(name, name)]
            # NCCL prefers the new name, so ours would beat the user's old one.
            if not spec.environment.keys() & spellings:
                # A custom image may have any NCCL.
                variables.update(dict.fromkeys(spellings if spec.image else [name], value))
    return plan.adding(environment=variables)
