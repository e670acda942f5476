"""The private names of torch that checkpoint files contain, and fsspec's spelling of a local path."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from fsspec.implementations.local import LocalFileSystem
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import _StorageInfo

# Where `torch.distributed.checkpoint` finds one item: `StorageInfo(relative_path, offset, length)`.
StorageInfo = _StorageInfo

# The (module, name) pairs below are how pickles spell these objects. Files on disk fix them.
STORAGE_INFO_NAME = ("torch.distributed.checkpoint.filesystem", "_StorageInfo")
MEMORY_FORMAT_NAME = (metadata.__name__, "_MEM_FORMAT_ENCODING")
LAYOUT_NAME = ("torch.serialization", "_get_layout")
REBUILD_TENSOR = ("torch._utils", "_rebuild_tensor_v2")
REBUILD_SUBCLASS = ("torch._tensor", "_rebuild_from_type_v2")
STORAGE_DTYPES = {("torch", name): dtype for dtype, name in torch.storage._dtype_to_storage_type_map().items()}
TENSOR_REBUILDERS: dict[tuple[str, str], Callable[..., Any]] = {
    REBUILD_TENSOR: torch._utils._rebuild_tensor_v2,
    ("torch._utils", "_rebuild_tensor_v3"): torch._utils._rebuild_tensor_v3,
    ("torch._utils", "_rebuild_parameter"): torch._utils._rebuild_parameter,
}


def local_path(path: str) -> str:
    """The absolute path, as fsspec's local file system lists it."""
    return LocalFileSystem._strip_protocol(path)
