"""How reading and tokenising grow with the corpus: python -m benchmarks.preparation"""

from __future__ import annotations

import random
import sys
import tempfile
from pathlib import Path

from benchmarks import common, generated
from benchmarks.common import OURS, Machine, Workload

GROWTH = 10
TIME_TARGET, MEMORY_TARGET = 12, 1.1
PARAGRAPHS = 5000


def write_corpus(path: Path, paragraphs: list[str], megabytes: float) -> None:
    """Join halves of paragraphs at random, which is far quicker than drawing each word, and seldom repeats a line."""
    halves = [" ".join(words[: len(words) // 2 + 1]) for words in map(str.split, paragraphs)]
    draw, size = random.Random(0), 0
    with path.open("w", encoding="utf-8") as file:
        while size < megabytes * 1e6:
            size += file.write(" ".join(draw.choices(halves, k=2)) + "\n")


def main() -> int:
    parser = common.argument_parser(__doc__)
    parser.add_argument("--megabytes", type=common.positive, default=10, help="of the smaller corpus")
    settings = parser.parse_args()
    common.quiet_libraries()
    machine = Machine.detect(settings.threads)
    print(f"One step of MLM with a tiny model on generated text; {machine}\n")
    line = "{:>8}{:>12}{:>11}{:>10}{:>18}{:>10}".format
    print(line("corpus", "examples", "seconds", "peak MB", "cached: seconds", "peak MB"))

    results = {}
    with tempfile.TemporaryDirectory(prefix="sm-launch-bench-") as scratch:
        folder = Path(scratch)
        writer = generated.Writer(generated.write_model("distilbert", folder / "initial", tiny=True))
        examples = [writer.example("mlm") for _ in range(PARAGRAPHS)]
        for megabytes in (settings.megabytes, GROWTH * settings.megabytes):
            workload = Workload("mlm", folder / "initial", 512, folder / str(megabytes))
            workload.write(examples[:1], examples)
            write_corpus(workload.path("train"), [example.text for example in examples], megabytes)
            runs = [workload.train(OURS, machine, {"max_steps": 1}, workload.folder / "cache") for _ in range(2)]
            results[f"{megabytes} MB"] = dict(zip(("first", "cached"), runs, strict=True))
            cells = [cell for run in runs for cell in (f"{run['prepare_runtime']:.2f}", f"{run['peak_rss_mb']:,.0f}")]
            print(line(f"{megabytes} MB", f"{runs[0]['train_examples']:,}", *cells), flush=True)

    small, large = (result["first"] for result in results.values())
    time, memory = (large[name] / small[name] for name in ("prepare_runtime", "peak_rss_mb"))
    targets = {
        f"{GROWTH}x the data takes {time:.1f}x as long, target {TIME_TARGET} at most": time <= TIME_TARGET,
        f"{GROWTH}x the data takes {memory:.2f}x the memory, target {MEMORY_TARGET} at most": memory <= MEMORY_TARGET,
    }
    common.save_results(settings.json, {"machine": str(machine), "corpora": results, "targets": targets})
    print()
    return common.judge(targets)


if __name__ == "__main__":
    sys.exit(main())
