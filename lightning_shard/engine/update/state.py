"""An optimizer's state between its sharded form and the ordinary one, which does not depend on the ranks."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Adagrad

from lightning_shard._compat import torch_private
from lightning_shard.engine.comm.agreement import broadcast_tensors
from lightning_shard.engine.comm.mesh import MeshAxes
from lightning_shard.engine.comm.requests import Request
from lightning_shard.engine.params.bucket import Bucket, ShardedParam
from lightning_shard.engine.params.delivery import Form, deliver, sharded_value, stand_in
from lightning_shard.engine.params.parameter import summoned
from lightning_shard.engine.tensor.sharded_tensor import VALUES
from lightning_shard.engine.update.adam_int8 import pack, unpacked
from lightning_shard.engine.update.kinds import SCALAR_STATE, inner_optimizers, parameters_of
from lightning_shard.engine.update.shard import OptimizerShard
from lightning_shard.engine.update.state_values import StateValues, piece_of
from lightning_shard.values import ShardedValue, StoredValue

Table = dict[Any, Any]  # each parameter's state, by its place in the groups


@torch.no_grad()
def collect(shard: OptimizerShard, form: Form) -> dict[str, Any]:
    """Collective."""
    shard.context.weights.require_intact()
    shard.context.weights.mesh.control.rendezvous(f"the state_dict of {shard.stock.__name__}")
    local = shard.stock_state_dict()
    join = _join_whole_tensors if shard.whole_cut else _join_pieces
    return map_tables(local, lambda table: join(shard, table, form))


def map_tables(state: Any, convert: Callable[[Table], Any]) -> Any:
    """An optimizer that wraps others may have several tables, at any depth."""
    if isinstance(state, list | tuple) and any(isinstance(value, dict) for value in state):
        return type(state)(map_tables(value, convert) for value in state)
    if not isinstance(state, dict):
        return state
    if all(isinstance(key, int | tuple) for key in state):
        return convert(state)
    # torch's own table may also have entries for the whole optimizer, such as a step count.
    own = {"state": convert(state["state"])} if "param_groups" in state and isinstance(state.get("state"), dict) else {}
    kept = {**own, "param_groups": state.get("param_groups")}
    return {key: kept[key] if key in kept else map_tables(value, convert) for key, value in state.items()}


def is_filled(entry: Any) -> bool:
    return entry is not None and not (isinstance(entry, dict) and not entry)


def in_order(table: Table) -> Table:
    return dict(sorted(table.items(), key=lambda item: (type(item[0]).__name__, item[0])))


def own_pieces(shard: OptimizerShard, table: Table) -> tuple[Table, list[tuple[int, str, ShardedParam]]]:
    """A copy of the table with this rank's flat pieces, and where in it those are."""
    params = list(parameters_of(shard.optimizer))
    own = {index: unpacked(state) for index, state in sorted(table.items())}
    places = []
    for index, state in own.items():
        for key, value in state.items():
            sharded = shard.sharded_params.get(params[index])
            if sharded is not None and isinstance(value, Tensor) and key not in SCALAR_STATE:
                state[key] = piece_of(sharded, key, value).to(sharded.bucket.key.master_dtype)
                places.append((index, key, sharded))
            elif isinstance(value, Tensor):
                state[key] = value.to("cpu", copy=True)
    return own, places


def _join_pieces(shard: OptimizerShard, table: Table, form: Form) -> Table:
    joined, places = own_pieces(shard, table)
    spread: dict[tuple[Bucket, str], dict[ShardedParam, dict[str, Any]]] = defaultdict(dict)
    for index, key, sharded in places:
        spread[sharded.bucket, key][sharded] = joined[index]
    for (bucket, key), states in spread.items():
        if form == "sharded":
            values: list[Any] = [sharded_value(sharded, state[key]) for sharded, state in states.items()]
        else:
            pool, dtype = bucket.context.device_pool, next(iter(states.values()))[key].dtype
            own = pool.take(bucket.own.stop - bucket.own.start, dtype)
            for sharded, state in states.items():
                sharded.piece_of(own).copy_(state[key])
            values = deliver(bucket, own, list(states), form, dtype)
        for state, value in zip(states.values(), values, strict=True):
            state[key] = value
    return joined


@dataclass(frozen=True)
class _Outline:
    shape: tuple[int, ...]
    dtype: torch.dtype


