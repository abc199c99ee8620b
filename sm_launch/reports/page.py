"""The report as one HTML page, with no script and nothing to load."""

import html
import re
from collections.abc import Sequence
from string import Template

from sm_launch.entry_points.shared.wording import printable
from sm_launch.reports import plots, remarks, sections, trial_tables
from sm_launch.reports.comparison import NAMES
from sm_launch.reports.rows import Row
from sm_launch.reports.tables import cells, number_columns

_UNFOLDED = 15
_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2128; background: #fff; max-width: 1250px; margin: 2em auto;
       padding: 0 1em; overflow-wrap: break-word }
h2 { font-size: 1.15em; margin: 1.6em 0 .4em }
.table { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-size: 14px }
th, td { padding: .4em .5em; border-bottom: 1px solid #d8dee4; text-align: left; max-width: 22em }
th { vertical-align: bottom; border-bottom-width: 2px }
td { white-space: pre-wrap; vertical-align: top }
td:first-child, td:last-child, td.number, td.status { white-space: nowrap; max-width: none }
.number { text-align: right; font-variant-numeric: tabular-nums }
.marked { background: #e9f7ec }
.runs td:first-child, .marked td:last-child, .troubled .status { font-weight: 600 }
.troubled .status { color: #b42318 }
ul { color: #57606a; font-size: 14px; padding-left: 1.2em }
.figures { display: flex; flex-wrap: wrap; gap: 1em }
svg { width: min(100%, 34em); height: auto }
.legend { list-style: none; padding: 0; display: flex; flex-wrap: wrap; gap: 0 2em }
summary { cursor: pointer; padding: .6em .5em; color: #0969da }
.scores table { width: min(100%, 50em) }
.scores .number { width: 5em }
.scores td:not(.number), .quotes td:not(.number) { white-space: pre-wrap; max-width: 40em; unicode-bidi: plaintext }
.quotes td:not(.number) { overflow-wrap: anywhere; min-width: 10em }
@media (max-width: 700px) {
  .scores th, .scores td { padding: .4em .25em; font-size: 13px }
  .scores th { font-size: 11px }
  .scores .number { width: 3.2em }
}
</style>"""
# Below a width, each row of a kind of table is a card, with a heading above each value.
_CARDS = Template("""<style>@media (max-width: ${width}px) {
.$kind table, .$kind tbody { display: block }
.$kind thead, .$kind td:empty { display: none }
.$kind tr { display: flex; flex-wrap: wrap; padding: .5em 0; border-bottom: 2px solid #d8dee4 }
div.table.$kind td { border: 0; padding: .2em .6em; text-align: left; white-space: pre-wrap; min-width: 0 }
.$kind td::before { content: attr(data-heading); display: block; color: #57606a; font: 12px system-ui, sans-serif }
.$kind td:first-child { width: 100% }
}</style>""")


def as_html(title: str, rows: list[Row]) -> str:
    table = cells(rows)
    # In a table that is too wide even for the page, the settings would push the results out of sight.
    width = 72 * len(table[0])
    parts = [
        _HEAD,
        _CARDS.substitute(kind="runs", width=width if width < 1250 else 99999),
        _CARDS.substitute(kind="quotes", width=700),
        _element("title", title),
        _element("h1", title),
        _table(table, number_columns(rows), [_kind(row) for row in rows], "runs"),
        *(_element("p", verdict) for verdict in remarks.compiler_verdicts(rows)),
        f"<ul>{''.join(_element('li', note) for note in remarks.notes(rows))}</ul>",
        *(part for row in rows for part in _trials(row)),
        "<h2>Loss curves</h2>",
        plots.curves(rows) or "<p>No run has logged a loss.</p>",
        *_against_cost(rows),
        *map(_section, sections.of_report(rows)),
        "</html>\n",
    ]
    return "\n".join(parts)


def _against_cost(rows: list[Row]) -> list[str]:
    """Scores that cannot be compared get no common axis."""
    judged = [row for row in rows if row.rank] or rows
    metric = next((row.metric for row in judged if row.metric), None)
    if not metric or any(row.obstacle for row in rows):
        return []
    has_cost = any(row.cost_usd is not None for row in rows)
    heading = f"{NAMES[metric].capitalize()} against {'cost' if has_cost else 'time, since no run has a cost'}"
    figure = plots.score_against(rows, metric, has_cost)
    return [_element("h2", heading), figure] if figure else []


def _trials(row: Row) -> list[str]:
    if not row.score:
        return []
    table, numbers = trial_tables.cells(row.score)
    special = {str(each.trial): "troubled" for each in row.score.trials if each.is_miss} | {"Mean": "marked"}
    kinds = [special.get(number, "") for number, *_ in table[1:]]
    sentences = [_element("p", sentence) for sentence in trial_tables.sentences(row.score)]
    return [_element("h2", f"Trials of {row.run}"), _table(table, numbers, kinds), *sentences]


def _section(section: sections.Section) -> str:
    """A long table is folded, so that it does not hide what follows."""
    heading, *lines = section.table
    shown = _UNFOLDED if len(lines) > 1.5 * _UNFOLDED else len(lines)
    kind = "quotes" if section.quotes else "scores"
    parts = [_element("h2", section.heading), _element("p", section.sentence) if section.sentence else ""]
    parts.append(_table([heading, *lines[:shown]], section.numbers, kind=kind))
    if rest := lines[shown:]:
        folded = _table([heading, *rest], section.numbers, kind=kind)
        parts.append(f"<details><summary>The other {len(rest):,}</summary>{folded}</details>")
    return "\n".join(parts)


def _table(table: list[list[str]], numbers: Sequence[int], row_kinds: Sequence[str] = (), kind: str = "") -> str:
    """Each cell carries its heading, for the screens that are too narrow for columns."""
    heading, *lines = table
    kinds = dict.fromkeys(numbers, "number")
    if row_kinds:  # The column before the numbers then holds a status.
        kinds[numbers[0] - 1] = "status"

    def line(tag: str, texts: list[str], kind: str = "") -> str:
        elements = "".join(_element(tag, text, kinds.get(at), heading[at]) for at, text in enumerate(texts))
        return f'<tr class="{kind}">{elements}</tr>'

    body = "\n".join(line("td", texts, row_kinds[at] if row_kinds else "") for at, texts in enumerate(lines))
    whole = f"<table><thead>{line('th', heading)}</thead><tbody>\n{body}\n</tbody></table>"
    return f'<div class="table {kind}">{whole}</div>'


def _kind(row: Row) -> str:
    kinds = {"marked": row.marks, "troubled": row.status not in ("Completed", "In progress", "Not started")}
    return " ".join(kind for kind, applies in kinds.items() if applies)


def _element(tag: str, text: str, kind: str | None = None, heading: str | None = None) -> str:
    text = html.escape(printable(text))
    # Unbroken, the names of settings and classes would push the results out of sight.
    if heading:
        text = re.sub(r"_|[./](?=[a-z]{2})", r"\g<0><wbr>", text)
    given = {"class": kind, "data-heading": heading}
    attributes = "".join(f' {name}="{html.escape(printable(value))}"' for name, value in given.items() if value)
    return f"<{tag}{attributes}>{text}</{tag}>"
