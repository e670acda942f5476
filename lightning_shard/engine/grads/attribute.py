"""`param.main_grad`. It is a descriptor on the parameters' classes, since its value is made when it is read."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_shard._compat import subclass_private, torch_private
from lightning_shard.engine.grads.proxy import gradient_behind, resolve
from lightning_shard.engine.params.bucket import sharded_param_of
from lightning_shard.engine.params.patches import WATCHED_DATA
from lightning_shard.engine.tensor.compiling import ShardedWeight


@subclass_private.allow_in_compiled_code
class _MainGradView(Tensor):
    """A piece in the user's hands. Edits through `.data` count in its version too."""

    __torch_function__ = torch_private.no_torch_function

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach().as_subclass(_MainGradView)

    @data.setter
    def data(self, value: Tensor) -> None:
        self.copy_(value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


class _MainGrad:
    """This rank's flat piece of the mean gradient, or None.

    On a parameter that is not sharded it is an ordinary attribute, which other libraries may set.
    """

    def __init__(self) -> None:
        self.users = 0  # sharded models

    def __get__(self, param: Tensor | None, owner: type) -> Any:
        if sharded_param_of(param) is None:
            if param is None or "main_grad" not in vars(param):
                raise AttributeError("Only a sharded parameter has a main_grad.")
            return vars(param)["main_grad"]
        assert param is not None
        if param.grad is None or gradient_behind(param.grad) is None:
            return None
        access, gradient = resolve(param.grad)
        return access.piece(gradient, _MainGradView)

    def __set__(self, param: Tensor, value: Tensor | None) -> None:
        sharded = sharded_param_of(param)
        if sharded is None:
            vars(param)["main_grad"] = value
        elif value is None:
            param.grad = None
        elif (piece := self.__get__(param, type(param))) is None or piece.shape != value.shape:
            raise ValueError(
                f"The main_grad of {sharded.name} is this rank's flat piece of its gradient, which only backward "
                "makes, and only values of its own shape replace. To set a whole gradient, assign to `.grad`."
            )
        elif value is not piece:
            piece.copy_(value.detach())

    def __delete__(self, param: Tensor) -> None:
        self.__set__(param, None)
        vars(param).pop("main_grad", None)


_DESCRIPTOR = _MainGrad()


_ATTRIBUTES: list[tuple[type, str, Any]] = [
    (cls, "main_grad", _DESCRIPTOR) for cls in (nn.Parameter, ShardedWeight, DTensor)
]
_ATTRIBUTES += [(nn.Parameter, "data", WATCHED_DATA)]


def offer_main_grad(user: object) -> Callable[[], None]:
    """The attributes stay until every user has been deleted, or has called what this returns."""
    _DESCRIPTOR.users += 1
    for cls, name, descriptor in _ATTRIBUTES:
        if name not in vars(cls):
            setattr(cls, name, descriptor)
    return weakref.finalize(user, _withdraw)


def _withdraw() -> None:
    _DESCRIPTOR.users -= 1
    for cls, name, descriptor in _ATTRIBUTES:
        if not _DESCRIPTOR.users and vars(cls).get(name) is descriptor:
            delattr(cls, name)
