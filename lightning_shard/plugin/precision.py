"""The precision plugin: autocast, the loss scale, and the Trainer's hooks around backward and the optimizer step."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import repeat
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Literal

import torch
from lightning.fabric import plugins as fabric
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.plugins.precision import HalfPrecision, MixedPrecision, Precision
from lightning.pytorch.utilities.rank_zero import rank_zero_info
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_shard.engine.engine import Engine
from lightning_shard.engine.grads.loss_scale import LossScale
from lightning_shard.engine.plan.selection import Selector
from lightning_shard.engine.plan.settings import DTYPES, DtypeName, PrecisionSettings
from lightning_shard.engine.update.shard import optimizer_shard_of
from lightning_shard.plugin.namespaces import counterpart, is_a, is_exactly

_NAMES: dict[str, Any] = {"bf16": "bf16-mixed", "fp16": "16-mixed", "fp32": "32-true"}
_ACCEPTED = {
    "bf16": "'bf16-mixed', 'bf16-true' or '32-true'",
    "fp16": "'16-mixed', '16-true' or '32-true'",
    "fp32": "'32-true'",
    None: "'bf16-mixed', 'bf16-true', '16-mixed', '16-true' or '32-true'",
}
_IMPORT_PATHS = (
    "Import the class from lightning_shard for lightning.pytorch, from lightning_shard.pytorch_lightning for "
    "pytorch_lightning, and from lightning_shard.fabric for Fabric"
)

if TYPE_CHECKING:
    _HalfPrecision = HalfPrecision
else:
    _HalfPrecision = object


class PrecisionMixin(_HalfPrecision):
    """What the plugins for the Trainer and for Fabric share."""

    stands_in_for: str | None = None  # the flag "bf16-true" or "16-true", until the user has been told what differs
    _unlike_true_precision: str

    def __init__(
        self,
        dtype: DtypeName = "bf16",
        level: Literal["O1", "O2"] = PrecisionSettings.level,
        master_grad: bool = PrecisionSettings.master_grad,
        promote: bool = PrecisionSettings.promote,
        keep_fp32: Sequence[Selector] = PrecisionSettings.keep_fp32,
        init_scale: float = LossScale.init_scale,
        growth_interval: int = LossScale.growth_interval,
        growth_factor: float = LossScale.growth_factor,
        backoff_factor: float = LossScale.backoff_factor,
        backoff_after: int = LossScale.backoff_after,
        dynamic_scale: bool = LossScale.dynamic_scale,
    ) -> None:
        """Mixed precision with fp32 masters, for `GroupShardedStrategy`. Only parameters are ever cast.

        Args:
            dtype: "bf16", "fp16" or "fp32".
            level: "O2" keeps the model's weights in the half dtype, and "O1" in fp32. Both run steps under autocast.
            master_grad: Sum gradients in fp32. Without it they are summed in the half dtype, in half the memory.
            promote: An op with an fp32 and a half input runs in fp32. Without it, activations return to the half
                dtype at the inputs of modules and after each fp32 layer.
            keep_fp32: Modules whose weights stay fp32, beside normalisation layers: classes, class names, or
                patterns of module names.
            init_scale: The first loss scale. This and the following are for fp16 only.
            growth_interval: The number of good steps in a row after which the scale grows.
            growth_factor: What it then grows by.
            backoff_factor: What it shrinks by.
            backoff_after: The number of skipped steps in a row after which it shrinks.
            dynamic_scale: Whether the scale changes at all.
        """
        self.settings = PrecisionSettings(dtype, level, master_grad, promote, keep_fp32)
        self.scaling = LossScale(
            dtype == "fp16", init_scale, growth_interval, growth_factor, backoff_factor, backoff_after, dynamic_scale
        )
        self.precision = _NAMES[dtype]
        # All that HalfPrecision is inherited for: ThroughputMonitor reads the compute dtype from it.
        self._desired_input_dtype = DTYPES[dtype]
        self.engine: Engine | None = None

    @property
    def loss_scale(self) -> float:
        return self.scaling.scale

    @property
    def skipped_steps(self) -> int:
        """Optimizer steps that were left out for a non-finite gradient."""
        return self.scaling.skipped_steps

    @property
    def grad_norm(self) -> Tensor | None:
        """The latest optimizer step's, unscaled and before clipping. It is the same on all ranks."""
        return None if self.engine is None else self.engine.stats.grad_norm

    @override
    def convert_module(self, module: nn.Module) -> nn.Module:
        return module

    @override
    def tensor_init_context(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    @override
    @contextlib.contextmanager
    def forward_context(self) -> Generator[None, None, None]:
        if self.engine is None or self.settings.half is None:
            yield
            return
        with torch.autocast(self.engine.mesh.device.type, self.settings.half, cache_enabled=False):
            yield

    @override
    def state_dict(self) -> dict[str, Any]:
        return self.scaling.state_dict()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.scaling.load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "engine": None}

    def __repr__(self) -> str:
        return with_import_paths(self, self.settings.dtype)

    def tell_how_true_precision_differs(self) -> None:
        flag, self.stands_in_for = self.stands_in_for, None
        if flag is not None:
            rank_zero_info(
                f"lightning_shard: precision={flag!r} runs as {self.precision!r} with {self.settings.dtype} weights. "
                f"Unlike under DDP, {self._unlike_true_precision}."
            )


