"""The sentences under the table."""

import itertools

from sm_launch.reports.comparison import NAMES
from sm_launch.reports.rows import Row

_COMPILERS = {"smtc": "the Training Compiler", "compile": "torch.compile"}
_LONGEST_REASON = 400
_MOST_RANKED = 10


def compiler_verdicts(rows: list[Row]) -> list[str]:
    """Whether a compiler paid, for each two completed runs that differ in nothing else."""
    verdicts, rehearsed = [], set()
    for off, on in itertools.permutations([row for row in rows if row.status == "Completed"], 2):
        differing = [key for key, value in on.settings.items() if value != off.settings[key]]
        if len(differing) == 1 and (key := differing[0]) in _COMPILERS and _uses(on, key) and not _uses(off, key):
            verdicts.append(_verdict(off, on, _COMPILERS[key]))
            rehearsed.update([key] if on.plan and on.plan.traits.is_rehearsal else [])
    if "smtc" in rehearsed:
        verdicts.append("A rehearsal without XLA compiles nothing, and so proves nothing about the Training Compiler.")
    if rehearsed:
        verdicts.append("These times are this machine's. To learn whether a compiler pays, sweep on the instance.")
    return verdicts


def ranking(rows: list[Row]) -> str | None:
    """What the runs are ranked by, or why they are not."""
    for row in rows:
        if row.obstacle:
            return f"No run is marked best: {row.obstacle}."
        if row.rank and row.metric:
            return f"Ranked by {NAMES[row.metric]}."
    return None


def ranked_lines(rows: list[Row]) -> list[str]:
    """The lines that end a sweep: each run's own metric, the best first."""
    scored = sorted((row for row in rows if row.rank or row.obstacle), key=lambda row: row.rank or 0)
    lines = [sentence] if (sentence := ranking(rows)) else []
    for row in scored[:_MOST_RANKED]:
        if row.metric and row.result is not None:
            place = f"{row.rank}." if row.rank else ""
            settings = " ".join(f"{key}={value}" for key, value in row.settings.items())
            lines.append(f"  {place:>3} {NAMES[row.metric]} {row.result:.4f}  {row.run}  {settings}".rstrip())
    return lines


def notes(rows: list[Row]) -> list[str]:
    found = [sentence] if (sentence := ranking(rows)) else []
    if any("fastest" in row.marks for row in rows):
        found.append(
            "No completed run has a cost (only SageMaker has one), so the fastest is marked, not the cheapest."
        )
    for row in rows:
        if reason := " ".join((row.reason or "").removeprefix("error: ").split()):
            # The cause comes first and the fix last.
            half = _LONGEST_REASON // 2
            short = reason if len(reason) <= _LONGEST_REASON else f"{reason[:half]} ... {reason[-half:]}"
            found.append(f"{row.run}: {short}")
    return found


def _uses(row: Row, key: str) -> bool:
    assert row.plan
    return row.plan.launcher == "smtc" if key == "smtc" else row.plan.compile


def _verdict(off: Row, on: Row, compiler: str) -> str:
    parts, answer = [], ""
    if on.seconds and off.seconds:
        parts.append(f"{on.seconds / off.seconds:.2f} times the time")
    if on.cost_usd and off.cost_usd:
        ratio = round(on.cost_usd / off.cost_usd, 2)
        parts.append(f"{ratio:.2f} times the cost")
        answer = " It paid." if ratio < 1 else " It did not pay."
    taken = f"took {' and '.join(parts)} of" if parts else "has no time to compare with"
    text = f"With {compiler}, {on.run} {taken} {off.run}"
    if on.measures.lowest_loss is not None and off.measures.lowest_loss is not None:
        losses = f"{on.measures.lowest_loss:.4f} against {off.measures.lowest_loss:.4f}"
        text += f", and its lowest validation loss was {losses}"
    return f"{text}.{answer}"
