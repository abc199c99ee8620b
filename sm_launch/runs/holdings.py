"""What a run keeps, and what others use of it."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Holding:
    kind: str
    # A path, or an address in S3.
    place: str
    # The size of each file of the run's own that is there.
    files: dict[str, int]
    # The model, and what tells how it was made. These stay unless the user says otherwise.
    is_result: bool = False
    # Why it stays, if it does.
    kept: str | None = None

    def is_touched_by(self, prefix: str) -> bool:
        is_near = prefix.startswith(self.place) or self.place.startswith(prefix)
        return is_near and any(f"{file}/".startswith(prefix) for file in self.files)


class Use(NamedTuple):
    who: str
    prefix: str
