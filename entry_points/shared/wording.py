"""Small pieces of English that many messages need."""

from __future__ import annotations


def plural(number: int, noun: str) -> str:
    """The number with its noun, as in "1 row" and "2,000 rows"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
