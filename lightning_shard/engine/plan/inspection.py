"""Reads a model, on any device or none, and decides what becomes of each parameter. It changes nothing."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.parameter import is_lazy

from lightning_shard._compat import subclass_private, torch_private
from lightning_shard.engine.plan.components import Component, components_of, layers_of
from lightning_shard.engine.plan.half_copies import choose_copies
from lightning_shard.engine.plan.layout import BucketKey, ParameterSpec
from lightning_shard.engine.plan.param_info import ParamInfo
from lightning_shard.engine.plan.settings import Settings
from lightning_shard.engine.plan.units import UnitPlan, plan_units

_LARGEST_TABLE = 256  # elements. Many quantised weights may share one lookup table, so such components stay whole.


@dataclass(frozen=True)
class Role:
    """What training does with a parameter."""

    trainable: bool
    optimizer: int | None = None
    whole_cut: bool = False


@dataclass(frozen=True)
class Inspection:
    params: list[ParamInfo]
    left_alone: list[nn.Parameter]  # frozen tensor subclasses that stay whole; `held_bytes` gives their size
    ranks_own: list[nn.Parameter]  # frozen, and on DDP's ignore list: they also keep each rank's own values
    units: UnitPlan
    # For each sharded quantised weight, the hidden parameters among `params` that carry its components, by name.
    carriers: dict[Tensor, dict[str, nn.Parameter]] = field(default_factory=dict)


def inspect_model(root: nn.Module, settings: Settings) -> Inspection:
    names: dict[Tensor, str] = {}
    subclasses: dict[nn.Parameter, str] = {}
    own = []
    ignored = torch_private.ddp_ignored_names(root)
    for name, param in root.named_parameters():
        if name in ignored and param.requires_grad:
            raise ValueError(
                f"{name} is marked for DDP to ignore, but a sharded model trains one value on all ranks. Freeze it, or "
                "take it off that list."
            )
        if name in ignored and not param.is_meta:
            own.append(param)
        elif _is_shardable(name, param):
            names[param] = name
        else:
            subclasses[param] = name
    large = _large_components(root, list(subclasses)) if subclasses and settings.shards_parameters else {}
    units = plan_units(root, {*names, *large}, settings) if settings.shards_parameters else UnitPlan({}, {}, {})
    params = [ParamInfo(name, param, units.unit_of.get(param)) for param, name in names.items()]
    gathered = {number for numbers in units.needs.values() for number in numbers}
    for info in params:
        info.is_expert_stack = info.unit is not None and info.unit not in gathered
    choose_copies(root, params, settings)
    _refuse_shared_memory(params)
    carriers: dict[Tensor, dict[str, nn.Parameter]] = {}
    for weight, name in subclasses.items():
        for part in large[weight] if weight in units.unit_of else ():
            with torch.inference_mode(False):
                carrier = nn.Parameter(part.tensor.data, requires_grad=False)
            carriers.setdefault(weight, {})[part.name] = carrier
            params.append(ParamInfo(f"{name}.{part.name}".rstrip("."), carrier, units.unit_of[weight]))
    return Inspection(params, [weight for weight in subclasses if weight not in carriers], own, units, carriers)


def spec_of(info: ParamInfo, role: Role, settings: Settings) -> ParameterSpec:
    precision, grad_dtype = settings.precision, None
    if role.trainable:
        in_half = info.allows_half and not precision.master_grad
        grad_dtype = precision.half if in_half else torch.promote_types(info.copy_dtype, torch.float32)
    if role.whole_cut and (isinstance(info.param, DTensor) or info.is_expert_stack):
        kind = "expert" if info.is_expert_stack else "tensor"
        raise ValueError(
            f"The optimizer of {info.name} needs whole tensors, but {kind} parallelism has split it. For such "
            "parameters use an element-wise optimizer (AdamW, SGD and their like) or DistributedFusedLamb."
        )
    key = BucketKey(
        info.copy_dtype,
        info.given_dtype,
        grad_dtype,
        role.optimizer,
        role.whole_cut,
        info.unit,
        info.tensor_parallel,
        info.is_wrapped,
    )
    return ParameterSpec(info.name, info.slot_size, key)


def _is_shardable(name: str, param: Tensor) -> bool:
    if is_lazy(param):
        raise ValueError(f"{name} is a lazy parameter. Run one batch through the model in `setup`, as DDP needs too.")
    if isinstance(param, DTensor):
        if param.device_mesh.ndim != 1 or type(param.placements[0]) not in (Shard, Replicate):
            raise ValueError(
                f"{name} is placed as {param.placements} on a {param.device_mesh.ndim}-D mesh. Apply "
                "parallelize_module on the 'tensor_parallel' axis alone, and do not call fully_shard."
            )
        return True
    cls = type(param)
    plain = cls is nn.Parameter or (
        issubclass(cls, nn.Parameter) and cls.__torch_dispatch__ is Tensor.__torch_dispatch__ and cls.to is Tensor.to
    )
    plain = plain and param.layout == torch.strided and not param.is_quantized
    if param.requires_grad and not (plain and param.is_floating_point()):
        if cls.__module__.startswith("torchao.float8"):
            raise ValueError(
                f"{name} was prepared for torchao's float8 all-gather, which only FSDP2 carries out. Pass "
                "enable_fsdp_float8_all_gather=False to Float8LinearConfig. The products are still in float8."
            )
        raise ValueError(
            f"{name} is a trainable {cls.__name__} of {param.dtype} and {param.layout}, which cannot be sharded. "
            "Freeze it, or keep it as a dense real nn.Parameter (torch.view_as_real, for complex values)."
        )
    return plain


def _large_components(root: nn.Module, weights: list[nn.Parameter]) -> dict[Tensor, list[Component]]:
    """The components that are worth sharding, of each weight that has any. One that two weights share stays whole."""

    def place(part: Component) -> tuple[int, int]:
        return torch_private.storage_id(part.tensor), int(part.tensor.storage_offset())

    def is_large(part: Component) -> bool:
        is_plain = part.tensor.layout == torch.strided and not subclass_private.is_wrapper(part.tensor)
        return is_plain and not part.tensor.requires_grad and part.tensor.numel() > _LARGEST_TABLE

    layers = layers_of(root)
    found = {weight: list(filter(is_large, components_of(weight, layers[weight]))) for weight in weights}
    users = Counter(place(part) for parts in found.values() for part in parts)
    return {weight: own for weight, parts in found.items() if (own := [p for p in parts if users[place(p)] == 1])}


def _refuse_shared_memory(infos: list[ParamInfo]) -> None:
    spans = sorted(
        (_address_space(param), param.data_ptr(), param.data_ptr() + param.nbytes, info.name)
        for info in infos
        if not isinstance(param := info.param, DTensor) and info.numel
        if param.stride() == info.strides
    )
    for (device, _, end, name), (next_device, start, _, next_name) in pairwise(spans):
        if device == next_device and start < end:
            raise ValueError(
                f"{name} and {next_name} are two parameters on the same memory, which sharding would part. "
                "Tie them as one parameter (`b.weight = a.weight`), or clone one."
            )


def _address_space(param: Tensor) -> str:
    """On the meta device, every storage begins at address 0."""
    return f"storage {id(param.untyped_storage())}" if param.is_meta else str(param.device)
