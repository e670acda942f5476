"""Embeddings that add to the rows of `main_grad` give what stock ones give."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_shard.engine.hooks import fused_embedding
from tests.engine.side_by_side import Fused, compare_fused, exactly, on_ranks
from tests.training import STAGES, loss_of

ROWS = 120


class Lookup(nn.Module):
    """Its 28 ids a batch are among the first few rows, so that they repeat."""

    def __init__(self, use=lambda table, ids: table(ids), tied=False, rows=ROWS, **options):
        super().__init__()
        torch.manual_seed(0)
        self.use, self.table = use, nn.Embedding(rows, 6, **options)
        self.head = nn.Linear(6, rows, bias=False)
        self.table.weight.data.mul_(0.2)
        if tied:
            self.head.weight = self.table.weight

    def forward(self, x):
        return self.head(self.use(self.table, (3 * x).abs().long()).mean(1))[:, :3]


MODELS = {
    "plain": Lookup,
    "tied": lambda: Lookup(tied=True),
    "padding": lambda: Lookup(padding_idx=1),
    "padding from the end": lambda: Lookup(padding_idx=2 - ROWS, tied=True),
    "scaled by frequency": lambda: Lookup(scale_grad_by_freq=True),
    "used twice": lambda: Lookup(lambda table, ids: table(ids) * table(ids[:, 0] + 1)[:, None]),
    "edited in place": lambda: Lookup(lambda table, ids: table(ids).mul_(2)),
    "strided int32 ids": lambda: Lookup(lambda table, ids: table(ids.int().T).transpose(0, 1)),
    "one id, and none": lambda: Lookup(lambda table, ids: table(ids) + table(ids[0, 0]) + table(ids[:0]).sum()),
    "by keyword": lambda: Lookup(lambda table, ids: table(input=ids)),
    "recomputed": lambda: Lookup(lambda table, ids: checkpoint(table, ids, use_reentrant=False)),
}


@pytest.mark.slow
@on_ranks(2)
def test_embeddings_of_all_kinds():
    def accumulating(run):
        run.backward(7)
        run.train(2, lambda run: run.backward(5))

    for name, build in MODELS.items():
        compare_fused(accumulating, build, label=name)


def fused_calls(run):
    with mock.patch.object(fused_embedding, "add_embedding_grad", wraps=fused_embedding.add_embedding_grad) as add:
        run.backward(0)
    return add.call_count


@on_ranks(2)
def test_it_is_used_for_tables_that_are_longer_than_the_batch():
    for stage in STAGES:
        assert fused_calls(Fused(stage, Lookup(), dtype="bf16")) == 1
        assert fused_calls(Fused(stage, Lookup(rows=27))) == 0
        assert fused_calls(Fused(stage, Lookup(), fuse_grad_accumulation=False)) == 0


@on_ranks(2)
def test_half_gradients_have_the_bits_of_the_stock_ones():
    for stage in STAGES:
        runs = [Fused(stage, Lookup(padding_idx=0), dtype="bf16", fuse_grad_accumulation=on) for on in (True, False)]
        for run in runs:
            run.backward(0)
        exactly(*(run.model.table.weight.grad.clone() for run in runs))


@on_ranks(2)
def test_hooks_and_derivatives_get_a_dense_gradient():
    def with_a_penalty(model, data):
        loss = loss_of(model, data)
        return loss + torch.autograd.grad(loss, model.table.weight, create_graph=True)[0].square().sum()

    def script(run):
        run.train(1, loss=with_a_penalty)
        with run.model.table.weight.register_hook(lambda grad: grad.roll(1, 0)):
            run.train(1)

    compare_fused(script, lambda: Lookup(padding_idx=1))


@on_ranks(2)
def test_copies_are_stock_and_bad_ids_raise():
    table = Fused(2, Lookup()).model.table
    for twin in (copy.deepcopy(table), pickle.loads(pickle.dumps(table))):
        twin(torch.tensor([3, 3])).sum().backward()
        assert twin.weight.grad.sum(1).tolist() == [12.0 * (row == 3) for row in range(ROWS)]
    assert table.weight.grad is None
    with pytest.raises(IndexError):
        table(torch.tensor([ROWS]))
