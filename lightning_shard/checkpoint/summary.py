"""What a checkpoint holds and whether it is complete: `lightning-shard inspect`."""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_shard.checkpoint.errors import CheckpointError, printable, readable_size
from lightning_shard.checkpoint.files import Location, PathLike
from lightning_shard.checkpoint.folder import refuse_foreign
from lightning_shard.checkpoint.tree import dotted, nodes_of, tie_key
from lightning_shard.checkpoint.unpickling import Trust
from lightning_shard.checkpoint.verified import opened, weights_of
from lightning_shard.checkpoint.version import check_version

_WIDEST_COLUMN = 100


def summarise(path: PathLike, weights_only: Trust = "skip", verify: bool = False) -> dict[str, Any]:
    """A description made of JSON's types. With `verify`, every byte is read and compared with its checksum."""
    location = Location.of(path)
    if not location.exists():
        raise FileNotFoundError(f"{location} does not exist.")
    is_sharded = location.is_folder()
    if is_sharded:
        refuse_foreign(location)  # It is not incomplete, which would invite deleting it.
    sizes = location.file_sizes() if is_sharded else {location.name: location.size()}
    problems: list[str] = []
    checkpoint: Mapping[str, Any] = {}
    version, weights, optimizers = None, [], []
    try:
        with opened(location, weights_only) as verified:
            checkpoint = verified.checkpoint
            version = check_version(checkpoint, location)
            weights = _describe(weights_of(checkpoint, location))
            if isinstance(states := checkpoint.get("optimizer_states"), list):
                optimizers = [_totals(_describe(state)) for state in states]
            if verify:
                verified.verify_all()
                if not verified.has_checksums:
                    problems.append(f"{location} cannot be verified: it has no checksums.")
    except (CheckpointError, pickle.UnpicklingError) as error:
        problems.append(str(error))

    return {
        "path": str(location),
        "format": "sharded" if is_sharded else "full",
        "format_version": version,
        "complete": not problems,
        "problems": problems,
        "epoch": _plain(checkpoint.get("epoch")),
        "global_step": _plain(checkpoint.get("global_step")),
        "files": len(sizes),
        "bytes": sum(sizes.values()),
        "weights": _totals(weights),
        "optimizers": optimizers,
        "tensors": weights,
    }


def _plain(value: object) -> int | None:
    return value if isinstance(value, int) and abs(value) < 2**63 else None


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
    lines = [f"{label:<10} {printable(text)}" for label, text in facts]

    shown = [{**row, "name": printable(row["name"])} for row in summary["tensors"][:limit]]
    if shown:
        lines.append("")
        names, shapes = (
            min(_WIDEST_COLUMN, max(len(str(row[column])) for row in shown)) for column in ("name", "shape")
        )
        for row in shown:
            size = f"tied to {printable(row['tied_to'])}" if row["tied_to"] else readable_size(row["bytes"])
            lines.append(f"{row['name']:<{names}}  {row['shape']!s:<{shapes}}  {row['dtype']:<8}  {size}")
    if hidden := len(summary["tensors"]) - len(shown):
        lines.append(f"... and {hidden} more; --all lists them")
    return "\n".join(lines)
