"""What people do with `param.grad` and `param.main_grad` between backward and the step."""

import contextlib
import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, get_total_norm
from torch.testing import assert_close

from lightning_shard import RanksDiverged
from tests import ranks
from tests.engine.side_by_side import Ordinary, Sharded, compare, exactly, on_ranks, small_net
from tests.training import STAGES, batch, loss_of, sgd


def noise(like):
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(like.numel())) / 50


def reloaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def read(g):
    norms = [g.norm(), g.data.norm(2), g.detach().norm(1), g.norm(float("inf")), g.norm(dim=0)]
    statistics = [g.abs().max(), g.mean(), g.std(), g.pow(2).sum().item(), g.isfinite().all()]
    copies = [g.clone(), g.double(), copy.deepcopy(g), reloaded(g), torch.tensor(g.tolist())]
    return norms, statistics, copies, g.view(-1).clone(), g[0].clone(), g.t().flatten().clone(), g.numpy().copy()


@pytest.mark.slow
@pytest.mark.parametrize("alone", [False, True], ids=["all ranks", "rank 0 while the other goes on to clip"])
@on_ranks(2)
def test_reading(alone):
    def between(run):
        seen = [read(param.grad) for param in run.params[3:6]] if run.first or not alone else None
        return seen, clip_grad_norm_(run.params, 0.3)

    compare(lambda run: run.train(2, between))


def in_place_operators(param):
    param.grad *= 3
    param.grad += 0.01
    param.grad.data /= 2
    param.grad.data -= noise(param)


def through_a_view(param):
    flat = param.grad.view(-1)
    param.grad.mul_(0.5)
    flat[1::2] *= -1


def zero_under_a_view(param):
    flat = param.grad.view(-1)
    param.grad.zero_()
    flat += 0.1


def centralise(param):
    param.grad.sub_(param.grad.mean())


EDITS = {
    "noise": lambda p: p.grad.add_(noise(p)),
    "mask": lambda p: p.grad.mul_(noise(p) > 0),
    "masked assignment": lambda p: p.grad.__setitem__(noise(p) > 0, 0),
    "first row": lambda p: p.grad.__setitem__(0, 0),
    "decay": lambda p: p.grad.add_(p.data.sign(), alpha=0.01),
    "normalise": lambda p: p.grad.div_(p.grad.norm() + 1e-3),
    "reverse and clamp": lambda p: p.grad.mul_(-2).clamp_(min=-0.01),
    "out": lambda p: torch.tanh(p.grad, out=p.grad),
    "foreach": lambda p: torch._foreach_add_([p.grad], [noise(p)]),
    "assign": lambda p: setattr(p, "grad", p.grad * (noise(p) > 0)),
    "assign new": lambda p: setattr(p, "grad", noise(p)),
    "assign data": lambda p: setattr(p.grad, "data", p.grad.data.sign() / 10),
    "clear": lambda p: setattr(p, "grad", None),
    **{edit.__name__: edit for edit in (in_place_operators, through_a_view, zero_under_a_view, centralise)},
}


def in_fours(edits):
    """One edit for each of the model's matrices, as a run costs more than an edit."""
    names = list(edits)
    return [dict(zip((4, 6, 0, 8), names[start:], strict=False)) for start in range(0, len(names), 4)]


@pytest.mark.slow
@pytest.mark.parametrize("edits", in_fours(EDITS), ids=lambda edits: ", ".join(edits.values()))
@on_ranks(2)
def test_edits_between_micro_batches_and_before_clipping(edits):
    def script(run):
        norms = []
        for index in range(4):
            with run.no_sync() if index == 2 else contextlib.nullcontext():
                run.backward(index)
            for place, name in edits.items():
                EDITS[name](run.params[place])
            if index % 2:
                norms.append(clip_grad_norm_(run.params, 0.3))
                run.optimizer.step()
                run.optimizer.zero_grad()
        return norms

    compare(script)


@on_ranks(2)
def test_a_rank_that_logs_alone_does_not_see_the_edits_of_one_ahead():
    def between(run):
        seen = [param.grad.abs().max() for param in run.params] if run.first else None
        for param in run.params:
            centralise(param)
        return seen

    compare(lambda run: run.train(2, between))


