"""A script of your own: plain DDP that tells two spirals apart, and resumes wherever it was interrupted."""

from __future__ import annotations

import argparse
import json
import math
import os
from pathlib import Path

import torch
import torch.distributed as dist
from network import make_network
from torch.nn.parallel import DistributedDataParallel

from sm_launch import Checkpoints


def spirals(count: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(2, (count,), generator=generator)
    radius = torch.rand(count, generator=generator) * 0.9 + 0.1
    angle = 2 * math.pi * radius + math.pi * labels
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), labels


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--global_batch", type=int, default=256)
    parser.add_argument("--lr", type=float, default=1e-2)
    parser.add_argument("--save_seconds", type=float, default=300)
    parser.add_argument("--quiet", action="store_true")
    args = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    network = make_network().to(device)
    optimizer = torch.optim.Adam(network.parameters(), lr=args.lr)

    def save_model() -> None:
        if rank == 0:
            torch.save(network.state_dict(), Path(os.environ["SM_MODEL_DIR"], "weights.pt"))

    # With on_stop, a job that is stopped or reaches its time limit leaves a model too.
    checkpoints, done = Checkpoints(every_seconds=args.save_seconds, on_stop=save_model), 0
    latest = checkpoints.latest()
    if latest:
        state = torch.load(latest / "state.pt", map_location="cpu")
        network.load_state_dict(state["network"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
    parallel = DistributedDataParallel(network)

    for step in range(done + 1, args.steps + 1):
        # A batch depends on its step alone, so a resumed run sees what an unbroken one would have.
        points, labels = (each[rank::world_size].to(device) for each in spirals(args.global_batch, seed=step))
        loss = torch.nn.functional.cross_entropy(parallel(points), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and step % 100 == 0 and not args.quiet:
            print(f"step {step} loss {loss.item():.4f}")
        if checkpoints.due(step, args.steps):
            with checkpoints.saving(step) as folder:
                if rank == 0:
                    state = {"network": network.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
                    torch.save(state, folder / "state.pt")

    if rank == 0:
        points, labels = spirals(2000, seed=0)
        with torch.no_grad():
            accuracy = (network.cpu()(points).argmax(dim=1) == labels).float().mean().item()
        print(f"accuracy={accuracy:.4f}")
        Path(os.environ["SM_OUTPUT_DATA_DIR"], "metrics.json").write_text(json.dumps({"accuracy": accuracy}))
    save_model()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
