"""The report's figures with their legends, to put in a page."""

import html
import io
from collections.abc import Callable
from functools import partial
from typing import Any

import matplotlib
import numpy
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sm_launch.entry_points.shared.wording import printable
from sm_launch.reports.comparison import NAMES
from sm_launch.reports.measures import Curve, Metric
from sm_launch.reports.rows import Row

MOST_POINTS = 400
_LONGEST_LABEL = 70
_COLOURS = "#1f77b4 #ff7f0e #2ca02c #d62728 #9467bd #8c564b #e377c2 #7f7f7f #bcbd22 #17becf".split()
_MARKERS = dict(zip("os^Dv", "●■▲◆▼", strict=True))
_STYLE: Any = {"svg.fonttype": "none", "text.usetex": False, "font.size": 10}


def curves(rows: list[Row]) -> str | None:
    drawn = [(at, row) for at, row in enumerate(rows) if row.measures.train or row.measures.validation]
    if not drawn:
        return None
    both = [curve for _, row in drawn for curve in (row.measures.train, row.measures.validation) if curve]
    epochs, losses = zip(*(point for curve in both for point in curve), strict=True)
    # A loss on its way to infinity would flatten all the others.
    sound = [row.measures for _, row in drawn if not row.measures.diverged]
    top = max([loss for found in sound for _, loss in found.train + found.validation] or [each[0][1] for each in both])
    top = 1.2 * top if 0 < 2 * top < max(losses) else max(losses)

    def draw(title: str, size: int, axes: Axes) -> None:
        for at, row in drawn:
            curve = row.measures.train if title == "Training" else row.measures.validation
            axes.plot(*_thinned(curve), **_style(at), markersize=size, linewidth=1.2)
        # Both figures get the same scales.
        axes.dataLim.set_points(numpy.array([[min(epochs), min(losses)], [max(epochs), top]]))
        axes.autoscale()
        axes.set(xlabel="Epoch", ylabel="Loss", title=title)

    return _figures(
        [_svg(name, partial(draw, name, size)) for name, size in (("Training", 2), ("Validation", 4))], drawn
    )


def score_against(rows: list[Row], metric: Metric, cost: bool) -> str | None:
    points = [(at, row, row.cost_usd if cost else row.seconds) for at, row in enumerate(rows)]
    points = [(at, row, x) for at, row, x in points if x is not None and metric in row.measures.scores]

    def draw(axes: Axes) -> None:
        for at, row, x in points:
            fill = "full" if row.status == "Completed" else "none"
            y = row.measures.scores[metric]
            axes.plot([x], [y], **_style(at), markersize=8, ls="", fillstyle=fill)
            if row.marks:
                # The best and the cheapest are often neighbours.
                offset = 0, (8 if row.marks == ["best"] else -16)
                axes.annotate(", ".join(row.marks), (x, y), offset, textcoords="offset points", ha="center")
        axes.set(xlabel="Cost (USD)" if cost else "Time (s)", ylabel=NAMES[metric].capitalize())
        axes.set_xlim(0, 1.1 * max(x or 0 for _, _, x in points) or 1)
        axes.margins(y=0.15)

    return _figures([_svg("against", draw)], [(at, row) for at, row, _ in points]) if len(points) > 1 else None


def _svg(name: str, draw: Callable[[Axes], None]) -> str:
    """Small enough for its text to be read on a phone."""
    with matplotlib.rc_context({**_STYLE, "svg.hashsalt": name}):
        figure = Figure(figsize=(4.8, 3.1), layout="constrained")
        draw(axes := figure.subplots())
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        svg = io.StringIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def _figures(svgs: list[str], rows: list[tuple[int, Row]]) -> str:
    """The legend is the page's own text, which wraps at any width."""
    legend = "".join(
        f'<li><span style="color: {_style(at)["color"]}">{_MARKERS[_style(at)["marker"]]}</span> '
        f"<span>{html.escape(_label(row))}</span></li>"
        for at, row in rows
    )
    return f'<div class="figures">{"".join(svgs)}</div><ul class="legend">{legend}</ul>'


def _style(at: int) -> dict[str, Any]:
    return {"color": _COLOURS[at % len(_COLOURS)], "marker": list(_MARKERS)[at // len(_COLOURS) % len(_MARKERS)]}


def _label(row: Row) -> str:
    settings = ", ".join(f"{key}={value}" for key, value in row.settings.items() if value)
    name = row.run if row.status == "Completed" else f"{row.run} ({row.status})"
    text = " ".join(printable(f"{name}: {settings}" if settings else name).split())
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 3] + "..."


def _thinned(curve: Curve) -> tuple[list[float], list[float]]:
    kept = curve[: -1 : len(curve) // MOST_POINTS + 1] + curve[-1:]
    return [epoch for epoch, _ in kept], [loss for _, loss in kept]
