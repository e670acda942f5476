"""Builds the parts of a sharded model, wires them together, and takes them down again. No step passes through here."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_shard import kernels
from lightning_shard._compat import require_private_names, torch_private
from lightning_shard.engine.comm.agreement import BufferSync, broadcast_tensors, require_same, shared_buffers
from lightning_shard.engine.comm.control import Channel
from lightning_shard.engine.comm.mesh import Mesh, MeshAxes
from lightning_shard.engine.comm.pool import Pool
from lightning_shard.engine.grads.attribute import offer_main_grad
from lightning_shard.engine.grads.backward import Backward
from lightning_shard.engine.grads.loss_scale import LossScale
from lightning_shard.engine.grads.reducer import Reducer
from lightning_shard.engine.grads.release import GradRelease
from lightning_shard.engine.grads.slots import GradSlots
from lightning_shard.engine.hooks import context_parallel
from lightning_shard.engine.hooks.install import hook_into_modules
from lightning_shard.engine.hooks.wrappers import refuse_ddp_wrappers
from lightning_shard.engine.hooks.zero_grad import release_in_zero_grad
from lightning_shard.engine.params.bucket import BucketContext, sharded_param_of
from lightning_shard.engine.params.early_views import EarlyViews
from lightning_shard.engine.params.given_values import GivenValues
from lightning_shard.engine.params.quantised import QuantisedWeights, finish_quantising, with_carriers
from lightning_shard.engine.params.transient import Transient
from lightning_shard.engine.params.weights import Weights
from lightning_shard.engine.plan.experts import require_expert_parallelism
from lightning_shard.engine.plan.inspection import Role, inspect_model, spec_of
from lightning_shard.engine.plan.param_info import ParamInfo
from lightning_shard.engine.plan.selection import select_modules
from lightning_shard.engine.plan.settings import Settings
from lightning_shard.engine.update import lone_state
from lightning_shard.engine.update.kinds import require_step_on_host_possible
from lightning_shard.engine.update.local_clip import require_local_clips_possible
from lightning_shard.engine.update.optimizer import install
from lightning_shard.engine.update.replan import Replanner, roles_of
from lightning_shard.engine.update.shard import OptimizerShard, StepContext, StepStats, optimizer_shard_of
from lightning_shard.engine.update.state_values import StateTable
from lightning_shard.kernels.host import is_accelerator
from lightning_shard.meta_init.materializer import Materializer

_MARK = "_lightning_shard_engine"


def engine_of(model: nn.Module) -> Engine | None:
    return next((vars(param)[_MARK] for param in with_carriers(model) if sharded_param_of(param) is not None), None)


class Engine(Transient):
    """One model, sharded. All of its methods are collective, unless they say otherwise."""

    def __init__(
        self,
        root: nn.Module,
        optimizers: Sequence[Optimizer],
        settings: Settings,
        mesh: Mesh,
        loss_scale: LossScale,
        sync_buffers_after_steps: bool = False,
    ) -> None:
        """With no optimizer, the model is laid out for evaluation, until a backward pass shows otherwise."""
        self.root = root
        self.settings = settings
        self.mesh = mesh
        self.loss_scale = loss_scale

        # Everything that can refuse comes before anything that changes the model.
        require_private_names()
        mesh.control.rendezvous("the set-up of sharding")
        settings.check_together()
        finish_quantising(root, mesh.device)
        if settings.expert_parallel_size > 1:
            if mesh.tensor_parallel_size > 1:
                raise ValueError("expert_parallel_size cannot be combined with tensor parallelism. Use one of them.")
            require_expert_parallelism(root, settings, mesh.shards)
        found = inspect_model(root, settings)
        shards = [self._shard_for(optimizer) for optimizer in optimizers]
        roles = roles_of(found.params, shards, training=bool(optimizers))
        require_same(mesh.control, _facts(root, settings, shards, found.params, roles))
        specs = [spec_of(info, role, settings) for info, role in zip(found.params, roles, strict=True)]
        _require_matching_mesh(found.params, mesh)
        recomputed = select_modules("activation_checkpointing", root, settings.activation_checkpointing)
        if settings.context_parallel_size > 1:
            context_parallel.require_possible(root, settings.context_parallel_size, mesh)
        materializer = Materializer(root)
        materializer.check()
        require_local_clips_possible(shards, settings, mesh)

        self.parameter_ids = {id(param) for param in root.parameters()}
        self.unit_plan = found.units
        self.built_on_meta = any(info.param.is_meta for info in found.params)
        host_pool = Pool(torch.device("cpu"), pinned=settings.offload and is_accelerator(mesh.device))
        self.context = BucketContext(settings, mesh, Pool(mesh.device), host_pool)
        channel = Channel(mesh.control, mesh.streams, settings.replay)
        self.weights = Weights(found, self.context, channel)
        self.reducer = Reducer(self.context, loss_scale, channel)
        slots = GradSlots(self.reducer, channel, self.weights.reader)
        self._replanner = Replanner(self.weights, self.reducer, slots)
        self.backward = Backward(self.weights, self.reducer, slots, self._replanner)
        self.sync_buffers = BufferSync(root, mesh, settings.sync_buffers)
        self.stats = StepStats()
        after_step = self.sync_buffers if sync_buffers_after_steps else None
        release = GradRelease(self.weights, self.reducer, slots, channel)
        state = StateTable(self.weights)
        channel.offers[lone_state.OFFERED_AS] = lambda index: lone_state.offer(self._replanner.shards[index])
        self._step_context = StepContext(
            self.weights, self.reducer, self.backward, self._replanner, self.stats, after_step, release, state
        )

        kernels.warm_up(mesh.device, settings.precision.half or torch.float32, settings.state_dtype == "int8")
        materializer.materialize_buffers()
        self.quantised = QuantisedWeights(root, found, self.weights.sharded_params, mesh)
        self.move_the_rest()
        broadcast_tensors(mesh, shared_buffers(root).values(), MeshAxes.ALL)
        self.quantised.start_from_rank_zero(mesh)

        for param in self.weights.params:
            param.grad = None
        early_views = EarlyViews(self.weights.sharded_params, mesh.device)
        given = GivenValues(self.weights.sharded_params, materializer, mesh)
        with given.announced(specs, settings):
            self.weights.lay_out(self.weights.sharded_params, specs, given)
        self.reducer.track(self.weights.buckets, self.weights.sharded_params)
        materializer.close()
        self.weights.local_writes.exports = early_views.redirect()
        self.weights.local_writes.renew_exports()

        self._undo = contextlib.ExitStack()
        for param in self.weights.params:
            vars(param)[_MARK] = self  # only `engine_of` reads it
            self._undo.callback(vars(param).pop, _MARK)
        self._undo.callback(offer_main_grad(self))
        self._undo.callback(release_in_zero_grad(self.weights, release))
        self._undo.callback(refuse_ddp_wrappers(self))
        self.backward.watch_parameters()
        self._undo.callback(self.backward.unwatch_parameters)
        self._scopes = hook_into_modules(
            root, self.weights, self.backward, found.units, recomputed, self.quantised.sharded.values(), self._undo
        )
        gathers_run_on = settings.overlap and mesh.shards > 1 and not settings.shards_parameters
        if gathers_run_on and settings.sync_buffers and shared_buffers(root):
            mesh.add_buffer_group()
        self._set_optimizers(shards)
        if settings.context_parallel_size > 1:
            context_parallel.run_trials(root, mesh.device, settings.precision.half)

    @property
    def optimizers(self) -> list[Optimizer]:
        return [shard.optimizer for shard in self._replanner.shards]

    def adopt(self, optimizers: Sequence[Optimizer]) -> None:
        """Makes these the model's optimizers, in place of those that it had."""
        known = [optimizer_shard_of(optimizer) for optimizer in optimizers]
        if known == self._replanner.shards:
            return
        if any(shard is not None and shard.context is not self._step_context for shard in known):
            raise ValueError("An optimizer holds the sharded state of an earlier run. Make a new one for each run.")
        shards = [old or self._shard_for(new) for old, new in zip(known, optimizers, strict=True)]
        require_local_clips_possible(shards, self.settings, self.mesh)
        self._set_optimizers(shards, replan=True)

    def move_the_rest(self) -> None:
        """Brings all that is not sharded to the device: buffers, and the states of metrics. Local."""
        torch_private.move_all_but(self.root, {*self.weights.params, *self.quantised.placed}, self.mesh.device)

    def free_workspace(self) -> None:
        """Between runs: gives back the memory that only training needs. Local."""
        self.weights.end_pass()
        self.backward.abandon()

    def abandon(self) -> None:
        """After an exception: drops what was under way. Local, and it waits for nothing."""
        for scope in reversed(self._scopes):
            scope.unwind()
        self.backward.abandon()
        self.weights.drop_units()
        self.weights.pending.salvage()

    @torch.no_grad()
    def unwrap(self, device: torch.device) -> None:
        """Makes the model an ordinary one again, in the dtypes that it came in, with the master values."""
        self.weights.synchronize("the end of the run")
        self.backward.abandon()
        self.reducer.track([], [])
        self._set_optimizers([])
        self.weights.unwrap(device)
        self.quantised.unwrap(device)
        self._undo.close()
        self._scopes = []
        self.free_workspace()

    def _shard_for(self, optimizer: Optimizer) -> OptimizerShard:
        if self.settings.offload and isinstance(optimizer, Optimizer):
            require_step_on_host_possible(optimizer)
        device = torch.device("cpu") if self.settings.offload else self.mesh.device
        return OptimizerShard(optimizer, device, self.settings.state_dtype)

    def _set_optimizers(self, shards: list[OptimizerShard], replan: bool = False) -> None:
        for shard in self._replanner.shards:
            if shard not in shards:
                shard.retire()
        self._replanner.shards = shards
        for index, shard in enumerate(shards):
            shard.index = index
            shard.context = self._step_context
            shard.sharded_params = {sharded.param: sharded for sharded in self.weights.sharded_params}
        if replan:
            self._replanner(regroup=True)
        for shard in shards:
            if optimizer_shard_of(shard.optimizer) is None:
                install(shard)


