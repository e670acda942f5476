"""`describe`: how a model is sharded, as a table and as data."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_shard._compat.torch_private import own_parameters
from lightning_shard.checkpoint.errors import readable_size, some
from lightning_shard.engine.engine import Engine, engine_of
from lightning_shard.engine.hooks import fusing, stock_layers
from lightning_shard.engine.params.bucket import Bucket, sharded_param_of
from lightning_shard.engine.plan.components import components_of, elements_of
from lightning_shard.engine.plan.footprint import Footprint, footprint, wire_dtype_of
from lightning_shard.engine.plan.half_copies import exact_parameters, origin_of
from lightning_shard.engine.plan.selection import select_modules

_MOST_ROWS = 24


@dataclass(frozen=True)
class BucketDescription:
    """Parameters that travel together. Bytes are this rank's, for weights, gradients and Adam-sized state."""

    name: str  # as in profiler traces
    unit: int | None  # None: the weights are whole on every rank
    parameters: tuple[str, ...]
    elements: int
    weight_dtype: str
    master_dtype: str
    grad_dtype: str | None  # None: frozen
    wire_dtype: str | None  # in which its gradients travel
    whole_tensors: bool  # each tensor's master and state lie on one rank, because the optimizer needs them whole
    device_bytes: int
    host_bytes: int


@dataclass(frozen=True)
class UnitDescription:
    """Parameters that stage 3 gathers together."""

    modules: tuple[str, ...]  # whose forward gathers them
    buckets: tuple[int, ...]
    elements: int
    gathered_bytes: int


@dataclass(frozen=True)
class Description:
    """Print it for a table. The three dicts give a reason for each name."""

    summary: str
    stage: int
    dtype: str
    device_bytes: int
    host_bytes: int
    ddp_bytes: int
    units: tuple[UnitDescription, ...]
    buckets: tuple[BucketDescription, ...]
    fp32: dict[str, str]  # parameters that stayed fp32 in a run with a half dtype
    whole: dict[str, str]  # parameters whose weights are whole on every rank
    unfused: dict[str, str]  # linear layers and embeddings that do not add straight into `main_grad`
    whole_subclass_bytes: int = 0  # of frozen tensor subclasses that every rank holds whole; part of `device_bytes`

    def as_dict(self) -> dict[str, Any]:
        """Plain values, which `json.dumps` takes."""
        return asdict(self)

    def __str__(self) -> str:
        parts = [self.summary]
        if self.units:
            rows = [
                [str(index), some(unit.modules or ["-"], 2), f"{unit.elements:,}", readable_size(unit.gathered_bytes)]
                for index, unit in enumerate(self.units)
            ]
            parts.append(_table(["Unit", "Gathered by", "Elements", "Gathered size"], rows))
        dtypes = ["Weights", "Masters", "Gradients", "Wire"]
        head = ["Bucket", "Parameters", "Elements", *dtypes, "Cut", "On device", "On host"]
        parts.append(_table(head, list(map(_row, self.buckets))))
        for title, reasons in (("Stayed fp32", self.fp32), ("Stayed whole", self.whole), ("Unfused", self.unfused)):
            lines = []
            for reason in dict.fromkeys(reasons.values()):
                names = some((name for name in reasons if reasons[name] == reason), 3)
                lines.append(textwrap.fill(f"{reason}: {names}", 120, initial_indent="  ", subsequent_indent="    "))
            parts += ["\n".join([f"{title}:", *lines])] if lines else []
        return "\n\n".join(parts)

    __repr__ = __str__


def describe(model: nn.Module) -> Description:
    """How `model` is sharded, as this rank sees it. It needs no other rank, and reads no weight."""
    engines = {engine for module in model.modules() if (engine := engine_of(module)) is not None}
    if not engines:
        raise ValueError(
            "This model is not sharded now. Call describe while it is: in a hook such as on_train_start, or after "
            "fabric.setup or shard_optimizer. Before a run, lightning_shard.plan(model) gives the memory."
        )
    if len(engines) > 1:
        raise ValueError("This module holds several models that were sharded separately. Describe one at a time.")
    (engine,) = engines
    settings, buckets = engine.settings, engine.weights.buckets
    total = _footprint(engine)
    return Description(
        summary=summary(engine),
        stage=settings.stage,
        dtype=settings.precision.dtype,
        device_bytes=total.device,
        host_bytes=total.host,
        ddp_bytes=total.ddp,
        units=tuple(_units(engine)),
        buckets=tuple(map(_bucket, buckets)),
        fp32=dict(_fp32(engine)),
        whole=dict(_whole(engine)),
        unfused=dict(_unfused(engine)),
        whole_subclass_bytes=engine.quantised.whole_bytes()[0],
    )


