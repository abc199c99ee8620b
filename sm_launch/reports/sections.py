"""The tables that say how good a model is: its other metrics, its classes and mistakes, or its answers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sm_launch.reports.measures import Details
from sm_launch.reports.rows import Row

IN_FIRST_TABLE = "eval_loss", "eval_accuracy", "eval_f1", "epoch", "epochs", "train_samples_per_second"
_MOST_METRICS, _MOST_CONFUSIONS, _MOST_SIDE_BY_SIDE = 100, 10, 4
_NOTHING = "(none)"


class Section(NamedTuple):
    heading: str
    sentence: str
    # With its heading.
    table: list[list[str]]
    numbers: Sequence[int]
    # Whether its cells hold running text, which a narrow page puts one under the other.
    quotes: bool = False


class ClassScores(NamedTuple):
    label: str
    precision: float
    recall: float
    f1: float
    support: int


def of_report(rows: list[Row]) -> Iterator[Section]:
    """Of a sweep only the best run's details are given, or else its first's, since each takes a page."""
    yield from _metrics([row for row in rows if row.measures.metrics])
    detailed = [row for row in rows if row.measures.details]
    best = min(detailed, key=lambda row: row.rank or len(rows) + 1, default=None)
    for row in detailed:
        if row.measures.details and (row.is_named or row is best):
            yield from (each for each in _details(row.run, row.measures.details) if each.table[1:])


def by_class(details: Details) -> list[ClassScores]:
    """The weakest first. As in scikit-learn, a share of nothing is 0."""
    present, predicted, right = Counter[str | None](), Counter[str | None](), Counter[str | None]()
    for label, prediction, count in details.pairs:
        present[label] += count
        predicted[prediction] += count
        right[label] += count if label == prediction else 0
    scores = []
    for name in present + predicted:
        if name is not None:
            precision, recall = (right[name] / max(whole[name], 1) for whole in (predicted, present))
            f1 = 2 * right[name] / (predicted[name] + present[name])
            scores.append(ClassScores(name, precision, recall, f1, present[name]))
    return sorted(scores, key=lambda each: (each.f1, -each.support, each.label))


def _metrics(rows: list[Row]) -> Iterator[Section]:
    names = sorted({name for row in rows for name in row.measures.metrics if name not in IN_FIRST_TABLE})
    del names[_MOST_METRICS:]
    # In a sweep, the starting model's loss is not worth a second table of all runs.
    if names and (len(rows) <= _MOST_SIDE_BY_SIDE or names != ["eval_loss_before"]):
        table = [["Metric", *(row.run for row in rows)]]
        table += [[name, *(_number(row.measures.metrics.get(name)) for row in rows)] for name in names]
        if len(rows) > _MOST_SIDE_BY_SIDE:
            table = [["Run", *names], *map(list, list(zip(*table, strict=True))[1:])]
        yield Section("Other metrics", "", table, range(1, len(table[0])))


def _details(run: str, details: Details) -> Iterator[Section]:
    classes = [[name, *(f"{x:.3f}" for x in shares), f"{count:,}"] for name, *shares, count in by_class(details)]
    table = [["Class", "Precision", "Recall", "F1", "Support"], *classes]
    yield Section(f"Scores by class of {run}", "On the validation data, the lowest F1 first.", table, range(1, 5))

    wrong = [pair for pair in details.pairs if pair[0] != pair[1]]
    common = sorted(wrong, key=lambda pair: -pair[2])[:_MOST_CONFUSIONS]
    table = [["Label", "Prediction", "Times"]]
    table += [[label or _NOTHING, prediction or _NOTHING, f"{count:,}"] for label, prediction, count in common]
    shown, total = (sum(count for _, _, count in pairs) for pairs in (common, wrong))
    sentence = f"The commonest, which make {shown:,} of its {total:,} mistakes." if shown < total else ""
    yield Section(f"Confusions of {run}", sentence, table, [2])

    table = [["Text", "Label", "Prediction", "Score", "Where"]]
    for each in details.worst:
        score = "" if each.score is None else f"{each.score:.3f}"
        table.append([each.text, each.label or _NOTHING, each.prediction or _NOTHING, score, each.where])
    has_scores = any(line[3] for line in table[1:])
    table = table if has_scores else [[*line[:3], line[4]] for line in table]
    sentence = "Where it was surest of a wrong answer." if has_scores else "Where it was furthest from the label."
    sentence += " Some may be mistakes in the data."
    yield Section(f"Worst examples of {run}", sentence, table, [3] if has_scores else [], quotes=True)

    table = [["Prompt", "Expected", "Before", "After"]]
    table += [[each.prompt, each.expected, each.before, each.after] for each in details.answers]
    sentence = "To validation prompts, before training and after it. One that ends in ... was cut short."
    yield Section(f"Answers of {run}", sentence, table, [], quotes=True)


def _number(value: float | None) -> str:
    if value is None:
        return ""
    if 1 <= abs(value) < 1e12 and value.is_integer():
        return f"{value:,.0f}"
    return f"{value:,.4f}" if 0.001 <= abs(value) < 1e7 else f"{value:.4g}"
