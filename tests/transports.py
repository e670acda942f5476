"""Sends CPU tensors through the collectives that NCCL uses, and counts calls of `torch.distributed`."""

import contextlib
import os
from unittest import mock

import torch.distributed as dist

from lightning_shard.engine.comm import collectives, mesh
from lightning_shard.engine.comm.control import connect

NATIVE_REDUCTIONS = ("reduce_scatter_single", "reduce_scatter_tensor", "reduce", "all_to_all_single")


def on_nodes(sizes):
    """Before the first model is sharded: puts so many ranks on each node. Returns every rank's node."""
    node_of = [node for node, size in enumerate(sizes) for _ in range(size)]
    os.environ["NODE_RANK"] = str(node_of[dist.get_rank()])
    return node_of


@contextlib.contextmanager
def spying(names, note):
    """Calls `note(*args)` before each of these collectives, as far as this torch has them. No tensor is kept.

    "send" stands for the engine's transfers from point to point, and gives the tensor and the group.
    """
    host_group = connect().group if "send" in names else None  # on which the ranks only agree
    send = dist.ProcessGroup.send

    def spy_on_send(group, tensors, *args):
        if group is not host_group:
            note(tensors[0], group)
        return send(group, tensors, *args)

    def spy(collective):
        def call(*args, **kwargs):
            note(*args)
            return collective(*args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for name in names:
            if name == "send":
                stack.enter_context(mock.patch.object(dist.ProcessGroup, name, spy_on_send))
            elif hasattr(dist, name):
                stack.enter_context(mock.patch.object(dist, name, spy(getattr(dist, name))))
        yield


@contextlib.contextmanager
def as_on_nccl():
    """For the models that are sharded in here."""
    with (
        mock.patch.object(collectives, "uses_native_collectives", lambda device: True),
        mock.patch.object(mesh, "can_coalesce", lambda device: True),
    ):
        yield


@contextlib.contextmanager
def transport(native):
    """With `native`, gradients must be summed by NCCL's collectives, and otherwise gloo's own way must be taken."""
    calls = []
    chosen = as_on_nccl() if native else contextlib.nullcontext()
    with chosen, spying(NATIVE_REDUCTIONS, lambda *_: calls.append(None)):
        yield
    assert bool(calls) == native, f"{len(calls)} native reductions ran with native={native}"
