"""Lays a model out as the engine would under each setting, and picks the fastest that fits."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from lightning_shard.checkpoint.summary import readable_size
from lightning_shard.engine.params.bucket import sharded_param_of
from lightning_shard.engine.plan.components import awaits_quantisation, held_bytes
from lightning_shard.engine.plan.inspection import inspect_model
from lightning_shard.engine.plan.selection import Selector, select_modules
from lightning_shard.engine.plan.settings import DtypeName, Settings, require_choice, require_count, settings_from
from lightning_shard.hub.chunked_loss import is_chunked
from lightning_shard.planner import limits, long_sequences
from lightning_shard.planner.candidates import Replicated, Sharded, Training
from lightning_shard.planner.example import Example, LossFunction
from lightning_shard.planner.models import block_classes, model_of_size, one_tensor_parallel_part
from lightning_shard.planner.quantities import byte_count, parameter_count
from lightning_shard.planner.result import MOST_DEVICES, Option, Plan
from lightning_shard.planner.stand_ins import parameters_in
from lightning_shard.planner.timeline import DeviceType, Recorder

_SHARDED = {  # the stage, and whether it offloads
    "stage 1": (1, False),
    "stage 2": (2, False),
    "stage 3": (3, False),
    "stage 2, offload": (2, True),
    "stage 3, offload": (3, True),
}
# By what a step moves. Stage 1 reduces once a step, stage 2 in each backward, and DDP's all-reduce has fp32
# where they gather half weights. Stage 3 gathers twice, and offload crosses the host's bus and updates on the CPU.
_FASTEST_FIRST = ("stage 1", "stage 2", "DDP", "stage 3", "stage 2, offload", "stage 3, offload")
# The peak is that of live tensors. The CUDA context, NCCL's buffers and the allocator's gaps come on top.
_SHARE_KEPT_FREE = 0.1
_LAYOUT_OPTIONS = (
    *("level", "master_grad", "promote", "keep_fp32"),
    *("bucket_size", "unit_classes", "replicated_classes", "persist_below", "state_dtype"),
    *("activation_offload", "context_parallel_size", "expert_parallel_size"),
)
_ASSUMED_LOSS = "The model returns no loss, so its output is taken for the logits of a cross-entropy in fp32."
_RECURRENT = "cuDNN does not say what an RNN keeps for backward, so the peak may be off by more than a tenth."
_NOT_QUANTISED = "bitsandbytes has not yet quantised its layers, so they count whole. Call model.to(device) first."


def plan(
    model: nn.Module | int | float | str,
    devices: int = 1,
    memory: int | float | str | None = None,
    *,
    host_memory: int | float | str | None = None,
    reserve: int | float | str = 0,
    dtype: DtypeName = "bf16",
    moments: int = 2,
    muon: bool = False,
    tensor_parallel_size: int = 1,
    example_input: Any = None,
    loss_fn: LossFunction | None = None,
    activation_checkpointing: Sequence[Selector] | bool = (),
    chunk_loss: bool = False,
    accumulate_grad_batches: int = 1,
    device_type: DeviceType = "cuda",
    **options: Any,
) -> Plan:
    """A rank's bytes under DDP, each stage and offload, and the fastest setting that fits.

    Args:
        model: A module, which may be on the meta device and is left as it is, or a parameter count such as "7B".
        devices: The ranks that share the shards.
        memory: Of one device, in bytes or as a text such as "80GB".
        host_memory: For one rank. Without it, offload is taken to find room on the host, and building or saving
            the whole model to have as much as a device.
        reserve: Device memory to keep free. 0 stands for a tenth of it, and "0GB" for none.
        moments: The optimizer's tensors of state for each parameter: 2 for Adam and LAMB, 1 for SGD with momentum.
        muon: Muon trains the matrices of the blocks that the model repeats, and `moments` is for the other parameters.
        tensor_parallel_size: Splits a transformers model by its own `tp_plan`. The job has so many times `devices`.
        example_input: One rank's batch. With it, activations are counted. It goes to a LightningModule's
            `training_step`, or else to `forward`: a dict as keyword arguments, a tuple or a list as positional ones.
        loss_fn: Is called in their place, as `loss_fn(model, batch)`. An output that holds no loss is taken for logits.
        activation_checkpointing: As for the strategy, or True for the blocks that the model repeats.
        chunk_loss: Plans as if `chunk_loss(model)` had been called.
        accumulate_grad_batches: As for the Trainer. Above 1, gradients are held while activations peak.
        device_type: Whose autocast rules and kernels to plan for. No device is used.
        options: Those of `GroupShardedStrategy` and `GroupShardedPrecision` that change what a rank holds. With
            `context_parallel_size`, `example_input` is the whole batch of one group. `expert_parallel_size` applies
            to the rows of stage 3, with tokens spread evenly.
    """
    limits.require_within("devices", devices, limits.DEVICES)
    limits.require_within("tensor_parallel_size", tensor_parallel_size, limits.DEVICES)
    limits.require_within("accumulate_grad_batches", accumulate_grad_batches, limits.BATCH_SIZE)
    require_choice("device_type", device_type, ("cuda", "cpu"))
    require_count("moments", moments, 0)
    room = _Room.of(memory, host_memory, reserve)
    if unknown := [name for name in options if name not in _LAYOUT_OPTIONS]:
        raise TypeError(
            f"plan() takes no {unknown[0]}. Of the strategy's options it takes: {', '.join(_LAYOUT_OPTIONS)}."
        )
    if example_input is not None and not isinstance(model, nn.Module):
        raise ValueError("An example_input needs the model, not its size. Build it under `torch.device('meta')`.")
    example = None if example_input is None else Example(example_input, loss_fn)
    of_a_step = {
        "loss_fn": loss_fn,
        "activation_checkpointing": activation_checkpointing,
        "activation_offload": options.get("activation_offload"),
        "chunk_loss": chunk_loss,
        "context_parallel_size": options.get("context_parallel_size", 1) != 1,
        "accumulate_grad_batches": accumulate_grad_batches > 1,
        "device_type": device_type != "cuda",
    }
    if example is None and (given := next(filter(of_a_step.get, of_a_step), None)):
        raise ValueError(
            f"{given} changes a step's peak, so it needs an example_input too. The command needs --batch-size and "
            "--sequence-length."
        )
    module = _checked(model if isinstance(model, nn.Module) else model_of_size(parameter_count(model)))
    recomputed = _recomputed(module, activation_checkpointing)
    base = settings_from({"dtype": dtype, "activation_checkpointing": recomputed, **options}, "plan")
    if base.state_dtype == "int8" and (moments != 2 or muon):
        raise ValueError("state_dtype='int8' is for Adam and AdamW alone, which have 2 moments.")
    if muon and tensor_parallel_size > 1:
        raise ValueError("Muon needs whole matrices, which tensor parallelism splits. Leave one of them out.")
    if tensor_parallel_size > 1 and (chunk_loss or base.context_parallel_size > 1 or base.expert_parallel_size > 1):
        raise ValueError(
            "Tensor parallelism works with none of chunk_loss, context_parallel_size and expert_parallel_size."
        )
    long_sequences.require_possible(module, base, chunk_loss, devices)
    host_notes, extra_options = _host_advice(module, moments, None if room is None else room.host or room.memory)
    part = module
    if tensor_parallel_size > 1:
        part = one_tensor_parallel_part(module, tensor_parallel_size)
        extra_options["tensor_parallel_size"] = tensor_parallel_size
    training = Training(moments, muon, accumulate_grad_batches, extra_options, chunk_loss or is_chunked(module))

    judge = _Judge(part, base, training, example, device_type, room, devices)
    table, best = judge.options()
    too_few = room is not None and (best is None or best.offload)
    with_checkpointing = None
    for_long_sequences = None
    if too_few and example is not None:
        with_checkpointing = judge.with_checkpointing(best)
        if tensor_parallel_size == 1:
            for_long_sequences = judge.with_fewer_activations(with_checkpointing or best)
    has_rnn = any(isinstance(layer, nn.RNNBase) for layer in module.modules())
    notes = {
        _ASSUMED_LOSS: example is not None and example.assumes_loss,
        _RECURRENT: example is not None and device_type == "cuda" and has_rnn,
        _NOT_QUANTISED: any(map(awaits_quantisation, module.parameters())),
    }
    return Plan(
        parameters=sum(map(parameters_in, module.parameters())),
        trainable_parameters=sum(param.numel() for param in module.parameters() if param.requires_grad),
        dtype=dtype,
        devices=devices,
        memory=None if room is None else room.memory,
        host_memory=None if room is None else room.host,
        reserve=0 if room is None else room.memory - room.device,
        options=table,
        recommended=with_checkpointing or best,
        fewest_devices=judge.fewest_devices(offload=False) if too_few else None,
        fewest_devices_with_offload=judge.fewest_devices(offload=True) if too_few and best is None else None,
        batch_shape=None if example is None else example.shape,
        with_checkpointing=with_checkpointing,
        for_long_sequences=for_long_sequences,
        notes=(*host_notes, *(note for note, applies in notes.items() if applies)),
    )


def _host_advice(module: nn.Module, moments: int, room: int | None) -> tuple[list[str], dict[str, Any]]:
    """Notes and options of the strategy, for the two moments at which a rank's host would hold the whole model."""
    built = sum(map(held_bytes, module.parameters()))
    trained = [param for param in module.parameters() if param.requires_grad]
    saved = built + sum(4 * (1 + moments) * param.numel() - held_bytes(param) for param in trained)
    notes = []
    if room is not None and built > room:
        notes.append(
            f"Build the model on the meta device, in configure_model. Otherwise each rank first holds "
            f"{readable_size(built)} on its host."
        )
    if room is None or saved <= room:
        return notes, {}
    notes.append(f"Checkpoints should be sharded: a full one takes {readable_size(saved)} of rank 0's host memory.")
    return notes, {"checkpoint_format": "sharded"}


