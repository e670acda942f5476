"""The plain tensors that a quantised weight consists of: its *components*, such as its codes and its scales.

Only this file knows how each library stores a weight. It imports none of them: a model that has their weights has done
so already. The rest of the engine sees a list of components.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_shard._compat import subclass_private, torch_private

_4BIT_STATE = ("absmax", "code", "offset", "state2.absmax", "state2.code")


@dataclass(frozen=True, eq=False)
class Component:
    name: str  # the attributes that lead to it from the weight; empty for the weight's own memory
    holders: tuple[Tensor, ...]  # the library's tensors that stand for it. The first has the values.

    @property
    def tensor(self) -> Tensor:
        return self.holders[0]

    @property
    def nbytes(self) -> int:
        return self.tensor.numel() * self.tensor.itemsize


def components_of(weight: Tensor, layers: Sequence[nn.Module] = ()) -> list[Component]:
    """Empty unless the weight is quantised in a known way. `layers` are those that own it."""
    if is_flattenable(weight):
        return [Component(name, (inner,)) for name, inner in _inner_tensors(weight)]
    if is_4bit(weight) and (state := weight.quant_state) is not None:  # type: ignore[attr-defined]
        names = _4BIT_STATE if state.nested else _4BIT_STATE[:2]
        parts = [Component(f"quant_state.{name}", (attrgetter(name)(state),)) for name in names]
        return [Component("", (weight,)), *parts]
    if is_8bit(weight) and weight.dtype == torch.int8:
        # A layer moves both from the weight to its `state` in its first forward.
        places = [weight, *(layer.state for layer in layers if hasattr(layer, "state"))]
        codes, scales = (_distinct(getattr(place, name, None) for place in places) for name in ("CB", "SCB"))
        return [Component("", _distinct([weight, *codes])), Component("SCB", scales)] if scales else []
    return []


def elements_of(weight: Tensor) -> int:
    """How many values a parameter stands for. A 4-bit weight's own elements hold several each."""
    state = weight.quant_state if is_4bit(weight) else None  # type: ignore[attr-defined]
    return weight.numel() if state is None else math.prod(state.shape)


def held_bytes(weight: Tensor, layers: Sequence[nn.Module] = ()) -> int:
    """What a whole weight takes. `nbytes` leaves out the scales, or counts the values that the codes stand for."""
    tensors = [part.tensor for part in components_of(weight, layers)] or list(tensors_in(weight))
    return sum(map(_bytes_of, tensors))


def tensors_in(tensor: Tensor, seen: set[int] | None = None) -> Iterator[Tensor]:
    """For a subclass that does not name its components: its own memory, and the tensors among its attributes."""
    seen = set() if seen is None else seen
    seen.add(id(tensor))
    if not subclass_private.is_wrapper(tensor):
        yield tensor
    for value in vars(tensor).values():
        is_record = hasattr(value, "__dict__") and not isinstance(value, Tensor | nn.Module | type)
        for inner in torch_private.tree_leaves(vars(value) if is_record else value):
            if isinstance(inner, Tensor) and id(inner) not in seen:
                yield from tensors_in(inner, seen)


def layers_of(root: nn.Module) -> dict[Tensor, list[nn.Module]]:
    """The modules that own each parameter."""
    layers: dict[Tensor, list[nn.Module]] = {}
    for module in root.modules():
        for param in module.parameters(recurse=False):
            layers.setdefault(param, []).append(module)
    return layers


def is_4bit(weight: Any) -> bool:
    return _is_of_bitsandbytes(weight, "Params4bit")


def is_8bit(weight: Any) -> bool:
    return _is_of_bitsandbytes(weight, "Int8Params") and not weight.has_fp16_weights


def is_flattenable(weight: Any) -> bool:
    """Whether it names its inner tensors by torch's protocol for subclasses, as torchao's weights do."""
    is_ours_or_torchs = isinstance(weight, DTensor) or hasattr(weight, "_lightning_shard_values")
    return isinstance(weight, Tensor) and hasattr(weight, "__tensor_flatten__") and not is_ours_or_torchs