def summary(engine: Engine) -> str:
    """The line that is printed at set-up."""
    settings, mesh = engine.settings, engine.mesh
    precision = settings.precision
    bytes_ = _footprint(engine)
    ranks = f"{mesh.network.size} rank{'s' * (mesh.network.size > 1)}"
    if mesh.shards != mesh.network.size:
        ranks += f" ({mesh.replicas} replicas x {mesh.shards} shards x {mesh.tensor_parallel_size} tensor-parallel)"
    if settings.context_parallel_size > 1:
        ranks += f"; {settings.context_parallel_size} ranks share each sequence"
    if settings.expert_parallel_size > 1:
        ranks += f"; experts are spread over {settings.expert_parallel_size} ranks"
    if settings.activation_offload:
        ranks += "; the inputs of checkpointed blocks wait on the host"
    what = "weights, gradients and Adam-sized state" if engine.optimizers else "weights"
    host = f", and up to {readable_size(bytes_.host)} on the host" if bytes_.host else ""
    threads = torch.get_num_threads() if settings.offload and engine.optimizers else 0
    update = f" The update runs on {threads} CPU thread{'s' * (threads > 1)} per rank." if threads else ""
    return (
        f"lightning_shard: stage {settings.stage}, {precision.dtype}{f' {precision.level}' * bool(precision.half)}, "
        f"{ranks}. A rank holds {readable_size(bytes_.device)} of {what}{host}; "
        f"under DDP it would hold {readable_size(bytes_.ddp)}.{update}{_subclasses(engine)}"
    )


def _footprint(engine: Engine) -> Footprint:
    held = footprint([bucket.layout for bucket in engine.weights.buckets], engine.settings, engine.mesh.shard)
    whole = sum(engine.quantised.whole_bytes())
    return replace(held, device=held.device + whole, ddp=held.ddp + whole)


def _subclasses(engine: Engine) -> str:
    """Sentences on the frozen tensor subclasses, if there are any."""

    def counted(weights: Iterable[Tensor]) -> str:
        return ", ".join(f"{count} {name}" for name, count in Counter(type(each).__name__ for each in weights).items())

    sharded, whole = engine.quantised.sharded, engine.quantised.whole
    text = f" Quantised weights that are sharded: {counted(sharded)}." if sharded else ""
    if whole:
        names = [name for name, param in engine.root.named_parameters() if param in whole]
        size = readable_size(engine.quantised.whole_bytes()[0])
        text += f" Whole on every rank, and counted above: {size} in {counted(whole)} ({some(names, 2)})."
    return text


def _bucket(bucket: Bucket) -> BucketDescription:
    key, held = bucket.key, footprint([bucket.layout], bucket.context.settings, bucket.mesh.shard)
    return BucketDescription(
        name=bucket.name,
        unit=key.unit,
        parameters=tuple(sharded.name for sharded in bucket.sharded_params),
        elements=sum(sharded.numel for sharded in bucket.sharded_params),
        weight_dtype=_name(key.dtype),
        master_dtype=_name(key.master_dtype),
        grad_dtype=None if key.grad_dtype is None else _name(key.grad_dtype),
        wire_dtype=None if key.grad_dtype is None else _name(wire_dtype_of(key, bucket.context.settings)),
        whole_tensors=key.whole_cut,
        device_bytes=held.device,
        host_bytes=held.host,
    )


def _units(engine: Engine) -> Iterator[UnitDescription]:
    buckets, needs = engine.weights.buckets, engine.unit_plan.needs
    names = {module: name or type(module).__name__ for name, module in engine.root.named_modules()}
    for number in range(engine.unit_plan.count):
        own = {index: bucket for index, bucket in enumerate(buckets) if bucket.key.unit == number}
        yield UnitDescription(
            modules=tuple(name for module, name in names.items() if number in needs.get(module, ())),
            buckets=tuple(own),
            elements=sum(sharded.numel for bucket in own.values() for sharded in bucket.sharded_params),
            gathered_bytes=sum(bucket.size * bucket.key.dtype.itemsize for bucket in own.values()),
        )


