"""The history of a meta tensor, and its replay on the CPU.

History belongs to a storage, so views, ties and `.data` need no bookkeeping, and it is freed with the model. A storage
points to the last step that wrote it, and a step to the steps whose results it read. A step that overwrites a whole
storage needs none before it, so an initialisation that was replaced costs nothing.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lightning_shard._compat import dispatch_private
from lightning_shard._compat.torch_private import tree_leaves, tree_map, tree_map_only, version_of
from lightning_shard.meta_init.seeds import draw_seed
from lightning_shard.values import StoredValue

UNRECORDED = "it was built on the meta device where its initialisation could not be recorded"
UNWRITTEN = "its initialisation leaves elements unwritten"
_HISTORY = "_lightning_shard_history"
_OPERATIONS = "_lightning_shard_operations"
FROM_REAL_VALUES = "from real values"  # among the operations behind a tensor that was loaded
_COPY_BELOW = 2**12
_counter = itertools.count()
# By the address of a real storage, those that read it later and have made no copy of it.
borrowed: dict[int, weakref.WeakSet[Given]] = {}
# Each recorded storage holds on to these objects, so they live until the last history has gone.
kept_alive: weakref.WeakSet[Any] = weakref.WeakSet()


@dataclass(frozen=True, eq=False)
class View:
    """A meta tensor at one moment. `step` last wrote its storage, and is None where only the layout matters."""

    storage: int
    nbytes: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    conjugate: bool
    step: Step | None

    @property
    def geometry(self) -> tuple[Any, ...]:
        return self.dtype, self.shape, self.stride, self.offset, self.conjugate

    @property
    def fills_storage(self) -> bool:
        expected = 1
        for stride, length in sorted(zip(self.stride, self.shape, strict=True)):
            if length != 1 and stride != expected:
                return False
            expected *= length
        return expected * self.dtype.itemsize == self.nbytes

    def on(self, storage: torch.UntypedStorage) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype).set_(storage, self.offset, self.shape, self.stride)
        return tensor.conj() if self.conjugate else tensor


@dataclass(eq=False, repr=False)
class Step:
    """One recorded call. `gap`, if set, says why its result is unknown, and passes to every step that reads it.

    A step without a `function` is no call: it stands for uninitialised memory, or only carries a gap.
    """

    function: Callable[..., Any] | None = None
    arguments: tuple[tuple[Any, ...], dict[str, Any]] = field(default_factory=lambda: ((), {}))
    reads: Sequence[View] = ()
    results: Sequence[tuple[int, View]] = ()
    seed: int | None = None
    gap: str | None = None
    reads_fresh_memory: bool = False
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    serial: int = field(default_factory=lambda: next(_counter))


class Given:
    """A real tensor that a step read. A large one is borrowed, so that a mapped file stays on disk."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach()
        self._address = None
        if not has_own_storage(tensor):
            return
        if tensor.numel() < _COPY_BELOW:
            self.tensor = self.tensor.clone()
            return
        self._address = tensor.untyped_storage().data_ptr()
        borrowed.setdefault(self._address, weakref.WeakSet()).add(self)
        self._original, self._version = tensor, version_of(tensor)

    def read(self) -> Tensor:
        lent = self._address is not None and self._original.untyped_storage().data_ptr() == self._address
        if lent and version_of(self._original) != self._version:
            raise RuntimeError("the tensor that it was copied from has been edited since")
        return self.tensor

    @staticmethod
    def before_write(tensor: Tensor) -> None:
        """Gives those that borrowed the tensor a copy of their own, before it changes."""
        for given in borrowed.pop(tensor.untyped_storage().data_ptr(), ()):
            given.tensor, given._address = given.tensor.clone(), None


