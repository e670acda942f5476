"""The strategy for Fabric. It turns Fabric's calls into calls of the engine, and holds no arithmetic."""

# The mixins are typed as a strategy of the Trainer's.
# mypy: disable-error-code="misc, override, assignment"
from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from lightning.fabric.accelerators import Accelerator
from lightning.fabric.plugins import Precision
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_shard._compat import torch_private
from lightning_shard.engine.comm.agreement import BufferSync
from lightning_shard.engine.params.bucket import sharded_param_of
from lightning_shard.hub import tensor_parallel
from lightning_shard.meta_init.materializer import Materializer, recording
from lightning_shard.plugin import lightning_private
from lightning_shard.plugin.fabric.checkpointing import FabricCheckpointing
from lightning_shard.plugin.fabric.models import ShardedModels
from lightning_shard.plugin.fabric.precision import GroupShardedPrecision
from lightning_shard.plugin.fabric.wrapper import ShardedModule
from lightning_shard.values import whole


class GroupShardedStrategy(FabricCheckpointing):
    """`lightning_shard.GroupShardedStrategy`, with the same arguments, for Fabric."""

    precision_class = GroupShardedPrecision
    _recording: contextlib.ExitStack | None = None

    def __init__(
        self, *args: Any, accelerator: Accelerator | None = None, precision: Precision | None = None, **kwargs: Any
    ) -> None:
        """`precision` is Fabric's name for `precision_plugin`."""
        if precision is not None and kwargs.get("precision_plugin") is not None:
            raise ValueError("precision and precision_plugin are two names of one argument. Pass only one.")
        super().__init__(*args, accelerator=accelerator, **kwargs)  # type: ignore[arg-type]
        self.precision = self._precision_plugin if precision is None else precision
        self._backward_sync_control = _BackwardSync()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_recording": None}

    @property
    @override
    def precision(self) -> GroupShardedPrecision:
        return self.precision_plugin  # type: ignore[return-value]

    @precision.setter
    def precision(self, plugin: Any) -> None:
        self.precision_plugin = plugin
        self._precision = self._precision_plugin

    @override
    def setup_environment(self) -> None:
        super().setup_environment()
        if self.tensor_parallel_size > 1:
            self._make_device_mesh()
        settings, mesh = self._settings_and_mesh()
        precision = self.precision
        if precision.models is None or precision.models.mesh.control is not mesh.control:  # `launch` may come again
            precision.models = ShardedModels(settings, mesh, precision.scaling)
        precision.device_type = self.root_device.type

    @override
    @contextlib.contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """An empty model is built on the meta device.

        Scripts go on to initialise or load it after this context, so the recording stays open until the next set-up.
        """
        if empty_init and self._recording is None:
            self._recording = contextlib.ExitStack()
            self._recording.enter_context(recording())
        try:
            with torch.device("meta") if empty_init else self.root_device, tensor_parallel.offered(self.device_mesh):
                yield
        except BaseException:
            self._end_recording()
            raise

    @override
    def module_to_device(self, module: nn.Module) -> None:
        """A model that is being set up may not fit on the device, so it gets there bucket by bucket."""
        being_set_up = self.precision.being_set_up
        if being_set_up is not None and being_set_up() is module:
            return
        if any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers())):
            self._end_recording()
            _materialize(module)
        sharded: set[Tensor] = {param for param in module.parameters() if sharded_param_of(param) is not None}
        if sharded:
            torch_private.move_all_but(module, sharded, self.root_device)
        else:
            module.to(self.root_device)

    @override
    def setup_module_and_optimizers(
        self, module: nn.Module, optimizers: list[Optimizer], scheduler: Any = None
    ) -> tuple[nn.Module, list[Optimizer], Any]:
        self.precision.being_set_up = None
        self._end_recording()
        self._models.add(module, optimizers)
        sync_buffers = BufferSync(module, self._models.mesh, self.settings.sync_buffers)
        return ShardedModule(module, sync_buffers), optimizers, scheduler

    @override
    def setup_module(self, module: nn.Module) -> nn.Module:
        return self.setup_module_and_optimizers(module, [])[0]

    @override
    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._models.add(None, [optimizer])
        return optimizer

    @override
    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        with self._rendezvous("an all_reduce", group):
            return super().all_reduce(tensor, group, reduce_op)

    @override
    def teardown(self) -> None:
        self._end_recording()
        self.wait_for_checkpoints()
        super().teardown()

    @property
    def _models(self) -> ShardedModels:
        assert self.precision.models is not None, "Fabric sets nothing up before `launch`."
        return self.precision.models

    def _end_recording(self) -> None:
        opened, self._recording = self._recording, None
        if opened is not None:
            opened.close()


class _BackwardSync(lightning_private.BackwardSyncControl):
    @override
    def no_backward_sync(self, module: nn.Module, enabled: bool) -> contextlib.AbstractContextManager[None]:
        assert isinstance(module, ShardedModule)
        return module.no_sync() if enabled else contextlib.nullcontext()


@torch.no_grad()
def _materialize(module: nn.Module) -> None:
    """Gives a meta model that is not to be sharded, such as a teacher, its whole values on the host."""
    with contextlib.closing(Materializer(module)) as materializer:
        materializer.check()
        materializer.materialize_buffers()
        for param in module.parameters():
            if param.is_meta:
                torch_private.point_at(param, whole(materializer.value(param)).clone())
