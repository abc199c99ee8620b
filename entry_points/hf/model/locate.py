"""Find the starting model: a hub name, a folder, or an archive of one."""

from __future__ import annotations

import tarfile
from pathlib import Path

from sm_launch.entry_points.hf.usage_error import UsageError
from sm_launch.entry_points.shared import unpacking


def locate(name: str | None, channel: Path | None, scratch: Path) -> str:
    """The hub name or folder to load. An archive is unpacked into `scratch`."""
    if channel is None and name is None:
        raise UsageError("no model is named. Add --model with a hub name or a folder.")
    source = channel or Path(str(name))
    if not source.exists():
        if channel or str(name).startswith(("/", ".", "~")):
            raise UsageError(f"the model folder {source} does not exist. Give --model a hub name or a folder.")
        return str(name)
    archive = source if source.is_file() else source / "model.tar.gz"
    folder = source
    if archive.is_file() and not (source / "config.json").exists():
        unpack(archive, scratch)
        # `tar czf model.tar.gz my-model` puts everything one level down.
        nested = [config.parent for config in scratch.glob("*/config.json")]
        folder = nested[0] if len(nested) == 1 and not (scratch / "config.json").exists() else scratch
    if not (folder / "config.json").is_file():
        raise UsageError(f"{source} holds no config.json. Give a folder that save_pretrained wrote, or its archive.")
    return str(folder)


def unpack(archive: Path, folder: Path) -> None:
    try:
        unpacking.unpack(archive, folder)
    except unpacking.Unsafe as error:
        raise UsageError(
            f"{archive} holds {error.entry}, which is a link or lies outside the archive's folder. "
            "Pack the model's plain files, as `tar -chzf model.tar.gz -C FOLDER .` does."
        ) from error
    except unpacking.TooLarge as error:
        raise UsageError(f"{archive} is too large: {error}. Pack the model alone, or raise volume_size.") from error
    except tarfile.TarError as error:
        raise UsageError(f"{archive} is not a whole tar archive ({error}). Pack the model again.") from error