def _checked(module: nn.Module) -> nn.Module:
    params = list(module.parameters())
    if not params:
        raise ValueError(f"{type(module).__name__} has no parameters. If it builds them in configure_model, call that.")
    if any(map(sharded_param_of, params)):
        raise ValueError("This model is sharded already. Plan with a new one, built under `torch.device('meta')`.")
    limits.require_parameters(sum(param.numel() for param in params if not is_lazy(param)), type(module).__name__)
    return module


def _recomputed(module: nn.Module, given: Sequence[Selector] | bool) -> Sequence[Selector]:
    if not isinstance(given, bool):
        return given
    blocks = block_classes(module) if given else ()
    if given and not blocks:
        raise ValueError(f"{type(module).__name__} repeats no block. Name the classes for activation_checkpointing.")
    return blocks


@dataclass(frozen=True)
class _Room:
    memory: int
    device: int  # what the reserve leaves of `memory`
    host: int | None

    @classmethod
    def of(cls, memory: float | str | None, host_memory: float | str | None, reserve: float | str) -> _Room | None:
        host = None if host_memory is None else byte_count("host_memory", host_memory)
        reserved = byte_count("reserve", reserve)
        if memory is None:
            if reserved or host is not None:
                raise ValueError("reserve and host_memory decide what fits, which needs a device's memory too.")
            return None
        whole = byte_count("memory", memory)
        if reserved >= whole:
            raise ValueError(f"memory={memory!r} leaves no room for the model, with {reserved:,} bytes reserved.")
        return cls(whole, whole - (int(_SHARE_KEPT_FREE * whole) if reserve == 0 else reserved), host)


