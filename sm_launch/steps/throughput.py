"""``--throughput``."""

from __future__ import annotations

from sm_launch.plan import Plan
from sm_launch.spec import JobSpec
from sm_launch.survey import Survey


def apply(plan: Plan, spec: JobSpec, survey: Survey) -> Plan:
    return plan