def is_quantised(weight: Tensor) -> bool:
    return is_flattenable(weight) or is_4bit(weight) or is_8bit(weight)


def awaits_quantisation(weight: Tensor) -> bool:
    """bitsandbytes quantises a weight when it is first moved to a device."""
    if is_4bit(weight):
        return not weight.bnb_quantized  # type: ignore[attr-defined]
    return is_8bit(weight) and weight.dtype != torch.int8


def rebuilt(weight: Any, replace: Callable[[str, Tensor], Tensor], path: str = "") -> Tensor:
    """A flattenable weight like this one, made of `replace(name, tensor)` for each of its components."""
    if not is_flattenable(weight):
        return replace(path, weight)
    names, context = weight.__tensor_flatten__()
    inner = {name: rebuilt(getattr(weight, name), replace, f"{path}.{name}".lstrip(".")) for name in names}
    return type(weight).__tensor_unflatten__(inner, context, weight.shape, weight.stride())


def extra_keys(layer: nn.Module, name: str, state_dict: Any, prefix: str) -> list[str]:
    """The keys that bitsandbytes has saved beside the weight's own. Its 4-bit layers cannot load them again."""
    weight = torch_private.own_parameters(layer)[name]
    if is_8bit(weight):
        return [key for key in (f"{prefix}SCB", f"{prefix}weight_format") if key in state_dict]
    if not is_4bit(weight):
        return []
    endings = ["absmax", "quant_map", "nested_absmax", "nested_quant_map"]
    endings += [f"quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4")]
    return [key for ending in endings if (key := f"{prefix}{name}.{ending}") in state_dict]


def is_key_of_scales(key: str) -> bool:
    return key.endswith(("weight.absmax", ".SCB")) or key == "SCB"


def has_saved_scales(layer: nn.Module, name: str, state_dict: Any, prefix: str) -> bool:
    return any(map(is_key_of_scales, extra_keys(layer, name, state_dict, prefix)))


def take_saved(layer: nn.Module, name: str, state_dict: dict[str, Any], prefix: str) -> dict[str, Tensor]:
    """The saved values of a quantised bitsandbytes weight's components, by name. Their extra keys are removed."""
    weight, keys = torch_private.own_parameters(layer)[name], extra_keys(layer, name, state_dict, prefix)
    if is_8bit(weight):
        return {"": state_dict[prefix + name], "SCB": state_dict.pop(f"{prefix}SCB")}
    saved = {key.removeprefix(f"{prefix}{name}."): state_dict.pop(key) for key in keys}
    own = weight.quant_state
    state = type(own).from_dict(saved, saved["absmax"].device)
    for setting in ("quant_type", "blocksize", "nested", "shape"):
        if getattr(state, setting) != getattr(own, setting):
            raise ValueError(
                f"{prefix}{name} was saved with {setting}={getattr(state, setting)!r}, but the model has "
                f"{getattr(own, setting)!r}. Quantise the model with the settings of the run that saved it."
            )
    names = _4BIT_STATE if state.nested else _4BIT_STATE[:2]
    return {"": state_dict[prefix + name], **{f"quant_state.{each}": attrgetter(each)(state) for each in names}}


def _is_of_bitsandbytes(weight: Any, class_name: str) -> bool:
    library = sys.modules.get("bitsandbytes.nn")
    return library is not None and isinstance(weight, getattr(library, class_name))


def _inner_tensors(weight: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    for name in weight.__tensor_flatten__()[0]:
        if is_flattenable(inner := getattr(weight, name)):
            yield from _inner_tensors(inner, f"{path}{name}.")
        else:
            yield path + name, inner


def _distinct(tensors: Any) -> tuple[Tensor, ...]:
    return tuple({id(tensor): tensor for tensor in tensors if tensor is not None}.values())


def _bytes_of(tensor: Tensor) -> int:
    if tensor.layout == torch.strided:
        return tensor.numel() * tensor.itemsize
    entries = tensor.detach().to_sparse().coalesce()  # a compressed layout takes a little less
    return entries.indices().nbytes + entries.values().nbytes
