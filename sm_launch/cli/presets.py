"""The command that lists presets."""

import json
from pathlib import Path
from typing import Annotated

from sm_launch.cli.flags import AsJson, app, flag


@app.command()
def presets(
    file: Annotated[Path | None, flag("Also those beside this job file.", "JOB.yaml", "-f", "--file")] = None,
    as_json: AsJson = False,
) -> int:
    """List the presets: ours, and yours in ./presets and $SM_LAUNCH_HOME/presets."""
    from sm_launch.cli.output import output
    from sm_launch.config.preset_files import listing

    found = listing(file)
    with output(as_json) as (console, out):
        if as_json:
            print(json.dumps({"presets": found}), file=out)
            return 0
        width = max(len(each["name"]) for each in found)
        for each in found:
            yours = "" if each["built_in"] else f" ({each['path']})"
            console.say(f"{each['name']:<{width}}  {each['description']}{yours}")
    return 0