@on_ranks(2)
def test_a_rank_that_logs_alone_between_micro_batches():
    def script(run):
        for index in range(3):
            with run.no_sync() if index < 2 else contextlib.nullcontext():
                run.backward(index)
            if run.first:
                assert all(param.grad.norm() > 0 for param in run.params) and run.params[0].grad.abs().max() > 0
        run.optimizer.step()

    compare(script)


@on_ranks(2)
def test_a_lone_read_comes_before_the_other_ranks_clamp():
    def between(run):
        seen = run.model.stem.weight.grad.abs().max() if run.first else None
        clip_grad_value_(run.params, 0.01)
        return seen

    compare(lambda run: run.train(2, between))


def by_hand(run, clear):
    for param in run.params:
        if param.grad is not None:
            clear(param)


CLEARINGS = {
    "optimizer": lambda run: run.optimizer.zero_grad(),
    "optimizer, to zero": lambda run: run.optimizer.zero_grad(set_to_none=False),
    "module": lambda run: run.model.zero_grad(),
    "module, to zero": lambda run: run.model.zero_grad(set_to_none=False),
    "a part": lambda run: run.model.blocks[0].zero_grad(),
    "del": lambda run: by_hand(run, lambda p: delattr(p, "grad")),
    "data": lambda run: by_hand(run, lambda p: p.grad.detach_().data.zero_()),
    "fill": lambda run: by_hand(run, lambda p: p.grad.fill_(0)),
    "times zero": lambda run: by_hand(run, lambda p: p.grad.mul_(0)),
    "new zeros": lambda run: by_hand(run, lambda p: setattr(p, "grad", torch.zeros_like(p))),
    "never": lambda run: None,
}


@on_ranks(2)
def test_every_form_of_zero_grad():
    def stem_only(model, data):
        return model.stem(data[0]).square().mean()

    def script(run):
        missing = []
        for clear in CLEARINGS.values():
            with run.no_sync():
                run.backward(1)  # thrown away
            clear(run)
            run.backward(2, stem_only)  # a gradient of zero decays its weight, and None does not
            run.optimizer.step()
            missing.append([param.grad is None for param in run.params])
            clear(run)
        return missing

    compare(script, make_optimizer=lambda params: torch.optim.SGD(params, 0.005, weight_decay=0.1, foreach=True))


@on_ranks(2)
def test_gradients_assigned_without_a_backward_pass_are_averaged():
    def script(run):
        def work(rank, share):
            grads = torch.autograd.grad(loss_of(run.model, batch(rank, 0)) * share, run.params)
            for param, grad in zip(run.params, grads, strict=True):
                param.grad = grad if param.grad is None else param.grad + grad

        for _ in range(2):
            run.on_each_rank(work)
            run.optimizer.step()
            run.optimizer.zero_grad()

    compare(script)


@on_ranks(2)
def test_an_assigned_half_gradient_is_scaled_without_overflow():
    for stage in STAGES:
        run = Sharded(stage, make_optimizer=lambda params: torch.optim.SGD(params, lr=1), dtype="fp16")
        run.model.head.bias.grad = torch.full_like(run.model.head.bias, 2 + 2 * dist.get_rank())
        run.optimizer.step()
        exactly(run.weights()["head.bias"], small_net().head.bias.detach() - 3)


@on_ranks(2)
def test_a_clone_outlives_the_gradient_and_a_stale_reference_says_what_to_do():
    def script(run):
        run.backward(0)
        kept, stale = run.params[0].grad.clone(), run.params[0].grad.detach()
        run.train(2)
        if run.sharded:
            with pytest.raises(RuntimeError, match=r"param\.grad\.clone\(\)"):
                stale.sum()
        return kept

    compare(script)


@on_ranks(2)
def test_a_gradient_cleared_on_one_rank_is_refused_by_name():
    for stage in STAGES:
        run = Sharded(stage)
        run.backward(0)
        if run.first:
            run.model.head.bias.grad = None
        with pytest.raises(RanksDiverged, match=r"head\.bias was cleared or replaced on some ranks only"):
            run.optimizer.step()


def joined(piece):
    pieces = [None] * dist.get_world_size()
    dist.all_gather_object(pieces, piece)
    return torch.cat(pieces)


