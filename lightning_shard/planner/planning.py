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
from lightning_shard.planner.quantities import memory_sizes, parameter_count
from lightning_shard.planner.result import MOST_DEVICES, Option, Plan
from lightning_shard.planner.stand_ins import parameters_in
from lightning_shard.planner.timeline import DeviceType, Recorder

_SETTINGS = {  # the stage, and whether it offloads
    "DDP": None,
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
    activation_offload: bool = False,
    context_parallel_size: int = 1,
    expert_parallel_size: int = 1,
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
        activation_offload: As for the strategy.
        context_parallel_size: As for the strategy. `example_input` is then the whole batch of one group.
        expert_parallel_size: As for the strategy, with tokens spread evenly. It applies to the rows of stage 3.
        accumulate_grad_batches: As for the Trainer. Above 1, gradients are held while activations peak.
        device_type: Whose autocast rules and kernels to plan for. No device is used.
        options: Those of `GroupShardedStrategy` and `GroupShardedPrecision` that change the layout.
    """
    limits.require_within("devices", devices, limits.DEVICES)
    require_count("accumulate_grad_batches", accumulate_grad_batches, 1)
    require_choice("device_type", device_type, ("cuda", "cpu"))
    require_count("moments", moments, 0)
    require_count("tensor_parallel_size", tensor_parallel_size, 1)
    device_limit, host_limit, reserved = memory_sizes(memory, host_memory, reserve)
    if unknown := [name for name in options if name not in _LAYOUT_OPTIONS]:
        raise TypeError(
            f"plan() takes no {unknown[0]}. Of the strategy's options it takes: {', '.join(_LAYOUT_OPTIONS)}."
        )
    base = settings_from({"dtype": dtype, **options}, "plan")
    if base.state_dtype == "int8" and (moments != 2 or muon):
        raise ValueError("state_dtype='int8' is for Adam and AdamW alone, which have 2 moments.")
    if muon and tensor_parallel_size > 1:
        raise ValueError("Muon needs whole matrices, which tensor parallelism splits. Leave one of them out.")
    example = None if example_input is None else Example(example_input, loss_fn)
    if example is None and (
        loss_fn or activation_checkpointing or accumulate_grad_batches > 1 or device_type != "cuda"
    ):
        raise ValueError(
            "loss_fn, activation_checkpointing, accumulate_grad_batches and device_type change a step's peak, which "
            "needs an example_input too."
        )
    if example is None and (chunk_loss or activation_offload or context_parallel_size != 1):
        raise ValueError("chunk_loss, activation_offload and context_parallel_size need an example_input too.")
    if example is not None and not isinstance(model, nn.Module):
        raise ValueError("An example_input needs the model, not its size. Build it under `torch.device('meta')`.")
    module = _checked(model if isinstance(model, nn.Module) else model_of_size(parameter_count(model)))
    base = replace(base, activation_checkpointing=_recomputed(module, activation_checkpointing))
    sizes = {"context_parallel_size": context_parallel_size, "expert_parallel_size": expert_parallel_size}
    base = replace(base, activation_offload=activation_offload, **sizes)  # type: ignore[arg-type]
    if tensor_parallel_size > 1 and (chunk_loss or max(sizes.values()) > 1):
        raise ValueError(
            "Tensor parallelism works with none of chunk_loss, context_parallel_size and expert_parallel_size."
        )
    long_sequences.require_possible(module, base, chunk_loss, devices)
    if device_limit is not None and reserve == 0:
        reserved = int(_SHARE_KEPT_FREE * device_limit)
    room = None if device_limit is None else _Room(device_limit - reserved, host_limit)
    host_notes, extra_options = _host_advice(module, moments, host_limit or device_limit)
    part = module
    if tensor_parallel_size > 1:
        part = one_tensor_parallel_part(module, tensor_parallel_size)
        extra_options["tensor_parallel_size"] = tensor_parallel_size
    training = Training(moments, muon, accumulate_grad_batches, extra_options, chunk_loss or is_chunked(module))

    judge = _Judge(part, base, training, example, device_type, room, devices)
    table, best = judge.options(devices)
    too_few = room is not None and (best is None or best.offload)
    with_checkpointing = None
    if too_few and example is not None and not base.activation_checkpointing and (blocks := block_classes(module)):
        recomputing = replace(base, activation_checkpointing=blocks)
        with_checkpointing = _Judge(part, recomputing, training, example, device_type, room, devices).fastest(devices)
        # A second forward pass costs less than the host's bus and an update on the CPU.
        if best is not None and with_checkpointing is not None and with_checkpointing.offload:
            with_checkpointing = None
    for_long_sequences = None
    if too_few and example is not None and tensor_parallel_size == 1:
        for_long_sequences = judge.with_fewer_activations(module, base, with_checkpointing or best)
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
        memory=device_limit,
        host_memory=host_limit,
        reserve=reserved,
        options=table,
        recommended=with_checkpointing or best,
        fewest_devices=judge.fewest_devices(devices, offload=False) if too_few else None,
        fewest_devices_with_offload=judge.fewest_devices(devices, offload=True) if too_few and best is None else None,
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
    device: int
    host: int | None


class _Judge:
    """Says of each setting what it needs, and whether that fits."""

    def __init__(
        self,
        module: nn.Module,
        base: Settings,
        training: Training,
        example: Example | None,
        device_type: DeviceType,
        room: _Room | None,
        devices: int,
    ) -> None:
        self._again = partial(_Judge, module, example=example, device_type=device_type, room=room, devices=devices)
        self._devices = devices
        self._group = math.lcm(base.context_parallel_size, base.expert_parallel_size)
        gathering = replace(base, expert_parallel_size=1)  # only stage 3 keeps experts in place
        self._room, self._example, self._on_cpu = room, example, device_type == "cpu"
        self._candidates = {
            name: Replicated(module, gathering, training)
            if setting is None
            else Sharded(
                module, replace(base if setting[0] == 3 else gathering, stage=setting[0], offload=setting[1]), training
            )
            for name, setting in _SETTINGS.items()
        }
        if example is not None:
            select_modules("activation_checkpointing", module, base.activation_checkpointing)
            # One recording serves all stages: their dtypes are the same, and stage 3 has every kind of event.
            third = self._candidates["stage 3"]
            dtypes = [spec.key.dtype for spec in third.specs]
            ours = Recorder(module, example, base, third.found, dtypes, device_type, training.chunks_loss, devices)
            self._recorders = dict.fromkeys(_SETTINGS, ours) | {"DDP": replace(ours, dtypes=None)}
            if base != gathering:
                found = inspect_model(module, replace(gathering, stage=3))
                lower = [name for name, setting in _SETTINGS.items() if setting is not None and setting[0] < 3]
                self._recorders |= dict.fromkeys(lower, replace(ours, settings=gathering, found=found))

    def options(self, devices: int) -> tuple[tuple[Option, ...], Option | None]:
        """All of them, and the fastest that fits."""
        options = {name: self._option(name, devices) for name in _SETTINGS}
        best = next((name for name in self._by_speed() if options[name].fits), None)
        if self._example is not None and self._room is not None:
            for name, option in options.items():
                options[name] = replace(option, largest_batch=self._largest_batch(name, option, devices, name == best))
        return tuple(options.values()), options.get(best or "")

    def fastest(self, devices: int) -> Option | None:
        name = next((name for name in self._by_speed() if self._fits(name, devices)), None)
        if name is None:
            return None
        option = self._option(name, devices)
        return replace(option, largest_batch=self._largest_batch(name, option, devices, confirm=True))

    def with_fewer_activations(self, module: nn.Module, base: Settings, best: Option | None) -> Option | None:
        """The first of the options for long sequences under which something fits that is faster than `best`."""
        assert self._room is not None
        least = self._candidates["stage 3, offload"]
        if least.on(self._devices).device_bytes > self._room.device:
            return None
        found = None
        for settings, chunks in long_sequences.remedies(module, base, least.training.chunks_loss, self._devices):
            added = ["chunk_loss(model)"] * (chunks and not least.training.chunks_loss)
            added += [name for name, value in vars(settings).items() if value != getattr(base, name)]
            if best is not None and not best.offload and settings != base:
                break
            try:
                option = self._again(settings, replace(least.training, chunks_loss=chunks)).fastest(self._devices)
            except ValueError:  # the model's forward has refused one of them
                break
            if option is not None and not (option.offload and (best or found)):
                found = replace(option, name=f"{option.name} with {' and '.join(added)}")
                if not found.offload:
                    break
        return found

    def fewest_devices(self, too_few: int, offload: bool) -> int | None:
        """Buckets grow with the ranks, so the very largest counts may not be enough again."""
        names = [name for name, setting in _SETTINGS.items() if setting is not None and setting[1] == offload]
        names = [name for name in names if name in self._by_speed()]
        size = self._group
        groups = _first(
            lambda count: any(self._fits(name, count * size) for name in names), too_few // size, MOST_DEVICES // size
        )
        return groups and groups * size

    def _by_speed(self) -> list[str]:
        # DDP has no option that recomputes activations or splits layers, so there is nothing to paste for it.
        settings = self._candidates["DDP"].settings
        if self._candidates["stage 3"].settings.expert_parallel_size > 1:
            return ["stage 3", "stage 3, offload"]
        is_split = "tensor_parallel_size" in self._candidates["DDP"].training.extra_options or self._group > 1
        return [name for name in _FASTEST_FIRST if name != "DDP" or not (settings.activation_checkpointing or is_split)]

    def _fits(self, name: str, devices: int) -> bool:
        # Recording a step takes seconds, which DDP is spared where its state alone is too much.
        assert self._room is not None
        if name == "DDP" and self._candidates[name].on(devices).device_bytes > self._room.device:
            return False
        return bool(self._option(name, devices).fits)

    def _option(self, name: str, devices: int) -> Option:
        candidate = self._candidates[name]
        option = candidate.on(devices)
        needed = option.device_bytes + option.working_bytes
        if self._example is not None:
            timeline = self._recorders[name].recorded(self._example.size)
            needed = candidate.held(timeline, devices, self._on_cpu).peak_with(timeline)
            option = replace(option, activation_bytes=round(timeline.before.max()), peak_bytes=needed)
            option = replace(option, host_bytes=option.host_bytes + round(timeline.on_host))
        if self._room is None:
            return option
        return replace(option, fits=needed <= self._room.device and self._fits_on_host(option))

    def _fits_on_host(self, option: Option) -> bool:
        assert self._room is not None
        return self._room.host is None or option.host_bytes <= self._room.host

    def _largest_batch(self, name: str, option: Option, devices: int, confirm: bool) -> int:
        """From a line through two recorded steps. To `confirm` it is to record a step of that size too."""
        assert self._room is not None and self._example is not None
        candidate, recorder, room, given = self._candidates[name], self._recorders[name], self._room, self._example.size
        held = candidate.held(recorder.recorded(given), devices, self._on_cpu)
        if not self._fits_on_host(option) or held.highest > room.device or (given == 1 and not option.fits):
            return 0

        if room.host is not None and (offloaded := recorder.recorded(given).on_host):
            most_on_host = given + int(given * (room.host - option.host_bytes) / offloaded)
        else:
            most_on_host = limits.BATCH_SIZE

        def too_large_when_recorded(size: int) -> bool:
            timeline = recorder.recorded(size)
            return candidate.held(timeline, devices, self._on_cpu).peak_with(timeline) > room.device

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
