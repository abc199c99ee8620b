"""How much more work a job of a user's script has than an earlier run of it had, where that can be told."""

import hashlib
import json
import re
from pathlib import PurePosixPath

from sm_launch.entry_points.manifest import input_channel
from sm_launch.entry_points.shared.arguments import pieces_of
from sm_launch.entry_points.shared.fingerprints import MOST_FILES, Fingerprints
from sm_launch.plan import Plan
from sm_launch.planning.draft import Draft
from sm_launch.planning.workload import GivenOptions
from sm_launch.runs import data_changes, source_files
from sm_launch.runs.records import Record

_LENGTHS = ("max_steps", "num_train_epochs", "num_epochs", "epochs", "max_epochs")
# Options and variables that are known to leave a script's pace alone. Any other may change the model or the data.
_SAME_PACE = re.compile(
    r"(\w+_)?(lr|learning_rate|seed|weight_decay|dropout|momentum)|(warmup|adam|lr_scheduler|logging)_\w+|output_dir"
    r"|run_name|report_to|(SM_LAUNCH|WANDB|MLFLOW|NCCL)_\w+|HF_TOKEN|GPU_NUM_DEVICES"
)
# With one of these, a script need not go through all of its data.
_CAP = re.compile(r"(max|num|limit)_(\w+_)?(steps|iters|samples|examples|batches)")


class Unlike(Exception):
    """The text says why the run tells nothing of the job, and follows the run's name."""


def source_digest(job: Draft) -> str:
    """Of the script and the files that it uses, where a model or a number of epochs may be written too."""
    used = source_files.take(job.contents, job.plan, job_file=None)
    return hashlib.sha256(json.dumps(used, sort_keys=True).encode()).hexdigest()[:24]


def lengthening(earlier: Plan, plan: Plan) -> float:
    """By the options alone."""
    if earlier.source_digest != plan.source_digest:
        raise Unlike("had other code" if earlier.source_digest else "is from a release that did not note its code")
    before, now = _settings(earlier), _settings(plan)
    if changed := sorted(key for key in before.keys() | now.keys() if before.get(key) != now.get(key)):
        raise Unlike(f"differs in {', '.join(changed)}")
    was, amount = GivenOptions(earlier.options).amount, GivenOptions(plan.options).amount
    return next((amount(key) / was(key) for key in _LENGTHS if was(key)), 1.0)


def data_growths(record: Record, plan: Plan, now: data_changes.Channels) -> set[float]:
    """The factors by which the data may have changed the work. Which channel takes the time is not known."""
    before, sizes = data_changes.remembered(record) or {}, {}
    for name in plan.channels:
        was, files = before.get(name), now.get(name)
        if not (was and files) or max(len(was), len(files)) >= MOST_FILES:
            why = "was not measured for both" if not (was and files) else "has too many files to measure"
            raise Unlike(f"cannot be compared, since the data {name} {why} (--online reads S3)")
        is_setting = name in map(input_channel, plan.inputs) or "config.json" in files
        if _formats(was) != _formats(files) or (is_setting and was != files):
            raise Unlike(f"had other files in {name}")
        sizes[name] = _size(was), _size(files)
    growths = {size / was for was, size in sizes.values() if size != was}
    if not growths:
        return {1.0}
    growths.add(sum(size for _, size in sizes.values()) / sum(was for was, _ in sizes.values()))
    options = GivenOptions(plan.options)
    return growths | {1.0} if any(options.amount(key) for key in options.texts if _CAP.fullmatch(key)) else growths


def _settings(plan: Plan) -> dict[str, object]:
    """What has to be the same. A length may differ, if both have one."""
    options = {key.replace("-", "_"): value for key, value in plan.options.items()}
    lengths = {key: True for key in _LENGTHS if GivenOptions(plan.options).amount(key)}
    given = {**options, **lengths, **plan.without_secrets().environment}
    return {key: value for key, value in given.items() if not _SAME_PACE.fullmatch(key)} | {
        "its arguments": [piece.words for piece in pieces_of(plan.as_typed) if not piece.key],
        "its channels": set(plan.channels),
        "--smtc": plan.launcher,
        "--zero": (plan.zero, plan.offload),
    }


def _formats(files: Fingerprints) -> set[str]:
    """The bytes of one format say nothing of another's."""
    return {PurePosixPath(name).suffix for name, fingerprint in files.items() if fingerprint}


def _size(files: Fingerprints) -> int:
    return sum(int(fingerprint.partition(":")[0]) for fingerprint in files.values() if fingerprint) or 1