class TrainerPrecisionMixin(PrecisionMixin):
    """The Trainer's hooks around backward and the optimizer step, in either namespace."""

    _unlike_true_precision = "batches and buffers are not cast, and checkpoints and the finished module are in fp32"

    @override
    def connect(self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]) -> Any:
        if self.engine is None:
            raise ValueError(
                "GroupShardedPrecision works only with GroupShardedStrategy. Pass strategy=GroupShardedStrategy(), "
                "or use Trainer(precision=...) in its place."
            )
        return model, optimizers, lr_schedulers

    @override
    def convert_input(self, data: Any) -> Any:
        return data

    @override
    def pre_backward(self, tensor: Tensor, module: LightningModule) -> Tensor:  # type: ignore[override]
        return super().pre_backward(self._engine.backward.scale(tensor), module)

    @override
    @torch.compiler.disable
    def backward(self, tensor: Tensor, model: LightningModule, optimizer: Any, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        self._engine.backward.run(partial(model.backward, tensor, *args, **kwargs))

    @override
    @torch.compiler.disable
    def optimizer_step(self, optimizer: Any, model: LightningModule, closure: Callable[[], Any], **kwargs: Any) -> Any:  # type: ignore[override]
        return super().optimizer_step(
            optimizer, model, partial(self._run_and_finish, optimizer, model, closure), **kwargs
        )

    @override
    @torch.compiler.disable
    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: int | float) -> None:
        # Meeting first also lets a rank that reads gradients alone, in a hook, finish before any is changed.
        self._engine.backward.finalize("gradient clipping")
        shard = optimizer_shard_of(optimizer)
        if shard is not None and (work := shard.work()).params:
            self._engine.reducer.clip_by_norm(work.present, clip_val)

    @override
    @torch.compiler.disable
    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: int | float) -> None:
        self._engine.backward.finalize("gradient clipping")
        # The list form takes one pass for each bound.
        nn.utils.clip_grad_value_(self.main_params(optimizer), clip_val, foreach=False)

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.scaling.enabled and type(self).__qualname__ in checkpoint:
            checkpoint[MixedPrecision.__qualname__] = self.state_dict()  # where a run under DDP looks for its scale

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if checkpoint.get(MixedPrecision.__qualname__):
            self.load_state_dict(checkpoint[MixedPrecision.__qualname__])

    @property
    def _engine(self) -> Engine:
        assert self.engine is not None
        return self.engine

    def _run_and_finish(self, optimizer: Any, model: LightningModule, closure: Callable[[], Any]) -> Any:
        """A step may follow backward passes that were all unsynchronised, and its hooks must see whole sums."""
        result = closure()
        shard = optimizer_shard_of(optimizer)
        label = f"a step of optimizer {shard and shard.index}, before its hooks"
        self._engine.backward.finalize(label, last=shard is not None and not _has_hooks_before_step(model))
        return result


class GroupShardedPrecision(TrainerPrecisionMixin, HalfPrecision):
    """Mixed precision with fp32 masters, for `GroupShardedStrategy`. Only parameters are ever cast."""


