"""What a checkpoint holds and whether it is complete: `lightning-shard inspect`."""

from __future__ import annotations

import io
import pickle
import zipfile
from collections import Counter
from collections.abc import Mapping
from typing import IO, Any

from torch import Tensor

from lightning_shard.checkpoint import folder as layout
from lightning_shard.checkpoint.errors import CheckpointError
from lightning_shard.checkpoint.files import Location, PathLike
from lightning_shard.checkpoint.full import load_full
from lightning_shard.checkpoint.sharded_reader import assemble, read_contents, read_span
from lightning_shard.checkpoint.tree import dotted, nodes_of, tie_key
from lightning_shard.checkpoint.unpickling import Trust
from lightning_shard.checkpoint.version import KEY


def summarise(path: PathLike, weights_only: Trust = "skip", verify: bool = False) -> dict[str, Any]:
    """A description made of JSON's types. With `verify`, every byte is read and compared with its checksum."""
    location = Location.of(path)
    if not location.exists():
        raise FileNotFoundError(f"{location} does not exist.")
    is_sharded = location.is_folder()
    files = [location / name for name in location.names()] if is_sharded else [location]
    problems: list[str] = []
    checkpoint: Mapping[str, Any] = {}
    try:
        if is_sharded:
            checkpoint = _open_sharded(location, weights_only, verify, problems)
        else:
            checkpoint = load_full(location, weights_only)
            if verify:
                with location.open() as stream:
                    problems += _checksum_faults(stream, str(location))
    except (CheckpointError, pickle.UnpicklingError) as error:
        problems = problems or [str(error)]

    weights = _describe(weights_of(checkpoint))
    states = checkpoint.get("optimizer_states")
    optimizers = [_totals(_describe(state)) for state in states] if isinstance(states, list) else []
    return {
        "path": str(location),
        "format": "sharded" if is_sharded else "full",
        "format_version": checkpoint[KEY]["format_version"] if KEY in checkpoint else None,
        "complete": not problems,
        "problems": problems,
        "epoch": _plain(checkpoint.get("epoch")),
        "global_step": _plain(checkpoint.get("global_step")),
        "files": len(files),
        "bytes": sum(file.size() for file in files if not file.is_folder()),
        "weights": _totals(weights),
        "optimizers": optimizers,
        "tensors": weights,
    }


def weights_of(checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
    """The state dict of a checkpoint. A file of `torch.save(model.state_dict())` is one itself."""
    weights = checkpoint.get("state_dict", checkpoint)
    return weights if isinstance(weights, Mapping) else {}


def _open_sharded(folder: Location, weights_only: Trust, verify: bool, problems: list[str]) -> dict[str, Any]:
    contents = read_contents(folder)
    problems += layout.faults(folder, contents.file_sizes())
    if verify and not problems:
        for span in sorted(contents.spans()):
            problems += _checksum_faults(io.BytesIO(read_span(folder, span)), f"{span.file} at byte {span.offset:,}")
    return assemble(folder, contents, weights_only, lazily=True)


def _checksum_faults(stream: IO[bytes], label: str) -> list[str]:
    try:
        with zipfile.ZipFile(stream) as archive:
            damaged = archive.testzip()
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
        return [f"{label} cannot be verified: {error}"]
    return [f"{label} is damaged: {damaged} does not match its checksum"] if damaged else []


def _plain(value: object) -> int | None:
    return value if isinstance(value, int) else None


def _describe(state: object) -> list[dict[str, Any]]:
    first_names: dict[object, str] = {}
    rows = []
    for path, tensor in nodes_of(state, Tensor):
        name = dotted(path)
        first = first_names.setdefault(tie_key(tensor), name)
        rows.append(
            {
                "name": name,
                "shape": list(tensor.shape),
                "dtype": str(tensor.dtype).removeprefix("torch."),
                "elements": tensor.numel(),
                "bytes": tensor.numel() * tensor.element_size(),
                "tied_to": None if first == name else first,
            }
        )
    return rows


def _totals(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Tied tensors count once."""
    rows = [row for row in rows if row["tied_to"] is None]
    return {
        "tensors": len(rows),
        "elements": sum(row["elements"] for row in rows),
        "bytes": sum(row["bytes"] for row in rows),
        "dtypes": dict(Counter(row["dtype"] for row in rows)),
    }


def readable_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.95:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def render(summary: Mapping[str, Any], limit: int | None) -> str:
    """The summary as text, with the first `limit` tensors."""

    def totals(part: Mapping[str, Any]) -> str:
        dtypes = "".join(f", {count} {dtype}" for dtype, count in part["dtypes"].items())
        return f"{part['elements']:,} elements, {readable_size(part['bytes'])}; {part['tensors']} tensors{dtypes}"

    version, files = summary["format_version"], summary["files"]
    facts = [
        ("path", summary["path"]),
        ("format", summary["format"] + (f", version {version}" if version else "")),
        ("complete", "yes" if summary["complete"] else "no"),
        *(("problem", problem) for problem in summary["problems"]),
        ("size", readable_size(summary["bytes"]) + (f" in {files} files" if files > 1 else "")),
    ]
    if summary["global_step"] is not None:
        facts.append(("step", f"{summary['global_step']} (epoch {summary['epoch']})"))
    if summary["tensors"]:
        facts.append(("weights", totals(summary["weights"])))
        facts += [("optimizer", totals(state)) for state in summary["optimizers"]] or [("optimizer", "not saved")]
    lines = [f"{label:<10} {text}" for label, text in facts]

    shown = summary["tensors"][:limit]
    if shown:
        lines.append("")
        names, shapes = (max(len(str(row[column])) for row in shown) for column in ("name", "shape"))
        for row in shown:
            size = f"tied to {row['tied_to']}" if row["tied_to"] else readable_size(row["bytes"])
            lines.append(f"{row['name']:<{names}}  {row['shape']!s:<{shapes}}  {row['dtype']:<8}  {size}")
    if hidden := len(summary["tensors"]) - len(shown):
        lines.append(f"... and {hidden} more; --all lists them")
    return "\n".join(lines)
