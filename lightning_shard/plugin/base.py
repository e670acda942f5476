"""What the strategies for the Trainer and for Fabric share: the arguments, the ranks, and Lightning's collectives.

An option of the engine is declared in `Settings`, with its default and its check. The signature here only lists it,
because LightningCLI and editors read signatures.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import fields, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch
import torch.distributed as dist
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import CheckpointIO, Precision
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from typing_extensions import override

from lightning_shard.engine.comm.control import Control, connect
from lightning_shard.engine.comm.mesh import Mesh, grid_from_sizes
from lightning_shard.engine.comm.store import default_group_under_fresh_prefix
from lightning_shard.engine.plan.selection import Selector
from lightning_shard.engine.plan.settings import (
    DTYPES,
    DtypeName,
    Fusion,
    Settings,
    StateDtype,
    require_choice,
    require_count,
)
from lightning_shard.plugin.ddp_arguments import check_ddp_arguments
from lightning_shard.plugin.precision import PrecisionMixin, translate, with_import_paths

if TYPE_CHECKING:
    _DDPStrategy = DDPStrategy
else:
    _DDPStrategy = object

_LONGEST_TIMEOUT = timedelta(days=10_000)  # gloo counts its deadlines in 64 bits of nanoseconds


class StrategyBase(_DDPStrategy):
    """A mixin for any of Lightning's `DDPStrategy` classes. It knows nothing of the Trainer."""

    precision_class: ClassVar[type[PrecisionMixin]]

    def __init__(
        self,
        stage: int = Settings.stage,
        dtype: DtypeName | None = None,
        reduce_dtype: DtypeName | None = Settings.reduce_dtype,
        bucket_size: int | None = Settings.bucket_size,
        overlap: bool = Settings.overlap,
        fuse_grad_accumulation: Fusion = Settings.fuse_grad_accumulation,
        sync_buffers: bool = Settings.sync_buffers,
        offload: bool = Settings.offload,
        shard_size: int | Literal["node"] | None = None,
        tensor_parallel_size: int = 1,
        unit_classes: Sequence[Selector] | None = Settings.unit_classes,
        replicated_classes: Sequence[Selector] = Settings.replicated_classes,
        persist_below: int = Settings.persist_below,
        reshard_after_forward: bool = Settings.reshard_after_forward,
        activation_checkpointing: Sequence[Selector] = Settings.activation_checkpointing,
        checkpoint_format: Literal["full", "sharded"] = "full",
        save_in_background: bool = False,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
        process_group_backend: str | None = None,
        timeout: timedelta | None = timedelta(minutes=30),
        accelerator: Accelerator | None = None,
        parallel_devices: Sequence[str | torch.device] | None = None,  # YAML can only give names
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        state_dtype: StateDtype = Settings.state_dtype,
        replay: bool = Settings.replay,
        activation_offload: bool = Settings.activation_offload,
        context_parallel_size: int = Settings.context_parallel_size,
        expert_parallel_size: int = Settings.expert_parallel_size,
        **ddp_arguments: object,
    ) -> None:
        """Data-parallel training, as with DDP, in which each rank keeps only a part of the training state.

        Args:
            stage: 1 shards masters and optimizer state, 2 gradients too, and 3 parameters too.
            dtype: "bf16", "fp16" or "fp32". None follows `Trainer(precision=...)`.
            reduce_dtype: The dtype in which all gradients travel. By default each travels in the dtype that its weight
                is computed with. They are summed in fp32 whatever it is.
            bucket_size: Elements per bucket. By default a 16th of the model, from 2 to 34 million, or more beyond
                32 ranks.
            overlap: Let transfers run beside computation.
            fuse_grad_accumulation: Let linear layers and embeddings add their gradients straight into `main_grad`:
                "auto" for those that are large enough to gain by it, True for all, False for none.
            sync_buffers: Give all ranks the first one's buffers before a forward pass, as DDP does.
            offload: At stages 2 and 3, keep masters, gradients and optimizer state in host memory, and update there.
            shard_size: Shard within groups of this many ranks, or within each "node", and average across the groups.
            tensor_parallel_size: The size of `self.device_mesh["tensor_parallel"]`, for use in `configure_model`.
            unit_classes: Stage 3: the modules that are gathered as one. By default, the blocks that repeat.
            replicated_classes: Stage 3: modules whose parameters stay whole.
            persist_below: Stage 3: parameters with fewer elements stay whole.
            reshard_after_forward: Stage 3: let go of a unit between its forward and its backward.
            activation_checkpointing: Modules whose activations are computed again in backward.
            checkpoint_format: "full" for one ordinary file, or "sharded" for a directory that all ranks write.
            save_in_background: Write sharded checkpoints while training goes on.
            start_method: As for `DDPStrategy`.
            process_group_backend: As for `DDPStrategy`.
            timeout: As for `DDPStrategy`.
            state_dtype: "int8" keeps the moments of `torch.optim.Adam` or `AdamW` in 8 bits each.
            replay: Once steps are alike, start transfers in the order of the last ones. Without it the ranks agree on
                each transfer first. The results are the same.
            activation_offload: Keep the inputs of the checkpointed modules in host memory until backward.
            context_parallel_size: So many neighbouring ranks get the same batch, and share out its positions.
            expert_parallel_size: Stage 3: a transformers model's experts are spread over so many ranks, and tokens
                travel to them.
            ddp_arguments: `find_unused_parameters`, `static_graph` and `gradient_as_bucket_view` are accepted, since
                the result is DDP's with either value. DDP's other arguments are refused, with what to pass instead.

        Modules are named by their class, its name or dotted path, or a pattern of names such as "*.layers.*.mlp".
        """
        check_ddp_arguments(type(self).__name__, ddp_arguments)
        require_choice("dtype", dtype, [*DTYPES, None])
        require_count("shard_size", shard_size, 1, ["node", None])
        require_count("tensor_parallel_size", tensor_parallel_size, 1)
        require_choice("checkpoint_format", checkpoint_format, ("full", "sharded"))
        require_choice("save_in_background", save_in_background, (True, False))
        require_choice("start_method", start_method, ("popen", "spawn", "fork", "forkserver"))
        if save_in_background and checkpoint_format != "sharded":
            raise ValueError("save_in_background=True needs checkpoint_format='sharded'.")
        if timeout is not None and not (isinstance(timeout, timedelta) and timedelta(0) < timeout <= _LONGEST_TIMEOUT):
            raise ValueError(
                f"timeout={timeout!r} is not allowed. Pass a positive datetime.timedelta of at most "
                f"{_LONGEST_TIMEOUT.days:,} days, or None."
            )
        given = locals()
        self.settings = Settings(**{field.name: given[field.name] for field in fields(Settings) if field.name in given})
        self.stage, self.dtype = stage, dtype
        self.shard_size, self.tensor_parallel_size = shard_size, tensor_parallel_size
        self.checkpoint_format, self.save_in_background = checkpoint_format, save_in_background
        self.device_mesh: DeviceMesh | None = None
        self.control: Control | None = None
        super().__init__(
            accelerator=accelerator,
            parallel_devices=None if parallel_devices is None else list(map(torch.device, parallel_devices)),
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            process_group_backend=process_group_backend,
            timeout=timeout,
            start_method=start_method,
        )
        self.precision_plugin = precision_plugin

    def __repr__(self) -> str:
        return with_import_paths(self, f"stage {self.stage}")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "control": None, "device_mesh": None}

    @property
    @override
    def precision_plugin(self) -> PrecisionMixin:
        plugin = self._precision_plugin
        return plugin if isinstance(plugin, PrecisionMixin) else self.precision_class(self.dtype or "fp32")

    @precision_plugin.setter
    def precision_plugin(self, plugin: Precision | None) -> None:
        # None must stay None, or Lightning would take it for the user's choice and ignore `precision=`.
        self._precision_plugin = None if plugin is None else translate(plugin, self.dtype, self.precision_class)

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        # The ranks of one such group get the same data.
        size = self.tensor_parallel_size * self.settings.context_parallel_size
        return {"num_replicas": self.world_size // size, "rank": self.global_rank // size}

    @override
    def setup_environment(self) -> None:
        with default_group_under_fresh_prefix():
            super().setup_environment()
        self.control = connect(self._timeout)
        self._ranks = grid_from_sizes(self.world_size, self._resolved_shard_size(), self.tensor_parallel_size)

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        with self._rendezvous("a barrier"):
            super().barrier(*args, **kwargs)

    @override
    def broadcast(self, obj: Any, src: int = 0) -> Any:
        with self._rendezvous("a broadcast"):
            return super().broadcast(obj, src)

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        with self._rendezvous("an all_gather", group):
            return super().all_gather(tensor, group, sync_grads)

    def _settings_and_mesh(self) -> tuple[Settings, Mesh]:
        """What an engine is built from. Collective."""
        assert self.control is not None
        self.precision_plugin = precision = self.precision_plugin  # a default is made anew until it is stored
        precision.tell_how_true_precision_differs()
        return replace(self.settings, precision=precision.settings), Mesh(self.control, self._ranks, self.root_device)

    def _make_device_mesh(self) -> None:
        assert self.control is not None
        self.device_mesh = self.control.network.device_mesh(self.root_device.type, self.tensor_parallel_size)

    def _resolved_shard_size(self) -> int | None:
        if not isinstance(self.shard_size, str):
            return self.shard_size
        if self.num_processes % self.tensor_parallel_size:
            raise ValueError(
                f"shard_size='node' needs tensor_parallel_size={self.tensor_parallel_size} to divide the "
                f"{self.num_processes} ranks of a node."
            )
        return self.num_processes // self.tensor_parallel_size

    @torch.compiler.disable
    def _rendezvous(self, place: str, group: Any = None) -> contextlib.AbstractContextManager[None]:
        """Around a collective of Lightning's, in which this rank could serve no other's request."""
        if self.control is None or not self.control.network.current:
            return contextlib.nullcontext()
        if group in (None, dist.group.WORLD):
            self.control.rendezvous(place)
        return self.control.network.explaining()
