"""Parameter groups, optimizers that need whole tensors, and classes that users write themselves."""

import warnings
from collections import defaultdict

import pytest
import torch
from torch import nn, optim
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR
from torch.testing import assert_close

from lightning_shard import shard_optimizer
from tests.engine.side_by_side import Sharded, compare, exactly, on_ranks, small_net
from tests.training import FP32, STAGES, adamw, batch, loss_of, master_weight_loop, sgd, small


def with_gradients(optimizer):
    return [(p, group) for group in optimizer.param_groups for p in group["params"] if p.grad is not None]


class Normalised(Optimizer):
    """In the old style: through `.data`, with no closure."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    def step(self):
        for p, group in with_gradients(self):
            p.data = p.data - group["lr"] * p.grad.data / (p.grad.norm() + 1) * p.data.ndim


class KeepsWhatItSaw(Optimizer):
    """Its state is the last gradient and the last weight themselves, not copies."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.02})

    def step(self, closure=None):
        for p, group in with_gradients(self):
            state = self.state[p]
            change = (p.data - state.get("weight", p.data)) / 2 - group["lr"] * (2 * p.grad - state.get("grad", 0))
            state["grad"], state["weight"] = p.grad, p.data
            p.data = p.data + change


class Centralised(optim.SGD):
    def step(self, closure=None):
        for p, _ in with_gradients(self):
            p.grad -= p.grad.mean(0)
        return super().step(closure)


class Lookahead(Optimizer):
    """As most are written: without `Optimizer.__init__`, and with slow weights from the start."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults, self.count = inner, inner.param_groups, inner.defaults, 0
        self.state = defaultdict(dict, {p: {"slow": p.detach().clone()} for p in self.param_groups[0]["params"]})

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self, closure=None):
        self.inner.step(closure)
        self.count += 1
        if self.count % 2 == 0:
            self.sync_lookahead()

    def sync_lookahead(self):
        for p in self.param_groups[0]["params"]:
            p.data.copy_(self.state[p]["slow"].lerp_(p.data, 0.5))


class Hybrid(Optimizer):
    """One optimizer for matrices and another for the rest, with no state of its own."""

    def __init__(self, params, for_matrices=optim.Adafactor):
        params = list(params)
        self.parts = [for_matrices([p for p in params if p.ndim == 2]), sgd([p for p in params if p.ndim != 2])]

    @property
    def param_groups(self):
        return [group for part in self.parts for group in part.param_groups]

    def zero_grad(self):
        for part in self.parts:
            part.zero_grad()

    def step(self, closure=None):
        for part in self.parts:
            part.step()


class ScheduleFree(Optimizer):
    """Trains at one point and evaluates at another."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05, "training": False})

    def _move(self, training, weight):
        for group in self.param_groups:
            for p in group["params"]:
                if group["training"] != training and "z" in self.state[p]:
                    p.data.lerp_(self.state[p]["z"], weight)
            group["training"] = training

    def train(self):
        self._move(True, 0.5)

    def eval(self):
        self._move(False, -1.0)

    def step(self, closure=None):
        for p, group in with_gradients(self):
            assert group["training"]
            z = self.state[p].setdefault("z", p.detach().clone())
            p.data.lerp_(z.sub_(p.grad, alpha=group["lr"]), 0.25)


def muon_and_sgd(params):
    return Hybrid(params, optim.Muon)


def lookahead(params):
    return Lookahead(sgd(params))


def centralised(params):
    return Centralised(params, lr=0.05, momentum=0.9)


@pytest.mark.parametrize(
    "make_optimizer", [optim.Adafactor, muon_and_sgd, Hybrid, Normalised, KeepsWhatItSaw, centralised, lookahead]
)
@on_ranks(2)
def test_optimizers_that_need_whole_tensors(make_optimizer):
    # Muon rounds to bf16, which magnifies the least difference in the order of a sum.
    compare(lambda run: run.train(4), make_optimizer=make_optimizer, fuse_grad_accumulation=False)


@pytest.mark.slow
@pytest.mark.parametrize("make_optimizer", [muon_and_sgd, KeepsWhatItSaw, lookahead])
@on_ranks(2)
def test_they_step_on_the_masters(make_optimizer):
    expected = master_weight_loop(small_net(), make_optimizer, 2, 4, torch.bfloat16)
    for stage in STAGES:
        run = Sharded(stage, make_optimizer=make_optimizer, dtype="bf16", fuse_grad_accumulation=False)
        run.train(4)
        assert_close(run.weights(), expected, **FP32)


