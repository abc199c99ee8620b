"""A piece of an example, and how pieces are written for people. Standard library only."""

from __future__ import annotations

from typing import Iterable, NamedTuple


class Piece(NamedTuple):
    text: str
    trained: bool
    # The class or the tag that the model has to give.
    label: str | None = None
    # What the model reads in place of a masked token.
    input: str | None = None


class Shown(NamedTuple):
    """One example of a preview. A row may give several."""

    where: str
    pieces: list[Piece]
    is_cut: bool


def marked(pieces: Iterable[Piece]) -> str:
    """The text, with [[ and ]] around what the loss reads."""
    parts = []
    for piece in pieces:
        word = piece.text.lstrip(" ")
        space = piece.text[: len(piece.text) - len(word)]
        if not piece.trained:
            parts.append(piece.text)
        elif piece.input is not None:
            parts.append(f"{space}[[{piece.input} -> {word}]]")
        elif piece.label == piece.text:
            parts.append(f" -> [[{piece.label}]]")
        elif piece.label is not None:
            parts.append(f"{space}[[{word} -> {piece.label}]]")
        else:
            parts.append(f"[[{piece.text}]]")
    return "".join(parts)
