"""Finds stage 3's units: the sets of parameters that are gathered together, and the modules that need each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightning_shard._compat import transformers_private
from lightning_shard.engine.plan.components import elements_of
from lightning_shard.engine.plan.experts import expert_layers, stacked_matrices
from lightning_shard.engine.plan.selection import select_modules
from lightning_shard.engine.plan.settings import Settings


@dataclass(frozen=True)
class UnitPlan:
    unit_of: dict[Tensor, int]  # parameters that stay whole are absent
    needs: dict[nn.Module, list[int]]  # the units that a module's forward gathers
    enclosing: dict[nn.Module, nn.Module]  # for any module, the one whose forward gathers its parameters

    @property
    def count(self) -> int:
        return len(set(self.unit_of.values()))


def plan_units(root: nn.Module, params: set[Tensor], settings: Settings) -> UnitPlan:
    replicated = select_modules("replicated_classes", root, settings.replicated_classes)
    replicated += [module for module in root.modules() if isinstance(module, torch.jit.ScriptModule)]  # take no hooks
    kept = {param for module in replicated for param in module.parameters()}
    released = {param for param in params if elements_of(param) >= max(settings.persist_below, 1) and param not in kept}
    experts = [param for layer in expert_layers(root, settings).values() for param in stacked_matrices(layer).values()]
    if not kept.isdisjoint(experts):
        raise ValueError(
            "replicated_classes keeps experts whole that expert_parallel_size spreads. Remove one of them."
        )
    released.difference_update(experts)
    if settings.unit_classes is None:
        size = sum(map(elements_of, root.parameters()))
        blocks = set(_blocks(root, frozenset(), size // 4))
    else:
        blocks = set(select_modules("unit_classes", root, settings.unit_classes))
    blocks = _with_wrappers(root, blocks)

    users: dict[Tensor, dict[nn.Module, None]] = {}
    enclosing: dict[nn.Module, nn.Module] = {}

    def visit(module: nn.Module, block: nn.Module | None, caller: nn.Module) -> None:
        # Attention reads its output layer's weights without calling it, so it gathers them too.
        if _has_forward(module) and (module in blocks or (block is None and isinstance(module, nn.MultiheadAttention))):
            block = module
        caller = module if _has_forward(module) else caller
        enclosing[module] = block if block is not None else caller
        for param in module.parameters(recurse=False):
            if param in released:
                users.setdefault(param, {})[enclosing[module]] = None
        for child in module.children():
            visit(child, block, caller)

    visit(root, None, root)
    # A weight that several modules share is a unit of its own, which each of them gathers.
    numbers: dict[frozenset[nn.Module], int] = {}
    unit_of = {param: numbers.setdefault(frozenset(modules), len(numbers)) for param, modules in users.items()}
    needs: dict[nn.Module, list[int]] = {}
    for modules, number in numbers.items():
        for module in modules:
            needs.setdefault(module, []).append(number)
    # Each stack of experts is a unit that no module gathers: see Note [Experts].
    unit_of.update({param: number for number, param in enumerate(dict.fromkeys(experts), len(numbers))})
    return UnitPlan(unit_of, needs, enclosing)


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def _with_wrappers(root: nn.Module, blocks: set[nn.Module]) -> set[nn.Module]:
    """A block's wrapper, as from `torch.compile` or `checkpoint_wrapper`, gathers for it, outside any graph."""
    outermost = set(blocks)
    for module in reversed(list(root.modules())[1:]):
        children = list(module.children())
        has_own = next(module.parameters(recurse=False), None) is not None
        if len(children) == 1 and children[0] in outermost and _has_forward(module) and not has_own:
            outermost.remove(children[0])
            outermost.add(module)
    return outermost


def _blocks(module: nn.Module, named: frozenset[str], too_large: int) -> Iterator[nn.Module]:
    """Blocks that repeat in a container, or that transformers names. One too large is searched for more."""
    named |= transformers_private.no_split_class_names(module)
    is_container = isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict)
    counts = Counter(map(type, module.children()))
    for child in module.children():
        is_named = type(child).__name__ in named
        if _has_forward(child) and (is_named or (is_container and counts[type(child)] > 1)):
            yield child
            if is_named or sum(map(elements_of, child.parameters())) <= too_large:
                continue
            yield from (inner for inner in _blocks(child, named, too_large) if any(True for _ in inner.children()))
        else:
            yield from _blocks(child, named, too_large)
