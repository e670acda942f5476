"""The sharded average, against one that is kept by hand from the masters."""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import Checkpoint, EMAWeightAveraging, ModelCheckpoint, WeightAveraging
from torch.distributed.device_mesh import init_device_mesh
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

from benchmarks.scale_measure import live_storages
from lightning_shard import RankFailure, ShardedEMA, full_state_dict, gathered, shard_optimizer
from lightning_shard.checkpoint.loading import load_checkpoint
from tests import ranks
from tests.engine.side_by_side import on_ranks
from tests.engine.test_tensor_parallel import build, parallelize
from tests.marks import slow_except
from tests.plugin.habits import EXACT, Whole, against_ddp, fit, on, weights, with_batch_norm
from tests.training import STAGES, Net, batch, loss_of, sgd, small, strategy

TIGHT = {"rtol": 0, "atol": 4e-7}


def step(model, optimizer, index, rank=None):
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_of(model, batch(dist.get_rank() if rank is None else rank, index))
    loss.backward()
    optimizer.step()


def moved(average, masters, decay=0.9):
    return masters if average is None else {key: decay * average[key] + (1 - decay) * masters[key] for key in masters}


def sharded(stage, seed=0):
    model = Net(seed)
    model.stem.requires_grad_(False)
    return model, shard_optimizer(model, sgd(model.parameters()), dtype="bf16", **small(stage))


@pytest.mark.slow
@on_ranks(3)
def test_in_a_plain_loop_it_follows_the_masters_and_swaps_exactly():
    for stage in STAGES:
        (model, optimizer), (undisturbed, its_optimizer) = sharded(stage), sharded(stage)
        ema, expected = ShardedEMA(model, decay=0.9), None
        for index in range(6):
            for each, each_optimizer in ((model, optimizer), (undisturbed, its_optimizer)):
                each.stem.requires_grad_(index >= 3)  # this lays the model out anew
                step(each, each_optimizer, index)
            ema.update()
            expected = moved(expected, full_state_dict(undisturbed))
            with ema.swapped(), torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
                seen, output = full_state_dict(model), model(batch(0, 0)[0])
                (reference := Net()).load_state_dict(seen)
                assert_close(output, reference(batch(0, 0)[0]), **EXACT)
            assert_close(seen, expected, **TIGHT)
            if index < 3:
                assert_close(seen["stem.weight"], Net().stem.weight.detach(), **EXACT)
        assert_close(full_state_dict(model), full_state_dict(undisturbed), **EXACT)
        ema.copy_to_model()
        assert_close(full_state_dict(model), seen, **EXACT)
        with gathered(model), pytest.raises(RuntimeError, match="inside gathered"):
            ema.copy_to_model()


@on_ranks(2)
def test_its_state_is_that_of_an_averaged_model():
    model, optimizer = sharded(3)
    ema = ShardedEMA(model, decay=0.9)
    for index in range(2):
        step(model, optimizer, index)
        ema.update()
    (ordinary := AveragedModel(Net(1))).load_state_dict(state := ema.state_dict())
    other, _ = sharded(1, seed=2)
    before = full_state_dict(other)
    (resumed := ShardedEMA(other, decay=0.9)).load_state_dict(ordinary.state_dict())
    assert_close(resumed.state_dict(), state, **EXACT)
    assert state["n_averaged"] == 2
    assert_close(full_state_dict(other), before, **EXACT)


@on_ranks(2)
def test_it_takes_a_shard_of_memory_and_sends_nothing():
    for stage in STAGES:
        model = Net(width=64)
        optimizer = shard_optimizer(model, sgd(model.parameters()), dtype="bf16", **small(stage))
        step(model, optimizer, 0)
        before, ema = live_storages(), ShardedEMA(model)
        added = sum(storage.nbytes() for address, storage in live_storages().items() if address not in before)
        assert 1.8 < added / sum(param.numel() for param in model.parameters()) < 2.2
        for _ in range(3 * dist.get_rank()):  # a collective would find no partner
            ema.update()
        step(model, optimizer, 1)


class OnMeta(Whole):
    def configure_model(self):
        if not hasattr(self, "built"):
            torch.manual_seed(0)
            with torch.device("meta"):
                self.net, self.built = Net(depth=2), True


def save_and_continue(kind, make):
    masters = []
    record = on(on_train_batch_end=lambda module: masters.append(full_state_dict(module)))
    save = on(on_train_epoch_end=lambda module: module.trainer.save_checkpoint(f"{kind}.ckpt"))
    chosen = strategy(3, dtype="bf16", checkpoint_format=kind)
    runner = fit(chosen, OnMeta(), num_sanity_val_steps=1, callbacks=[make(decay=0.9), record, save])
    expected = None
    for each in masters:
        expected = moved(expected, each)
    assert_close(full_state_dict(runner.lightning_module), expected, **TIGHT)
    return full_state_dict(runner.lightning_module), masters[-1]


def resume(path, make, average, masters):
    steps = []
    hooks = dict.fromkeys(
        ("on_train_start", "on_train_batch_end"), lambda module: steps.append(full_state_dict(module))
    )
    callback = make(decay=0.9)
    runner = fit(strategy(2, dtype="bf16"), OnMeta(), max_epochs=2, ckpt_path=path, callbacks=[callback, on(**hooks)])
    assert_close(steps[0], masters, **EXACT)
    for each in steps[1:]:
        average = moved(average, each)
    assert_close(full_state_dict(runner.lightning_module), average, **TIGHT)
    assert_close(dict(callback._average_model.module.state_dict()), average, **TIGHT)


