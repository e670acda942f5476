"""Reads pickles without running code from them."""

from __future__ import annotations

import collections
import io
import pickle
import types
import zipfile
from collections.abc import Callable, Mapping
from typing import IO, Any, Literal

import torch

from lightning_shard._compat.checkpoint_private import REBUILD_SUBCLASS, TENSOR_REBUILDERS
from lightning_shard.checkpoint.errors import CheckpointError
from lightning_shard.checkpoint.limits import reading
from lightning_shard.checkpoint.tree import dotted, nodes_of

# Lightning's `weights_only`, or "skip": an object of a foreign class is read as an inert `Skipped`.
Trust = bool | Literal["skip"] | None


class Skipped:
    """Stands for an object whose class was not imported. It swallows whatever the pickle builds it from."""

    origin = ""

    def __new__(cls, *args: Any, **kwargs: Any) -> Skipped:
        return super().__new__(cls)

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> Skipped:
        return self

    __init__ = __setstate__ = __setitem__ = append = extend = add = _ignore


def is_skipped(value: object) -> bool:
    """Whether it stands for a foreign object, or for a foreign class or function."""
    return issubclass(value if isinstance(value, type) else type(value), Skipped)


def refuse_skipped(checkpoint: Any, label: object, other_remedy: str = "") -> None:
    """For a checkpoint that is about to be copied."""
    for keys, node in nodes_of(checkpoint, object):
        if is_skipped(node):
            raise CheckpointError(
                f"{dotted(keys)} in {label} is a {node.origin}, and copying it would run that code. Pass --trust to "
                f"allow that{other_remedy}."
            )


def _without_attributes(rebuild: Callable[..., Any], kind: Any, args: Any, attributes: Any) -> Any:
    """torch pickles a tensor with attributes, as DeepSpeed's buffers have, in the way of a subclass."""
    is_plain = getattr(kind, "origin", None) == "torch.Tensor"
    return rebuild(*args) if is_plain else type("Skipped", (Skipped,), {"origin": ".".join(REBUILD_SUBCLASS)})()


_HARMLESS: dict[tuple[str, str], Callable[..., Any]] = {
    **TENSOR_REBUILDERS,
    REBUILD_SUBCLASS: _without_attributes,
    ("torch", "Size"): torch.Size,
    ("torch", "device"): torch.device,
    ("collections", "Counter"): collections.Counter,
    ("__builtin__", "set"): set,
    ("_codecs", "encode"): str.encode,
}


def _copy_of(function: Callable[..., Any]) -> Callable[..., Any]:
    """A pickle can set attributes on what it looks up, so it is not handed torch's own functions."""
    return lambda *args: function(*args)


class _SkippingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module, name) in _HARMLESS:
            return _copy_of(_HARMLESS[module, name])
        if (module, name) == ("torch.storage", "UntypedStorage"):
            return torch.UntypedStorage
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        return type("Skipped", (Skipped,), {"origin": f"{module}.{name}"})


_SKIPPING_PICKLE = types.ModuleType("skipping_pickle")
_SKIPPING_PICKLE.Unpickler = _SkippingUnpickler  # type: ignore[attr-defined]


def load_object(source: str | bytes, label: object, weights_only: Trust) -> Any:
    """`torch.load` to the host, of bytes or of a local file, which is mapped. Errors name `label`.

    It verifies nothing: open the source as an `Archive` first.
    """

    def load(**options: Any) -> Any:
        if isinstance(source, bytes):
            return torch.load(io.BytesIO(source), map_location="cpu", **options)
        return torch.load(source, map_location="cpu", mmap=is_zip, **options)

    with reading(label), io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as stream:
        is_zip = is_archive(stream, label)
        try:
            try:
                return load(weights_only=True if weights_only == "skip" else weights_only)
            except pickle.UnpicklingError:
                if weights_only != "skip" or not is_zip:
                    raise
                return load(weights_only=False, pickle_module=_SKIPPING_PICKLE)
        except pickle.UnpicklingError as error:
            # torch's own message runs over many lines, and lists the classes that it refused.
            raise pickle.UnpicklingError(
                f"{label} is damaged, or holds objects whose loading would run code. If you trust it, pass "
                "weights_only=False beside ckpt_path, or --trust to lightning-shard."
                + ("" if weights_only == "skip" else f"\n{error}")
            ) from error


def is_archive(stream: IO[bytes], label: object) -> bool:
    """Whether it is torch's zip format, and not the older row of pickles. Anything else is refused."""
    head = stream.read(2)
    if head != b"PK":
        if head[:1] != pickle.PROTO:
            raise CheckpointError(f"{label} is {'not a checkpoint: torch.save did not write it' if head else 'empty'}.")
        return False
    if not zipfile.is_zipfile(stream):
        raise CheckpointError(f"{label} is truncated: the index at its end is missing. Use an earlier checkpoint.")
    return True


class RestrictedUnpickler(pickle.Unpickler):
    """For data that may name nothing but dtypes and the `allowed` (module, name) pairs.

    Its base is taken at import: while Lightning restores a run, `pickle.Unpickler` is a slow one in Python.
    """

    def __init__(self, data: bytes, allowed: Mapping[tuple[str, str], Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._allowed = allowed

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if (module, name) not in self._allowed:
            raise pickle.UnpicklingError(f"it names {module}.{name}, which has no place there")
        return self._allowed[module, name]
