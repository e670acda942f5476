"""Unedited Fabric scripts."""

import copy
import gc
import pickle
import weakref
from itertools import chain
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning import Fabric, Trainer
from lightning.fabric.strategies import STRATEGY_REGISTRY
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.testing import assert_close

import lightning_shard
from lightning_shard import describe
from lightning_shard.fabric import GroupShardedPrecision, GroupShardedStrategy
from lightning_shard.plugin.registry import NAMES
from tests import ranks
from tests.engine.side_by_side import HALF, exactly, on_ranks, small_net
from tests.fabric.scripts import against_ddp, launched, sharded, train, weights
from tests.plugin.habits import AS_DDP, with_batch_norm
from tests.training import (
    STAGES,
    Module,
    Net,
    adamw,
    batch,
    batches,
    loader,
    loss_of,
    master_weight_loop,
    one_process,
    sgd,
)


def test_names_flags_and_classes():
    for name, arguments in NAMES.items():
        assert STRATEGY_REGISTRY[name]["init_params"] == arguments
        fabric = Fabric(accelerator="cpu", devices=2, strategy=name)
        assert type(fabric.strategy) is GroupShardedStrategy
        assert fabric.strategy.precision.settings.dtype == arguments["dtype"]
    fabric = Fabric(accelerator="cpu", strategy="group_sharded_fp16", precision="16-mixed")
    assert fabric.strategy.precision.scaling.enabled
    plugin = GroupShardedPrecision(level="O1")
    for given in (
        {"strategy": GroupShardedStrategy(precision=plugin)},
        {"strategy": GroupShardedStrategy(precision_plugin=plugin)},
        {"strategy": GroupShardedStrategy(), "plugins": plugin},
    ):
        assert Fabric(accelerator="cpu", **given).strategy.precision is plugin
    with pytest.raises(ValueError, match="does not go with"):
        Fabric(accelerator="cpu", strategy="group_sharded_bf16", precision="64-true")
    with pytest.raises(ValueError, match="works only with GroupShardedStrategy"):
        Fabric(accelerator="cpu", plugins=GroupShardedPrecision()).setup(nn.Linear(1, 1))
    with pytest.raises(ValueError, match=r"from lightning_shard\.fabric for Fabric"):
        Fabric(strategy=lightning_shard.GroupShardedStrategy())
    with pytest.raises(ValueError, match=r"from lightning_shard for lightning\.pytorch"):
        Trainer(strategy=GroupShardedStrategy())