def _facts(
    root: nn.Module, settings: Settings, shards: list[OptimizerShard], infos: list[ParamInfo], roles: list[Role]
) -> dict[str, str]:
    """What must be the same on all ranks."""
    facts = {name: repr(value) for name, value in vars(settings).items()}
    facts["the optimizer"] = " and ".join(shard.stock.__name__ for shard in shards)
    for info, role in zip(infos, roles, strict=True):
        use = "frozen" if not role.trainable else f"of optimizer {role.optimizer}"
        order = sorted(range(len(info.strides)), key=lambda dim: -info.strides[dim])
        placed = getattr(info.param, "placements", "")
        facts[info.name] = f"{info.global_shape}{placed} of {info.given_dtype} in order {order}, {use}"
    facts.update({name: f"{tuple(b.shape)} of {b.dtype}" for name, b in shared_buffers(root).items()})
    return facts


def _require_matching_mesh(infos: list[ParamInfo], mesh: Mesh) -> None:
    ours = mesh.ranks[mesh.replica][mesh.shard]
    for info in infos:
        if isinstance(info.param, DTensor) and (theirs := info.param.device_mesh.mesh.tolist()) != ours:
            raise ValueError(
                f"{info.name} is spread over ranks {theirs}, but the tensor-parallel group here is {ours}. Set "
                "tensor_parallel_size (or pass `mesh`), and parallelize on its 'tensor_parallel' axis."
            )
