"""What the endpoint loads. The serving toolkit's own handlers do the rest: arrays in, arrays out."""

from pathlib import Path

import torch
from network import make_network


def model_fn(model_dir: str) -> torch.nn.Module:
    network = make_network()
    network.load_state_dict(torch.load(Path(model_dir, "weights.pt"), map_location="cpu"))
    return network.eval()
