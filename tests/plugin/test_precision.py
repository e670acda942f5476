"""What each way of asking for a precision means, and what the Trainer reports about skipped steps."""

import itertools
import math
import warnings

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch.plugins.precision import MixedPrecision
from torch import nn
from torch.testing import assert_close

from lightning_shard import GroupShardedPrecision, GroupShardedStrategy, shard_optimizer
from tests.engine.side_by_side import HALF, exactly, on_ranks, small_net
from tests.training import (
    FP32,
    STAGES,
    Module,
    batch,
    batches,
    loader,
    loss_of,
    master_weight_loop,
    sgd,
    strategy,
    trainer,
)

pytestmark = pytest.mark.filterwarnings("ignore")

SUFFIXES = ["", "_stage_1", "_stage_2", "_stage_3", "_stage_2_offload", "_stage_3_offload", "_spawn", "_notebook"]
MEANINGS = {
    **dict.fromkeys([None, 32, "32", "32-true"], "fp32"),
    **dict.fromkeys(["bf16", "bf16-mixed", "bf16-true"], "bf16"),
    **dict.fromkeys([16, "16", "16-mixed", "16-true"], "fp16"),
    **dict.fromkeys([64, "64", "64-true"], "fp64"),
}


def built(strategy, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return pl.Trainer(accelerator="cpu", devices=2, strategy=strategy, enable_model_summary=False, **quiet, **options)


@pytest.mark.parametrize("dtype", HALF)
def test_every_precision_with_every_name(dtype):
    for suffix, (precision, meaning) in itertools.product(SUFFIXES, MEANINGS.items()):
        name = f"group_sharded_{dtype}{suffix}"
        # On the CPU, Lightning hands a strategy bf16-mixed for either mixed precision.
        is_mixed = meaning in HALF and not str(precision).endswith("-true")
        if meaning in ("fp32", dtype) or is_mixed:
            chosen = built(name, precision=precision)
            settings = chosen.precision_plugin.settings
            assert (settings.dtype, settings.level, settings.master_grad) == (dtype, "O2", True)
            assert chosen.precision == {"bf16": "bf16-mixed", "fp16": "16-mixed"}[dtype]
            assert chosen.strategy.stage == (int(suffix[7]) if "stage" in suffix else 2)
            assert chosen.strategy.settings.offload == ("offload" in suffix)
        else:
            with pytest.raises(ValueError, match=rf"precision='\w*{str(precision)[:2]}.*-mixed', .*'32-true'"):
                built(name, precision=precision)


@pytest.mark.parametrize(("dtype", "precision"), [("bf16", "16-mixed"), ("fp16", "bf16-mixed")])
def test_on_a_gpu_the_other_mixed_precision_is_refused(dtype, precision):
    with pytest.raises(ValueError, match=f"precision='{precision}'"):
        GroupShardedStrategy(dtype=dtype, precision_plugin=MixedPrecision(precision, "cuda"))


def test_without_a_dtype_the_strategy_follows_the_trainer():
    for precision, meaning in MEANINGS.items():
        if meaning == "fp64":
            with pytest.raises(ValueError, match=r"'64-true'.*'bf16-mixed'"):
                built(GroupShardedStrategy(), precision=precision)
        else:
            substituted = meaning == "fp16" and precision != "16-true"  # by Lightning, on the CPU
            plugin = built(GroupShardedStrategy(), precision=precision).precision_plugin
            assert plugin.settings.dtype == ("bf16" if substituted else meaning)
    with pytest.raises(ValueError, match="'32-true'"):
        built(GroupShardedStrategy(dtype="fp32"), precision="bf16-mixed")


@pytest.mark.parametrize("precision", ["transformer-engine", "transformer-engine-float16"])
def test_transformer_engine_is_refused(precision):
    # Where the package is missing, Lightning says so first.
    with pytest.raises((ValueError, ModuleNotFoundError), match=r"(?i)transformer.?engine"):
        built("group_sharded_bf16", precision=precision)


def test_plugins():
    plugin = GroupShardedPrecision("fp16", level="O1", init_scale=8.0)
    for chosen in ("group_sharded_fp16", GroupShardedStrategy(), GroupShardedStrategy(dtype="fp16")):
        assert built(chosen, plugins=[plugin]).precision_plugin is plugin
    assert built(GroupShardedStrategy(precision_plugin=plugin)).precision_plugin is plugin
    with pytest.raises(ValueError, match="same dtype"):
        built("group_sharded_bf16", plugins=[plugin])

    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=7)
    translated = built(GroupShardedStrategy(), plugins=[MixedPrecision("16-mixed", "cpu", scaler)]).precision_plugin
    assert (translated.loss_scale, translated.scaling.growth_interval) == (4, 7)

    class Custom(MixedPrecision):
        pass

    with pytest.raises(ValueError, match=r"Custom.*GroupShardedPrecision"):
        built(GroupShardedStrategy(), plugins=[Custom("bf16-mixed", "cpu")])


