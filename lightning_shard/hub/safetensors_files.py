"""Safetensors in the layout of the Hugging Face hub: one file, or several and an index."""

from __future__ import annotations

import json
import re
import struct
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO

import torch
from torch import Tensor

from lightning_shard.checkpoint.errors import CheckpointError, printable, some
from lightning_shard.checkpoint.files import Drafts, Location, new_token, raw_bytes, writing
from lightning_shard.checkpoint.full import load_full
from lightning_shard.checkpoint.index import Chunk, Entry, Span
from lightning_shard.checkpoint.limits import read_json
from lightning_shard.checkpoint.ranges import RangeReader
from lightning_shard.progress import progress
from lightning_shard.values import StoredValue, read_box

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
MAX_FILE_BYTES = 5 * 10**9
_WEIGHT_FILES = re.compile(r"model(-\d+-of-\d+(-[0-9a-f]{8})?)?\.safetensors")
_METADATA = "__metadata__"
_LONGEST_HEADER = 100 * 10**6  # that the library reads

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}


def open_weights(path: Path) -> dict[str, StoredValue]:
    """The tensors of a model's folder, or of one safetensors file. Only the headers are read."""
    if path.is_file():
        return open_file(path)
    if not path.is_dir():
        raise FileNotFoundError(
            f"{path} is not a folder. For a model on the hub, pass huggingface_hub.snapshot_download(name)."
        )
    if (path / WEIGHTS).exists():
        return open_file(path / WEIGHTS)
    if not (path / INDEX).exists():
        raise FileNotFoundError(
            f"{path} holds neither {WEIGHTS} nor {INDEX}. For other files, use lightning_shard.from_pretrained."
        )
    index = read_json(Location.of(path / INDEX))
    homes = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(homes, dict) or not homes or not all(isinstance(name, str) for name in homes.values()):
        raise CheckpointError(f"{path / INDEX} has no 'weight_map' from keys to files.")
    # Links are followed all the same: the hub's cache consists of them.
    for name in homes.values():
        if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts or not name.isprintable():
            raise CheckpointError(f"{path / INDEX} names {printable(name)}, which is not a file within its folder.")
    contents = {name: open_file(path / name) for name in dict.fromkeys(homes.values())}
    for key, name in homes.items():
        if key not in contents[name]:
            raise CheckpointError(f"{path / INDEX} places {printable(key)} in {name}, which does not hold it.")
    return {key: contents[name][key] for key, name in homes.items()}


def open_file(file: Path) -> dict[str, StoredValue]:
    """The library judges the header. It does not tell where the values lie, which reading into place needs."""
    from safetensors import SafetensorError, safe_open  # Training works without the package.

    if not file.is_file():
        raise FileNotFoundError(f"The weights file {file} is missing.")
    if file.suffix == ".bin":  # the Hub's older format, which is mapped
        weights = load_full(file, weights_only=True)
        return {key: StoredValue(each.shape, each.dtype, partial(read_box, each)) for key, each in weights.items()}
    try:
        with safe_open(file, "pt") as contents:
            keys = contents.keys()
        with file.open("rb") as stream:
            (length,) = struct.unpack("<Q", stream.read(8))
            header = json.loads(stream.read(length))
    except (SafetensorError, ValueError) as error:
        raise CheckpointError(f"{file} is truncated or not a safetensors file: {printable(error)}") from error
    real = Location.of(file.resolve())
    reader = RangeReader(real.parent, real.watch())
    values = {}
    for key in keys:
        code, shape, (start, end) = (header[key][field] for field in ("dtype", "shape", "data_offsets"))
        if code not in DTYPES:
            raise CheckpointError(f"{printable(key)} in {file} has dtype {code}, which is not supported.")
        chunk = Chunk((0,) * len(shape), tuple(shape), Span(real.name, 8 + length + start, end - start))
        values[key] = reader.value(Entry(tuple(shape), DTYPES[code], [chunk]))
    return values


def require_storable(outlines: Mapping[str, Tensor], label: object) -> None:
    """Refuses what the format has no place for."""
    faults = [f"{name} ({tensor.dtype})" for name, tensor in outlines.items() if tensor.dtype not in DTYPE_CODES]
    faults += [
        f"the key {name}" for name in outlines if name == _METADATA or name.encode(errors="ignore").decode() != name
    ]
    if faults:
        raise CheckpointError(f"safetensors cannot hold {some(faults)} of {label}. Export a full checkpoint.")


