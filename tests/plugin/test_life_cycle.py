"""From one call of the Trainer to the next, and what the module is in between."""

import gc
import os
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.testing import assert_close

from lightning_shard import full_state_dict
from lightning_shard.engine.comm import collectives
from lightning_shard.engine.engine import engine_of
from tests import ranks
from tests.marks import slow_except
from tests.plugin.habits import AS_DDP, EXACT, Whole, against_ddp, assert_ordinary, fit, held_out, on, told, weights
from tests.training import STAGES, Module, Net, batch, batches, loader, master_weight_loop, sgd, strategy, trainer


def no_room(on_rank=1):
    room = 0 if dist.get_rank() == on_rank else 2**40
    return mock.patch("lightning_shard.plugin.report.available_host_bytes", lambda: room)


def all_entry_points(chosen):
    module, best = Whole(), ModelCheckpoint(f"best{getattr(chosen, 'stage', 0)}", monitor="validation", mode="max")
    runner = trainer(chosen, max_epochs=2, callbacks=[best], enable_checkpointing=True, num_sanity_val_steps=1)
    runner.fit_loop.epoch_loop.val_loop.inference_mode = True
    results = [runner.validate(module, held_out(), verbose=False)]
    runner.fit(module, loader(batches(3)), held_out())
    results.append(dict(full_state_dict(module)))
    results.append(runner.test(module, held_out(), ckpt_path="best", verbose=False))
    results.append(runner.predict(module, held_out(1 + dist.get_rank())))
    runner.save_checkpoint("between.ckpt")
    checkpoint = torch.load("between.ckpt")
    results += [dict(checkpoint["state_dict"]), checkpoint["optimizer_states"][0]["state"]]
    runner.fit_loop.max_epochs = 3
    runner.fit(module, loader(batches(3)), held_out())
    return [*results, dict(full_state_dict(module))]


def test_all_entry_points_in_one_process():
    ranks.run(2, against_ddp, all_entry_points)


def check_inference_mode():
    modes = []
    step = Whole.validation_step

    def noting(self, data, index):
        modes.append(torch.is_inference_mode_enabled())
        step(self, data, index)

    for stage in STAGES:
        expected = all_entry_points(strategy(stage, dtype="bf16"))
        # With gloo, Lightning evaluates under no_grad, and with NCCL in inference mode.
        as_with_nccl = mock.patch("lightning.pytorch.loops.utilities._distributed_is_initialized", lambda: False)
        with as_with_nccl, mock.patch.object(Whole, "validation_step", noting):
            assert_close(all_entry_points(strategy(stage, dtype="bf16")), expected, **EXACT)
            with no_room():
                assert_close(all_entry_points(strategy(stage, dtype="bf16")), expected, **EXACT)
    assert modes and all(modes)


@pytest.mark.slow
def test_inference_mode_before_training_also_if_the_module_stays_sharded():
    ranks.run(2, check_inference_mode)


def check_dtypes_come_back():
    for stage in STAGES:
        module, at_end = Whole(), []
        module.net.stem.requires_grad_(False)
        module.net.head.bfloat16()
        before = {name: value.clone() for name, value in module.state_dict().items()}
        trainer(strategy(stage, dtype="bf16")).validate(module, held_out(), verbose=False)
        assert_close(dict(module.state_dict()), before, **EXACT)
        note = on(on_train_end=lambda module, at_end=at_end: at_end.append(full_state_dict(module)))
        after = weights(fit(strategy(stage, dtype="bf16"), module, callbacks=[note]))
        assert_close(after, {name: value.to(before[name].dtype) for name, value in at_end[0].items()}, **EXACT)
        assert torch.equal(after["net.stem.weight"], before["net.stem.weight"])
        assert_ordinary(module.float())


def test_the_module_comes_back_in_its_own_dtypes_with_the_master_values():
    ranks.run(2, check_dtypes_come_back)


def check_no_room():
    for stage in STAGES:
        ordinary = fit(strategy(stage, dtype="bf16")).lightning_module
        with no_room(), told() as lines:
            module = fit(strategy(stage, dtype="bf16")).lightning_module
        assert any("does not fit on the host" in line for line in lines) == (dist.get_rank() == 0)
        assert engine_of(module) is not None
        assert_close(full_state_dict(module), ordinary.state_dict(), **EXACT)
        x = batch(dist.get_rank(), 0)[0]
        assert_close(module(x), ordinary(x), rtol=0, atol=2e-2)  # the weights are rounded to 8 bits
        for each in (module, ordinary):  # at another stage, and with room again
            fit(strategy(stage % 3 + 1, dtype="bf16"), each)
        assert_ordinary(module)
        assert_close(module.state_dict(), ordinary.state_dict(), **EXACT)


@pytest.mark.slow
def test_without_room_on_the_host_the_module_stays_sharded_and_says_so():
    ranks.run(2, check_no_room)


