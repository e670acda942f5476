"""What users do with optimizers, their state and gradient hooks ends as in one process, or they are told."""

import abc
import copy
import functools
import gc
import io
import pickle
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward

from tests.engine.side_by_side import Ordinary, Sharded, compare, exactly, naming, on_ranks, small_net
from tests.training import STAGES, adamw, sgd


class Clearing(torch.optim.SGD):
    def step(self, closure):
        self.zero_grad()
        loss = closure()
        super().step()
        return {"loss": loss, "lr": self.defaults["lr"]}


@on_ranks(2)
def test_a_closure_runs_where_the_step_calls_it_and_the_steps_result_comes_back():
    def script(run):
        return [run.optimizer.step(lambda index=index: run.backward(index) or index) for index in range(3)]

    compare(script, make_optimizer=lambda params: Clearing(params, lr=0.05))


class Counting(torch.optim.Optimizer):
    """Each tensor has a group of its own, so that some ranks have no gradient in it."""

    def __init__(self, params):
        super().__init__([{"params": [param]} for param in params], {"count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    group["count"] += 1
                    param -= param.grad / (10 * group["count"])
        return len(self.param_groups)


@on_ranks(2)
def test_state_in_a_group_survives_a_save_on_one_rank_and_a_load_on_all():
    def script(run):
        run.train(2)
        saved = [run.optimizer.state_dict()]
        dist.broadcast_object_list(saved)
        run.optimizer.load_state_dict(saved[0])
        run.train(1)
        return [group["count"] for group in run.optimizer.param_groups], run.optimizer.step()

    compare(script, make_optimizer=Counting)


def moments(run):
    states = run.optimizer.state
    return [(param, states[param], key) for param in run.params for key in states[param] if key != "step"]


@pytest.mark.slow
@pytest.mark.parametrize("make_optimizer", [adamw, sgd])
@on_ranks(2)
def test_element_wise_edits_of_the_state_are_right_and_do_not_warn(make_optimizer):
    def script(run):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            run.train(2)
            for _, state, key in moments(run):
                moment = state[key]
                moment.mul_(moment.abs() > 1e-4).masked_fill_(~moment.isfinite() | (moment == 7), 0)
                moment[moment > 0.1] = 0.1
                state[key] = torch.where(moment < 0, moment / 2, copy.deepcopy(moment)).cpu()
                torch.save(state[key], io.BytesIO())
            run.train(1)
            for param, state, key in moments(run)[::2]:
                state[key] = torch.zeros_like(param)
            run.optimizer.load_state_dict(run.optimizer.state_dict())
            run.train(1)

    compare(script, make_optimizer=make_optimizer)


@on_ranks(2)
def test_zeros_like_a_half_parameter_are_taken_over_as_state():
    for stage in STAGES:
        assigned, cleared = (Sharded(stage, make_optimizer=adamw, dtype="bf16") for _ in range(2))
        assigned.train(2), cleared.train(2)
        for param, state, key in moments(assigned):
            state[key] = torch.zeros_like(param)
        for _, state, key in moments(cleared):
            state[key].zero_()
        assigned.train(2), cleared.train(2)
        exactly(assigned.weights(), cleared.weights())


NEED_THE_WHOLE = [
    lambda moment: moment.abs().quantile(0.9),
    lambda moment: torch.topk(moment.float().view(-1), 1).values,
    lambda moment: torch.from_numpy(moment.clone().numpy()),
    lambda moment: torch._foreach_norm([moment, moment]),
    lambda moment: moment.__setitem__(0, 0.0),
    lambda moment: moment.mul_(moment.abs() > moment.abs().quantile(0.77)).clone(),
    lambda moment: setattr(moment, "data", moment.data.flip(0)),
]


def damped_adamw(params):
    """The edits zero some second moments and not the first. A small eps would then magnify rounding errors."""
    return torch.optim.AdamW(params, lr=1e-3, eps=1e-2)


@pytest.mark.parametrize("make_optimizer", [damped_adamw, sgd])
@on_ranks(2)
def test_the_state_reads_and_edits_as_whole_tensors(make_optimizer):
    def script(run):
        run.train(2)
        seen = [work(state[key]) for _, state, key in moments(run) for work in NEED_THE_WHOLE]
        run.optimizer.load_state_dict(run.optimizer.state_dict())
        if run.first:  # alone, while the other rank is in a collective of the user's
            seen += [state[key].sum() for _, state, key in moments(run)]
        dist.barrier()
        run.train(1)
        return seen

    compare(script, make_optimizer=make_optimizer)


@on_ranks(2)
def test_pruning_by_a_quantile_is_right_through_the_state_dict():
    def script(run):
        run.train(2)
        saved = run.optimizer.state_dict()
        for state in saved["state"].values():
            sizes = state["exp_avg"].abs()
            state["exp_avg"].mul_(sizes > sizes.quantile(0.77))
        run.optimizer.load_state_dict(saved)
        run.train(2)

    compare(script, make_optimizer=adamw)


@on_ranks(2)
def test_a_post_accumulate_hook_sees_the_sum_of_the_micro_batches():
    def clamp(param):
        seen.append(param.grad[0].item())
        param.grad.clamp_(max=1.5)

    for stage in STAGES:
        model, seen = small_net(), []
        model.head.bias.register_post_accumulate_grad_hook(clamp)
        start = model.head.bias.detach().clone()
        run = Sharded(stage, model, lambda params: torch.optim.SGD(params, lr=1.0))
        for index in range(2):
            with run.no_sync():
                run.backward(index, lambda model, data: model(data[0]).mean(0).sum())
        run.backward(2, lambda model, data: model(data[0]).mean(0).sum())
        run.optimizer.step()
        assert seen == [1.0, 2.0, 2.5], stage
        exactly(run.weights()["head.bias"], start - 1.5)


def by_torch(param):
    _apply_optimizer_in_backward(torch.optim.SGD, [param], {"lr": 0.1})


def by_a_hook(param):
    optimizer = torch.optim.SGD([param], lr=0.1)

    def step(_):
        optimizer.step()
        optimizer.zero_grad()

    param.register_post_accumulate_grad_hook(step)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@on_ranks(2)
def test_a_step_inside_backward_is_refused(dtype):
    for stage in STAGES:
        for arrange in (by_torch, by_a_hook):
            model = small_net()
            arrange(model.head.weight)
            with naming(f"stage {stage} {arrange.__name__}"), pytest.raises(RuntimeError, match="during backward"):
                Sharded(stage, model, dtype=dtype).train(1)


@on_ranks(2)
def test_a_sharded_model_cannot_be_wrapped_in_ddp_but_another_can():
    for stage in STAGES:
        run = Sharded(stage)
        for module in (run.model, run.model.head, nn.Sequential(run.model)):
            with pytest.raises(ValueError, match="cannot be wrapped in DistributedDataParallel"):
                nn.parallel.DistributedDataParallel(module)
        nn.parallel.DistributedDataParallel(small_net())


@on_ranks(1)
def test_a_sharded_model_may_be_collected_while_torch_runs_its_registration_hooks():
    runs = [Sharded(2)]

    def collect(*_):
        runs.clear()
        gc.collect()

    register = nn.modules.module.register_module_module_registration_hook
    with register(collect), register(lambda *_: None):
        assert len(nn.Sequential(nn.Tanh())) == 1
    assert not runs


def halve_gradients(optimizer):
    for param in optimizer.param_groups[0]["params"]:
        if param.grad is not None:
            param.grad.mul_(0.5)


class Halving(torch.optim.SGD):
    zero_grad = halve_gradients


def halving_instance(params):
    optimizer = sgd(params)
    optimizer.zero_grad = lambda: halve_gradients(optimizer)
    return optimizer


@on_ranks(2)
def test_a_zero_grad_of_the_users_is_called():
    compare(make_optimizer=lambda params: Halving(params, 0.05))
    compare(make_optimizer=halving_instance)
    for owner in (torch.optim.SGD, torch.optim.Optimizer):
        with mock.patch.object(owner, "zero_grad", halve_gradients):
            compare()


class WithAbstractBase(abc.ABC, torch.optim.SGD):
    """The bases are in the order that pytorch_optimizer has."""


@on_ranks(2)
def test_an_optimizer_may_derive_from_abc():
    compare(make_optimizer=lambda params: WithAbstractBase(params, 0.05, momentum=0.9))


class SharesItsWork(torch.optim.SGD):
    def step(self, closure=None):
        super().step()
        for index, param in enumerate(self.param_groups[0]["params"]):
            dist.broadcast(param.data, index % dist.get_world_size())


@on_ranks(2)
def test_an_optimizer_with_collectives_of_its_own_is_refused_by_name():
    with pytest.raises(ValueError, match=r"SharesItsWork cannot be sharded: it runs collectives.*single device"):
        Sharded(2, make_optimizer=lambda params: SharesItsWork(params, 0.05))


@pytest.mark.parametrize("make_optimizer", [sgd, functools.partial(torch.optim.Adafactor, lr=0.01)])
@on_ranks(2)
def test_a_pickle_of_the_model_and_its_optimizer_trains_on(make_optimizer):
    def script(run):
        run.train(2)
        model, optimizer = pickle.loads(pickle.dumps((run.model, run.optimizer)))
        assert type(optimizer).__module__.startswith("torch.")
        Ordinary(model, optimizer).train(1)
        return model.state_dict()

    compare(script, make_optimizer=make_optimizer)


class ByName(torch.optim.Optimizer):
    """Its steps depend on the names that torch keeps beside a group's parameters. It also averages the weights."""

    def __init__(self, named):
        super().__init__(named, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for name, param in zip(group["param_names"], group["params"], strict=True):
                param.sub_(param.grad, alpha=group["lr"] / (10 if name.endswith("9") else 1))
                self.state[param].setdefault("average", param.clone()).lerp_(param, 0.5)


def by_name(params):
    return ByName([(f"number {index}", param) for index, param in enumerate(params)])


@on_ranks(2)
def test_names_stay_with_their_parameters_under_a_whole_cut():
    compare(make_optimizer=by_name)


@on_ranks(2)
def test_another_ranks_state_does_not_read_as_empty():
    run = Sharded(2, make_optimizer=by_name)
    assert not any(run.optimizer.state[param] for param in run.params)
    run.optimizer.state.clear()
    run.train(1)
    with pytest.raises(RuntimeError, match=r"no state of ByName.*state_dict"):
        [param for param in run.params if "average" in run.optimizer.state[param]]
    assert len(run.optimizer.state_dict()["state"]) == len(run.params)
    assert copy.deepcopy(run.optimizer.state).default_factory is dict
