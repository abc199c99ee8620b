"""The batch script. It renders without Slurm, and holds no secret."""

import os
import re
import shlex
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from sm_launch.backends.slurm import pyxis
from sm_launch.entry_points.host.launcher_log import REASON_MARK
from sm_launch.entry_points.shared.folders import TENSORBOARD_VARIABLE
from sm_launch.entry_points.shared.socket_messages import SLURM_FLAG
from sm_launch.home import home, token_cache
from sm_launch.plan import Plan
from sm_launch.redaction import HIDDEN, scrub
from sm_launch.runs import records

NO_PYXIS = "the job has an image, and srun on this cluster lacks the pyxis plugin that would run it."
PYXIS_FIX = "Ask for pyxis and enroot, or add --set image=null to run in your own environment."

_START = r"""
cd "$run" || exit
# Notes on how the job stands. They outlast Slurm's memory of it, which is short where accounting is off.
note=$run/slurm/$SLURM_JOB_ID
if [[ -e $note.end || -e $note.stop ]]; then
  echo 'sm-launch: this job is over; `sm-launch resume` starts another'
  exit
fi
# Slurm may take a job although sbatch timed out. The run has then gone on without that one.
if [[ -s slurm/job ]] && ! grep -Eq "^$SLURM_JOB_ID(;|$)" slurm/job; then
  echo "sm-launch: job $SLURM_JOB_ID is not this run's job, and does nothing"
  exit
fi
rm -f "$note.limit" "$note.signalled"
# The launchers watch for .limit and .stop, and then have the job save.
trap 'touch "$note.limit"' USR1
trap 'touch "$note.signalled"' TERM
trap 'rm -f "$note.training"; echo $SECONDS >>"$note.seconds"' EXIT
touch "$note.began"
# A job whose saves are slow stops before it is given notice. Slurm sets this itself from 23.02 on.
: "${SLURM_JOB_END_TIME:=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$SLURM_JOB_ID" --format=%e)}"
export SLURM_JOB_END_TIME
echo "sm-launch: Slurm job $SLURM_JOB_ID on $SLURM_JOB_NODELIST, requeued ${SLURM_RESTART_COUNT:-0} times"

# After a requeue, what the last nodes put out is kept, and each node starts clean.
for data in hosts/*/output/data; do [[ -d $data ]] && cp -a "$data/." output/; done
rm -rf hosts

# Each node's name and address. The first by name leads.
nodes=$(for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
  echo "$node $(scontrol show node "$node" | sed -n 's/^ *NodeAddr=\([^ ]*\).*/\1/p')"
done)

# Runs a command once on each node. Only a shell that waits in this way can take a signal meanwhile.
each_node() {
  srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --cpu-bind=none --mpi=none --export=ALL "$@" &
  while kill -0 $! 2>/dev/null; do wait $!; done
  wait $!
}
"""

_END = r"""status=$?

why=
if (( status )) && [[ -e $note.signalled ]]; then
  exit $status  # Slurm is cancelling or requeueing the job itself
elif (( status == 0 )) || [[ -e $note.stop ]]; then
  :
elif [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --Format=PreemptTime) == [0-9]* ]]; then
  why=preempted
elif (( status == 143 )) && [[ -e $note.limit ]]; then
  why=limit
  used=$(( SECONDS + $(cat "$note.seconds" 2>/dev/null | tr '\n' +) 0 ))
  (( used < most_seconds )) || why=spent
  saved=$(find checkpoints -type f ! -name '*.log' ! -name '*begun' -newer "$note.began" -print -quit)
  [[ $saved ]] || why=unsaved
fi
if [[ $why == preempted || $why == limit ]] && scontrol requeue "$SLURM_JOB_ID"; then
  echo "sm-launch: requeued ($why); the job will resume from its checkpoints"
  exit $status
fi
trap - EXIT
echo $SECONDS >>"$note.seconds"
echo "$status $why" >"$note.end"

# Gathers the results. If this node cannot, the next sm-launch command does."""


def render(plan: Plan, bundled: Collection[str]) -> str:
    """``bundled`` holds the names in the job's bundle."""
    assert plan.allocation
    folder = records.run_folder(plan.name)
    options = {**plan.allocation.options, "output": _as_file_pattern(folder / records.LOG), "open-mode": "append"}
    command = " ".join(for_bash(scrub(word, plan.environment, plan.options)) for word in [plan.script, *plan.arguments])
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH --{key}" + ("" if value is None else f"={_for_sbatch(value)}") for key, value in options.items()),
        "",
        "# Written by sm-launch. Each worker runs this, which the launcher reads from the bundle's manifest:",
        f"#   {command}",
        f"run={for_bash(str(folder))}",
        f"most_seconds={plan.allocation.most_seconds}",
        _START,
        *(_container(plan, plan.allocation.image, plan.allocation.python, bundled) if plan.allocation.image else ()),
        'touch "$note.training"',
        " \\\n  ".join(_launch(plan, bundled)),
        _END,
        f"export SM_LAUNCH_HOME={for_bash(str(home()))}",
        f"{for_bash(sys.executable)} -m {__package__} {for_bash(plan.name)}",
        "exit $status",
    ]
    return "\n".join(lines) + "\n"