def _has_hooks_before_step(model: LightningModule) -> bool:
    """Whether any code but Lightning's own runs between a step's closure and its update."""
    hooks = [model.on_before_optimizer_step, model.configure_gradient_clipping, model.clip_gradients]
    hooks += map(attrgetter("on_before_optimizer_step"), model.trainer.callbacks)  # type: ignore[attr-defined]
    functions = set(map(getattr, hooks, repeat("__func__"), repeat(None)))
    return not functions <= _stock_hooks(counterpart(LightningModule, model), counterpart(Callback, model))


@cache
def _stock_hooks(module: type[LightningModule], callback: type[Callback]) -> set[Any]:
    of_module = {module.on_before_optimizer_step, module.configure_gradient_clipping, module.clip_gradients}
    return {*of_module, callback.on_before_optimizer_step}


def with_import_paths(plugin: object, detail: str) -> str:
    """A `repr`. When Lightning is given a class of the wrong namespace, this is all of ours that its error shows."""
    return f"<{type(plugin).__module__}.{type(plugin).__name__}, {detail}. {_IMPORT_PATHS}>"


def translate(plugin: Any, dtype: DtypeName | None, ours: type[PrecisionMixin]) -> PrecisionMixin:
    """A plugin of the class `ours` for the one that Lightning has chosen. `dtype` is the strategy's."""
    if isinstance(plugin, PrecisionMixin):
        if not isinstance(plugin, ours):
            raise ValueError(f"The precision plugin and the strategy are for different Lightning packages: {plugin}.")
        if dtype not in (None, plugin.settings.dtype):
            raise ValueError(
                f"The strategy is for {dtype}, but GroupShardedPrecision has dtype={plugin.settings.dtype!r}. "
                "Give both the same dtype, or use GroupShardedStrategy(), which follows the plugin."
            )
        return plugin
    if is_exactly(plugin, Precision, fabric.Precision):  # no flag looks the same as "32-true"
        return ours(dtype or "fp32")
    if not is_exactly(plugin, MixedPrecision, HalfPrecision, fabric.MixedPrecision, fabric.HalfPrecision):
        raise ValueError(_refusal(plugin, plugin.precision, dtype))
    name: str = plugin.precision
    if dtype == "fp16" and name == "bf16-mixed" and plugin.device == "cpu":
        name = "16-mixed"  # on the CPU Lightning puts bf16 in its place, before a strategy sees the flag
    asked: DtypeName = "bf16" if name.startswith("bf16") else "fp16"
    if dtype not in (None, asked):
        raise ValueError(_refusal(plugin, name, dtype))
    translated = ours(asked)
    translated.stands_in_for = name if name.endswith("-true") else None
    scaler = getattr(plugin, "scaler", None)
    if asked == "fp16" and scaler is not None and (state := scaler.state_dict()):
        carried = {key: state[key] for key in ("growth_interval", "growth_factor", "backoff_factor")}
        translated.scaling = replace(translated.scaling, init_scale=state["scale"], **carried)
    return translated


def _refusal(plugin: Any, name: str, dtype: DtypeName | None) -> str:
    kind, conflict = type(plugin).__name__, f"does not go with GroupShardedStrategy(dtype={dtype!r})"
    if is_a(plugin, fabric.BitsandbytesPrecision):
        return (
            f"{kind} {conflict}, which needs a precision plugin of its own. Leave it out, and build the model with "
            "its quantised layers in place: from_pretrained(..., quantization_config=BitsAndBytesConfig(...)), or "
            "bitsandbytes.nn.Linear4bit. Keep those frozen, and train adapters beside them."
        )
    if repr(name) in _ACCEPTED[dtype]:  # a plugin of the user's, which has inherited the name of a flag that works
        return (
            f"{kind} {conflict}, which needs a precision plugin of its own. Leave it out, or derive it from "
            "GroupShardedPrecision."
        )
    return (
        f"precision={name!r} ({kind}) {conflict}. Leave precision out, or pass {_ACCEPTED[dtype]}, or "
        "plugins=[GroupShardedPrecision(...)]."
    )
