"""The `activation_offload` option: between forward and backward, the inputs of checkpointed blocks lie on the host.

An input goes down while its block computes. The block needs it for that long anyway, so the copy is awaited when the
block returns, and none is under way at any other point of forward. In backward a block's inputs come up while the block
after it is worked on. The copies belong to the autograd graph alone, and are freed with it.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lightning_shard._compat import torch_private
from lightning_shard.engine.comm.streams import Copy
from lightning_shard.engine.params.transient import Transient
from lightning_shard.kernels.host import is_accelerator


class ActivationOffload(Transient):
    """One model's."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._latest: list[weakref.ref[_Stored]] = []  # the inputs of the block that ran last

    @torch.compiler.disable
    def checkpoint(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """As torch's `checkpoint`, for `function(*args, **kwargs)`."""
        tensors: dict[int, Tensor] = {}  # a tensor that is passed twice must come back as one
        slots = _replace(Tensor, lambda tensor: self._slot_for(tensor, tensors), (args, kwargs))
        before = self._latest
        with contextlib.ExitStack() as copies:
            stored = {key: self._store(tensor, copies) for key, tensor in tensors.items()}
            self._latest = list(map(weakref.ref, stored.values()))
            given = [(args, kwargs)]  # The first call gets the caller's own lists and dicts, since it may add to them.
            copies.callback(given.clear)

            def run(*_: Any) -> Any:
                args, kwargs = given.pop() if given else _with_fetched(slots, stored, before)
                return function(*args, **kwargs)

            # From its arguments torch learns whose random state and autocast to restore. It also notices edits of them.
            kept = [leaf for leaf in torch_private.tree_leaves(slots[0]) if isinstance(leaf, Tensor)]
            return checkpoint(run, torch.empty(0, device=self._device), *kept, use_reentrant=False)

    def allocate_on_host(self, like: Tensor) -> Tensor:
        return torch.empty(len(like), dtype=like.dtype, device="cpu", pin_memory=is_accelerator(self._device))

    def _slot_for(self, tensor: Tensor, tensors: dict[int, Tensor]) -> Any:
        """A tensor without a graph, such as a mask, is usually shared by all blocks, and so stays."""
        is_plain = tensor.layout is torch.strided and not tensor.is_nested and self._is_movable(tensor)
        if not (is_plain and tensor.grad_fn is not None and tensor.device == self._device and tensor.numel()):
            return tensor
        tensors[id(tensor)] = tensor
        return _Slot(id(tensor))

    def _is_movable(self, tensor: Tensor) -> bool:
        return type(tensor) is Tensor and not (tensor.is_conj() or tensor.is_neg())

    def _store(self, tensor: Tensor, copies: contextlib.ExitStack) -> _Stored:
        """What the block before was given too, such as an encoder's output, is on the host already."""
        for stored in filter(None, (reference() for reference in self._latest)):
            if stored.source() is tensor and stored.version == torch_private.version_of(tensor):
                break
        else:
            span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            memory = tensor.detach().as_strided((span,), (1,))
            stored = _Stored(tensor, self.allocate_on_host(memory), memory)
            copies.callback(stored.download.wait)
        copies.callback(stored.note_edit, tensor)
        return stored


class _Slot:
    """Stands for an offloaded tensor among a block's arguments."""

    def __init__(self, key: int) -> None:
        self.key = key


def _replace(kind: type, function: Callable[[Any], Any], values: Any) -> Any:
    """Containers of other classes stay as they are, with whatever they hold."""
    if isinstance(values, kind):
        return function(values)
    if type(values) is dict:
        return {key: _replace(kind, function, each) for key, each in values.items()}
    if type(values) in (tuple, list):
        return type(values)(_replace(kind, function, each) for each in values)
    return values


class _Stored:
    """One input. It keeps its strides, since kernels are chosen by them and the results must not change."""

    def __init__(self, tensor: Tensor, host: Tensor, memory: Tensor) -> None:
        self.source = weakref.ref(tensor)
        self.version = torch_private.version_of(tensor)
        self.host = host
        self.device = tensor.device
        self.download = Copy("to host", host, memory)
        self._layout = tensor.shape, tensor.stride()
        self._was_edited = False
        self._upload: Callable[[], _Upload | None] = lambda: None

    def note_edit(self, tensor: Tensor) -> None:
        self._was_edited |= torch_private.version_of(tensor) != self.version

    def prefetch(self) -> _Upload:
        upload = self._upload()
        if upload is None or upload.memory is None:
            upload = _Upload(self)
            self._upload = weakref.ref(upload)
            if torch_private.in_backward():
                # Only this callback holds it. Autograd drops that when the pass ends, also by an exception.
                torch_private.at_end_of_backward(upload.take)  # type: ignore[arg-type]
        return upload

    def restore(self, upload: _Upload) -> Tensor:
        if self._was_edited:
            raise RuntimeError(
                "An input of a checkpointed block has been modified by an inplace operation in that block, so the "
                "block cannot be computed again. Clone the input first."
            )
        memory = upload.take()
        assert memory is not None
        return memory.as_strided(*self._layout).detach().requires_grad_()


class _Upload:
    def __init__(self, stored: _Stored) -> None:
        self.memory: Tensor | None = None
        self._stream = torch.accelerator.current_stream(stored.device) if is_accelerator(stored.device) else None
        memory = torch.empty_like(stored.host, device=stored.device)
        self._copy = Copy("to device", memory, stored.host, after=stored.download)
        self.memory = memory

    def take(self) -> Tensor | None:
        """Hands the memory over, once. The stream that allocated it must not use it again before the copy is done."""
        memory, self.memory = self.memory, None
        if memory is not None and self._stream is not None:
            self._copy.wait()
            if torch.accelerator.current_stream(memory.device) != self._stream:
                memory.record_stream(torch.accelerator.current_stream(memory.device))
                with self._stream:
                    self._copy.wait()
        return memory

    __del__ = take


def _with_fetched(slots: Any, stored: dict[int, _Stored], before: list[weakref.ref[_Stored]]) -> Any:
    uploads = {key: each.prefetch() for key, each in stored.items()}
    tensors = {key: each.restore(uploads[key]) for key, each in stored.items()}
    for earlier in filter(None, (reference() for reference in before)):
        earlier.prefetch()
    return _replace(_Slot, lambda slot: tensors[slot.key], slots)