@on_ranks(2)
def test_main_grad_is_the_ranks_piece_of_the_mean_gradient():
    for options in ({}, {"dtype": "bf16"}, {"dtype": "fp16", "init_scale": 512.0}):
        for stage in STAGES:
            run = Sharded(stage, **options)
            assert all(param.main_grad is None for param in run.params)
            run.backward(0)
            wholes = [param.grad.clone().flatten() for param in run.params]
            assert {param.main_grad.dtype for param in run.params} == {torch.float32}
            exactly([joined(param.main_grad) for param in run.params], wholes)
            assert 0 < sum(param.main_grad.numel() for param in run.params) < sum(map(len, wholes))
            run.optimizer.zero_grad()
            assert all(param.main_grad is None for param in run.params)


@on_ranks(1)
def test_main_grad_is_an_ordinary_attribute_of_other_parameters():
    Sharded(2)
    param = torch.nn.Parameter(torch.ones(2))
    assert not hasattr(param, "main_grad")
    param.main_grad = own = torch.zeros(2)
    assert param.main_grad is own
    del param.main_grad
    assert not hasattr(param, "main_grad")


def augmented(param, name):
    setattr(param, name, getattr(param, name).__imul__(3))


def held_over_other_edits(param, name):
    held = getattr(param, name)
    param.grad.mul_(0.5)
    held.add_(0.01)
    param.grad.norm()
    held.add_(0.02)


MAIN_GRAD_EDITS = {
    "in place": lambda p, name: getattr(p, name).mul_(3),
    "data": lambda p, name: getattr(p, name).data.add_(0.1),
    "assign": lambda p, name: setattr(p, name, getattr(p, name).abs()),
    "clear": lambda p, name: setattr(p, name, None),
    "augmented": augmented,
    "held": held_over_other_edits,
}


@on_ranks(2)
def test_edits_of_main_grad_reach_the_norm_and_the_step():
    for edits in in_fours(MAIN_GRAD_EDITS):

        def between(run, edits=edits):
            for place, name in edits.items():
                MAIN_GRAD_EDITS[name](run.params[place], "main_grad" if run.sharded else "grad")
            return clip_grad_norm_(run.params, 0.3)

        compare(lambda run, between=between: run.train(2, between), label=edits)


@on_ranks(2)
def test_a_main_grad_that_cannot_take_a_value_says_so():
    for stage in STAGES:
        run = Sharded(stage, dtype="fp16", master_grad=False, init_scale=512.0)
        run.backward(0)
        with pytest.raises(ValueError, match=r"main_grad of head\.weight"):
            run.model.head.weight.main_grad = torch.zeros(3, 12)
        with pytest.raises(RuntimeError, match="Inplace update"):
            run.model.head.weight.main_grad.mul_(2)


@on_ranks(2)
def test_reading_main_grad_on_one_rank_leaves_later_norms_right():
    def between(run):
        if run.sharded and run.first:
            assert sum(param.main_grad.square().sum() for param in run.params) > 0
        clip_grad_value_(run.params, 0.02)
        return clip_grad_norm_(run.params, 0.1)

    compare(lambda run: run.train(2, between))


@on_ranks(2)
def test_grad_norm_is_that_before_any_clipping():
    def between(run):
        norm = get_total_norm([param.grad for param in run.params])
        run.params[0].grad.view(-1)
        assert clip_grad_norm_(run.params, 0.1) > 0.1
        clip_grad_value_(run.params, 0.001)
        return norm

    expected = Ordinary(model := small_net(), sgd(model.parameters())).train(2, between)[-1]
    for stage in STAGES:
        run = Sharded(stage)
        run.train(2, between)
        assert_close(run.optimizer.grad_norm, expected)


@on_ranks(4)
def test_edits_count_once_across_replicas():
    def between(run):
        EDITS["noise"](run.params[0])
        EDITS["assign"](run.params[5])
        MAIN_GRAD_EDITS["held"](run.params[8], "main_grad" if run.sharded else "grad")
        return clip_grad_norm_(run.params, 0.3)

    compare(lambda run: run.train(2, between), shard_size=2)


