"""The default job: DistilBERT adapted to the prose of Python's own language reference, which every Python has."""

from __future__ import annotations

import re
from pathlib import Path

from sm_launch.home import home, write_atomically

HOSTS = 2
OPTIONS = {
    "max_steps": "24",
    "per_device_train_batch_size": "8",
    "max_seq_length": "64",
    "learning_rate": "5e-5",
    "max_eval_examples": "128",
}


def sample_text() -> Path:
    """A file with one paragraph a line."""
    from pydoc_data.topics import topics

    blocks = (block for topic in topics.values() for block in re.split(r"\n\s*\n", topic))
    prose = (" ".join(block.split()) for block in blocks if block[:1].isalpha() and "::=" not in block)
    # Topics overlap, and a repeated paragraph would leak into the held-out share.
    text = "".join(f"{paragraph}\n" for paragraph in dict.fromkeys(prose) if len(paragraph) > 80)
    path = home() / "sample" / "python-reference.txt"
    if not path.exists() or path.read_text(encoding="utf-8") != text:
        write_atomically(path, text)
    return path
