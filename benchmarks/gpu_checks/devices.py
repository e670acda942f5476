"""What the checks run on: GPUs, the tests' simulated device, or CPU ranks."""

from __future__ import annotations

import os

import torch
import torch.distributed as dist

from tests.simulated_device.torch_cuda import PROPERTIES

BACKENDS = {"cuda": "nccl", "cpu": "gloo"}


def is_real_gpu(device: torch.device | str) -> bool:
    """The simulated device has the type "cuda" too, and only its name tells it apart."""
    is_cuda = torch.device(device).type == "cuda" and torch.cuda.is_available()
    return is_cuda and torch.cuda.get_device_name() != PROPERTIES.name


def compile_backend(device: torch.device) -> str:
    """Without a GPU, Inductor needs a C++ compiler and minutes, and would say nothing about its CUDA code."""
    return "inductor" if is_real_gpu(device) else "eager"


def take_device(device_type: str) -> torch.device:
    """This rank's device, which becomes the current one."""
    if device_type == "cpu":
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    return device


def share_the_first_gpu() -> None:
    """NCCL refuses two ranks on one GPU unless they seem to be on different hosts. They then talk over loopback."""
    rank = os.environ["RANK"]
    os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ.update(NODE_RANK=rank, LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")


def world_size() -> int:
    """Also before the default process group is made."""
    return dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"])


def node_count() -> int:
    return world_size() // int(os.environ["LOCAL_WORLD_SIZE"])


def cores() -> int:
    return len(os.sched_getaffinity(0))
