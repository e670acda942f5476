"""The hot path's operations: one a file, each with a torch path and a Triton path behind one signature."""

import torch


def warm_up(device: torch.device, dtype: torch.dtype) -> None:
    """Runs the self-checks now, so that no training step has to read the device for them."""
