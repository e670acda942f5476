"""Loads Hugging Face weights into a model that no rank needs to hold whole."""

from __future__ import annotations

import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from lightning_shard._compat import transformers_private
from lightning_shard.checkpoint.errors import CheckpointError, some
from lightning_shard.checkpoint.files import PathLike
from lightning_shard.checkpoint.matching import saved_tensors
from lightning_shard.checkpoint.parameter_names import plain
from lightning_shard.checkpoint.restoring import loading_weights
from lightning_shard.engine.params.bucket import sharded_param_of
from lightning_shard.hub import tensor_parallel
from lightning_shard.hub.conversion import Match, are_equal, match, uncompiled
from lightning_shard.hub.safetensors_files import open_file, open_weights
from lightning_shard.meta_init.materializer import recording, set_source
from lightning_shard.values import StoredValue

_GENERATION_CONFIG = "generation_config.json"


def from_pretrained(
    model_class: Any,
    name_or_folder: PathLike,
    /,
    *,
    tp_mesh: DeviceMesh | Literal["auto"] | None = "auto",
    **kwargs: Any,
) -> Any:
    """`model_class.from_pretrained(name_or_folder, **kwargs)`, with the weights left in their files.

    The parameters are on the meta device, and each rank reads its part of them when the model is sharded.

    Args:
        model_class: A model or Auto class of transformers.
        tp_mesh: The ranks over which the model's own tensor-parallel plan splits it, or None for no split. In
            `configure_model` and in `fabric.init_module()`, "auto" is the strategy's tensor-parallel group.
    """
    if not isinstance(tp_mesh, DeviceMesh | None) and tp_mesh != "auto":
        raise ValueError(f"tp_mesh={tp_mesh!r} is not allowed. Pass a DeviceMesh, 'auto' or None.")
    if not hasattr(model_class, "from_pretrained"):
        raise TypeError(f"from_pretrained takes a class first, such as AutoModelForCausalLM, not {model_class!r}.")
    mesh = tensor_parallel.default_mesh.get() if isinstance(tp_mesh, str) else tp_mesh
    # transformers refuses a default device that is meta, and would take any other for a device_map.
    with (
        recording(),
        torch.device("cpu"),
        transformers_private.loading_files_with(partial(_defer, name_or_folder, mesh)),
    ):
        return model_class.from_pretrained(name_or_folder, **kwargs)


def _defer(label: PathLike, mesh: DeviceMesh | None, model: Any, files: list[str] | None, load_config: Any) -> Any:
    """Takes the place of transformers' reading. It goes on to initialise what is missing, and to tie weights."""
    _refuse_what_needs_values(label, model, files, load_config)
    stored = {key: value for file in files or () for key, value in open_file(Path(file)).items()}
    found = match(model, stored, label, load_config)

    tied_to: dict[str, list[str]] = defaultdict(list)
    for target, source in model.all_tied_weights_keys.items():
        tied_to[source].append(target)
    for source, targets in tied_to.items():
        present = [name for name in (source, *targets) if name in found.sources]
        for name in present[1:]:
            if are_equal(found.sources[present[0]], found.sources[name]):
                del found.sources[name]
                found.report.missing_keys.add(name)  # transformers ties a weight that is missing
            else:
                _note_untied(model, name, present[0], label)

    tensors = saved_tensors(model)
    for name, value in found.sources.items():
        if isinstance(tensors[name], nn.Parameter):
            outline = torch.empty(value.shape, dtype=value.dtype, device="meta")
            _set_tensor(model, name, nn.Parameter(outline, requires_grad=value.is_floating_point()))
        else:
            _set_tensor(model, name, value.whole().clone())
    if mesh is not None and mesh.size() > 1:
        tensor_parallel.apply_plan(model, mesh)
    for name, tensor in saved_tensors(model).items():
        if name in found.sources:
            setattr(tensor, transformers_private.INITIALISED_MARK, True)
            if tensor.is_meta:
                set_source(tensor, found.sources[name])
    transformers_private.choose_cpu_kernels_while_on_meta(model)
    return found.report


def _refuse_what_needs_values(label: PathLike, model: Any, files: list[str] | None, load_config: Any) -> None:
    if load_config.hf_quantizer is not None:
        cause = "is quantised, which needs its whole weights. Use transformers' own from_pretrained"
    elif hasattr(model, "peft_config"):
        cause = "is an adapter. Load its base model, and pass that to PeftModel.from_pretrained"
    elif not files:
        cause = "has no files. To load a state dict, use load_state_dict"
    elif load_config.device_mesh is not None:
        cause = "was given a distributed_config. Set the strategy's tensor_parallel_size, or pass tp_mesh"
    elif load_config.device_map is not None:
        cause = "was given a device_map. Leave it out: sharding places the weights"
    else:
        return
    raise CheckpointError(f"The model of {label} {cause}.")


