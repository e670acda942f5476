"""The planner's figures against real ranks, and its advice."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from benchmarks.scale_measure import live_storages
from lightning_shard import plan, shard_optimizer
from lightning_shard.engine.comm.pool import Workspace
from lightning_shard.engine.engine import engine_of
from tests import ranks
from tests.training import Net, adamw, batch, loss_of, sgd

SETTINGS = {
    "stage 1": {"stage": 1},
    "stage 2": {"stage": 2},
    "stage 3": {"stage": 3, "persist_below": 100},
    "stage 2, offload": {"stage": 2, "offload": True},
    "stage 3, offload": {"stage": 3, "offload": True, "persist_below": 100},
}


def build(frozen):
    model = Net(width=70, depth=4)
    model.blocks[1].up.weight = model.blocks[0].up.weight
    model.blocks[3].requires_grad_(not frozen)
    model.register_buffer("table", torch.ones(1000))
    return model


def train(model, optimizer, half):
    for index in range(2):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            loss = loss_of(model, batch(dist.get_rank(), index))
        loss.backward()
        optimizer.step()


def allocated_since(before):
    return sum(storage.nbytes() for address, storage in live_storages().items() if address not in before)


@contextlib.contextmanager
def workspace_levels(model):
    """The bytes of gathered units, rounded terms and staging buffers, whenever a workspace gets memory."""
    levels, seen, acquire = [0], {}, Workspace.acquire
    sums = {id(bucket._memory) for bucket in engine_of(model).reducer.buckets}

    def noting(workspace):
        acquire(workspace)
        seen[id(workspace)] = workspace.flat.untyped_storage()
        units = [each.weights for each in engine_of(model).weights.buckets if each.key.unit is not None]
        gathered = sum(weights.nbytes for weights in units if weights is not None)
        scratch = [tensor for transfer in engine_of(model).reducer._in_flight for tensor in transfer.scratch]
        rounded = sum(tensor.nbytes for tensor in scratch if tensor.dtype == torch.bfloat16)
        levels.append(gathered + rounded + sum(storage.nbytes() for key, storage in seen.items() if key not in sums))

    with mock.patch.object(Workspace, "acquire", noting):
        yield levels


def measure(name, dtype, frozen, make_optimizer, moments):
    before, options = live_storages(), {"dtype": dtype, "bucket_size": 12000}
    with torch.device("meta"):
        planned = plan(build(frozen), dist.get_world_size(), moments=moments, persist_below=100, **options)
    model = build(frozen)
    # gloo's thread may hold the copy of the buffers that a step broadcasts for a moment after the step.
    options |= {**SETTINGS[name], "sync_buffers": False}
    optimizer = shard_optimizer(model, make_optimizer(model.parameters()), **options)
    train(model, optimizer, dtype == "bf16")
    with workspace_levels(model) as levels:
        train(model, optimizer, dtype == "bf16")
    engine = engine_of(model)
    kept = allocated_since(before)
    copies = [bucket.weight_shard for bucket in engine.weights.buckets if bucket.weight_shard is not None]
    weights = sum(copy.untyped_storage().nbytes() for copy in copies) + model.table.nbytes
    return planned[name], dtype, kept, weights, max(levels), len(engine.weights.params)


def measure_all():
    cases = [("bf16", False, adamw, 2), ("bf16", True, sgd, 1), ("fp32", True, adamw, 2)]
    return [measure(name, *case) for case in cases for name in SETTINGS]


@pytest.mark.slow
def test_figures_equal_the_bytes_that_a_rank_allocates():
    for planned, dtype, kept, weights, working, tensors in ranks.run(3, measure_all, fresh=True)[0]:
        # The plan leaves out a few scalars for each tensor: its step count and its norms.
        assert 0 <= kept - planned.device_bytes - planned.host_bytes <= 24 * tensors, (planned.name, dtype)
        if planned.offload:
            assert planned.device_bytes == weights, (planned.name, dtype)
        if planned.working_bytes:
            assert planned.working_bytes / 2 < working < 2 * planned.working_bytes, (planned.name, dtype)


def check_ddp_figure():
    before = live_storages()
    model = build(frozen=True)
    optimizer = adamw(model.parameters())
    train(nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True), optimizer, half=True)
    gradients = [param.grad for param in model.parameters() if param.requires_grad]
    assert allocated_since(before) - 4 * len(gradients) == plan(model, 2)["DDP"].device_bytes


def test_the_figure_for_ddp_equals_what_it_allocates():
    ranks.run(2, check_ddp_figure)


@pytest.mark.parametrize("count", [7_000_000_000, "7B", " 7 b", "7e9", 7e9, "7,000,000,000", "7000M", ".007T"])
def test_bytes_a_parameter_follow_the_stages(count):
    result = plan(count, devices=8)
    found = [(option.device_bytes / 7e9, option.host_bytes / 7e9) for option in result.options]
    expected = [(16, 0), (6 + 12 / 8, 0), (2 + 16 / 8, 0), (16 / 8, 0), (2, 16 / 8), (2 / 8, 16 / 8)]
    assert found == [pytest.approx(pair, rel=1e-4) for pair in expected]
    assert (result.parameters, result.recommended) == (7_000_000_000, None)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"memory": "80GB"}, "stage 1"),
        ({"memory": "80GB", "reserve": "40GB"}, "stage 2"),
        ({"memory": "24GiB"}, "stage 3"),
        ({"memory": "18GB", "devices": 2}, "stage 2, offload"),
        ({"memory": "12GB", "devices": 2}, "stage 3, offload"),
        ({"memory": "115GB", "devices": 1, "dtype": "fp16", "reserve": "2GB"}, "DDP"),
    ],
)
def test_the_fastest_setting_that_fits_is_recommended(options, name):
    result = plan("7B", **{"devices": 8, **options})
    assert result.recommended.name == name
    assert f"Trainer({result.recommended.trainer_arguments})" in str(result)
    assert "Activations are not counted" in str(result)


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_recommended_strategies_exist(dtype):
    from lightning.pytorch.strategies import StrategyRegistry

    from lightning_shard import GroupShardedStrategy

    for option in plan(1000, dtype=dtype).options[1:]:
        chosen = eval(option.strategy, {"GroupShardedStrategy": GroupShardedStrategy})
        chosen = StrategyRegistry.get(chosen) if isinstance(chosen, str) else chosen
        assert (f"stage {chosen.stage}", chosen.settings.offload) == (option.name[:7], option.offload)
        assert (chosen.dtype or "fp32") == dtype


def test_the_advice_keeps_the_options_that_it_rests_on():
    assert 'GroupShardedPrecision(dtype="bf16", master_grad=False)' in str(plan("7B", 8, "80GB", master_grad=False))


def test_a_setting_that_would_fill_the_device_does_not_fit():
    result = plan("70B", 16, "80GB")
    assert result["stage 3"].device_bytes + result["stage 3"].working_bytes < 80e9 and not result["stage 3"].fits


@pytest.mark.parametrize(
    ("host_memory", "on_meta", "sharded"), [("27GB", True, True), ("83GB", False, True), ("85GB", False, False)]
)
def test_what_the_host_cannot_hold_whole_is_built_on_the_meta_device_and_saved_in_shards(host_memory, on_meta, sharded):
    result = plan("7B", 8, "80GB", host_memory=host_memory)  # 28 GB of weights, and 84 GB with the moments
    assert ("meta device" in str(result)) == on_meta
    assert ('checkpoint_format="sharded"' in result.recommended.trainer_arguments) == sharded


def test_an_option_that_the_plan_would_ignore_is_refused():
    with pytest.raises(TypeError, match=r"no reshard_after_forward.*persist_below"):
        plan(1000, reshard_after_forward=False)


def test_an_impossible_request_gets_the_fewest_devices():
    def fitting(devices, offload):
        options = plan("13B", devices, "16GB", host_memory="32GB").options
        return any(option.fits for option in options if option.offload == offload)

    result = plan("13B", 1, "16GB", host_memory="32GB")
    assert result.recommended is None
    assert result.fewest_devices_with_offload == 7  # 208 GB on hosts of 32 GB a rank
    for fewest, offload in ((result.fewest_devices, False), (7, True)):
        assert fitting(fewest, offload) and not fitting(fewest - 1, offload)
    assert f"would do is {result.fewest_devices}." in str(result)


def test_a_device_smaller_than_a_layer_is_never_enough():
    result = plan("7B", 8, "1GB")
    assert (result.fewest_devices, result.fewest_devices_with_offload) == (None, None)
    assert "tensor parallelism" in str(result)


def test_planning_leaves_the_model_alone():
    model = Net()
    before = {name: (param.data_ptr(), param.dtype) for name, param in model.named_parameters()}
    plan(model, 4, "1GB")
    assert before == {name: (param.data_ptr(), param.dtype) for name, param in model.named_parameters()}
    assert not any(vars(param) for param in model.parameters())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(
            ({"model": count}, "not a parameter count")
            for count in (0, -5, 1.5, True, None, "7G", "1,5B", float("nan"))
        ),
        ({"model": nn.ReLU()}, "ReLU has no parameters"),
        ({"devices": 0}, "devices=0"),
        ({"memory": "80"}, "with its unit"),
        ({"memory": -1}, "not a size"),
        ({"memory": "1GB", "reserve": "2GB"}, "leaves no room"),
        ({"reserve": "2GB"}, "needs a device's memory"),
        ({"dtype": "int8"}, "'bf16', 'fp16', 'fp32'"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        plan(**{"model": 1000, **arguments})