def has_own_storage(tensor: Tensor) -> bool:
    """Whether the tensor's elements lie in its own storage, unlike a DTensor's or a sparse tensor's."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and tensor.layout == torch.strided


def view_of(tensor: Tensor) -> View:
    storage = tensor.untyped_storage()
    if not hasattr(storage, _HISTORY):
        setattr(storage, _HISTORY, (next(_counter), Step(gap=UNRECORDED), ()))
    number, step, _ = getattr(storage, _HISTORY)
    shape, offset = tuple(tensor.shape), int(tensor.storage_offset())
    return View(number, storage.nbytes(), tensor.dtype, shape, tensor.stride(), offset, tensor.is_conj(), step)


def set_step(tensor: Tensor, step: Step) -> None:
    storage = tensor.untyped_storage()
    number = getattr(storage, _HISTORY)[0] if hasattr(storage, _HISTORY) else next(_counter)
    setattr(storage, _HISTORY, (number, step, tuple(kept_alive)))


def operations_behind(tensor: Tensor) -> set[Hashable]:
    """The functions, with their numeric arguments, of all steps that led to its storage, even overwritten ones."""
    return vars(tensor.untyped_storage()).setdefault(_OPERATIONS, set())


@contextmanager
def on_trial(tensor: Tensor) -> Iterator[None]:
    """What is recorded for its storage meanwhile is then forgotten. Only that counts as the operations behind it."""
    notes = vars(tensor.untyped_storage())
    before = {_OPERATIONS: set(), **notes}
    notes[_OPERATIONS] = set()
    try:
        yield
    finally:
        notes.update(before)


def forget(tensor: Tensor) -> None:
    vars(tensor.untyped_storage()).pop(_HISTORY, None)


def forget_borrowed() -> None:
    for address in [address for address, borrowers in borrowed.items() if not borrowers]:
        del borrowed[address]


def is_blank(step: Step) -> bool:
    """Whether nothing at all is known to have been written."""
    return step.function is None and step.gap in (None, UNRECORDED)


def record(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    written: Sequence[Tensor] = (),
    results: Sequence[tuple[int, Tensor]] = (),
    overwrites: bool = False,
    reads_first: bool = True,
    random: bool = False,
) -> None:
    """Adds a call to the history of the meta tensors that it has `written` and of its new `results`.

    `overwrites`: the old elements of `written` are not read. `reads_first`: the first argument is more than a shape.
    """
    reads: list[View] = []
    generators: list[torch.Generator] = []
    gaps: list[str] = []
    numbers = (each for each in (*args, *kwargs.values()) if isinstance(each, int | float))
    operations: list[set[Hashable]] = [{(function, *numbers)}]

    def keep(value: Any, unread: bool = False) -> Any:
        if isinstance(value, torch.Generator):
            generators.append(value)
            return None
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, Tensor):
            return value
        if not has_own_storage(value) and not isinstance(value, StoredValue):
            gaps.append(f"it is computed from a {type(value).__name__} with layout {value.layout}")
            return None
        if not value.is_meta:
            operations.append({FROM_REAL_VALUES} if value.ndim else set())
            return Given(value)
        view = view_of(value)
        operations.append(set() if unread else operations_behind(value))
        if unread or value.numel() == 0:
            view = replace(view, storage=next(_counter), step=None)
        elif id(value) in replaced and view.fills_storage:
            view = replace(view, step=None)
        reads.append(view)
        return view

    # A written tensor that is passed twice, as in `torch.add(x, 1, out=x)`, is read as well.
    passed = [id(leaf) for leaf in tree_leaves((args, kwargs))]
    replaced = {id(tensor) for tensor in written if overwrites and passed.count(id(tensor)) == 1}
    kept = tree_map(keep, args) if reads_first else (keep(args[0], unread=True), *tree_map(keep, args[1:]))
    step = Step(function, (kept, tree_map(keep, kwargs)), reads)
    step.results = [(position, replace(view_of(tensor), step=None)) for position, tensor in results]
    needs = [view.step for view in reads if view.step is not None]
    step.gap = next(iter([*gaps, *(need.gap for need in needs if need.gap)]), None)
    step.reads_fresh_memory = any(need.reads_fresh_memory for need in needs)
    if random:
        step.seed = draw_seed(generators[0] if generators else None)
    for tensor in [*written, *(tensor for _, tensor in results)]:
        set_step(tensor, step)
        operations_behind(tensor).update(*operations)


def record_fresh(tensor: Tensor) -> None:
    set_step(tensor, Step(results=[(0, replace(view_of(tensor), step=None))], reads_fresh_memory=True))


def record_copy(tensor: Tensor, source: Tensor) -> None:
    record(torch.ops.aten.copy_.default, (tensor, source), {}, written=[tensor], overwrites=True)


@contextmanager
def real_tensors() -> Iterator[None]:
    """Steps out of any recording and any default device."""
    with dispatch_private.without_modes(), torch.no_grad():
        yield


def fault(view: View) -> str | None:
    """Why the view's value is unknown, or None. Replays it only where fresh memory might show through."""
    assert view.step is not None
    if 0 in view.shape:
        return None
    if view.step.gap or not view.step.reads_fresh_memory:
        return view.step.gap
    if is_blank(view.step):
        return UNWRITTEN
    with real_tensors():
        value = replay(view, poisoned=True)
        if value.is_floating_point() and not value.isnan().any():
            return None
        # Integers have no NaN, and a NaN may be intended. So replay with another filling of fresh memory: an element
        # that was written comes out the same both times.
        other = replay(view)
        return None if ((value == other) | (value.isnan() & other.isnan())).all() else UNWRITTEN


