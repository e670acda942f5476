"""Sends CPU tensors through the collectives that NCCL uses, and counts calls of `torch.distributed`."""

import contextlib
from unittest import mock

import torch.distributed as dist

from lightning_shard.engine.comm import collectives, mesh

NATIVE_REDUCTIONS = ("reduce_scatter_single", "reduce_scatter_tensor", "reduce", "all_to_all_single")


@contextlib.contextmanager
def spying(names, note):
    """Calls `note(*args)` before each of these collectives, as far as this torch has them. No tensor is kept."""

    def spy(collective):
        def call(*args, **kwargs):
            note(*args)
            return collective(*args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for name in names:
            if hasattr(dist, name):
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
