"""Finds the tensors that `configure_optimizers` has left on the host, where DDP would have had them on the device.

The weights reach the device only afterwards, a bucket at a time, because the whole fp32 model may not fit there. So a
copy of them that is made in that hook is on the host. If it is kept in a plain attribute, nothing moves it later.
"""

from __future__ import annotations

import logging

from torch import Tensor, nn

log = logging.getLogger("lightning_shard")
_MOST_LEVELS = 3  # of nested containers, which may also contain themselves


def attributes_on_host(module: nn.Module) -> set[str]:
    """The names of the plain attributes that hold tensors on the host, in the module and its submodules."""
    bookkeeping = vars(nn.Module()).keys()
    return {
        f"{path}.{name}"
        for path, owner in module.named_modules(prefix="self")
        for name, value in vars(owner).items()
        if name not in bookkeeping and _is_on_host(value, _MOST_LEVELS)
    }


def hint_after_failure(module: nn.Module, suspects: frozenset[str]) -> None:
    """They may be there on purpose, so nothing is said until a run has failed."""
    if names := suspects & attributes_on_host(module):
        log.warning(
            f"{', '.join(sorted(names))} got tensors on the CPU in configure_optimizers, where the weights are not yet "
            "on the device. If the error is about tensors on different devices, move these with .to(self.device)."
        )


def _is_on_host(value: object, levels: int) -> bool:
    """A container's first item stands for all, since it may be a whole data set. A scalar mixes with any device."""
    if isinstance(value, Tensor):
        return value.is_cpu and value.ndim > 0
    if isinstance(value, nn.Module):
        return _is_on_host(next(value.parameters(), None), levels)
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return levels > 0 and _is_on_host(next(iter(items), None), levels - 1)
