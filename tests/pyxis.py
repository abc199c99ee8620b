"""The flags that pyxis adds to srun, and their forms, from the README of its release 0.24."""

import re

_PATH = r"[./][^,:]*"
_MOUNT = rf"{_PATH}:{_PATH}(:[\w-]+(\+[\w-]+)*)?"
# Each flag's value, or None for a switch.
FLAGS = {
    # [USER@][REGISTRY#]IMAGE[:TAG], or the path of a squashfs file
    "--container-image": r"([\w.-]+@)?([\w.:-]+#)?\w[\w/-]*(:[\w.-]+)?|[./].*",
    "--container-mounts": rf"{_MOUNT}(,{_MOUNT})*",
    "--container-workdir": r"/.*",
    "--container-name": r"[\w.-]+",
    "--container-save": r".+",
    "--container-env": r"\w+(,\w+)*",
    **dict.fromkeys(
        f"--container-{name}" for name in ("mount-home", "remap-root", "entrypoint", "writable", "readonly")
    ),
    **dict.fromkeys(f"--no-container-{name}" for name in ("mount-home", "remap-root", "entrypoint")),
}


def parse(options):
    """pyxis's flags among srun's options. Fails on one that is not documented, or not of its documented form."""
    flags = {}
    for option in options:
        name, equals, value = option.partition("=")
        if "container" in name:
            assert re.fullmatch(FLAGS[name], value) if equals else FLAGS[name] is None, option
            flags[name] = value
    if "--container-mounts" in flags:
        # It writes each mount between double quotes into a shell script.
        assert not re.search(r'["$`\\\n]', flags["--container-mounts"])
        flags["--container-mounts"] = [[*each.split(":"), ""][:3] for each in flags["--container-mounts"].split(",")]
    return flags