def _container(plan: Plan, image: str, python: str, bundled: Collection[str]) -> Iterator[str]:
    """The lines that make the container on each node, and install what the job needs in it."""
    image, python, mounts = for_bash(pyxis.image_name(image)), for_bash(python), pyxis.mounts(plan)
    yield from (
        "give_up() {",
        '  [[ -e $note.signalled ]] || { echo "' + REASON_MARK + '$1"; echo 1 >"$note.end"; }',
        "  exit 1",
        "}",
        f"[[ $(srun --help) == *--container-image* ]] || give_up {for_bash(f'{NO_PYXIS} {PYXIS_FIX}')}",
        "",
        "# The container is made once on each node, and every later step finds it by its name.",
        'name="sm-launch-$SLURM_JOB_ID"',
        f'each_node --container-image={image} --container-name="$name" true ||',
        "  give_up 'The container could not be made. Check the image, and that the nodes may pull it.'",
        *(f"# {mount.source} is a link to {for_bash(mount.place)}" for mount in mounts if mount.source != mount.place),
        f"mounts={for_bash(str(mounts[0]))}",
        *(f"mounts+=,{for_bash(str(mount))}" for mount in mounts[1:]),
        'inside=(--container-name="$name" --container-mounts="$mounts" --container-writable',
        f"  --container-workdir={pyxis.RUN}/code)",
    )
    installs = []
    listed = ["-r", "requirements.txt"] if "requirements.txt" in bundled else []
    if wanted := pyxis.trainer_packages(plan) if plan.task else listed:
        installs.append(f"{python} -m pip install --quiet {' '.join(map(for_bash, wanted))}")
    if "setup.py" in bundled:
        # From a copy, since the nodes would all build in the one folder.
        installs.append(f"""sh -c 'copy=$(mktemp -d) && cp -r . "$copy" && "$0" -m pip install -q "$copy"' {python}""")
    for install in installs:
        yield f'each_node "${{inside[@]}}" {install} ||'
        yield "  give_up 'pip failed in the container; its words are in the log. Add the packages to the image.'"
    yield ""


def _launch(plan: Plan, bundled: Collection[str]) -> Iterator[str]:
    """The lines of the command that trains."""
    assert plan.allocation
    folder, places, renamed = records.run_folder(plan.name), dict(plan.channels), {}
    ours = {"SM_LAUNCH_CACHE_DIR": os.environ.get("SM_LAUNCH_CACHE_DIR") or str(token_cache())}
    if plan.allocation.image:
        root, checkpoints, ours = pyxis.RUN, pyxis.CHECKPOINTS, {}
        places = {channel: mount.target for channel, mount in pyxis.data_mounts(plan).items()}
        names = {channel: os.path.basename(place) for channel, place in plan.channels.items() if os.path.isfile(place)}
        renamed = {channel: name for channel, name in names.items() if name != os.path.basename(places[channel])}
    else:
        root, checkpoints = '"$run"', '"$run"/checkpoints'
    may_install = "requirements.txt" in bundled or "setup.py" in bundled or plan.script.endswith(".sh")
    has_overlay = may_install and not (plan.allocation.image or plan.task)
    python = '"$run"/environment/bin/python' if has_overlay else for_bash(plan.allocation.python)
    # A node that has ended must leave the others time to save.
    patience = f"--kill-on-bad-exit=0 --wait={int(plan.timeouts.stop_timeout) + 10}"
    yield f'each_node {patience} "${{inside[@]}}"' if plan.allocation.image else f"each_node {patience}"
    yield f"{python} {root}/code/{plan.entry_point} {SLURM_FLAG}"
    yield f'--name={for_bash(plan.name)} --nodes="$nodes" --checkpoints={checkpoints}'
    yield from (f"--data={channel}={for_bash(place)}" for channel, place in places.items())
    yield from (f"--file-name={channel}={for_bash(name)}" for channel, name in renamed.items())
    ours[TENSORBOARD_VARIABLE] = f"{pyxis.RUN if plan.allocation.image else folder}/output/tensorboard"
    variables = {**(ours if plan.task else {}), **plan.without_secrets().environment}
    variables.update(dict.fromkeys(plan.secrets, HIDDEN))
    for name, value in variables.items():
        yield f"--secret={name}" if value == HIDDEN else f"--env={name}={for_bash(value)}"


def for_bash(text: str) -> str:
    """Quote a user's text as one word on one line."""
    if text.isprintable():
        return shlex.quote(text)
    # A raw line break could start a line with #SBATCH, and sbatch refuses a script with DOS line ends.
    return "$'" + "".join(map(_escaped, text)) + "'"


def _for_sbatch(text: str) -> str:
    """On an #SBATCH line, a backslash escapes within either kind of quotes."""
    return text if re.fullmatch(r"[\w@%+=:,./-]+", text, re.ASCII) else '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'


def _as_file_pattern(path: Path) -> str:
    """Slurm reads %j and the like in a log's whole path, unless there is a backslash in it."""
    text = str(path)
    if not text.isprintable():
        return path.name  # The job is submitted from its folder.
    return text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%")


def _escaped(character: str) -> str:
    known = {"\n": r"\n", "\r": r"\r", "\t": r"\t", "\\": r"\\", "'": r"\'"}
    if character.isprintable() or character in known:
        return known.get(character, character)
    return "".join(f"\\x{byte:02x}" for byte in os.fsencode(character))