@on_ranks(2)
def test_the_plugin_is_refused_with_another_strategy():
    with pytest.raises(ValueError, match="only with GroupShardedStrategy"):
        trainer("ddp", plugins=[GroupShardedPrecision()]).fit(Module(), loader(batches(1)))


WRONG_FOR_THE_STRATEGY = [
    ({"stage": 0}, "1, 2, 3"),
    ({"stage": "2"}, "1, 2, 3"),
    ({"stage": True}, "1, 2, 3"),
    ({"dtype": torch.bfloat16}, "'bf16', 'fp16', 'fp32'"),
    ({"reduce_dtype": "int8"}, "'bf16', 'fp16', 'fp32'"),
    ({"bucket_size": 0}, "at least 1"),
    ({"bucket_size": 5e8}, "integer"),
    ({"overlap": "no"}, "True, False"),
    ({"fuse_grad_accumulation": None}, "True, False"),
    ({"offload": True, "stage": 1}, "stage=2 or stage=3"),
    ({"shard_size": 0}, "at least 1"),
    ({"unit_classes": [3]}, "module classes"),
]
WRONG_FOR_THE_PLUGIN = [
    ({"dtype": "16-mixed"}, "'bf16', 'fp16', 'fp32'"),
    ({"level": "O3"}, "'O1', 'O2'"),
    ({"master_grad": 1}, "True, False"),
    ({"promote": False, "dtype": "fp32"}, "half dtype"),
    ({"keep_fp32": nn.Tanh()}, "module classes"),
    ({"init_scale": 8.0, "dtype": "bf16"}, "Only fp16"),
    *(({"init_scale": value, "dtype": "fp16"}, "above 1e-30") for value in (0, math.inf, math.nan, "1")),
    ({"growth_factor": 1.0, "dtype": "fp16"}, "above 1"),
    ({"backoff_factor": 2.0, "dtype": "fp16"}, "below 1"),
    ({"growth_interval": 0, "dtype": "fp16"}, "at least 1"),
    ({"backoff_after": 1.5, "dtype": "fp16"}, "integer"),
    ({"dynamic_scale": "yes", "dtype": "fp16"}, "True, False"),
]


@pytest.mark.parametrize(
    ("cls", "cases"), [(GroupShardedStrategy, WRONG_FOR_THE_STRATEGY), (GroupShardedPrecision, WRONG_FOR_THE_PLUGIN)]
)
def test_a_wrong_argument_is_named_with_the_values_allowed(cls, cases):
    def plain(**arguments):
        model = nn.Linear(1, 1)
        return shard_optimizer(model, sgd(model.parameters()), **arguments)

    for build in (cls, plain):
        for arguments, allowed in cases:
            with pytest.raises(ValueError, match=allowed) as raised:
                build(**arguments)
            assert next(iter(arguments)) in str(raised.value)
        with pytest.raises(TypeError, match="stagee"):
            build(stagee=2)


@on_ranks(2)
def test_fp16_on_the_wire_needs_a_loss_scale():
    with pytest.raises(ValueError, match="reduce_dtype='fp16' needs dtype='fp16'"):
        trainer(strategy(2, dtype="bf16", reduce_dtype="fp16")).fit(Module(), loader(batches(1)))


@pytest.mark.parametrize("dtype", HALF)
@on_ranks(2)
def test_fit_follows_a_master_weight_loop(dtype):
    scaling = {"init_scale": 256.0} if dtype == "fp16" else {}
    expected = master_weight_loop(small_net(), sgd, 2, 3, HALF[dtype], scale=scaling.get("init_scale", 1.0))
    for stage in STAGES:
        module, plugin = Module(small_net()), GroupShardedPrecision(dtype, **scaling)
        trainer(strategy(stage, fuse_grad_accumulation=False), plugins=[plugin]).fit(module, loader(batches(3)))
        assert_close(module.net.state_dict(), expected, **FP32)


class Spoilt(Module):
    """The last rank's loss is infinite in the given batches."""

    def __init__(self, bad):
        super().__init__(small_net())
        self.bad, self.history = bad, []

    def training_step(self, data, index):
        return loss_of(self, data) * (math.inf if index in self.bad and self.global_rank == 1 else 1)

    def on_train_batch_end(self, *_):
        plugin = self.trainer.precision_plugin
        self.log_dict({"scale": plugin.loss_scale, "skipped": plugin.skipped_steps, "norm": plugin.grad_norm})
        self.history.append({name: value.item() for name, value in self.trainer.callback_metrics.items()})


def warnings_of_fit(module, stage, plugin, **options):
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        trainer(strategy(stage), plugins=[plugin], **options).fit(module, loader(batches(3)))
    return " ".join(str(each.message) for each in told if each.category is RuntimeWarning)


