"""A run's trials as data, as a table and in sentences."""

from typing import Any

from sm_launch.runs.finished_trials import MEASURES, Score, Trial

UNOFFICIAL = "This is no official MLPerf submission, and MLCommons has not verified it."
COLUMNS = "trial", "seed", "status", *MEASURES, "counted", "resumed", "caches_cleared", "log"
# Each measure's heading and format.
_SHOWN = {
    "time_to_target": ("Time to target (s)", ",.2f"),
    "samples_to_target": ("Samples to target", ",.0f"),
    "throughput": ("Samples/s", ",.1f"),
    "seconds": ("Wall time (s)", ",.1f"),
}
_MEASURES_WITH = {"time_to_target": ["time_to_target", "samples_to_target"], "throughput": ["throughput"]}


def as_data(score: Score) -> dict[str, Any]:
    """``trials`` has the unfinished too, so that every seed is on record."""
    finished, counted = {each.trial: each for each in score.trials}, {each.trial for each in score.counted}
    rows = []
    for number, seed in enumerate(score.seeds, 1):
        row = {name: getattr(finished.get(number), name, None) for name in COLUMNS}
        rows.append(
            row | dict(trial=number, seed=seed, status=row["status"] or "unfinished", counted=number in counted)
        )
    mean = score.mean
    return {
        "trials": rows,
        "mean": {name: mean.get(name) for name in MEASURES} if mean else None,
        "remarks": sentences(score),
    }


def cells(score: Score) -> tuple[list[list[str]], range]:
    """The table with its heading, and the columns that hold numbers."""
    measures, data = [*_MEASURES_WITH.get(score.measure, []), "seconds"], as_data(score)

    def numbers(row: dict[str, Any]) -> list[str]:
        return ["" if row[name] is None else format(row[name], _SHOWN[name][1]) for name in measures]

    table = [["Trial", "Seed", "Result", *(_SHOWN[name][0] for name in measures), "In the mean", "Log"]]
    for row in data["trials"]:
        result = f"{row['status']} (resumed)" if row["resumed"] else row["status"]
        counted = "yes" if row["counted"] else "no" if data["mean"] else ""
        table.append([str(row["trial"]), str(row["seed"]), result, *numbers(row), counted, row["log"] or ""])
    if data["mean"]:
        table.append(["Mean", "", "", *numbers(data["mean"]), "", ""])
    return table, range(3, 3 + len(measures))


def sentences(score: Score) -> list[str]:
    found = [score.summary()]
    if resumed := [each for each in score.trials if each.resumed]:
        found.append(f"The wall time and log of {_named(resumed)} are only those since the resume.")
    if cleared := [each for each in score.trials if each.caches_cleared]:
        which = "every trial" if len(cleared) == len(score.trials) else f"only {_named(cleared)}"
        found.append(f"Page caches were cleared before {which}.")
    return [*found, UNOFFICIAL]


def _named(trials: list[Trial]) -> str:
    return ("trials " if len(trials) > 1 else "trial ") + ", ".join(str(each.trial) for each in trials)