@on_ranks(2)
def test_a_usual_script_with_accumulation_clipping_buffers_and_a_scheduler():
    def script(fabric):
        model = with_batch_norm(seed=fabric.global_rank)
        optimizer = sgd(model.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        model, optimizer, scheduler = fabric.setup(model, optimizer, scheduler=scheduler)
        rows = torch.utils.data.TensorDataset(*batch(0, 0, rows=48))
        seen = []
        for index, data in enumerate(fabric.setup_dataloaders(torch.utils.data.DataLoader(rows, batch_size=4))):
            with fabric.no_backward_sync(model, enabled=index % 2 == 0):
                fabric.backward(loss_of(model, data))
            if index == 3:
                fabric.clip_gradients(model, optimizer, clip_val=0.05)
            if index % 2:
                seen.append(fabric.clip_gradients(model, optimizer, max_norm=0.2, norm_type=1 + index // 3))
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
            seen.append(model.module[1].running_mean.clone())
        with torch.no_grad():
            seen.append(fabric.all_gather(loss_of(model.eval(), data)))
        return seen, weights(model), optimizer.state_dict()["state"]

    against_ddp(script)


@on_ranks(2)
def test_the_module_first_then_its_optimizer_and_a_plain_backward():
    def script(fabric):
        model = fabric.setup_module(small_net())
        optimizer = fabric.setup_optimizers(adamw(model.parameters()))
        for data in batches(2):
            loss = loss_of(model, data)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if fabric.is_global_zero:  # at stage 3 the other rank serves this one from its all_reduce
                with torch.no_grad():
                    model(data[0])
            mean = fabric.all_reduce(loss.detach())
        return mean, weights(model)

    against_ddp(script)


def critic():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(3, 9), nn.Tanh(), nn.Linear(9, 3))


@on_ranks(2)
def test_two_models_with_an_optimizer_each():
    def script(fabric):
        first, second = small_net(), critic()
        first, of_first = fabric.setup(first, sgd(first.parameters()))
        second, of_second = fabric.setup(second, sgd(second.parameters()))
        for x, y in batches(2):
            of_second.zero_grad()
            fake = first(x)
            fabric.backward((second(fake.detach()) - second(y)).mean())
            of_second.step()
            of_first.zero_grad()
            fabric.backward(second(fake).square().mean())
            of_first.step()
        return weights(first), weights(second)

    against_ddp(script, activation_checkpointing=["Block"])  # which only the first model has


@on_ranks(2)
def test_an_optimizer_over_two_models_in_any_order_of_set_up():
    for order in ("models first", "optimizer first"):

        def script(fabric, order=order):
            first, second = small_net(), critic()
            own, shared = sgd(first.stem.parameters()), sgd(chain(first.blocks.parameters(), second.parameters()))
            if order == "models first":
                first, own = fabric.setup(first, own)
                train(fabric, first, own, batches(1))  # its momentum must outlive the change
                first.zero_grad()
                second, shared = fabric.setup_module(second), fabric.setup_optimizers(shared)
            else:
                own, shared = fabric.setup_optimizers(own, shared)
                first, second = fabric.setup_module(first), fabric.setup_module(second)
            for data in batches(2):
                fabric.backward(loss_of(lambda x: second(first(x)), data))
                for optimizer in (own, shared):
                    optimizer.step()
                    optimizer.zero_grad()
            return weights(first), weights(second)

        against_ddp(script, stages=(1, 3), activation_checkpointing=["blocks.*"])


@on_ranks(2)
def test_models_that_share_a_parameter_with_offload():
    def script(fabric):
        first, second = small_net(), critic()
        second[2].bias = first.head.bias
        optimizer = sgd(nn.ModuleList([first, second]).parameters())
        first, second = fabric.setup_module(first), fabric.setup_module(second)
        train(fabric, lambda x: second(first(x)), fabric.setup_optimizers(optimizer))
        return weights(first), weights(second)

    against_ddp(script, stages=(2, 3), offload=True)


@on_ranks(2)
def test_tensor_parallel_ranks_get_a_mesh_and_the_same_data():
    fabric, model = launched(sharded(2, tensor_parallel_size=2)), small_net()
    plan = {"blocks.0.up": ColwiseParallel(output_layouts=Replicate())}
    model.blocks[0].up, model.blocks[0].down = nn.Linear(12, 24), nn.Linear(24, 12)
    expected = one_process(copy.deepcopy(model), sgd, 1, 3)
    parallelize_module(model, fabric.strategy.device_mesh["tensor_parallel"], plan)
    model, optimizer = fabric.setup(model, sgd(model.parameters()))
    train(fabric, model, optimizer, fabric.setup_dataloaders(loader(batches(3, rank=0))))
    assert_close(weights(model), expected, **AS_DDP)


@on_ranks(2)
def test_half_dtypes_follow_a_master_weight_loop():
    for dtype, scale in (("bf16", 1.0), ("fp16", 256.0)):
        expected = master_weight_loop(small_net(), sgd, 2, 3, HALF[dtype], scale)
        for stage in STAGES:
            plugin = GroupShardedPrecision(dtype, **({"init_scale": scale} if dtype == "fp16" else {}))
            fabric = launched(sharded(stage), plugins=plugin)
            model = fabric.setup_module(small_net())
            train(fabric, model, fabric.setup_optimizers(sgd(model.parameters())))
            assert_close(weights(model), expected, **AS_DDP)
            with fabric.autocast():
                assert model.stem.weight.dtype == torch.float32
            assert model(batch(0, 0)[0]).dtype == torch.float32
            assert plugin.grad_norm > 0


@on_ranks(2)
def test_two_models_share_the_loss_scale_and_an_overflow_on_one_rank_skips_the_step():
    fabric = launched(sharded(2), plugins=(plugin := GroupShardedPrecision("fp16", init_scale=256.0)))
    first, second = small_net(), critic()
    expected = one_process(copy.deepcopy(nn.Sequential(first, second)), sgd, 2, 1)
    first, of_first = fabric.setup(first, sgd(first.parameters()))
    second, of_second = fabric.setup(second, sgd(second.parameters()))
    both = nn.Sequential(first.module, second.module)
    for factor in (1.0, 1e9 if fabric.global_rank else 1.0):
        fabric.backward(factor * loss_of(lambda x: second(first(x)), batch(fabric.global_rank, 0)))
        for optimizer in (of_first, of_second):
            optimizer.step()
            optimizer.zero_grad()
        assert_close(weights(both), expected, rtol=0, atol=0.05 * 2**-9)  # the rate, times a few fp16 roundings
    assert (plugin.skipped_steps, plugin.loss_scale) == (2, 64.0)
    with pytest.raises(RuntimeError, match=r"fabric\.backward"):
        loss_of(first, batch(0, 0)).backward()


@on_ranks(1)
def test_autocast_covers_steps_and_the_users_own_code():
    fabric = launched("group_sharded_bf16")
    module = Module(small_net())
    module.training_step = lambda: torch.is_autocast_enabled("cpu")
    assert fabric.setup(module).training_step() is True
    with fabric.autocast():
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.bfloat16


@pytest.mark.slow
@on_ranks(2)
def test_a_compiled_model():
    for stage in (2, 3):
        graphs = []
        model = small_net()
        optimizer = sgd(model.parameters())
        backend = lambda graph, inputs, graphs=graphs: graphs.append(graph) or graph  # noqa: E731
        fabric = launched(sharded(stage))
        model, optimizer = fabric.setup(torch.compile(model, backend=backend, fullgraph=stage == 2), optimizer)
        with fabric.no_backward_sync(model):
            train(fabric, model, optimizer)
        assert graphs
        assert_close(weights(model), one_process(small_net(), sgd, 2, 3), **AS_DDP)
        torch.compiler.reset()


@on_ranks(2)
def test_a_model_is_not_moved_whole_by_setup_but_is_by_to_device():
    fabric, model = launched(sharded(3)), small_net()
    with mock.patch.object(Net, "to") as move:
        fabric.setup(model, sgd(model.parameters()))
        assert not move.called
        fabric.to_device(small_net())
        assert move.called


@on_ranks(2)
def test_an_empty_model_takes_its_own_initialisation_a_later_one_or_loaded_weights():
    source = small_net(5).state_dict()
    for stage in (1, 3):
        fabric = launched(sharded(stage))
        with fabric.init_module(empty_init=True):
            model, teacher = small_net(), small_net()
        assert all(param.is_meta for param in model.parameters())
        nn.init.constant_(model.head.bias, 0.25)
        model.blocks.load_state_dict(small_net(5).blocks.state_dict())
        teacher.load_state_dict(source)
        model = fabric.setup_module(model)
        optimizer = fabric.setup_optimizers(sgd(model.parameters()))
        exactly(fabric.to_device(teacher).state_dict(), source)
        start = small_net()
        start.load_state_dict(weights(model))
        assert (start.head.bias == 0.25).all() and 0.1 < start.stem.weight.std() < 7**-0.5
        exactly(start.blocks[0].up.weight, source["blocks.0.up.weight"])
        train(fabric, model, optimizer)
        assert_close(weights(model), one_process(start, sgd, 2, 3), **AS_DDP)
        assert not torch.overrides.has_torch_function((torch.ones(1),))  # the recording has ended


@on_ranks(2)
def test_an_optimizer_that_was_not_set_up_trains_the_exact_weights():
    fabric = launched("group_sharded_bf16")
    model = fabric.setup_module(small_net())
    train(fabric, model, sgd(model.parameters()))
    assert_close(weights(model), master_weight_loop(small_net(), sgd, 2, 3, torch.bfloat16), **AS_DDP)


@on_ranks(1)
def test_what_would_train_wrongly_is_refused():
    fabric = launched("group_sharded_bf16")
    model = fabric.setup_module(small_net())
    outside = nn.Parameter(torch.ones(()))
    with pytest.raises(ValueError, match="belongs to no model"):
        train(fabric, model, fabric.setup_optimizers(sgd([*model.parameters(), outside])))
    alone = fabric.setup_optimizers(torch.optim.SGD([outside], lr=0.5))
    fabric.backward(outside * 1)
    alone.step()
    assert outside == 0.5
    with pytest.raises(ValueError, match="sharded by another Fabric"):
        launched("group_sharded_bf16").setup(model.module)
    fabric, model = launched(sharded(2, activation_checkpointing=["Blok"])), small_net()
    with pytest.raises(ValueError, match="names 'Blok'"):
        train(fabric, *fabric.setup(model, sgd(model.parameters())))


@on_ranks(2)
def test_a_copy_is_ordinary_and_a_deleted_model_is_freed():
    fabric, model = launched(sharded(3, dtype="bf16")), small_net()
    model, optimizer = fabric.setup(model, sgd(model.parameters()))
    train(fabric, model, optimizer)
    assert describe(model).stage == 3
    exactly(copy.deepcopy(model)(batch(0, 0)[0]), model(batch(0, 0)[0]))
    fabric.barrier()
    alive = weakref.ref(model.module)
    del model, optimizer
    gc.collect()
    assert alive() is None


def in_started_rank(fabric):
    model = small_net()
    model, optimizer = fabric.setup(model, sgd(model.parameters()))
    train(fabric, model, optimizer, batches(3, dist.get_rank()))
    return {name: value.tolist() for name, value in weights(model).items()}


def start_ranks():
    ranks.become_a_launcher()
    fabric = Fabric(accelerator="cpu", devices=2, strategy="group_sharded_bf16_notebook")
    fabric = pickle.loads(pickle.dumps(fabric))  # as spawn would, which takes ten seconds longer than fork
    return fabric.launch(in_started_rank)


def test_fabric_starts_the_ranks_by_itself():
    (found,) = ranks.run(1, start_ranks, backend=None)
    expected = master_weight_loop(small_net(), sgd, 2, 3, torch.bfloat16)
    assert_close({name: torch.tensor(value) for name, value in found.items()}, expected, **AS_DDP)
