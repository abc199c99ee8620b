"""A Slurm job in a container: the image's name for pyxis, the mounts, and what has to be installed."""

import hashlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from sm_launch.backends.disk.disk_runs import needed_modules
from sm_launch.bundle.selection import data_files
from sm_launch.entry_points.data.discovery import packages_for
from sm_launch.entry_points.manifest import DATA_ROOT
from sm_launch.errors import refusal
from sm_launch.home import home
from sm_launch.plan import Plan
from sm_launch.runs import records

RUN, CHECKPOINTS = "/opt/ml/run", "/opt/ml/checkpoints"
# pyxis splits mounts at commas and colons, and writes them into a shell script. Only newer releases take spaces.
_PLAIN = re.compile(r"[\w@%+=./-]+")
_USABLE = re.compile(r"[\w@%+=./ -]+")


class Mount(NamedTuple):
    place: str
    target: str
    flags: str = ""

    @property
    def source(self) -> str:
        """The place, or a link to it if pyxis could misread its name."""
        if _PLAIN.fullmatch(self.place):
            return self.place
        link = str(home() / "mounts" / hashlib.sha256(os.fsencode(self.place)).hexdigest()[:16])
        if not _USABLE.fullmatch(link):
            fix = "Point SM_LAUNCH_HOME at a folder with a plainer name, or drop the image."
            raise refusal(f"pyxis cannot mount what is under {str(home())!r}.", fix)
        return link

    def __str__(self) -> str:
        return ":".join(filter(None, [self.source, self.target, self.flags]))


def image_name(image: str) -> str:
    """pyxis wants a # after the registry."""
    first, slash, rest = image.partition("/")
    has_registry = slash and not image.startswith("/") and "#" not in image and re.search(r"[.:]\w|^localhost$", first)
    return f"{first}#{rest}" if has_registry else image


def data_mounts(plan: Plan) -> dict[str, Mount]:
    """By channel. Training and evaluation data, the starting model and inputs are all channels."""
    mounts = {}
    for channel, place in plan.channels.items():
        name = "" if os.path.isdir(place) else os.path.basename(place)
        name = name if _PLAIN.fullmatch(name) or not name else "file"
        mounts[channel] = Mount(place, f"{DATA_ROOT}/{channel}/{name}".rstrip("/"), "ro")
    return mounts


def mounts(plan: Plan) -> list[Mount]:
    folder = records.run_folder(plan.name)
    return [Mount(str(folder), RUN), Mount(str(folder / "checkpoints"), CHECKPOINTS), *data_mounts(plan).values()]


def make_links(plan: Plan) -> None:
    for mount in mounts(plan):
        link = Path(mount.source)
        if mount.source != mount.place and not link.is_symlink():
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(mount.place)


def trainer_packages(plan: Plan) -> list[str]:
    """Without versions: pip leaves what the image has, and then needs no network."""
    names = [name for place in plan.channels.values() for name in data_files(Path(place))]
    return [*(name.replace("_", "-") for name in needed_modules(plan)), *packages_for(names, (3, 11))]
