"""`state_dtype="int8"`. The arithmetic is tested in kernels/test_adamw_int8.py."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_shard import DistributedFusedLamb, GroupShardedStrategy, describe, plan, shard_optimizer
from tests import ranks
from tests.training import Module, Net, adamw, batch, batches, loader, loss_of, one_process, small, strategy, trainer

EXACT = {"rtol": 0, "atol": 0}


class Linear(nn.Module):
    """The gradient of each weight is its input: small integers, whose sums are exact on any number of ranks."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.weights = nn.ParameterList(torch.randn(size) for size in (3, 777, 130, 64, 301))

    def forward(self, seed, used):
        generator = torch.Generator().manual_seed(seed)
        inputs = [torch.randint(-8, 9, weight.shape, generator=generator) for weight in self.weights]
        return sum((self.weights[index].float() * inputs[index]).sum() for index in used)


def train_linear(options, skip_at=None):
    model, world = Linear(), dist.get_world_size()
    groups = [{"params": model.weights[:2]}, {"params": model.weights[2:], "lr": 0.1, "betas": (0.8, 0.95)}]
    optimizer = shard_optimizer(model, torch.optim.AdamW(groups), state_dtype="int8", **options)
    for step in range(5):
        if step == skip_at:
            (model(0, [1, 2]) * (1 if dist.get_rank() else torch.inf)).backward()
            with pytest.warns(RuntimeWarning) if dist.get_rank() == 0 else torch.no_grad():
                optimizer.step()
            assert optimizer.skipped_steps == 1 and (step or not optimizer.state)
            optimizer.zero_grad()
        for index in range(dist.get_rank(), 4, world):
            (model(4 * step + index, [0, 1, 4] if step == 1 else range(5)) * world).backward()
        optimizer.step()
        optimizer.zero_grad()
    return copy.deepcopy(model.state_dict()), optimizer.state_dict()["state"]


def train_linear_in_all_ways(dtype):
    ways = [small(1), small(2), small(3), {"offload": True}, {**small(3), "offload": True}, {"shard_size": 1}]
    return [train_linear({**way, "dtype": dtype}, skip) for way, skip in zip(ways, [None, 0, 3] * 2, strict=True)]


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_stage_ranks_offload_replicas_accumulation_and_skipped_steps_change_no_bit(dtype):
    (expected,) = ranks.run(1, train_linear, {"dtype": dtype})
    assert [state["step"] for state in expected[1].values()] == [5, 5, 4, 4, 5]
    for results in ranks.run(2, train_linear_in_all_ways, dtype):
        torch.testing.assert_close(results, [expected] * len(results), **EXACT)