def in_folder(folder, function, *args):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return function(*args)


@pytest.mark.parametrize(("kind", "make"), [("full", EMAWeightAveraging), ("sharded", ShardedEMA)])
def test_a_meta_model_is_averaged_and_resumed_on_other_ranks(tmp_path, kind, make):
    average, masters = ranks.run(2, in_folder, tmp_path, save_and_continue, kind, make)[0]
    ranks.run(3, resume, tmp_path / f"{kind}.ckpt", make, average, masters)


def fail_in_validation(hook, kind):
    masters = []

    def fail(module):
        if module.global_rank == 1:
            raise MemoryError

    record = on(on_train_batch_end=lambda module: masters.append(full_state_dict(module)))
    keeper = ModelCheckpoint(hook, "saved", save_top_k=0, save_on_exception=True)
    callbacks = [ShardedEMA(decay=0.9), record, on(**{hook: fail}), keeper]
    with pytest.raises((MemoryError, RankFailure)):
        fit(strategy(2, checkpoint_format=kind), callbacks=callbacks, enable_checkpointing=True)
    checkpoint = load_checkpoint(f"{hook}/saved.ckpt")
    average = moved(moved(masters[0], masters[1]), masters[2])
    assert_close({name: value.clone() for name, value in checkpoint["state_dict"].items()}, average, **TIGHT)
    assert_close(
        {name: value.clone() for name, value in checkpoint["current_model_state"].items()}, masters[2], **EXACT
    )


@pytest.mark.parametrize(
    ("hook", "kind"),
    slow_except(
        [("on_validation_batch_end", "full")],
        [
            ("on_validation_start", "full"),  # before the average is swapped in
            ("on_validation_batch_end", "full"),
            ("on_validation_batch_end", "sharded"),
            ("on_validation_end", "full"),  # after it is swapped out
        ],
    ),
)
def test_a_save_on_exception_in_validation_keeps_the_average_and_the_model_apart(hook, kind):
    ranks.run(2, fail_in_validation, hook, kind)


def averaged_late(chosen):
    callback = ShardedEMA(decay=0.8, update_starting_at_step=4, use_buffers=False)
    runner = fit(chosen, Whole(with_batch_norm()), max_epochs=3, callbacks=[callback])
    runner.validate(runner.lightning_module, runner.val_dataloaders, verbose=False)
    return weights(runner), dict(runner.callback_metrics), dict(callback._average_model.module.state_dict())


def test_as_a_callback_it_does_what_lightning_does_under_ddp():
    ranks.run(2, against_ddp, averaged_late)


def by_norm(average, current, count):
    return average + (current - average) / (1 + current.norm())


def averaged_by_norm(chosen):
    return weights(fit(chosen, callbacks=[WeightAveraging(avg_fn=by_norm)]))


@on_ranks(2)
def test_a_function_of_the_users_gets_whole_tensors():
    against_ddp(averaged_by_norm)
    with pytest.raises(ValueError, match=r"meta device\. Use lightning_shard\.ShardedEMA"):
        fit(strategy(2), OnMeta(), callbacks=[WeightAveraging(avg_fn=by_norm)])


def test_misuse_is_named():
    with pytest.raises(TypeError, match="decay="):
        ShardedEMA(0.99)
    with pytest.raises(ValueError, match="for a Trainer"):
        ShardedEMA(Net(), update_every_n_steps=2)
    with pytest.raises(RuntimeError, match=r"ShardedEMA\(model\)"):
        ShardedEMA().update()


def save_while_training(options):
    averages, masters = [], []

    def save(module):
        masters.append(full_state_dict(module))
        averages.append(moved(averages[-1] if averages else None, masters[-1]))
        module.trainer.save_checkpoint(f"{len(masters)}.ckpt")

    class AfterTheAverage(Checkpoint):
        def on_train_batch_end(self, runner, module, *args):
            save(module)

    chosen = strategy(dtype="bf16", checkpoint_format="sharded", save_in_background=True, **options)
    fit(chosen, callbacks=[ShardedEMA(decay=0.9), AfterTheAverage()], enable_checkpointing=True)
    for index, (average, trained) in enumerate(zip(averages, masters, strict=True)):
        checkpoint = load_checkpoint(f"{index + 1}.ckpt")
        found = {
            key: {n: v.clone() for n, v in checkpoint[key].items()} for key in ("state_dict", "current_model_state")
        }
        assert_close(found["state_dict"], average, **TIGHT)
        assert_close(found["current_model_state"], trained, **EXACT)
        assert checkpoint["averaging_state"] == {"n_averaged": index + 1}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"stage": 3, "offload": True}, {"stage": 2, "shard_size": 1}])
def test_a_save_in_the_background_has_the_average_of_its_own_step(options):
    ranks.run(2, save_while_training, options)


@pytest.mark.slow
@on_ranks(4)
def test_with_tensor_parallelism():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("shard", "tensor_parallel"))
    model = parallelize(build(), mesh["tensor_parallel"])
    optimizer = shard_optimizer(model, sgd(model.parameters()), mesh=mesh, dtype="bf16", **small(3))
    ema, expected = ShardedEMA(model, decay=0.9), None
    for index in range(3):
        step(model, optimizer, index, dist.get_rank() // 2)
        ema.update()
        expected = moved(expected, masters := full_state_dict(model))
    ema.load_state_dict(ema.state_dict())
    with ema.swapped():
        assert_close(full_state_dict(model), expected, **TIGHT)
    assert_close(full_state_dict(model), masters, **EXACT)
