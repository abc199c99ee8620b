"""An srun that takes pyxis's documented flags, for a cluster without it.

It pulls no image. Each task gets a mount namespace with an empty /opt, and the mounts that the flags ask for.
"""

import json
import os
import shlex
import sys

from tests.pyxis import FLAGS, parse

real, record = sys.argv[1:3]
words = sys.argv[3:]
if words == ["--help"]:
    print(*FLAGS, sep="\n")
    sys.exit()
count = next(index for index, word in enumerate(words) if not word.startswith("--"))
options, command = words[:count], words[count:]
flags = parse(options)
with open(record, "a") as file:
    print(json.dumps({"flags": flags, "command": command}), file=file)
steps = ["mount -t tmpfs none /opt"]
for source, target, mount_flags in flags.get("--container-mounts", []):
    steps.append(f"mkdir -p {shlex.quote(target if os.path.isdir(source) else os.path.dirname(target))}")
    steps += [f"touch {shlex.quote(target)}"] * (not os.path.isdir(source))
    steps.append(shlex.join(["mount", "--bind", *["-o", "ro"] * ("ro" in mount_flags), source, target]))
steps += [shlex.join(["cd", flags.get("--container-workdir", "/")]), 'exec "$@"']
inside = ["unshare", "--map-root-user", "--mount", "sh", "-c", " && ".join(steps), "sh"]
os.execv(real, [real, *(word for word in options if word.partition("=")[0] not in FLAGS), *inside, *command])