def _join_whole_tensors(shard: OptimizerShard, table: Table, form: Form) -> Table:
    """State of any structure: its outline goes to all as an object, and each tensor from the first that has it."""
    control = shard.context.weights.mesh.control
    rank = control.network.rank

    def outline(tensor: Tensor) -> Any:
        return _Outline(tuple(tensor.shape), tensor.dtype) if tensor.ndim else tensor.detach().to("cpu", copy=True)

    def share(outline: _Outline, owner: int, own_tensors: Iterator[Tensor]) -> Tensor:
        own = next(own_tensors).detach() if rank == owner else None
        if form == "sharded":
            return ShardedValue(outline.shape, outline.dtype, [] if own is None else [((0,) * own.ndim, own)])
        if form == "rank 0" and rank not in (0, owner):
            return stand_in(outline.shape, outline.dtype)
        whole = torch.empty(outline.shape, dtype=outline.dtype, device="cpu")
        raw = (whole if own is None else whole.copy_(own)).view(-1).view(torch.uint8)
        if form == "everywhere" and control.network.size > 1:
            control.network.wait([dist.broadcast(raw, owner, control.group, async_op=True)])
        elif owner != 0:
            control.network.wait([dist.isend(raw, 0, control.group) if rank else dist.irecv(raw, owner, control.group)])
        return whole if form == "everywhere" or rank == 0 else stand_in(outline.shape, outline.dtype)

    joined: Table = {}
    for owner, outlines in enumerate(control.all_gather_object(torch_private.tree_map_only(Tensor, outline, table))):
        for index, state in outlines.items():
            if not is_filled(joined.get(index)):
                leaves = torch_private.tree_leaves(table.get(index))
                own = (leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim)
                joined[index] = torch_private.tree_map_only(
                    _Outline, partial(share, owner=owner, own_tensors=own), state
                )
    return in_order(joined)


@torch.no_grad()
def load(shard: OptimizerShard, state_dict: dict[str, Any]) -> None:
    """Reads only this rank's part. It is local, unless the state belongs to parameters that are frozen here."""
    shard.context.weights.channel.try_request(Request.EDIT, 0, "optimizer.load_state_dict")  # reads come first
    optimizer, params = shard.optimizer, list(parameters_of(shard.optimizer))
    saved_indices = [index for group in state_dict.get("param_groups", ()) for index in group["params"]]
    if len(saved_indices) == len(params) and "state" in state_dict:  # or the stock method will say what is wrong
        sharded_params = {
            index: shard.sharded_params.get(param) for index, param in zip(saved_indices, params, strict=True)
        }
        if shard.index is not None:
            stateful = [
                sharded
                for index, state in state_dict["state"].items()
                if (sharded := sharded_params.get(index)) and state
            ]
            shard.context.replan(also_trainable=set(stateful))
        for index, state in state_dict["state"].items():
            _require_shapes(shard, sharded_params.get(index), state)
        own = {
            index: _own_part(shard, sharded_params.get(index), state) for index, state in state_dict["state"].items()
        }
        state_dict = {**state_dict, "state": {index: state for index, state in own.items() if state is not None}}
    state_dict = torch_private.tree_map_only(StoredValue, StoredValue.whole, state_dict)
    shard.updater = None
    # The stock method gives state the dtype and device of its parameter, which must be those of the master.
    with (_as_masters if shard.whole_cut else _with_stand_ins)(shard), shard.in_own_method():
        shard.stock.load_state_dict(optimizer, state_dict)
    if shard.whole_cut:
        for inner in inner_optimizers(optimizer):
            for param in [param for param in inner.state if param in shard.sharded_params]:
                if not shard.sharded_params[param].piece:
                    del inner.state[param]
    _show_whole(shard)
    shard.state_changes += 1


def _show_whole(shard: OptimizerShard, device: torch.device | None = None) -> None:
    """Puts sharded tensors in place of the pieces. With a `device`, all of the state moves there."""
    for sharded in () if shard.whole_cut else dict.fromkeys(shard.listed()):
        state = shard.optimizer.state.get(sharded.param, {})
        for key, value in state.items():
            if isinstance(value, Tensor) and key not in SCALAR_STATE:
                piece = piece_of(sharded, key, value)
                state[key] = shard.context.state.tensor(sharded, key, piece.to(device or piece.device))


def move_to_host(shard: OptimizerShard) -> None:
    """Each rank's own pieces. `tensor.cpu()` would gather each tensor. Call it on all ranks."""
    _show_whole(shard, torch.device("cpu"))


