"""The report's two figures, as SVG to put in a page."""

import io
import math
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from sm_launch.entry_points.shared.wording import printable
from sm_launch.reports.comparison import NAMES
from sm_launch.reports.measures import Curve, Metric
from sm_launch.reports.rows import Row

MOST_POINTS = 400
_LONGEST_LABEL = 70
_COLOURS = "#1f77b4 #ff7f0e #2ca02c #d62728 #9467bd #8c564b #e377c2 #7f7f7f #bcbd22 #17becf".split()
_MARKERS = "os^Dv"
# Text is left to the browser, which has fonts for every script. Dollar signs are not mathematics.
_STYLE: Any = {"svg.fonttype": "none", "text.parse_math": False, "text.usetex": False, "font.size": 9}


def curves(rows: list[Row]) -> str | None:
    drawn = [(at, row) for at, row in enumerate(rows) if row.measures.train or row.measures.validation]

    def draw(figure: Figure) -> list[Line2D]:
        left, right = figure.subplots(1, 2, sharex=True, sharey=True)
        handles = []
        for at, row in drawn:
            left.plot(*_thinned(row.measures.train), **_style(at), markersize=2, linewidth=1.2)
            handles += right.plot(*_thinned(row.measures.validation), **_style(at), markersize=4, linewidth=1.2)
        left.set(xlabel="Epoch", ylabel="Loss", title="Training")
        right.set(xlabel="Epoch", title="Validation")
        # A loss on its way to infinity would flatten all the others.
        both = [curve for _, row in drawn for curve in (row.measures.train, row.measures.validation) if curve]
        sound = [row.measures for _, row in drawn if not row.measures.diverged]
        losses = [loss for found in sound for _, loss in found.train + found.validation]
        top = max(losses or [curve[0][1] for curve in both])
        bottom = min(loss for curve in both for _, loss in curve)
        if top > 0 and max(loss for curve in both for _, loss in curve) > 2 * top:
            left.set_ylim(bottom - 0.05 * top, 1.25 * top)
        return handles

    return _svg("curves", draw, [row for _, row in drawn])


def score_against(rows: list[Row], metric: Metric, cost: bool) -> str | None:
    points = [(at, row, row.cost_usd if cost else row.seconds) for at, row in enumerate(rows)]
    points = [(at, row, x) for at, row, x in points if x is not None and metric in row.measures.scores]

    def draw(figure: Figure) -> list[Line2D]:
        axes = figure.subplots()
        handles = []
        for at, row, x in points:
            fill = "full" if row.status == "Completed" else "none"
            y = row.measures.scores[metric]
            handles += axes.plot([x], [y], **_style(at), markersize=8, ls="", fillstyle=fill)
            if row.marks:
                axes.annotate(", ".join(row.marks), (x, y), (0, 8), textcoords="offset points", ha="center")
        axes.set(xlabel="Cost (USD)" if cost else "Time (s)", ylabel=NAMES[metric].capitalize())
        axes.set_xlim(0, 1.1 * max(x or 0 for _, _, x in points) or 1)
        axes.margins(y=0.15)
        return handles

    return _svg("against", draw, [row for _, row, _ in points])


def _svg(name: str, draw: Callable[[Figure], list[Line2D]], rows: list[Row]) -> str | None:
    if not rows:
        return None
    with matplotlib.rc_context({**_STYLE, "svg.hashsalt": name}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure = Figure(figsize=(10, 3.4 + 0.2 * math.ceil(len(rows) / 2)), layout="constrained")
        handles = draw(figure)
        for axes in figure.axes:
            axes.grid(alpha=0.25)
            axes.spines[["top", "right"]].set_visible(False)
        legend = figure.legend(handles, ["run"] * len(rows), loc="outside lower center", ncols=2, frameon=False)
        # Set afterwards, since a label that starts with an underscore would be left out.
        for text, row in zip(legend.get_texts(), rows, strict=True):
            text.set_text(_label(row))
        svg = io.StringIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def _style(at: int) -> dict[str, Any]:
    return {"color": _COLOURS[at % len(_COLOURS)], "marker": _MARKERS[at // len(_COLOURS) % len(_MARKERS)]}


def _label(row: Row) -> str:
    settings = ", ".join(f"{key}={value}" for key, value in row.settings.items() if value)
    name = row.run if row.status == "Completed" else f"{row.run} ({row.status})"
    text = " ".join(printable(f"{name}: {settings}" if settings else name).split())
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 3] + "..."


def _thinned(curve: Curve) -> tuple[list[float], list[float]]:
    kept = curve[: -1 : len(curve) // MOST_POINTS + 1] + curve[-1:]
    return [epoch for epoch, _ in kept], [loss for _, loss in kept]