def load_pretrained(module: nn.Module, folder: PathLike, *, strict: bool = True) -> list[str]:
    """Loads the safetensors weights in `folder` (or one such file) into `module`, in the module's dtypes.

    A transformers model gets the weights, ties and generation config that its own `from_pretrained` would give it.
    Tensors on the meta device are only told where their values lie; each rank reads its part when the model is
    sharded. Nothing changes unless every shape fits. With `strict=False`, tensors that the files lack, such as a
    new head, keep their initialisation. Returns their names.
    """
    path = Path(folder).expanduser()
    found = match(module, open_weights(path), folder)
    _require_fit(module, found, strict, folder)
    if found.recast:
        warnings.warn(f"The buffers {some(found.recast)} in {folder} are cast to another kind of dtype.", stacklevel=2)
    if found.unused:
        warnings.warn(f"{type(module).__name__} has no place for {some(found.unused)} in {folder}.", stacklevel=2)

    model = uncompiled(module)
    if getattr(model, "generation_config", None) is not None and (path / _GENERATION_CONFIG).is_file():
        model.generation_config = type(model.generation_config).from_pretrained(path)  # it may raise, so it goes first
    sources = _settle_ties(module, found.sources, folder)
    tensors = saved_tensors(module)
    real = {name: source for name, source in sources.items() if not tensors[name].is_meta}
    for name, source in sources.items():
        if name not in real:
            set_source(tensors[name], source)
    if real:
        with loading_weights(module, real):
            module.load_state_dict(real, strict=False)
    return found.missing


def _require_fit(module: nn.Module, found: Match, strict: bool, label: PathLike) -> None:
    kind = type(module).__name__
    if found.misfits:
        raise CheckpointError(f"The weights in {label} do not fit {kind}: {some(found.misfits, 3)}.")
    if found.sources and not (strict and found.missing):
        return
    # Only a head can be new. Any other weight that is left out would be random in a model that seems pretrained.
    base = {id(tensor) for tensor in saved_tensors(getattr(module, "base_model", module)).values()}
    tensors = saved_tensors(module)
    if not found.sources:
        remedy = "Pass the Hugging Face model itself."
    elif base.isdisjoint(id(tensors[name]) for name in found.missing):
        remedy = "If that is a new head, which you will train, pass strict=False."
    else:
        remedy = "Check the model's class and config."
    instead = f" The files hold {some(found.unused, 3)} instead." if found.unused else ""
    raise CheckpointError(f"The weights in {label} lack {some(found.missing)} of {kind}.{instead} {remedy}")


def _settle_ties(module: nn.Module, sources: dict[str, StoredValue], label: PathLike) -> dict[str, StoredValue]:
    """One source for each tensor. A weight that the files hold with other values than its twin is untied."""
    model = uncompiled(module)
    followers = getattr(model, "all_tied_weights_keys", {})
    tensors = saved_tensors(module)
    leaders: dict[int, str] = {}
    differing: dict[str, str] = {}
    for name in sorted(sources, key=lambda name: plain(name) in followers):
        leader = leaders.setdefault(id(tensors[name]), name)
        if leader != name and not are_equal(sources[leader], sources[name]):
            differing[name] = leader
    for name, leader in differing.items():
        if plain(name) not in followers or sharded_param_of(tensors[name]) is not None:
            raise CheckpointError(
                f"{name} is tied to {leader} in {type(module).__name__}, but {label} holds other values for it. "
                "Untie them, or load a transformers model before it is sharded."
            )
    for name, leader in differing.items():
        _set_tensor(module, name, nn.Parameter(torch.empty_like(tensors[name]), tensors[name].requires_grad))
        _note_untied(model, name, leader, label)
    return {name: sources[name] for name in (*leaders.values(), *differing)}


def _note_untied(model: Any, name: str, leader: str, label: PathLike) -> None:
    del model.all_tied_weights_keys[plain(name)]
    warnings.warn(
        f"The config ties {name} to {leader}, but {label} holds other values for it. As in transformers, it is a "
        "parameter of its own from here on.",
        stacklevel=1,
    )


def _set_tensor(module: nn.Module, name: str, tensor: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    setattr(module.get_submodule(path), attribute, tensor)
