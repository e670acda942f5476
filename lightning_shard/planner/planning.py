"""Lays a model out as the engine would under each setting, and picks the fastest that fits."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import nn
from torch.nn.parameter import is_lazy

from lightning_shard.engine.params.bucket import sharded_param_of
from lightning_shard.engine.plan.components import awaits_quantisation
from lightning_shard.engine.plan.selection import Selector, select_modules
from lightning_shard.engine.plan.settings import (
    PERSIST_BELOW,
    DtypeName,
    PrecisionSettings,
    Settings,
    StateDtype,
    require_choice,
    require_count,
)
from lightning_shard.planner import limits
from lightning_shard.planner.candidates import Replicated, Sharded
from lightning_shard.planner.example import Example, LossFunction
from lightning_shard.planner.models import block_classes, model_of_size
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
_ASSUMED_LOSS = "The model returns no loss, so its output is taken for the logits of a cross-entropy in fp32."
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
    level: Literal["O1", "O2"] = "O2",
    master_grad: bool = True,
    keep_fp32: Sequence[Selector] = (),
    bucket_size: int | None = None,
    unit_classes: Sequence[Selector] | None = None,
    replicated_classes: Sequence[Selector] = (),
    persist_below: int = PERSIST_BELOW,
    state_dtype: StateDtype = "fp32",
    example_input: Any = None,
    loss_fn: LossFunction | None = None,
    activation_checkpointing: Sequence[Selector] | bool = (),
    accumulate_grad_batches: int = 1,
    promote: bool = True,
    device_type: DeviceType = "cuda",
) -> Plan:
    """A rank's bytes under DDP, each stage and offload, and the fastest setting that fits.

    Args:
        model: A module, which may be on the meta device and is left as it is, or a parameter count such as "7B".
        devices: The ranks that share the shards.
        memory: Of one device, in bytes or as a text such as "80GB".
        host_memory: For one rank. Without it, offload is taken to find room on the host.
        reserve: Device memory to keep free. With an example input, 0 stands for a tenth of it, and "0GB" for none.
        moments: The optimizer's tensors of state for each parameter: 2 for Adam and LAMB, 1 for SGD with momentum.
        example_input: One rank's batch. With it, activations are counted. It goes to a LightningModule's
            `training_step`, or else to `forward`: a dict as keyword arguments, a tuple or a list as positional ones.
        loss_fn: Is called in their place, as `loss_fn(model, batch)`. An output that holds no loss is taken for logits.
        activation_checkpointing: As for the strategy, or True for the blocks that the model repeats.
        accumulate_grad_batches: As for the Trainer. Above 1, gradients are held while activations peak.
        device_type: Whose autocast rules and kernels to plan for. No device is used.

    The other arguments are those of `GroupShardedStrategy` and `GroupShardedPrecision`.
    """
    limits.require_within("devices", devices, limits.DEVICES)
    require_count("accumulate_grad_batches", accumulate_grad_batches, 1)
    require_choice("device_type", device_type, ("cuda", "cpu"))
    require_count("moments", moments, 0)
    device_limit, host_limit, reserved = memory_sizes(memory, host_memory, reserve)
    base = Settings(
        precision=PrecisionSettings(dtype, level, master_grad, promote, keep_fp32),
        bucket_size=bucket_size,
        unit_classes=unit_classes,
        replicated_classes=replicated_classes,
        persist_below=persist_below,
        state_dtype=state_dtype,
    )
    if state_dtype == "int8" and moments != 2:
        raise ValueError(f"state_dtype='int8' is for Adam and AdamW, which have 2 moments, not {moments}.")
    example = None if example_input is None else Example(example_input, loss_fn)
    if example is None and (
        loss_fn or activation_checkpointing or accumulate_grad_batches > 1 or device_type != "cuda"
    ):
        raise ValueError(
            "loss_fn, activation_checkpointing, accumulate_grad_batches and device_type change a step's peak, which "
            "needs an example_input too."
        )
    if example is not None and not isinstance(model, nn.Module):
        raise ValueError("An example_input needs the model, not its size. Build it under `torch.device('meta')`.")
    module = _checked(model if isinstance(model, nn.Module) else model_of_size(parameter_count(model)))
    base = replace(base, activation_checkpointing=_recomputed(module, activation_checkpointing))
    if example is not None and device_limit is not None and reserve == 0:
        reserved = int(_SHARE_KEPT_FREE * device_limit)

    def judge_with(settings: Settings) -> _Judge:
        room = None if device_limit is None else _Room(device_limit - reserved, host_limit)
        return _Judge(module, settings, moments, accumulate_grad_batches, example, device_type, room)

    judge = judge_with(base)
    options, best = judge.options(devices)
    too_few = device_limit is not None and (best is None or best.offload)
    with_checkpointing = None
    if too_few and example is not None and not base.activation_checkpointing and (blocks := block_classes(module)):
        with_checkpointing = judge_with(replace(base, activation_checkpointing=blocks)).fastest(devices)
        if best is not None and with_checkpointing is not None and with_checkpointing.offload:
            with_checkpointing = None
    notes = {
        _ASSUMED_LOSS: example is not None and example.assumes_loss,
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
        options=options,
        recommended=best,
        fewest_devices=judge.fewest_devices(devices, offload=False) if too_few else None,
        fewest_devices_with_offload=judge.fewest_devices(devices, offload=True) if too_few and best is None else None,
        batch_shape=None if example is None else example.shape,
        with_checkpointing=with_checkpointing,
        notes=tuple(note for note, applies in notes.items() if applies),
    )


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
        moments: int,
        micro_batches: int,
        example: Example | None,
        device_type: DeviceType,
        room: _Room | None,
    ) -> None:
        self._room, self._example, self._on_cpu = room, example, device_type == "cpu"
        self._candidates = {
            name: Replicated(module, base, moments, micro_batches)
            if setting is None
            else Sharded(module, replace(base, stage=setting[0], offload=setting[1]), moments, micro_batches)
            for name, setting in _SETTINGS.items()
        }
        if example is not None:
            select_modules("activation_checkpointing", module, base.activation_checkpointing)
            # One recording serves all stages: their dtypes are the same, and stage 3 has every kind of event.
            third = self._candidates["stage 3"]
            ours = Recorder(module, example, base, third.found, [spec.key.dtype for spec in third.specs], device_type)
            self._recorders = dict.fromkeys(_SETTINGS, ours) | {"DDP": replace(ours, dtypes=None)}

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

    def fewest_devices(self, too_few: int, offload: bool) -> int | None:
        """Buckets grow with the ranks, so the very largest counts may not be enough again."""
        names = [name for name, setting in _SETTINGS.items() if setting is not None and setting[1] == offload]
        return _first(lambda count: any(self._fits(name, count) for name in names), too_few, MOST_DEVICES)

    def _by_speed(self) -> list[str]:
        # DDP has no option that recomputes activations, so there is nothing to paste for it.
        settings = self._candidates["DDP"].settings
        return [name for name in _FASTEST_FIRST if name != "DDP" or not settings.activation_checkpointing]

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

        def too_large_when_recorded(size: int) -> bool:
            timeline = recorder.recorded(size)
            return candidate.held(timeline, devices, self._on_cpu).peak_with(timeline) > room.device

        def too_large(size: int) -> bool:
            timeline = recorder.estimated(size)
            return too_large_when_recorded(size) if timeline is None else held.peak_with(timeline) > room.device

        fitting, most = (given, limits.BATCH_SIZE) if option.fits else (0, given)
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