@on_ranks(2)
def test_skipped_steps_the_scale_and_the_norm_can_be_logged():
    model = small_net()
    sum(loss_of(model, batch(rank, 0)) / 2 for rank in range(2)).backward()
    norm = nn.utils.get_total_norm([param.grad for param in model.parameters()]).item()
    for stage in STAGES:
        module = Spoilt(bad=[1])
        told = warnings_of_fit(module, stage, GroupShardedPrecision("fp16", init_scale=256.0), gradient_clip_val=0.1)
        assert [(each["scale"], each["skipped"]) for each in module.history] == [(256, 0), (128, 1), (128, 1)]
        assert module.history[0]["norm"] == pytest.approx(norm, rel=4 * torch.finfo(torch.float16).eps)
        assert [math.isfinite(each["norm"]) for each in module.history] == [True, False, True]
        assert ("The loss scale is now 128" in told) == (dist.get_rank() == 0) and "NOT LEARNING" not in told


@pytest.mark.parametrize("dtype", HALF)
@on_ranks(2)
def test_a_run_in_which_every_step_is_skipped_says_so(dtype):
    for stage in STAGES:
        module = Spoilt(bad=range(3))
        told = warnings_of_fit(module, stage, GroupShardedPrecision(dtype))
        assert ("THE MODEL IS NOT LEARNING" in told) == (dist.get_rank() == 0)
        exactly(module.net.state_dict(), small_net().state_dict())


class Exact(Module):
    def __init__(self):
        super().__init__(small_net())
        self.register_buffer("inv_freq", 1 / 10000 ** (torch.arange(0, 8, 2) / 8), persistent=False)
        self.mean, self.seen = torchmetrics.MeanMetric(), []

    def training_step(self, data, index):
        for _ in range(500):
            self.mean.update(1 + 2 * self.global_rank)
        self.seen += [
            self.inv_freq.clone(),
            data[2],
            torch.tensor(257.0),
            self.mean.weight.clone(),
            self.mean.compute(),
        ]
        return loss_of(self, data)


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
@on_ranks(2)
def test_buffers_batches_and_metrics_are_not_cast(precision):
    data = [(*each, torch.tensor(257.0)) for each in batches(2)]
    for stage in STAGES:
        module = Exact()
        trainer(strategy(stage), precision=precision).fit(module, loader(data))
        exactly(module.seen[5:], [Exact().inv_freq, *torch.tensor([257.0, 257.0, 1000.0, 2.0])])


def conv_net():
    torch.manual_seed(dist.get_rank())
    layers = [nn.Unflatten(1, (1, 7, 1)), nn.Conv2d(1, 4, (3, 1)), nn.BatchNorm2d(4), nn.Tanh()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(20, 3))
    model[2].running_mean.normal_()
    return model


@on_ranks(2)
def test_batch_norm_follows_ddp_in_bf16():
    def fit(chosen):
        module = Module(conv_net())
        trainer(chosen, precision="bf16-mixed").fit(module, loader(batches(4)))
        return module.state_dict()

    expected = fit("ddp")
    for stage in STAGES:
        # The same roundings as under DDP, whose running statistics are fp32.
        assert_close(fit(strategy(stage, fuse_grad_accumulation=False)), expected, **FP32)


@on_ranks(2)
def test_a_callback_may_call_the_model_with_fp32_inputs():
    class Calls(pl.Callback):
        def on_train_start(self, trainer, module):
            self.output = module(batch(0, 0)[0]).detach()

    for stage in STAGES:
        module, calls = Module(small_net().bfloat16().float()), Calls()
        trainer(strategy(stage, dtype="bf16"), callbacks=[calls]).fit(module, loader(batches(1)))
        assert_close(calls.output, small_net().bfloat16().float()(batch(0, 0)[0]))


class ReadsAWeightInFp32(Module):
    def training_step(self, data, index):
        with torch.autocast("cpu", enabled=False):
            return (data[0] @ self.net.stem.weight.t()).square().mean()


@on_ranks(2)
def test_an_op_outside_autocast_reads_the_weight_in_fp32():
    for stage in STAGES:
        module = ReadsAWeightInFp32(small_net())
        trainer(strategy(stage, dtype="bf16")).fit(module, loader(batches(1)))
        rounded = module.net.stem.weight.detach()
        module, plugin = ReadsAWeightInFp32(small_net()), GroupShardedPrecision(keep_fp32=["net.stem"])
        trainer(strategy(stage), plugins=[plugin]).fit(module, loader(batches(1)))
        assert not torch.equal(module.net.stem.weight, small_net().stem.weight)
        moved = (module.net.stem.weight - small_net().stem.weight).norm()
        assert (module.net.stem.weight - rounded).norm() < 0.05 * moved