def copied_from(view: View) -> Tensor | None:
    """The real or stored tensor of which the view is just a copy."""
    step = view.step
    if step is None or step.function is not torch.ops.aten.copy_.default:
        return None
    target, source = step.arguments[0][:2]
    if isinstance(source, Given) and target.geometry == view.geometry and source.tensor.shape == view.shape:
        return source.read()
    return None


def replay(target: View, poisoned: bool = False) -> Tensor:
    """The view's value on the CPU. Each storage on the way is dropped after its last use.

    Fresh memory is filled with zeros or, if `poisoned`, with NaN (1 for integers).
    """
    if 0 in target.shape:
        return torch.empty(target.shape, dtype=target.dtype, device="cpu")
    steps = _steps_behind(target)
    last_use = {view.storage: step for step in steps for view in _touched(step)}
    memory: dict[int, torch.UntypedStorage] = {}
    default_dtype, random_state = torch.get_default_dtype(), torch.default_generator.get_state()
    with real_tensors(), torch.autocast("cpu", enabled=False):
        try:
            for step in steps:
                _run(step, memory, poisoned)
                for view in _touched(step):
                    if last_use[view.storage] is step and view.storage != target.storage:
                        memory.pop(view.storage, None)
        finally:
            torch.set_default_dtype(default_dtype)
            torch.default_generator.set_state(random_state)
        value = target.on(memory[target.storage])
        return value.resolve_conj() if target.fills_storage else value.clone()


def _touched(step: Step) -> list[View]:
    return [*step.reads, *(view for _, view in step.results)]


def _steps_behind(target: View) -> list[Step]:
    found: set[Step] = set()
    waiting = [target.step]
    while waiting:
        step = waiting.pop()
        if step is not None and step not in found:
            found.add(step)
            waiting.extend(view.step for view in step.reads)
    return sorted(found, key=lambda step: step.serial)


def _run(step: Step, memory: dict[int, torch.UntypedStorage], poisoned: bool) -> None:
    def tensor_for(value: View | Given) -> Tensor:
        if isinstance(value, Given):
            source = value.read()
            return source.whole() if isinstance(source, StoredValue) else source.cpu()
        if value.storage not in memory:
            memory[value.storage] = torch.UntypedStorage(value.nbytes, device="cpu")
        return value.on(memory[value.storage])

    if step.function is None:
        for _, view in step.results:
            poison = math.nan if view.dtype.is_floating_point or view.dtype.is_complex else 1
            tensor_for(view).fill_(poison if poisoned else 0)
        return
    args, kwargs = tree_map_only((View, Given), tensor_for, step.arguments)
    torch.set_default_dtype(step.default_dtype)
    if step.seed is not None:
        torch.default_generator.manual_seed(step.seed)
    results = tree_leaves(step.function(*args, **kwargs))
    for position, view in step.results:
        result = results[position]
        if (result.dtype, tuple(result.shape), result.stride(), result.storage_offset(), False) == view.geometry:
            memory[view.storage] = result.untyped_storage()
        else:
            # A CPU kernel may lay its result out differently from the meta kernel, whose strides later views assume.
            tensor_for(view).copy_(result)