@pytest.mark.parametrize("when", ["before", "after"])
@on_ranks(2)
def test_one_rank_logs_each_norm_while_all_clamp(when):
    """The other rank has clamped all its pieces by the time that the first reads its second norm."""

    def between(run):
        seen = []
        for param in run.params:
            seen += [param.grad.norm()] if run.first and when == "before" else []
            param.grad.clamp_(-0.01, 0.01)
            seen += [param.grad.norm()] if run.first and when == "after" else []
        return seen, clip_grad_norm_(run.params, 0.05)

    compare(lambda run: run.train(2, between))


@on_ranks(2)
def test_a_lone_norm_between_two_clamps():
    def between(run):
        clip_grad_value_(run.params, 0.02)
        seen = run.params[0].grad.norm() if run.first else None
        clip_grad_value_(run.params, 0.01)
        return seen

    compare(lambda run: run.train(2, between))


def clamp_alone():
    Sharded(2).train(1, lambda run: run.first and run.params[0].grad.clamp_(-0.01, 0.01))


def test_a_clamp_on_one_rank_is_an_error():
    for message in ranks.errors(2, clamp_alone, limit=30):
        assert "gradient of stem.weight was edited on some ranks only" in message


@pytest.mark.parametrize("shard_size", [1, 2])
@on_ranks(2)
def test_a_lone_norm_leaves_the_edits_of_a_rank_that_is_ahead_alone(shard_size):
    def between(run):
        weight, bias = run.model.stem.weight, run.model.stem.bias
        weight.grad.add_(noise(weight))
        bias.grad.clamp_(-0.01, 0.01)
        seen = bias.grad.norm() if run.first else None
        bias.grad.div_(3)
        return seen, clip_grad_norm_(run.params, 0.05)

    compare(lambda run: run.train(2, between), shard_size=shard_size)


@on_ranks(2)
def test_a_lone_norm_of_an_edited_main_grad_that_another_rank_has_scaled_is_refused():
    run = Sharded(2)
    run.backward(0)
    weight = run.model.stem.weight
    weight.main_grad.abs_()
    with pytest.raises(RanksDiverged, match="another has already scaled"):
        if run.first:
            weight.grad.norm()
        weight.grad.div_(3)
        run.optimizer.step()


@pytest.mark.slow
@pytest.mark.parametrize("clips", [False, True])
@on_ranks(2)
def test_edited_gradients_can_be_read_and_edited_after_a_step(clips):
    def script(run):
        run.backward(0)
        for param in run.params:
            param.grad.add_(noise(param))
        if clips:
            clip_grad_norm_(run.params, 0.3)
        run.optimizer.step()
        seen = [param.grad.clone() for param in run.params]
        run.params[0].grad.sub_(noise(run.params[0]))
        run.optimizer.step()
        run.backward(1)
        run.optimizer.step()
        return seen

    compare(script)
    compare(script, shard_size=1)


def with_frozen_head():
    model = small_net()
    model.head.requires_grad_(False)
    return model


@on_ranks(2)
def test_a_gradient_that_is_assigned_to_a_frozen_parameter_is_applied():
    def script(run):
        for index in range(3):
            run.optimizer.zero_grad()
            run.backward(index)
            if index:
                run.model.head.weight.grad = noise(run.model.head.weight)
            run.optimizer.step()
        return run.weights()["head.weight"]

    compare(script, with_frozen_head)
    reference = with_frozen_head()
    expected = script(Ordinary(reference, sgd(reference.parameters())))
    for stage in STAGES:
        assert_close(script(Sharded(stage, with_frozen_head(), dtype="bf16")), expected)


@on_ranks(2)
def test_a_kept_view_of_a_gradient_follows_it_until_it_is_set_to_none():
    def script(run):
        run.backward(0)
        views = [param.grad.view(-1) for param in run.params]
        seen = []
        for index in (1, 2):
            run.backward(index)
            seen.append(torch.cat(views))
            views[0].mul_(2)
            run.optimizer.step()
            run.optimizer.zero_grad(set_to_none=False)
            seen.append(torch.cat(views))
        run.backward(3)
        run.train(1)
        return seen, views

    compare(script)


@on_ranks(2)
def test_the_old_data_of_a_gradient_can_be_put_back():
    def between(run):
        grad = run.model.head.weight.grad
        old = grad.data
        grad.data = torch.ones_like(old)
        seen = grad.clone(), old.clone()
        grad.data = old
        return seen

    compare(lambda run: run.train(2, between))
