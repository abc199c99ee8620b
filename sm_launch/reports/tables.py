"""The report as data, as CSV and as Markdown. In each, what a user typed stays text."""

import csv
import html
import io
import re
from collections.abc import Sequence

from sm_launch.costs import dollars
from sm_launch.describe_runs import duration
from sm_launch.entry_points.shared.wording import printable
from sm_launch.reports import remarks, sections, trial_tables
from sm_launch.reports.comparison import NAMES
from sm_launch.reports.measures import Metric
from sm_launch.reports.rows import Row

_NUMBERS = "Time", "Epochs", "Samples/s", "Lowest validation loss", "Best epoch", "Cost"
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
# An underscore within a word means nothing to Markdown. GitHub would make a link of an address.
_MARKUP = re.compile(r"[\\`*\[\]|$~#]|(?<![^\W_])_|_(?![^\W_])|(?<=http):|(?<=https):|(?<=www)\.", re.IGNORECASE)


def as_data(row: Row) -> dict[str, object]:
    return {
        "run": row.run,
        "settings": row.settings,
        "status": row.status,
        "seconds": row.seconds,
        "epochs": row.measures.epochs,
        "samples_per_second": row.measures.samples_per_second,
        "lowest_validation_loss": row.measures.lowest_loss,
        "best_epoch": row.measures.best_epoch,
        "cost_usd": row.cost_usd,
        "marks": row.marks,
        "reason": row.reason,
        "metric": row.metric and f"eval_{row.metric}",
        "rank": row.rank,
        **{f"eval_{name}": row.measures.scores.get(name) for name in sorted(NAMES)},
    }


def as_json(row: Row) -> dict[str, object]:
    found = {**as_data(row), "metrics": row.measures.metrics}
    if details := row.measures.details:
        found |= {"classes": [each._asdict() for each in sections.by_class(details)], **details.model_dump()}
    return found


def cells(rows: list[Row]) -> list[list[str]]:
    """The table as people read it, with its heading."""

    def shown(value: float | None, form: str) -> str:
        return "" if value is None else format(value, form if abs(value) < 1e7 else ".3g")

    scores = _scores_shown(rows)
    headings = [NAMES[name].capitalize() for name in scores]
    table = [["Run", *rows[0].settings, "Status", "Rank", *headings, *_NUMBERS, "Marks"]]
    for row in rows:
        found = row.measures
        numbers = [
            shown(row.rank, "d"),
            *(shown(found.scores.get(name), ".4f") for name in scores),
            _time(row.seconds) if row.seconds else "",
            shown(found.epochs and round(found.epochs, 2), "g"),
            shown(found.samples_per_second, ",.1f"),
            shown(found.lowest_loss, ".4f"),
            shown(found.best_epoch and round(found.best_epoch, 2), "g"),
            "" if row.cost_usd is None else dollars(row.cost_usd),
        ]
        table.append([row.run, *row.settings.values(), row.status, *numbers, ", ".join(row.marks)])
    return table


def as_csv(title: str, rows: list[Row]) -> str:
    """Under a run with trials is a line for each, and one for their mean. The column ``trial`` tells them apart."""
    writer = csv.writer(text := io.StringIO())
    _, _, *columns = as_data(rows[0])
    if any(row.score for row in rows):
        columns += [name for name in trial_tables.COLUMNS if name not in columns]
    metrics = sorted({name for row in rows for name in row.measures.metrics if name not in sections.IN_FIRST_TABLE})
    columns += [f"metrics.{name}" for name in metrics]
    # Two columns of one name would be one to most readers.
    keys = [f"settings.{key}" if key in ("run", *columns) else key for key in rows[0].settings]
    writer.writerow(map(_csv_cell, ["run", *keys, *columns]))
    for row in rows:
        own = {f"metrics.{name}": value for name, value in row.measures.metrics.items()}
        lines = [{**as_data(row), **own, "marks": " ".join(row.marks)}]
        if row.score:
            found = trial_tables.as_data(row.score)
            lines += [*found["trials"], {"trial": "mean", **(found["mean"] or {"reason": row.score.summary()})}]
        for line in lines:
            writer.writerow(map(_csv_cell, [row.run, *row.settings.values(), *map(line.get, columns)]))
    return text.getvalue()


def as_markdown(title: str, rows: list[Row]) -> str:
    notes = "\n".join(f"- {_markdown(note)}" for note in remarks.notes(rows))
    table = _markdown_table(cells(rows), number_columns(rows))
    parts = [f"# {_markdown(title)}", table, *map(_markdown, remarks.compiler_verdicts(rows)), notes]
    for row in rows:
        if row.score:
            parts += [f"## Trials of {_markdown(row.run)}", _markdown_table(*trial_tables.cells(row.score))]
            parts += map(_markdown, trial_tables.sentences(row.score))
    for section in sections.of_report(rows):
        parts += [f"## {_markdown(section.heading)}", section.sentence, _markdown_table(section.table, section.numbers)]
    return "\n\n".join(filter(None, parts)) + "\n"


def number_columns(rows: list[Row]) -> range:
    first = len(rows[0].settings) + 2
    return range(first, first + 1 + len(_scores_shown(rows)) + len(_NUMBERS))


def _scores_shown(rows: list[Row]) -> list[Metric]:
    """A script's loss is its lowest, which has a column already."""
    return sorted({m for row in rows for m in row.measures.scores if m != "loss" or (row.plan and row.plan.task)})


def _markdown_table(texts: list[list[str]], right: Sequence[int]) -> str:
    table = [[_markdown(cell) for cell in line] for line in texts]
    widths = [min(max(3, *map(len, column)), 40) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * (width - 1) + (":" if at in right else "-") for at, width in enumerate(widths)])
    padded = ([(c.rjust if at in right else c.ljust)(widths[at]) for at, c in enumerate(line)] for line in table)
    return "\n".join(f"| {' | '.join(line)} |" for line in padded)


def _time(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else duration(seconds)


def _csv_cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    # A spreadsheet would run it as a formula.
    is_formula = value.startswith(("\t", "\r", "\n")) or value.lstrip().startswith(("=", "+", "-", "@"))
    return "'" + printable(value) if is_formula and not _NUMBER.fullmatch(value) else printable(value)


def _markdown(text: str) -> str:
    text = _MARKUP.sub(r"\\\g<0>", html.escape(printable(text), quote=False))
    return re.sub(r"\r\n?|\n", "<br>", text)