@on_ranks(2)
def test_methods_that_move_the_weights_outside_a_step():
    def switching(run):
        run.optimizer.train()
        run.train(2)
        run.optimizer.eval()
        evaluated = run.model(batch(0, 9)[0])
        run.optimizer.train()
        run.train(1)
        return evaluated

    def syncing(run):
        run.train(3)
        run.optimizer.sync_lookahead()
        return run.model(batch(0, 9)[0])

    compare(switching, make_optimizer=ScheduleFree)
    compare(syncing, make_optimizer=lookahead)


class Sharpness(optim.SGD):
    """Steps with the gradient at a worse point nearby."""

    def step(self, closure=None):
        climbs = [(p, p.grad.sign() / 100) for p, _ in with_gradients(self)]
        for p, climb in climbs:
            p.data += climb
        closure()
        for p, climb in climbs:
            p.data -= climb
        super().step()


class LearnsItsRate(Optimizer):
    """One step size for all tensors, which starts tiny and grows with the distance covered."""

    def __init__(self, params):
        super().__init__(params, {"lr": 1.0, "d": 1e-6})

    def step(self, closure=None):
        pairs = with_gradients(self)
        starts = [self.state[p].setdefault("start", p.detach().clone()) for p, _ in pairs]
        covered = sum((p.grad * (start - p.data)).sum() for (p, _), start in zip(pairs, starts, strict=True))
        d = max(self.param_groups[0]["d"], float(covered / sum(p.grad.abs().sum() for p, _ in pairs)))
        self.param_groups[0]["d"] = d
        for p, group in pairs:
            p.data -= group["lr"] * d * p.grad.sign()


class ClipsRarely(optim.SGD):
    def step(self, closure=None):
        nn.utils.clip_grad_norm_([p for p, _ in with_gradients(self)], 10_000)
        super().step()


class SlowByPosition(optim.SGD):
    def __init__(self, params):
        super().__init__(params)
        self.slow = [p.detach().clone() for p in self.param_groups[0]["params"]]

    def step(self, closure=None):
        super().step()
        for p, slow in zip(self.param_groups[0]["params"], self.slow, strict=False):
            p.data.copy_(slow.lerp_(p.data, 0.5))


