"""Chooses between an operation's CUDA path and its torch path. A CUDA path is trusted only after a self-check."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_shard.errors import KernelFallbackWarning
from lightning_shard.kernels import language
from lightning_shard.kernels.host import is_accelerator

SWITCH = "LIGHTNING_SHARD_KERNELS"
# ROCm's devices are "cuda" too. The kernels are compiled for no others.
# Tests add "cpu", and run the kernels in Triton's interpreter.
FUSED_DEVICE_TYPES = {"cuda"}
# Elements. For fewer, where torch needs a single launch, Triton's costs the host more time than it saves the device.
WORTH_A_LAUNCH = 1 << 24
_PLAIN = (Tensor, torch.nn.Parameter)


class Sampler:
    """Inputs for a self-check. Two samplers give the same ones, and neither touches the user's random state."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator(device="cpu").manual_seed(0)

    def values(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Eighths from -2 to 2, whose sums and products are exact in fp32 in any order."""
        return (torch.randint(-16, 17, shape, generator=self._generator, device="cpu") / 8).to(self.device, dtype)

    def pieces(self, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        """An aligned piece with a whole block and a tail, an empty one, and an unaligned one."""
        return list(self.values(7200, dtype=dtype).split([4099, 0, 3101]))

    def scalar(self, value: float) -> Tensor:
        return torch.full((), value, dtype=torch.float32, device=self.device)


@dataclass
class Kernel:
    """One operation. Both paths take the same arguments, of which `example` makes a tiny set for a dtype.

    The torch path takes over when the CUDA path raises one of `COMPILE_ERRORS`. So a CUDA path that launches again
    after it has written to an operand must not let those errors out: see `after_a_write`.
    """

    name: str
    torch_path: Callable[..., Any]
    cuda_path: Callable[..., Any]
    example: Callable[[Sampler, torch.dtype], tuple[Any, ...]]
    dtypes: tuple[torch.dtype, ...] = language.FLOATS
    needs_triton: bool = True
    passed: set[tuple[torch.device, torch.dtype]] = field(default_factory=set)
    failure: str | None = None
    choices: dict[tuple[torch.device, torch.dtype], bool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        KERNELS[self.name] = self

    def run(self, device: torch.device, dtype: torch.dtype, *arguments: Any) -> Any:
        """`dtype` is the half dtype among the operands, or else their only one."""
        fused = self.choices.get((device, dtype))
        if fused or (fused is None and self.ready(device, dtype)):
            try:
                if device.index is None or device.index == torch.accelerator.current_device_index():
                    return self.cuda_path(*arguments)
                with _current(device):
                    return self.cuda_path(*arguments)
            except language.COMPILE_ERRORS as error:
                # Triton compiles again for other dtypes and alignments than the self-check's. Any other error may have
                # come after a write, and the torch path would then apply the operation twice.
                self._give_up("could not be compiled", error)
        return self.torch_path(*arguments)

    def ready(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Chooses the path that `run` takes from now on: True for the CUDA path. A self-check reads the device."""
        fused = self.choices[device, dtype] = self._choose(device, dtype)
        return fused

    def _choose(self, device: torch.device, dtype: torch.dtype) -> bool:
        if device.type not in FUSED_DEVICE_TYPES or self.failure or dtype not in self.dtypes or not switched_on():
            return False
        if (device, dtype) in self.passed:
            return True
        if self.needs_triton and language.import_error:
            _give_up_on_triton()
            return False
        try:
            with _current(device), torch.no_grad():
                self._check(device, dtype)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._give_up(f"failed its self-check for {dtype} on {device}", error)
            return False
        self.passed.add((device, dtype))
        return True

    def _check(self, device: torch.device, dtype: torch.dtype) -> None:
        outcomes = []
        for path in (self.cuda_path, self.torch_path):
            arguments = self.example(Sampler(device), dtype)
            outcomes.append(list(_tensors([path(*arguments), arguments])))
        for got, expected in zip(*outcomes, strict=True):
            # A last-bit difference in fp32 may tip a half result over to its neighbour.
            rtol = max(1e-5, torch.finfo(expected.dtype).eps) if expected.is_floating_point() else 0
            if got.shape != expected.shape or not torch.allclose(got, expected, rtol, atol=1e-5, equal_nan=True):
                raise ArithmeticError("its result disagrees with the torch path's")

    def _give_up(self, what: str, error: Exception) -> None:
        self.failure = f"{what} ({type(error).__name__}: {error})"
        self.choices.clear()
        _warn(f"The {self.name} kernel {self.failure}.")


KERNELS: dict[str, Kernel] = {}


def addressable(*tensors: Tensor) -> bool:
    """Whether a kernel may work from their pointers. A wrapper subclass has none, and a lazy negation is not stored."""
    for tensor in tensors:
        if type(tensor) not in _PLAIN or tensor.layout != torch.strided or tensor.is_neg():
            return False
    return True


def after_a_write(launch: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `launch` in a CUDA path that has already changed an operand, when it is too late to fall back."""
    try:
        return launch(*arguments)
    except language.COMPILE_ERRORS as error:
        raise RuntimeError(
            "A kernel could not be compiled after the first part of its operation had run, so this step is incomplete. "
            f"Set {SWITCH}=0 and resume from a checkpoint."
        ) from error


def forget_choices() -> None:
    """Makes each kernel choose its path again, and so read the switch. Passed self-checks are not repeated."""
    for kernel in KERNELS.values():
        kernel.choices.clear()


def switched_on() -> bool:
    value = os.environ.get(SWITCH) or "1"
    if value.lower() not in ("0", "off", "false", "1", "on", "true"):
        raise ValueError(f"{SWITCH} must be 0 (torch paths only) or 1, but is {value!r}.")
    return value.lower() in ("1", "on", "true")


def _give_up_on_triton() -> None:
    affected = [kernel for kernel in KERNELS.values() if kernel.needs_triton]
    for kernel in affected:
        kernel.failure = f"needs Triton ({language.import_error})"
    _warn(f"The kernels {', '.join(kernel.name for kernel in affected)} need Triton ({language.import_error}).")


def _warn(cause: str) -> None:
    message = f"{cause} Training goes on with the torch path, which is slower. {SWITCH}=0 turns all kernels off."
    warnings.warn(message, KernelFallbackWarning, stacklevel=2)


def _current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, wherever the operands are."""
    return torch.accelerator.device_index(device.index) if is_accelerator(device) else contextlib.nullcontext()


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Sequence):
        for item in value:
            yield from _tensors(item)
