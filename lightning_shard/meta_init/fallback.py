"""What a model's own initialisers say, where its build does not: `reset_parameters` and transformers' `init_weights`.

FSDP throws a meta model's build away and calls each module's `reset_parameters`, and scripts for it count on that. So
the initialisers are recorded too. They fill what the build has left unwritten, and unrecorded buffers. A module's own
`reset_parameters` that the build has not run counts if it was assigned to that module, which has no other purpose. If
it is its class's, and gives other values than the build, nothing tells which are meant, and the model is refused.
"""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor, nn

from lightning_shard._compat import transformers_private
from lightning_shard._compat.module_private import RESET_METHODS, own_buffers
from lightning_shard._compat.torch_private import own_parameters
from lightning_shard.meta_init import history
from lightning_shard.meta_init.recorder import whole_of
from lightning_shard.meta_init.tracking import recording, replaced

DISPUTED = (
    "its module's `reset_parameters`, which FSDP would call and the build did not, gives it other values. Call that "
    "method in the build, or set the module's `reset_parameters = None` to keep the build's values"
)


def from_initialisers(
    root: nn.Module, blank: set[int], built: dict[int, history.View]
) -> dict[int, history.View | str]:
    """By id: the values that the initialisers give to `blank` tensors, and their verdicts on `built` ones."""
    modules = list(_children_first(root, set()))
    owned = {module: _own_tensors(module) for module in modules}
    # By module: the operations that the build has run on its tensors.
    with_own_reset = {
        module: set(replaced.get(module, ())).union(*map(history.operations_behind, wholes))
        for module in filter(_has_own_reset, modules)
        if (wholes := _wholes(each for each in owned[module].values() if id(each) in built))
    }
    if not (blank or with_own_reset):
        return {}
    found: dict[int, history.View | str] = {}
    with torch.random.fork_rng(devices=[]), recording(), torch.device("meta"), _on_stand_ins(owned):
        for module in modules:
            below = (tensor for each in module.modules() for tensor in owned.get(each, {}).values())
            if blank and not blank.isdisjoint(map(id, below)):
                _initialise(module)
            elif module in with_own_reset:
                _try_reset(module)
            for name, tensor in owned[module].items() if module in with_own_reset else ():
                if id(tensor) in built and _is_new(getattr(module, name, None), with_own_reset[module]):
                    found[id(tensor)] = _verdict(module, built[id(tensor)], _outcome(module, name, tensor))
        for module in modules:
            for name, tensor in owned[module].items():
                if id(tensor) in blank and not isinstance(view := _outcome(module, name, tensor), str):
                    found.setdefault(id(tensor), view)
    return found


def _children_first(module: nn.Module, seen: set[int]) -> Iterator[nn.Module]:
    """The order in which constructors end. A scripted module's tensors cannot be exchanged for stand-ins."""
    if id(module) not in seen and not isinstance(module, torch.jit.ScriptModule):
        seen.add(id(module))
        for child in module.children():
            yield from _children_first(child, seen)
        yield module


def _wholes(tensors: Iterator[Tensor]) -> list[Tensor]:
    return [whole for whole in map(whole_of, tensors) if whole is not None]


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    found = {**own_parameters(module), **own_buffers(module), **vars(module)}
    return {name: each for name, each in found.items() if isinstance(each, Tensor) and not nn.parameter.is_lazy(each)}


def _has_own_reset(module: nn.Module) -> bool:
    """torch's constructors call theirs."""
    reset = getattr(module, "reset_parameters", None)
    return callable(reset) and not (getattr(reset, "__module__", None) or "").startswith("torch.nn.modules.")


def _initialise(module: nn.Module) -> None:
    reset = next(filter(callable, (getattr(module, name, None) for name in RESET_METHODS)), None)
    if reset is not None:
        reset()
    if transformers_private.is_model(module):
        module.init_weights()  # type: ignore[operator]


def _try_reset(module: nn.Module) -> None:
    try:
        module.reset_parameters()  # type: ignore[operator]
    except Exception:
        # Under FSDP a class's method would fail too, as one that takes arguments does, so no script counts on it.
        if "reset_parameters" in vars(module):
            raise


def _outcome(module: nn.Module, name: str, tensor: Tensor) -> history.View | str:
    """What stands in the tensor's place now. An initialiser may have put another tensor there."""
    if not isinstance(now := getattr(module, name, None), Tensor) or now.shape != tensor.shape:
        return "its module's `reset_parameters` changes its shape"
    view = history.view_of(now.to("meta"))
    return history.fault(view) or view


def _is_new(now: object, of_the_build: set[Hashable]) -> bool:
    return isinstance(now, Tensor) and not history.operations_behind(now.to("meta")) <= of_the_build


def _verdict(module: nn.Module, built: history.View, reset: history.View | str) -> history.View | str:
    if "reset_parameters" in vars(module) or isinstance(reset, str):
        return reset
    with history.real_tensors():
        values = history.replay(built)
        return built if torch.equal(values, history.replay(reset).to(values.dtype)) else DISPUTED


@contextlib.contextmanager
def _on_stand_ins(owned: dict[nn.Module, dict[str, Tensor]]) -> Iterator[None]:
    """For a while the modules have other attributes, so that an initialiser cannot touch a real or a known tensor."""
    distinct = {id(tensor): tensor for tensors in owned.values() for tensor in tensors.values()}
    with contextlib.ExitStack() as undo:
        stand_ins = {key: _stand_in(tensor, undo) for key, tensor in distinct.items()}
        for module in owned:
            undo.callback(object.__setattr__, module, "__dict__", vars(module))
            attributes = {
                name: value.copy() if type(value) in (dict, OrderedDict, list, set) else value
                for name, value in vars(module).items()
                if name != transformers_private.INITIALISED_MARK
            }
            object.__setattr__(module, "__dict__", attributes)
            for table in (own_parameters(module), own_buffers(module), attributes):
                table.update({name: stand_ins[id(value)] for name, value in table.items() if id(value) in stand_ins})
        yield


def _stand_in(tensor: Tensor, undo: contextlib.ExitStack) -> Tensor:
    """It starts with the tensor's value, if that is known."""
    whole = whole_of(tensor) if tensor.is_meta else None
    if whole is not None and history.view_of(whole).step.gap is None:  # type: ignore[union-attr]
        # An assigned method may hold the tensor itself, so the two share their storage.
        undo.enter_context(history.on_trial(whole))
        made = whole.detach()
    else:
        made = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        if not tensor.is_meta:
            with history.real_tensors():
                history.record_copy(made, tensor)
    return nn.Parameter(made, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else made