def fit(stage, steps, save=None, resume=None, clip=0.1, **options):
    module = Module(make_optimizer=adamw)
    run = trainer(strategy(stage, **options) if stage else "ddp", max_epochs=steps // 3, gradient_clip_val=clip)
    run.fit(module, loader(batches(3)), ckpt_path=resume)
    if save:
        run.save_checkpoint(save)
    return copy.deepcopy(module.net.state_dict())


def fit_and_resume():
    int8 = {"state_dtype": "int8"}
    results = {"straight": fit(2, 6, **int8), "first half": fit(2, 3, "full.ckpt", **int8)}
    fit(3, 3, "sharded.ckpt", checkpoint_format="sharded", **int8)
    results["from full"] = fit(2, 6, resume="full.ckpt", **int8)
    results["from sharded"] = fit(3, 6, resume="sharded.ckpt", **int8), fit(3, 6, **int8)
    # A norm's last bit depends on where tensors are cut, so between stages only runs without clipping are exact.
    fit(3, 3, "unclipped.ckpt", clip=None, checkpoint_format="sharded", **int8)
    results["other stage"] = fit(1, 6, resume="unclipped.ckpt", clip=None, **int8), fit(2, 6, clip=None, **int8)
    results["to fp32"] = fit(2, 6, resume="sharded.ckpt")
    results["to ddp"] = fit(None, 6, resume="full.ckpt")
    fit(None, 3, "ddp.ckpt")
    results["from ddp"] = fit(3, 6, resume="ddp.ckpt", **int8)
    return results, torch.load("full.ckpt")["optimizer_states"][0]["state"], torch.load("ddp.ckpt")


def distance(first, second):
    return torch.cat([(first[name] - second[name]).flatten() for name in first]).norm()


@pytest.mark.slow
def test_a_clipped_run_follows_torch_and_its_checkpoints_are_ordinary():
    results, state, ddp = ranks.run(2, fit_and_resume)[0]
    straight, first_half = results.pop("straight"), results.pop("first half")
    for pair in ((results.pop("from full"), straight), results.pop("from sharded"), results.pop("other stage")):
        torch.testing.assert_close(*pair, **EXACT)
    torch.testing.assert_close(results["to fp32"], results["to ddp"], rtol=1e-6, atol=1e-7)
    for weights in results.values():  # a level is up to an eighth of a moment
        assert distance(weights, straight) < distance(first_half, straight) / 8
    reference = one_process(Net(), adamw, 2, 3, before_step=lambda net: nn.utils.clip_grad_norm_(net.parameters(), 0.1))
    assert 0 < distance(first_half, reference) < distance(Net().state_dict(), reference) / 8
    for index, expected in ddp["optimizer_states"][0]["state"].items():
        assert list(state[index]) == list(expected)
        torch.testing.assert_close(state[index]["exp_avg_sq"], expected["exp_avg_sq"], rtol=0.3, atol=1e-12)


def measure():
    model = Net(width=256)
    planned = plan(model, 2, state_dtype="int8", persist_below=0).options[3]
    optimizer = shard_optimizer(
        model, adamw(model.parameters()), stage=3, dtype="bf16", persist_below=0, state_dtype="int8"
    )
    with torch.autocast("cpu"):
        loss = loss_of(model, batch(dist.get_rank(), 0))
    loss.backward()
    optimizer.step()
    assert all(set(state) == {"step", "int8_moments"} for state in optimizer.state.values())
    held = sum(state["int8_moments"].data.untyped_storage().nbytes() for state in optimizer.state.values())
    return held, planned, describe(model).device_bytes


def test_the_moments_take_a_little_over_two_bytes_as_planned():
    (held, planned, described), (other, _, _) = ranks.run(2, measure)
    model = Net(width=256)
    count = sum(param.numel() for param in model.parameters())
    assert 2 * count < held + other < 2.07 * count
    saved = plan(model, 2, persist_below=0).options[3].device_bytes - planned.device_bytes
    assert saved == pytest.approx(8 * count / 2 - held, rel=0.01) and described == planned.device_bytes
    assert planned.strategy == 'GroupShardedStrategy(stage=3, dtype="bf16", state_dtype="int8")'


def test_moments_that_the_user_puts_into_the_state_are_taken_over():
    model = Linear()
    optimizer = shard_optimizer(model, torch.optim.Adam(model.parameters(), betas=(0.5, 0.5)), state_dtype="int8")
    for _ in range(2):
        optimizer.state[model.weights[1]].update(exp_avg=torch.full((777,), 4.0))
        (model(0, [1]) * 0).backward()
        optimizer.step()
        assert torch.equal(optimizer.state_dict()["state"][1]["exp_avg"], torch.full((777,), 2.0))


class Mine(torch.optim.AdamW):
    pass


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (torch.optim.SGD, "torch.optim.sgd.SGD"),
        (DistributedFusedLamb, "DistributedFusedLamb"),
        (Mine, "Mine"),
        (lambda params: torch.optim.Adam(params, amsgrad=True), "Adam with amsgrad=True"),
    ],
)
def test_other_optimizers_are_refused_by_name(make, words):
    model = Linear()
    with pytest.raises(ValueError, match=f"state_dtype='int8' does not work with .*{words}"):
        shard_optimizer(model, make(model.parameters()), state_dtype="int8")


@pytest.mark.parametrize("words", ["maximize=True", "float64", "listed twice"])
def test_what_only_a_step_can_see_is_refused_there(words):
    model = Linear().double() if words == "float64" else Linear()
    optimizer = shard_optimizer(model, adamw(model.parameters()), state_dtype="int8")
    optimizer.param_groups[0]["maximize"] = words == "maximize=True"
    optimizer.param_groups[0]["params"] += [model.weights[0]] * (words == "listed twice")
    model(0, [0]).backward()
    with pytest.raises(ValueError, match=words):
        optimizer.step()


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="state_dtype='int4' is not allowed"):
        GroupShardedStrategy(state_dtype="int4")
    with pytest.raises(ValueError, match="is for Adam and AdamW"):
        plan("1B", moments=1, state_dtype="int8")