def _write_file(stream: IO[bytes], outlines: Mapping[str, Tensor], fetch: Callable[[str], Tensor]) -> None:
    """Writes tensors of the shapes and dtypes of `outlines`, fetching one at a time.

    The library's own writer needs all of a file's tensors in memory at once, and a local path.
    """
    # Wide dtypes go first, so that every tensor is aligned without padding, which the format forbids.
    keys = sorted(outlines, key=lambda key: -outlines[key].element_size())
    header: dict[str, object] = {_METADATA: {"format": "pt"}}
    end = 0
    for key in keys:
        outline = outlines[key]
        start, end = end, end + outline.numel() * outline.element_size()
        header[key] = {"dtype": DTYPE_CODES[outline.dtype], "shape": list(outline.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _LONGEST_HEADER:
        raise CheckpointError(f"safetensors cannot hold {len(text):,} bytes of keys in a file: {some(keys, 1)}.")
    stream.write(struct.pack("<Q", len(text)) + text)
    for key in keys:
        if outlines[key].numel():
            stream.write(raw_bytes(fetch(key).contiguous()))


def is_plain_float(dtype: torch.dtype) -> bool:
    """Integers and 8-bit floats are the codes of quantised weights, or counts."""
    return dtype.is_floating_point and dtype.itemsize > 1


def cast_outline(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    dtype = dtype if dtype and is_plain_float(tensor.dtype) else tensor.dtype
    return torch.empty(tensor.shape, dtype=dtype, device="meta")


def cast(tensor: Tensor, dtype: torch.dtype | None, name: str) -> Tensor:
    """Refuses to turn a finite value into an infinite one."""
    if dtype is None or dtype == tensor.dtype or not is_plain_float(tensor.dtype):
        return tensor
    result = tensor.detach().to(dtype)
    if result.numel() and not all(end.isfinite() for end in result.aminmax()):
        overflowed = tensor[result.isinf() & tensor.isfinite()]
        if overflowed.numel():
            raise CheckpointError(f"{name} holds {overflowed[0].item():g}, which {dtype} cannot. Pick a wider dtype.")
    return result


def split(outlines: Mapping[str, Tensor], max_file_bytes: int, folder: Location) -> dict[str, dict[str, Tensor]]:
    """Files by name. A tensor above the limit gets one to itself.

    Several files never take the names of those in `folder`, so replacing the index switches to all of them at once.
    """
    groups: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, outline in outlines.items():
        if groups[-1] and size + outline.nbytes > max_file_bytes:
            groups.append({})
            size = 0
        groups[-1][name] = outline
        size += outline.nbytes
    if len(groups) == 1:
        return {WEIGHTS: groups[0]}
    stems = [f"model-{number:05}-of-{len(groups):05}" for number in range(1, len(groups) + 1)]
    token = f"-{new_token()}" if any((folder / f"{stem}.safetensors").exists() for stem in stems) else ""
    return {f"{stem}{token}.safetensors": group for stem, group in zip(stems, groups, strict=True)}


def stale_files(folder: Location, files: Collection[str], also: Collection[str] = ()) -> list[Location]:
    """The weights in `folder` that these `files` supersede."""
    stale = {*also, *([INDEX] if len(files) == 1 else [])}
    present = folder.names() if folder.exists() else []
    return [folder / name for name in present if (name in stale or _WEIGHT_FILES.fullmatch(name)) and name not in files]


def write_folder(
    folder: Location,
    groups: Mapping[str, Mapping[str, Tensor]],
    fetch: Callable[[str], Tensor],
    texts: Mapping[str, bytes],
) -> None:
    """Writes the files of weights, the `texts`, and an index if need be. None takes its name until all are written."""
    sizes = {file: sum(outline.nbytes for outline in group.values()) for file, group in groups.items()}
    if len(groups) > 1:
        homes = {name: file for file, group in groups.items() for name in group}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": homes}
        texts = {**texts, INDEX: json.dumps(index, indent=2).encode() + b"\n"}
    with writing(folder), Drafts() as drafts, progress("Exporting", sum(sizes.values())) as bar:

        def counted(name: str) -> Tensor:
            tensor = fetch(name)
            bar.update(tensor.nbytes)
            return tensor

        for file, group in groups.items():
            with drafts.file(folder / file, sizes[file]) as stream:
                _write_file(stream, group, counted)
        for file, text in texts.items():
            with drafts.file(folder / file) as stream:
                stream.write(text)
