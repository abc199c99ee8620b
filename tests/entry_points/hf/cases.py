"""One worker of `running.run_cases`. It runs on Python 3.8 too."""

import contextlib
import json
import os
import shutil
import sys
import traceback
from pathlib import Path
from unittest import mock

import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from sm_launch.entry_points.hf.usage_error import UsageError


def count_exchanges(exchanges):
    start = DistributedDataParallel.__init__

    def start_counting(model, *args, **keywords):
        assert keywords.get("gradient_as_bucket_view") or sys.modules["transformers"].__version__ == "4.21.1"
        hooks = [allreduce_hook]

        def exchange(group, bucket):
            with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
                future = hooks[-1](group, bucket)
            exchanges.extend([bucket.index(), str(call[0][0].dtype)] for call in spy.call_args_list)
            return future

        start(model, *args, **keywords)
        model.register_comm_hook(None, exchange)
        model.register_comm_hook = lambda _, hook: hooks.append(hook)  # DDP takes only one

    DistributedDataParallel.__init__ = start_counting


def main():
    # The Trainer imports it if it is there, and the benchmarks' copy needs a newer hub client than an image has.
    sys.modules["datasets"] = None
    cases = json.loads(Path(sys.argv[1]).read_text())
    if not any("SM_LAUNCH_ZERO" in case["environments"][0] for case in cases):
        sys.modules["deepspeed"] = None  # as train.py does when it is the program
    from sm_launch.entry_points.hf import devices, train, trainer_log

    rank, exchanges = int(os.environ["RANK"]), []
    count_exchanges(exchanges)
    trainer_log.silence_libraries()
    devices.leave_group = devices.barrier  # the next case needs the group
    in_16_bits, on_gpus = devices.exchange_in_16_bits, mock.Mock(fp16=True)
    devices.exchange_in_16_bits = lambda model, args: in_16_bits(model, on_gpus if os.getenv("AS_IF_FP16") else args)
    for case in cases:
        folder, environment = Path(case["folder"]), case["environments"][rank]
        scratch = folder / f"scratch-{rank}"
        scratch.mkdir(parents=True)
        if case["resumes"]:  # each host gets what all had saved, as from S3
            name, step = case["resumes"]
            for saved in folder.parent.glob(f"{name}/host-*/checkpoints/checkpoint-{step}"):
                shutil.copytree(saved, Path(environment["SM_LAUNCH_CHECKPOINT_DIR"], saved.name), dirs_exist_ok=True)
        exchanges.clear()
        variables = mock.patch.dict(os.environ, {name: str(value) for name, value in environment.items()})
        with (folder / f"rank-{rank}.log").open("w") as log, contextlib.redirect_stdout(log), variables:
            try:
                train.train(case["arguments"], scratch)
            except UsageError as error:
                print(f"error: {error}")
            except Exception:
                sys.exit(f"{folder.name}: {traceback.format_exc()}")
        (folder / f"exchanges-{rank}").write_text(json.dumps(exchanges))
    # The group is still open, and its threads abort an interpreter that is shutting down.
    os._exit(0)


if __name__ == "__main__":
    main()