def check_exception(hook):
    def stop(module):
        if module.global_step == 2 and module.global_rank == 1:
            mock.patch.object(collectives, "all_gather", side_effect=AssertionError("a collective")).start()
            raise OSError("no more data")

    for stage in STAGES:
        expected = fit(strategy(stage, dtype="bf16"), max_steps=2).lightning_module
        module = Whole()
        with pytest.raises((OSError, RuntimeError), match="no more data"), told() as lines:
            fit(strategy(stage, dtype="bf16"), module, callbacks=[on(**{hook: stop})])
        mock.patch.stopall()
        assert any("stays sharded" in line for line in lines) == (dist.get_rank() == 0)
        assert_close(full_state_dict(module), expected.state_dict(), **EXACT)
        for each in (module, expected):
            fit(strategy(stage, dtype="bf16"), each)
        assert_ordinary(module)
        assert_close(module.state_dict(), expected.state_dict(), **EXACT)


@pytest.mark.slow
@pytest.mark.parametrize(
    "hook",
    slow_except(["on_before_backward"], ["on_train_batch_end", "on_before_backward", "on_before_optimizer_step"]),
)
def test_after_an_exception_on_one_rank_all_raise_and_can_go_on(hook):
    ranks.run(2, check_exception, hook)


def raise_error(module):
    raise OSError("pruned")


def check_sweep(stage):
    def trial(index):
        runner = trainer(strategy(stage, dtype="bf16"), callbacks=[on(on_after_backward=raise_error)] * (index == 1))
        module, engines = Whole(), []
        runner.callbacks.append(on(on_train_start=lambda module: engines.append(engine_of(module))))
        with no_room(on_rank=1 if index == 2 else -1):
            try:
                runner.fit(module, loader(batches(2)), held_out())
            except (OSError, RuntimeError):
                assert index == 1
        return [weakref.ref(each) for each in (runner, module, *engines, *runner.optimizers, *module.parameters())]

    def census():
        while gc.collect():  # a failed step's graph goes first, and only then what it held
            pass
        tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
        return len(tensors), len(dist.distributed_c10d._world.pg_map), len(os.listdir("/proc/self/fd"))

    references, first = trial(0), census()
    for index in range(1, 5):
        references += trial(index)
    last = census()
    assert not (alive := [type(reference()) for reference in references if reference() is not None]), alive
    assert last == first, (first, last)


@pytest.mark.slow
@pytest.mark.parametrize("stage", STAGES)
def test_nothing_of_a_sweep_stays_alive(stage):
    ranks.run(2, check_sweep, stage, fresh=True)


class WithData(Module):
    def train_dataloader(self):
        return loader(batches(3, self.global_rank))


def check_parent(start_method, stages):
    ranks.become_a_launcher()
    expected = master_weight_loop(Net(), sgd, 2, 3, torch.bfloat16)
    for stage in stages:
        module = WithData()
        with mock.patch.object(dist, "get_world_size", lambda: 2):
            runner = trainer(strategy(stage, dtype="bf16", start_method=start_method, fuse_grad_accumulation=False))
        runner.fit(module)
        assert_ordinary(module)
        assert_close(module.net.state_dict(), expected, **AS_DDP)


@pytest.mark.parametrize(
    ("start_method", "stages"), [("fork", STAGES), pytest.param("spawn", [3], marks=pytest.mark.slow)]
)
def test_the_parent_of_forked_or_spawned_ranks_gets_the_masters(start_method, stages):
    ranks.run(1, check_parent, start_method, stages, backend=None, env={"OMP_NUM_THREADS": "1"}, limit=240)


def run_out_of_memory(*_, **__):
    raise torch.OutOfMemoryError("out of memory")


def check_failed_models_are_freed():
    def stop(module):
        if module.global_rank == 1 and module.global_step == 2:
            run_out_of_memory()

    for stage in (2, 3):
        module = Whole()
        weight = weakref.ref(module.net.head.weight)
        with pytest.raises(RuntimeError, match="out of memory"):
            fit(strategy(stage, dtype="bf16"), module, callbacks=[on(on_train_batch_end=stop)])
        del module
        while gc.collect():
            pass
        assert weight() is None


def test_the_rank_that_only_heard_of_a_failure_frees_its_model_too():
    ranks.run(2, check_failed_models_are_freed, fresh=True)


def check_fit_after_a_failed_update():
    def stop(module):
        if module.global_rank == 0 and module.global_step == 2:
            mock.patch.object(collectives, "all_gather", run_out_of_memory).start()

    expected = weights(fit("ddp"))
    gc.disable()
    with pytest.raises(RuntimeError, match="out of memory"):
        fit(strategy(2), count=4, callbacks=[on(on_after_backward=stop)])
    mock.patch.stopall()
    runner = fit(strategy(2), callbacks=[on(on_train_start=lambda module: gc.collect())])
    assert_close(weights(runner), expected, **AS_DDP)


def test_collecting_a_failed_model_does_not_stop_the_next_fit():
    ranks.run(2, check_fit_after_a_failed_update, fresh=True)
