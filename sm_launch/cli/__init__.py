"""The ``sm-launch`` command. Each command imports what is heavy only when it runs, so that ``--help`` is quick.

A command returns its exit status, or None for 0.
"""

import atexit
import dataclasses
import gc
import itertools
import json
import sys
import traceback

import typer

# Importing one of these adds its commands.
from sm_launch.cli import compare_command, job_commands, run_commands, serving_commands, sweep_commands  # noqa: F401
from sm_launch.cli.flags import app
from sm_launch.entry_points.shared.wording import printable
from sm_launch.errors import JobError, refusal

REFUSED = 2
# Newer releases of typer carry a click of their own, and export this class of it under no name.
_UsageError = typer.BadParameter.__mro__[1]


def main() -> None:
    # Importing the SDK makes millions of objects, none of them garbage, which Python would search again and again.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    arguments = sys.argv[1:] or ["--help"]
    try:
        sys.exit(app(arguments, prog_name="sm-launch", standalone_mode=False) or 0)
    except JobError as error:
        refused = error
    except OSError as error:
        refused = refusal(f"{error}.", "Check that place's permissions and free space.")
    except typer.Abort:
        sys.exit(130)
    except Exception as error:
        if not isinstance(error, _UsageError):
            sys.exit(printable(traceback.format_exc().rstrip()))
        command = getattr(getattr(error, "ctx", None), "command_path", "sm-launch")
        refused = refusal(error.format_message().rstrip(".") + ".", f"See {command} --help.")  # type: ignore[attr-defined]
    print(printable(str(refused)), file=sys.stderr)
    if "--json" in itertools.takewhile(lambda word: word != "--", arguments):
        print(json.dumps({"findings": [dataclasses.asdict(finding) for finding in refused.findings]}))
    sys.exit(REFUSED)