@dataclass
class _Judge:
    """Says of each setting what it needs, and whether that fits."""

    module: nn.Module
    base: Settings
    training: Training
    example: Example | None
    device_type: DeviceType
    room: _Room | None
    devices: int

    def __post_init__(self) -> None:
        module, base, training = self.module, self.base, self.training
        self._group = math.lcm(base.context_parallel_size, base.expert_parallel_size)
        gathering = replace(base, expert_parallel_size=1)  # only stage 3 keeps experts in place
        self._candidates: dict[str, Sharded] = {"DDP": Replicated(module, gathering, training)}
        for name, (stage, offload) in _SHARDED.items():
            settings = replace(base if stage == 3 else gathering, stage=stage, offload=offload)
            self._candidates[name] = Sharded(module, settings, training)
        if self.example is not None:
            select_modules("activation_checkpointing", module, base.activation_checkpointing)
            # One recording serves all stages: their dtypes are the same, and stage 3 has every kind of event.
            third = self._candidates["stage 3"]
            dtypes = [spec.key.dtype for spec in third.specs]
            ours = Recorder(
                module, self.example, base, third.found, dtypes, self.device_type, training.chunks_loss, self.devices
            )
            self._recorders = dict.fromkeys(_SHARDED, ours) | {"DDP": replace(ours, dtypes=None)}
            if base != gathering:
                found = inspect_model(module, replace(gathering, stage=3))
                lower = [name for name, (stage, _) in _SHARDED.items() if stage < 3]
                self._recorders |= dict.fromkeys(lower, replace(ours, settings=gathering, found=found))

    def options(self) -> tuple[tuple[Option, ...], Option | None]:
        """All of them, and the fastest that fits."""
        options = {name: self._option(name, self.devices) for name in self._candidates}
        best = next((name for name in self._by_speed() if options[name].fits), None)
        if self.room is not None and self.example is not None:
            for name, option in options.items():
                options[name] = replace(option, largest_batch=self._largest_batch(option, confirm=name == best))
        return tuple(options.values()), options.get(best or "")

    def fastest(self) -> Option | None:
        name = next((name for name in self._by_speed() if self._fits(name, self.devices)), None)
        if name is None:
            return None
        option = self._option(name, self.devices)
        return replace(option, largest_batch=self._largest_batch(option, confirm=True))

    def with_checkpointing(self, best: Option | None) -> Option | None:
        """What fits if the blocks are recomputed. A second forward pass costs less than `best`'s offload."""
        if self.base.activation_checkpointing or not (blocks := block_classes(self.module)):
            return None
        option = replace(self, base=replace(self.base, activation_checkpointing=blocks)).fastest()
        return None if best and option and option.offload else option

    def with_fewer_activations(self, best: Option | None) -> Option | None:
        """The first of the options for long sequences under which something fits that is faster than `best`."""
        assert self.room is not None
        base, training = self.base, self.training
        if self._candidates["stage 3, offload"].on(self.devices).device_bytes > self.room.device:
            return None
        found = None
        for settings, chunks in long_sequences.remedies(self.module, base, training.chunks_loss, self.devices):
            added = ["chunk_loss(model)"] * (chunks and not training.chunks_loss)
            added += [name for name, value in vars(settings).items() if value != getattr(base, name)]
            if best is not None and not best.offload and settings != base:
                break
            try:
                option = replace(self, base=settings, training=replace(training, chunks_loss=chunks)).fastest()
            except ValueError:  # the model's forward has refused one of them
                break
            if option is not None and not (option.offload and (best or found)):
                found = replace(option, name=f"{option.name} with {' and '.join(added)}")
                if not found.offload:
                    break
        return found

    def fewest_devices(self, offload: bool) -> int | None:
        """Buckets grow with the ranks, so the very largest counts may not be enough again."""
        names = [name for name in self._by_speed() if name in _SHARDED and _SHARDED[name][1] == offload]
        size = self._group

        def fits(groups: int) -> bool:
            return any(self._fits(name, groups * size) for name in names)

        groups = _first(fits, self.devices // size, MOST_DEVICES // size)
        return groups and groups * size

    def _by_speed(self) -> list[str]:
        if self.base.expert_parallel_size > 1:
            return ["stage 3", "stage 3, offload"]
        # DDP has no option that recomputes activations or splits layers, so there is nothing to paste for it.
        is_split = "tensor_parallel_size" in self.training.extra_options or self._group > 1
        suits_ddp = not (self.base.activation_checkpointing or is_split)
        return [name for name in _FASTEST_FIRST if name != "DDP" or suits_ddp]

    def _fits(self, name: str, devices: int) -> bool:
        # Recording a step takes seconds, which DDP is spared where its state alone is too much.
        assert self.room is not None
        if name == "DDP" and self._candidates[name].on(devices).device_bytes > self.room.device:
            return False
        return bool(self._option(name, devices).fits)

    def _option(self, name: str, devices: int) -> Option:
        candidate = self._candidates[name]
        option = candidate.on(devices)
        needed = option.device_bytes + option.working_bytes
        if self.example is not None:
            timeline = self._recorders[name].recorded(self.example.size)
            needed = candidate.held(timeline, devices, self.device_type == "cpu").peak_with(timeline)
            option = replace(option, activation_bytes=round(timeline.before.max()), peak_bytes=needed)
            option = replace(option, host_bytes=option.host_bytes + round(timeline.on_host))
        if self.room is None:
            return option
        return replace(option, fits=needed <= self.room.device and self._fits_on_host(option))

    def _fits_on_host(self, option: Option) -> bool:
        assert self.room is not None
        return self.room.host is None or option.host_bytes <= self.room.host

    def _largest_batch(self, option: Option, confirm: bool) -> int:
        """From a line through two recorded steps. To `confirm` it is to record a step of that size too."""
        assert self.room is not None and self.example is not None
        candidate, recorder = self._candidates[option.name], self._recorders[option.name]
        room, given = self.room, self.example.size
        held_during = partial(candidate.held, devices=self.devices, on_cpu=self.device_type == "cpu")
        held = held_during(recorder.recorded(given))
        if not self._fits_on_host(option) or held.highest > room.device or (given == 1 and not option.fits):
            return 0

        if room.host is not None and (offloaded := recorder.recorded(given).on_host):
            most_on_host = given + int(given * (room.host - option.host_bytes) / offloaded)
        else:
            most_on_host = limits.BATCH_SIZE

        def too_large_when_recorded(size: int) -> bool:
            timeline = recorder.recorded(size)
            return held_during(timeline).peak_with(timeline) > room.device

        def too_large(size: int) -> bool:
            timeline = recorder.estimated(size)
            return too_large_when_recorded(size) if timeline is None else held.peak_with(timeline) > room.device

        fitting, most = (given, min(most_on_host, limits.BATCH_SIZE)) if option.fits else (0, given)
        largest = (_first(too_large, fitting, most) or most + 1) - 1
        if confirm and too_large_when_recorded(largest):
            largest = _first_within(too_large_when_recorded, fitting, largest) - 1
        return largest


def _first(holds: Callable[[int], bool], below: int, most: int) -> int | None:
    """The least number above `below`, and up to `most`, from which on something holds. It doubles, then bisects."""
    while below < most:
        high = min(max(2 * below, 1), most)
        if holds(high):
            return _first_within(holds, below, high)
        below = high
    return None


def _first_within(holds: Callable[[int], bool], below: int, high: int) -> int:
    return bisect.bisect_left(range(high), True, lo=below + 1, key=holds)
