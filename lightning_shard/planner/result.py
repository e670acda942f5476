"""A plan, and how it is printed."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from lightning_shard.checkpoint.summary import readable_size

MOST_DEVICES = 2**16


@dataclass(frozen=True)
class Option:
    """What one rank holds under one setting."""

    name: str
    strategy: str  # the stage, offload and dtypes, as Python source for `Trainer(strategy=...)`
    device_bytes: int  # stay allocated: weights, gradients, masters, optimizer state and the model's buffers
    working_bytes: int  # an estimate of the buffers for gathered weights and gradients on their way
    host_bytes: int
    offload: bool
    fits: bool | None  # None: no memory was given
    trainer_arguments: str = ""  # what to paste into `Trainer(...)`, with every option that was planned for
    # These need an example input, and the last a device's memory too.
    activation_bytes: int | None = None  # at their highest, with the batch, the logits and the loss
    peak_bytes: int | None = None  # of all live tensors on the device, over a step
    largest_batch: int | None = None  # 0: not even one sample fits


@dataclass(frozen=True)
class Plan:
    """Print it for a table. Activations are counted if it has a `batch_shape`."""

    parameters: int
    trainable_parameters: int
    dtype: str
    devices: int
    memory: int | None
    host_memory: int | None
    reserve: int
    options: tuple[Option, ...]
    recommended: Option | None
    # The fewest devices that do, without and with offload. Sought only if the given ones do not.
    fewest_devices: int | None = None
    fewest_devices_with_offload: int | None = None
    batch_shape: tuple[int, ...] | None = None  # of the example input's first tensor
    with_checkpointing: Option | None = None  # the recommended one, if it adds activation checkpointing to the table's
    notes: tuple[str, ...] = ()
    for_long_sequences: Option | None = None  # what else would fit, or be faster. Its name says with which options.

    def __getitem__(self, name: str) -> Option:
        return {option.name: option for option in self.options}[name]

    def as_dict(self) -> dict[str, Any]:
        return {**asdict(self), "activations_counted": self.batch_shape is not None}

    def __str__(self) -> str:
        trained = f" ({self.trainable_parameters:,} trainable)" * (self.trainable_parameters != self.parameters)
        each = "" if self.memory is None else f" of {readable_size(self.memory)}"
        batch = "" if self.batch_shape is None else f", a batch of {' x '.join(f'{n:,}' for n in self.batch_shape)}"
        title = f"{self.parameters:,} parameters{trained}, {self.dtype}, {_devices(self.devices)}{each}{batch}."
        lines = [*self._table(), "", *self._advice(), *self._suggestion(), *self.notes, self._caveat()]
        return "\n".join([f"{title} A rank holds:", "", *lines])

    def _table(self) -> list[str]:
        counted = self.batch_shape is not None
        rows = [["Setting", "State", *(("Activations", "Peak") if counted else ("Buffers", "On device")), "On host"]]
        rows[0] += [] if self.memory is None else ["Fits", "Largest batch"] if counted else ["Fits"]
        for option in self.options:
            passing = option.activation_bytes if counted else option.working_bytes
            sizes = option.device_bytes, passing, _total(option), option.host_bytes
            verdict = "yes" if option.fits else "no", f"{option.largest_batch:,}" if option.largest_batch else "-"
            rows.append([option.name, *(readable_size(size) if size else "-" for size in sizes), *verdict])
        widths = [max(map(len, column)) for column in zip(*rows, strict=False)]
        return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]

    def _suggestion(self) -> list[str]:
        if (option := self.for_long_sequences) is None:
            return []
        host = f", and {readable_size(option.host_bytes)} on the host" * bool(option.host_bytes)
        peak = readable_size(_total(option))
        return [f"What fits: {option.name}, with a peak of {peak}{host}.", f"    Trainer({option.trainer_arguments})"]

    def _caveat(self) -> str:
        if self.batch_shape is None:
            counted = "Activations are not counted, and buffers are an estimate."
        else:
            counted = "The peak is an estimate of live tensors."
        kept = f" {readable_size(self.reserve)} is kept free for the CUDA context, NCCL and fragmentation."
        return f"{counted}{kept * bool(self.reserve)}"

    def _advice(self) -> list[str]:
        if self.memory is None:
            return ["Give a device's memory to get a recommendation."]
        best = self.recommended
        if best is None:
            lines = [f"Nothing fits on {_devices(self.devices)}{'' if self.batch_shape is None else ' at this batch'}."]
        else:
            name = best.name + " with activation checkpointing" * (best is self.with_checkpointing)
            if self.batch_shape is None:
                detail = f"which leaves {readable_size(self.memory - self.reserve - _total(best))} for activations"
            else:
                detail = f"with a peak of {readable_size(_total(best))}. Its largest batch is {best.largest_batch:,}"
            lines = [f"Recommended: {name}, {detail}.", f"    Trainer({best.trainer_arguments})"]
            if not best.offload:
                return lines
            lines.append(f"It needs {readable_size(best.host_bytes)} of host memory for each rank.")
        without = "offload" if self.with_checkpointing is None else "offload or checkpointing"
        if self.fewest_devices:
            lines.append(f"Without {without}, the smallest number of devices that would do is {self.fewest_devices:,}.")
        else:
            lines.append(f"Without {without}, no number of such devices up to {MOST_DEVICES:,} would do.")
        if best is None and self.fewest_devices_with_offload:
            lines.append(f"With offload, it is {self.fewest_devices_with_offload:,}.")
        elif best is None and not self.fewest_devices and self.batch_shape is None:
            lines.append("A device must hold the largest layers whole. Use larger devices, or tensor parallelism.")
        elif best is None and not self.fewest_devices and self.for_long_sequences is None:
            lines.append(
                "Activations are not sharded. Use a smaller batch, a loss that makes its logits in chunks, larger "
                "devices, or tensor parallelism."
            )
        return lines


def _total(option: Option) -> int:
    return option.peak_bytes or option.device_bytes + option.working_bytes


def _devices(count: int) -> str:
    return f"{count:,} device{'s' * (count != 1)}"