def _require_shapes(shard: OptimizerShard, sharded: ShardedParam | None, state: Any) -> None:
    if sharded is None or shard.whole_cut:
        return
    for key, value in state.items():
        if isinstance(value, Tensor) and key not in SCALAR_STATE and tuple(value.shape) != sharded.global_shape:
            raise ValueError(
                f"The optimizer's {key} for {sharded.name} has the shape {tuple(value.shape)}, but the parameter "
                f"has {sharded.global_shape}. The state is of another model, or of other parameter groups."
            )


def _own_part(shard: OptimizerShard, sharded: ShardedParam | None, state: Any) -> Any:
    """None if the state is another rank's."""
    if sharded is None:
        return state
    if shard.whole_cut:
        return torch_private.tree_map_only(Tensor, Tensor.clone, state) if sharded.piece else None
    own = {}
    for key, value in state.items():
        if key == "master":  # an unsharded LAMB keeps one for half parameters
            continue
        if isinstance(value, Tensor) and key not in SCALAR_STATE:
            piece = _like_master(sharded, len(sharded.piece))
            held = getattr(shard.optimizer.state.get(sharded.param, {}).get(key), VALUES, None)
            # Going back to a checkpoint must not need the state twice.
            if isinstance(held, StateValues) and isinstance(value, StoredValue) and held.piece.device == piece.device:
                piece = held.piece
            if isinstance(value, DTensor) or hasattr(value, VALUES):
                own[key] = piece.copy_(piece_of(sharded, key, value))
            else:
                own[key] = sharded.read_piece(value, piece)
        else:
            own[key] = value.clone() if isinstance(value, Tensor) else value
    if shard.int8_state and own:
        pack(sharded, own)
    return own


def _like_master(sharded: ShardedParam, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=sharded.bucket.key.master_dtype, device=sharded.bucket.state_pool.device)


@contextlib.contextmanager
def _as_masters(shard: OptimizerShard) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for param in parameters_of(shard.optimizer):
            if (sharded := shard.sharded_params.get(param)) is not None:
                stack.enter_context(summoned(sharded, _like_master(sharded).expand(sharded.shape)))
        yield


@contextlib.contextmanager
def _with_stand_ins(shard: OptimizerShard) -> Iterator[None]:
    optimizer = shard.optimizer
    lists = [group["params"] for group in optimizer.param_groups]
    stand_ins = {p: _like_master(m, 0) if (m := shard.sharded_params.get(p)) else p for p in parameters_of(optimizer)}
    real = {stand_in: param for param, stand_in in stand_ins.items()}
    for group in optimizer.param_groups:
        group["params"] = [stand_ins[param] for param in group["params"]]
    try:
        yield
    finally:
        for group, params in zip(optimizer.param_groups, lists, strict=True):
            group["params"] = params
        optimizer.state = defaultdict(dict, {real.get(key, key): state for key, state in optimizer.state.items()})


@torch.no_grad()
def shard_initial_state(shard: OptimizerShard) -> None:
    """Some optimizers, Adagrad among them, make their state when they are built. Collective."""
    mesh = shard.context.weights.mesh
    for optimizer in inner_optimizers(shard.optimizer):
        for param, state in list(optimizer.state.items()):
            if (sharded := shard.sharded_params.get(param)) is None:
                continue
            if isinstance(optimizer, Adagrad) and state["sum"].is_meta:
                state["sum"] = torch.tensor(float(optimizer.defaults["initial_accumulator_value"])).expand(param.shape)
                state["step"] = torch.zeros((), device="cpu")
            tensors = [leaf for leaf in torch_private.tree_leaves(state) if isinstance(leaf, Tensor)]
            if any(tensor.is_meta for tensor in tensors):
                raise ValueError(
                    f"{shard.stock.__name__} made its state for {sharded.name} on the meta device, where it has no "
                    "values. Let it make state at its first step, or build the model on the CPU."
                )
            broadcast_tensors(mesh, tensors, MeshAxes.ALL)  # they may be copies of weights that differ by rank
            own = _own_part(shard, sharded, state)
            if own is None:
                del optimizer.state[param]
            else:
                optimizer.state[param] = torch_private.tree_map_only(Tensor, partial(_beside_master, sharded), own)
    _show_whole(shard)


def _beside_master(sharded: ShardedParam, tensor: Tensor) -> Tensor:
    if not tensor.ndim or not tensor.is_floating_point():
        return tensor
    return tensor.to(sharded.bucket.state_pool.device, sharded.bucket.key.master_dtype)