@on_ranks(2)
def test_optimizers_that_couple_tensors_are_refused_before_the_model_changes():
    reasons = {
        optim.LBFGS: "evaluates the loss at other weights",
        Sharpness: "evaluates the loss at other weights",
        LearnsItsRate: "from the values or gradients of others",
        ClipsRarely: "from the values or gradients of others",
        SlowByPosition: "could not be tried",
        optim.SparseAdam: "sparse gradients",
    }
    for cls, reason in reasons.items():
        for stage in STAGES:
            model = small_net()
            random_state = torch.get_rng_state()
            with pytest.raises(ValueError, match=f"{cls.__name__} cannot be sharded: .*{reason}.*strategy='ddp'"):
                shard_optimizer(model, cls(model.parameters()), dtype="bf16", **small(stage))
            exactly(torch.get_rng_state(), random_state)
            exactly(model.state_dict(), small_net().state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("cls", [optim.SGD, optim.AdamW, optim.Adafactor])
@on_ranks(2)
def test_parameter_groups(cls):
    def grouped(params):
        *body, weight, bias = params
        groups = [
            {"params": [p for p in body[1:] if p.ndim == 2], "weight_decay": 0.3},
            {"params": []},
            {"params": [p for p in body[1:] if p.ndim == 1], "weight_decay": 0.0, "lr": 0.003},
            {"params": [weight], "lr": 0.0},
            {"params": [bias], "lr": 0.02},  # too small to be on two ranks
        ]
        return cls(groups, lr=0.001, **({"eps": 1e-4} if cls is optim.AdamW else {}))

    def script(run):
        run.train(2)
        run.optimizer.add_param_group({"params": [run.params[0]], "lr": 0.004})
        run.optimizer.param_groups[3]["lr"] = 0.002
        run.train(2)
        listed = [id(p) for group in run.optimizer.param_groups for p in group["params"]]
        assert sorted(listed) == sorted(map(id, run.params))
        return run.optimizer.state_dict()["state"]

    compare(script, make_optimizer=grouped)


@on_ranks(2)
def test_groups_by_name():
    def model():
        net = small_net()
        models.append(net)
        return net

    def by_name(params):
        named = list(models[-1].named_parameters())
        groups = [{"params": [(n, p) for n, p in named if ("norm" in n) == is_norm]} for is_norm in (True, False)]
        return sgd([{**groups[0], "lr": 0.2}, groups[1]])

    models = []
    compare(make_model=model, make_optimizer=by_name)


SCHEDULES = {
    "warm-up from zero": lambda optimizer: LambdaLR(optimizer, lambda step: step / 3),
    "with momentum": lambda optimizer: OneCycleLR(optimizer, 0.002, total_steps=6),
}


@pytest.mark.parametrize("early", [True, False], ids=["made before sharding", "made after it"])
@on_ranks(2)
def test_schedulers(early):
    for (name, schedule), make_optimizer in zip(SCHEDULES.items(), (centralised, adamw), strict=True):
        made = []

        def scheduled(params, made=made, make_optimizer=make_optimizer, schedule=schedule):
            optimizer = make_optimizer(params)
            made.append(schedule(optimizer) if early else None)
            return optimizer

        def script(run, made=made, schedule=schedule):
            scheduler = made[-1] or schedule(run.optimizer)
            for _ in range(3):
                run.train(1)
                with warnings.catch_warnings():
                    warnings.simplefilter("error")  # it warns if it has not seen the optimizer step
                    scheduler.step()

        compare(script, make_optimizer=scheduled, label=name)


@pytest.mark.parametrize("make_optimizer", [adamw, sgd, optim.Adafactor])
@on_ranks(2)
def test_step_hooks_and_closures_run_once_on_whole_values(make_optimizer):
    def script(run):
        seen = []

        def note(optimizer, args, kwargs):
            assert optimizer is run.optimizer
            seen.append(optimizer.param_groups[0]["params"][0].detach().clone())

        def closure():
            seen.append(torch.ones(()))
            run.optimizer.zero_grad()
            run.backward(0)
            return 7

        run.optimizer.register_step_pre_hook(note), run.optimizer.register_step_post_hook(note)
        return [run.optimizer.step(closure) for _ in range(2)], seen

    compare(script, make_optimizer=make_optimizer)


@pytest.mark.parametrize("second_class", [adamw, optim.Adafactor])
@on_ranks(2)
def test_two_optimizers(second_class):
    def script(run):
        second = second_class(run.params[5:])
        if run.sharded:
            assert shard_optimizer(run.model, second, **run.options) is second
        for index in range(4):
            run.backward(index)
            for optimizer in (run.optimizer, second)[: 1 + index % 2]:  # the second accumulates
                optimizer.step()
                optimizer.zero_grad()

    compare(script, make_optimizer=lambda params: sgd(list(params)[:5]))


@on_ranks(2)
def test_two_fp16_optimizers_step_rightly_when_the_scale_changes_between_them():
    def weights(stage, **scaling):
        run = Sharded(stage, make_optimizer=lambda ps: sgd(list(ps)[:5]), dtype="fp16", init_scale=256.0, **scaling)
        second = shard_optimizer(run.model, sgd(run.params[5:]), **run.options)
        run.backward(0)
        run.optimizer.step(), second.step()
        return run.weights()

    expected = master_weight_loop(small_net(), sgd, 2, 1, torch.float16, scale=256.0)
    for stage in STAGES:
        assert_close(weights(stage, growth_interval=1, fuse_grad_accumulation=False), expected, **FP32)


@on_ranks(2)
def test_misuse_is_refused():
    for stage in STAGES:
        run = Sharded(stage)
        with pytest.raises(ValueError, match="sharded already"):
            shard_optimizer(run.model, run.optimizer, **run.options)
        with pytest.raises(ValueError, match="other settings"):
            shard_optimizer(run.model, sgd(run.params), **{**run.options, "dtype": "bf16"})
        model = small_net()
        with pytest.raises(ValueError, match="no parameter of the model"):
            shard_optimizer(model, sgd([*model.parameters(), nn.Parameter(torch.ones(5))]), **small(stage))
        optimizer = sgd(model.parameters())
        optimizer.step = lambda: None
        with pytest.raises(ValueError, match="register_step_pre_hook"):
            shard_optimizer(model, optimizer, **small(stage))
        run = Sharded(stage)
        run.model.head.bias.register_post_accumulate_grad_hook(lambda param, run=run: run.optimizer.step())
        with pytest.raises(RuntimeError, match="cannot step during backward"):
            loss_of(run.model, batch(0, 0)).backward()


@on_ranks(2)
def test_a_parameter_that_is_listed_twice_is_updated_twice():
    """As a tied weight is, in `[*encoder.parameters(), *decoder.parameters()]`."""

    def listing_twice(make_optimizer):
        def make(params):
            params = list(params)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "optimizer contains a parameter group with duplicate")
                return make_optimizer([*params, params[0]])

        return make

    for make_optimizer in (adamw, sgd):
        compare(make_optimizer=listing_twice(make_optimizer))