def _fp32(engine: Engine) -> Iterator[tuple[str, str]]:
    root, precision = engine.root, engine.settings.precision
    reasons = {id(param): reason for param, reason in exact_parameters(root, engine.settings)}
    for sharded in engine.weights.sharded_params:
        if id(sharded.param) not in engine.parameter_ids:
            reasons[id(sharded.param)] = "the scales of a quantised weight"
        if precision.half is not None and sharded.bucket.key.dtype == torch.float32:
            reason = reasons.get(id(sharded.param), "small, and no matrix of a stock layer")
            yield sharded.name, "level='O1' casts no weight" if precision.weight_dtype is None else reason


def _whole(engine: Engine) -> Iterator[tuple[str, str]]:
    root, settings = engine.root, engine.settings
    named = select_modules("replicated_classes", root, settings.replicated_classes if settings.stage == 3 else ())
    replicated = {id(param) for module in named for param in module.parameters()}
    for name, param in root.named_parameters():
        sharded = sharded_param_of(param)
        owners = engine.quantised.whole.get(param)
        if param in engine.quantised.sharded:
            continue
        if owners is not None and not components_of(param, owners):
            yield name, f"a frozen {type(param).__name__}, which cannot be sharded"
        elif sharded is None and owners is None:
            is_known = id(param) in engine.parameter_ids
            yield name, "on DDP's list of parameters to ignore" if is_known else "added to the model after set-up"
        elif not settings.shards_parameters:
            yield name, "only stage 3 shards weights"
        elif sharded is None or sharded.unit is None:
            if id(param) in replicated:
                yield name, "named in replicated_classes"
            elif (elements_of(param) if sharded is None else sharded.numel) < max(settings.persist_below, 1):
                yield name, f"fewer elements than persist_below={settings.persist_below:,}"
            elif sharded is None:
                yield name, "its components are small, or another weight shares them"
            else:
                yield name, "in a TorchScript module, which takes no hooks"


def _unfused(engine: Engine) -> Iterator[tuple[str, str]]:
    chosen = engine.settings.fuse_grad_accumulation
    for name, module in engine.root.named_modules():
        is_stock = not isinstance(module, torch.jit.ScriptModule) and origin_of(type(module).forward) in fusing.FUSABLE
        if not (is_stock or isinstance(module, nn.Linear | nn.Embedding)):
            continue
        reason: str | None
        if not chosen:
            reason = "fuse_grad_accumulation=False"
        elif not is_stock:
            reason = "its class has a forward of its own"
        elif (weight := sharded_param_of(own_parameters(module).get("weight"))) is None:
            reason = "its weight is computed, or is not sharded"
        elif (layer := vars(module).get(stock_layers.ATTRIBUTE)) is None or layer.fusion is None:
            reason = fusing.obstacle(weight, by_size=chosen == "auto") or "its forward has been replaced"
        else:
            reason = layer.fusion.obstacle()
        if reason is not None:
            yield name or type(module).__name__, reason


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _row(bucket: BucketDescription) -> list[str]:
    return [
        bucket.name.removeprefix("bucket "),
        str(len(bucket.parameters)),
        f"{bucket.elements:,}",
        bucket.weight_dtype,
        bucket.master_dtype,
        bucket.grad_dtype or "frozen",
        bucket.wire_dtype or "-",
        "by tensor" if bucket.whole_tensors else "even",
        *(readable_size(size) if size else "-" for size in (bucket.device_bytes, bucket.host_bytes)),
    ]


def _table(head: list[str], rows: list[list[str]]) -> str:
    """The middle of a long table is left out, as blocks repeat."""
    half, left_out = _MOST_ROWS // 2, len(rows) - _MOST_ROWS
    if left_out > 1:
        rows = [*rows[:half], [f"({left_out} more)", *[""] * (len(head) - 1)], *rows[-half:]]
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (head, *rows))
