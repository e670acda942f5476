"""The strategy for the Trainer. It turns its hooks into calls of the engine, and holds no arithmetic."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.strategies import DDPStrategy, Strategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.rank_zero import rank_zero_info, rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_shard._compat import torch_private
from lightning_shard.description import summary
from lightning_shard.engine.comm.mesh import Mesh
from lightning_shard.engine.engine import Engine, engine_of
from lightning_shard.engine.params.bucket import sharded_param_of
from lightning_shard.engine.plan.settings import Settings
from lightning_shard.engine.update.optimizer import unwrap_optimizer
from lightning_shard.engine.update.shard import optimizer_shard_of
from lightning_shard.engine.update.state import move_to_host
from lightning_shard.hub import tensor_parallel
from lightning_shard.meta_init.materializer import recording
from lightning_shard.plugin import lightning_private, report
from lightning_shard.plugin.averaging import shard_averages, start_averages
from lightning_shard.plugin.checkpoint_io import StreamingCheckpointIO
from lightning_shard.plugin.checkpointing import TrainerCheckpointing
from lightning_shard.plugin.kept_masters import KeptMasters, rounded_by_unwrapping
from lightning_shard.plugin.namespaces import counterpart, is_a
from lightning_shard.plugin.precision import GroupShardedPrecision
from lightning_shard.plugin.profiler_rows import add_rows
from lightning_shard.plugin.run_hooks import RunHooks
from lightning_shard.plugin.scvi_tools import refuse_a_name_under_scvi

_STILL_USABLE = (
    "All ranks can still call, save and train it together; lightning_shard.full_state_dict(model) gives its weights."
)


class TrainerStrategyMixin(TrainerCheckpointing):
    """The strategy for the Trainer of either namespace."""

    engine: Engine | None = None
    _hooks: RunHooks | None = None
    _buffers_due = False
    _kept_masters: KeptMasters | None = None

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "engine": None, "_hooks": None, "_undo": contextlib.ExitStack()}
        state["_kept_masters"] = None
        state["_lightning_optimizers"] = []  # as Lightning's own does: `__setstate__` makes them again
        if any(map(optimizer_shard_of, self.optimizers)):  # a data loader's worker may be handed the Trainer
            state.update(_optimizers=[], lr_scheduler_configs=[])
        return state

    @property
    @override
    def optimizers(self) -> list[Optimizer]:
        return self._optimizers

    @optimizers.setter
    def optimizers(self, optimizers: list[Optimizer]) -> None:
        if self.engine is not None and self._hooks is not None:  # they may be replaced in the middle of a fit
            self.engine.adopt(_real(optimizers))
        counterpart(Strategy, self).optimizers.fset(self, optimizers)  # type: ignore[attr-defined]

    @override
    def setup_environment(self) -> None:
        super().setup_environment()
        if (trainer := lightning_private.trainer_of(self.lightning_module)) is not None:
            refuse_a_name_under_scvi(trainer)
            shard_averages(trainer, self._form, self._undo)
        if self.tensor_parallel_size > 1 or counterpart(is_overridden, self)("configure_model", self._module):
            self._make_device_mesh()
            lightning_private.set_device_mesh(self._module, self.device_mesh)

    @override
    @contextlib.contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Generator[None, None, None]:
        # Not on the device, as under DDP: the fp32 model may not fit there.
        device = torch.device("meta") if empty_init else contextlib.nullcontext()
        with recording(), device, tensor_parallel.offered(self.device_mesh):
            yield

    @override
    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        restorer = self._close_restorer()
        settings, mesh = self._settings_and_mesh()
        module, precision = self._module, self.precision_plugin
        fitting = trainer.state.fn == TrainerFn.FITTING
        self.engine = self._engine_to_reuse(settings, mesh, new_layers=fitting and self._has_layers_to_sync())
        lightning_private.set_device(module, self.root_device)
        if fitting:
            if self._layer_sync and self.engine is None:
                self.model = self._layer_sync.apply(module)
            self.setup_optimizers(trainer)
        if self.engine is None:
            optimizers = [unwrap_optimizer(optimizer) for optimizer in _real(self.optimizers)] if fitting else []
            self.engine = Engine(module, optimizers, settings, mesh, precision.scaling)
        else:
            self.engine.move_the_rest()  # Lightning has moved the metrics that it logged to the host
            if fitting:
                self.engine.adopt(_real(self.optimizers))
        precision.engine, precision.scaling = self.engine, self.engine.loss_scale
        # Ranks that share layers, sequences or experts have no whole gradient of their own.
        shared_by = mesh.tensor_parallel_size, settings.context_parallel_size, settings.expert_parallel_size
        self.engine.backward.plain_passes_are_local = max(shared_by) == 1
        self.setup_precision_plugin()
        self._steps_before = (precision.scaling.taken_steps, precision.scaling.skipped_steps)
        self._buffers_due = fitting
        self._hooks = RunHooks(trainer, self.engine, self._undo)
        add_rows(trainer.profiler, self._undo)  # type: ignore[attr-defined]
        start_of_validation = lightning_private.seam(trainer, "start of validation in fit")
        self._undo.enter_context(lightning_private.wrapped(*start_of_validation, self._start_validation))
        rank_zero_info(summary(self.engine))
        self._set_up_checkpointing(trainer, restorer, self._undo)
        start_averages(trainer)

    @override
    def model_to_device(self) -> None:
        if engine_of(self._module) is None:
            super().model_to_device()

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        assert self.engine is not None
        self._sync_buffers_if_due(before_forward=True)
        output = super().training_step(*args, **kwargs)
        # DDP's rule: they are due after each forward pass whose backward it synchronises by itself.
        self._buffers_due = self._module.automatic_optimization and self.engine.backward.synchronise
        return output

    @override
    @contextlib.contextmanager
    def block_backward_sync(self) -> Generator[None, None, None]:
        with contextlib.nullcontext() if self.engine is None else self.engine.backward.no_sync():
            yield

    @override
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        with self._rendezvous("a reduction over the ranks, such as self.log(sync_dist=True)", group):
            return super().reduce(tensor, group, reduce_op)

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        if self._kept_masters is None:
            return super().lightning_module_state_dict()
        return self._state_of_module(self._module, self._kept_masters.replacements(self._module, self.global_rank))

    @override
    def on_exception(self, exception: BaseException) -> None:
        if self._hooks is not None:
            self._hooks.fail(exception)
        elif self.control is not None:
            self.control.network.fail_with(exception)

    @override
    def teardown(self) -> None:
        module, running = self.lightning_module, self._hooks is not None
        self._close_restorer()
        self._undo.close()
        self._hooks = None
        if module is not None and self.tensor_parallel_size == 1:
            lightning_private.set_device_mesh(module, None)
        if running and self.engine is not None and not self._module.trainer.interrupted:
            self._warn_if_nothing_was_learnt()
            self._give_module_back(self.engine)
        elif running:
            rank_zero_info(f"The run has failed, so the model stays sharded. {_STILL_USABLE}")
        for shard in filter(None, map(optimizer_shard_of, _real(self.optimizers))):
            move_to_host(shard)
        if module is None or not any(sharded_param_of(param) or param.is_meta for param in module.parameters()):
            super().teardown()
        else:  # all but the moves to the CPU
            for part in (self.cluster_environment, self.precision_plugin, self.accelerator, self.checkpoint_io):
                if part is not None:
                    part.teardown()

    def _has_layers_to_sync(self) -> bool:
        norms = [module for module in self._module.modules() if isinstance(module, torch_private.BatchNorm)]
        return self._layer_sync is not None and not all(isinstance(norm, nn.SyncBatchNorm) for norm in norms)

    def _engine_to_reuse(self, settings: Settings, mesh: Mesh, new_layers: bool) -> Engine | None:
        """A module may still be sharded from an earlier run. If not in the way that is wanted now, it is made whole."""
        params = {id(param) for param in self._module.parameters()}
        while (engine := engine_of(self._module)) is not None:
            had = (engine.settings, engine.loss_scale, engine.mesh.control, engine.mesh.ranks, engine.mesh.device)
            same = had == (settings, self.precision_plugin.scaling, mesh.control, mesh.ranks, mesh.device)
            if same and not new_layers and engine.root is self._module and engine.parameter_ids == params:
                engine.weights.require_intact()
                return engine
            engine.unwrap(torch.device("cpu"))
        return None

    def _give_module_back(self, engine: Engine) -> None:
        engine.mesh.control.rendezvous("the end of the run")
        copies = self.num_processes * (1 + len(engine.weights.followers))  # an average becomes whole with the model
        needed = copies * sum(sharded.numel * sharded.given_dtype.itemsize for sharded in engine.weights.sharded_params)
        needed += sum(each.numel * each.bucket.key.saved_dtype.itemsize for each in rounded_by_unwrapping(engine))
        no_room = any(engine.mesh.control.all_gather_object(needed > report.available_host_bytes()))
        # A launcher that hands the weights to a parent process needs them whole.
        if self._start_method != "popen" or not (no_room or engine.built_on_meta):
            self._kept_masters = self._kept_masters or KeptMasters()
            self._kept_masters.take_from(engine)
            engine.unwrap(torch.device("cpu"))
            return
        engine.free_workspace()
        why = "was built on the meta device" if engine.built_on_meta else "does not fit on the host once for each rank"
        rank_zero_info(f"The model {why}, so it stays sharded. {_STILL_USABLE}")

    def _warn_if_nothing_was_learnt(self) -> None:
        scaling, (taken, skipped) = self.precision_plugin.scaling, self._steps_before
        if scaling.taken_steps == taken and scaling.skipped_steps > skipped:
            rank_zero_warn(scaling.alarm("Every optimizer step of this run"), category=RuntimeWarning)

    def _start_validation(self, original: Callable[[], None]) -> None:
        """As under DDP, buffers are shared after the hooks, which may swap others in. A rank may have no batch."""
        original()
        self._sync_buffers_if_due()

    def _sync_buffers_if_due(self, before_forward: bool = False) -> None:
        if self._buffers_due and self.engine is not None:
            self.engine.sync_buffers(before_forward)
        self._buffers_due = False


class GroupShardedStrategy(TrainerStrategyMixin, DDPStrategy):
    """Data-parallel training, as with DDP, in which each rank keeps only a part of the training state."""

    precision_class = GroupShardedPrecision
    checkpoint_io_class = StreamingCheckpointIO


def _real(optimizers: Sequence[Any]) -> list[Optimizer]:
    unwrapped = [optimizer.optimizer if is_a(optimizer, LightningOptimizer) else optimizer for optimizer in optimizers]
    return [optimizer for optimizer in unwrapped if not lightning_private.is_placeholder(optimizer)]
