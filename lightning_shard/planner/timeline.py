"""Records a training step of a fake copy of the model: its activations, and the events that the engine acts on."""

from __future__ import annotations

import contextlib
import copy
import math
import warnings
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from lightning_shard._compat import fake_private, torch_private
from lightning_shard.engine.hooks.casting import install_casts
from lightning_shard.engine.hooks.recompute import checkpoint_activations
from lightning_shard.engine.plan.components import is_quantised
from lightning_shard.engine.plan.half_copies import EMBEDDING, origin_of
from lightning_shard.engine.plan.inspection import Inspection
from lightning_shard.engine.plan.selection import select_modules
from lightning_shard.engine.plan.settings import Settings
from lightning_shard.hub.chunked_loss import chunk_loss
from lightning_shard.logits import tiles
from lightning_shard.planner import stand_ins
from lightning_shard.planner.cuda_rules import cuda_rules
from lightning_shard.planner.example import Example
from lightning_shard.planner.fake_run import FakeRun, LoopTooLong, keeps_values
from lightning_shard.planner.long_sequences import FakeOffload, split_and_route

DeviceType = Literal["cuda", "cpu"]
# A plan follows about ten operations for each one of the forward pass, at some 0.1 ms each.
_FORWARD_OPERATIONS = 30_000
_OPERATIONS_OF_ANY_LAYER = 1000


class Event(Enum):
    """Each comes with the number of a unit or of a parameter."""

    ENTER = auto()  # a unit's forward begins
    LEAVE = auto()
    READ = auto()  # backward uses a unit's weights
    GRADIENT = auto()  # autograd hands over a parameter's gradient
    SUMMED = auto()  # a stack of experts adds its gradient to its shard
    END = auto()


@dataclass(frozen=True)
class Timeline:
    """The live bytes of inputs, activations, and the gradients that autograd has not yet handed over."""

    events: list[tuple[Event, int]]
    before: np.ndarray  # for each event, the most since the event before it
    at: np.ndarray
    on_host: float = 0  # offloaded activations

    def towards(self, other: Timeline, share: float) -> Timeline:
        """A point on the line through two timelines of the same events. Sizes are linear in the batch size."""
        before, at = self.before + share * (other.before - self.before), self.at + share * (other.at - self.at)
        return Timeline(self.events, before, at, self.on_host + share * (other.on_host - self.on_host))


@dataclass(frozen=True)
class Recorder:
    """`dtypes` are those of the parameters of `found` in the run. None stands for DDP, with none of our hooks."""

    model: nn.Module
    example: Example
    settings: Settings
    found: Inspection
    dtypes: list[torch.dtype] | None
    device_type: DeviceType
    chunks_loss: bool = False
    devices: int = 1  # it matters only to the experts
    _known: dict[int, Timeline] = field(default_factory=dict, init=False)

    def recorded(self, batch_size: int) -> Timeline:
        if batch_size not in self._known:
            self._known[batch_size] = self._explaining_failure(batch_size)
        return self._known[batch_size]

    def estimated(self, batch_size: int) -> Timeline | None:
        """From the example's size and twice that. None if the model takes another path for a larger batch."""
        given = self.example.size
        first, second = self.recorded(given), self.recorded(2 * given)
        return first.towards(second, batch_size / given - 1) if first.events == second.events else None

    def _explaining_failure(self, batch_size: int) -> Timeline:
        try:
            try:
                return self._record(batch_size, condition=False)
            except (*fake_private.NEEDS_VALUES, LoopTooLong):
                raise
            except Exception:  # as from `assert loss.isfinite()`
                return self._record(batch_size, condition=True)
        except fake_private.NEEDS_VALUES as error:
            raise ValueError(
                f"The activations of {type(self.model).__name__} cannot be counted, because their shapes depend on its "
                f"weights' values, through {error.func}. Plan without a batch, and set memory aside with `reserve`."
            ) from error
        except LoopTooLong:
            raise ValueError(
                f"The activations of {type(self.model).__name__} cannot be counted in reasonable time, because a layer "
                "loops over the sequence, as Mamba's does without its GPU kernels. Plan without a batch, "
                "and set memory aside with `reserve`."
            ) from None
        except Exception as error:
            cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
            raise ValueError(
                f"{type(self.model).__name__} could not run on fake tensors at a batch of {batch_size:,}: {cause}. "
                "Check the example input, or pass a loss_fn(model, batch) that runs only the model and its loss."
            ) from error

    def _record(self, batch_size: int, condition: bool) -> Timeline:
        run, half = FakeRun(condition, self.device_type == "cuda"), self.settings.precision.half
        log = _Log(run)
        rules = cuda_rules() if self.device_type == "cuda" else contextlib.nullcontext()
        with warnings.catch_warnings(), torch.inference_mode(False), torch.enable_grad(), _on_the_cpu(), rules:
            warnings.simplefilter("ignore")  # `self.log` complains that there is no Trainer
            offload = FakeOffload(run) if self.settings.activation_offload and self.dtypes is not None else None
            twin = self._twin(run, log, offload)
            with run, fake_private.without_logged_failures(), tiles.planned_for(self.device_type):
                batch = self.example.resized(batch_size)
                with torch.autocast("cpu", half, enabled=half is not None):
                    loss = self.example.loss(twin, batch)
                run.operations_left = math.inf
                loss.backward()
        log.note(Event.END, 0)
        before, at = np.array(log.levels, dtype=np.float64).T
        return Timeline(log.events, before, at, offload.host_bytes if offload else 0)

    def _twin(self, run: FakeRun, log: _Log, offload: FakeOffload | None) -> nn.Module:
        copies = self._copies(run)
        twin = copy.deepcopy(self.model, copies)
        params = [copies[id(info.param)] for info in self.found.params]
        in_place = {param for info, param in zip(self.found.params, params, strict=True) if info.is_expert_stack}
        log.watch_gradients(params, but=in_place if self.dtypes is not None else set())
        if self.chunks_loss:
            chunk_loss(twin)
        # What one layer does before it calls another, the model does about once for each unit.
        allowed = max(_FORWARD_OPERATIONS / max(len(self.found.units.needs), 1), _OPERATIONS_OF_ANY_LAYER)
        for module in twin.modules():
            module.register_forward_pre_hook(partial(_allow_operations, run, allowed))
        for module in filter(_is_quantised, self.model.modules()):
            vars(copies[id(module)])["forward"] = partial(stand_ins.quantised_linear, copies[id(module)])
        if self.dtypes is not None:
            self._hook_as_the_engine_does(twin, params)
            split_and_route(twin, self.settings, self.devices, log.note_summed)
            for module, units in self.found.units.needs.items():
                log.watch_forward(copies[id(module)], units)
            for info, param in zip(self.found.params, params, strict=True):
                if info.unit is not None:
                    run.on_read[torch_private.storage_id(param)] = partial(log.note_read, info.unit)
        for module in select_modules("activation_checkpointing", twin, self.settings.activation_checkpointing):
            checkpoint_activations(module, None, offload, contextlib.ExitStack())
        return twin

    def _copies(self, run: FakeRun) -> dict[int, Any]:
        """A memo for `deepcopy`, with something in place of each of the model's tensors."""
        dtypes = {id(info.param): dtype for info, dtype in zip(self.found.params, self.dtypes or (), strict=False)}
        copies: dict[int, Any] = {}
        for param in {*self.model.parameters(), *(info.param for info in self.found.params)}:
            copies[id(param)] = nn.Parameter(run.fake(param, dtypes.get(id(param))), param.requires_grad)
        for weight, carriers in self.found.carriers.items():  # so that a use of the weight is one of its unit
            copies[id(weight)] = copies[id(next(iter(carriers.values())))]
        for tensor in torch_private.tree_leaves([vars(module) for module in self.model.modules()]):
            if isinstance(tensor, Tensor) and id(tensor) not in copies:
                if not tensor.is_meta and keeps_values(tensor.numel(), tensor.dtype):
                    copies[id(tensor)] = tensor.detach().to("cpu", copy=True)
                elif tensor.ndim == 0:  # a counter, as BatchNorm has
                    copies[id(tensor)] = torch.zeros((), dtype=tensor.dtype, device="cpu")
                else:
                    copies[id(tensor)] = run.fake(tensor)
        return copies

    def _hook_as_the_engine_does(self, twin: nn.Module, params: list[Tensor]) -> None:
        given = {param: info.given_dtype for info, param in zip(self.found.params, params, strict=True)}
        for module in twin.modules():
            weight = torch_private.own_parameters(module).get("weight")
            if weight in given and origin_of(type(module).forward) == EMBEDDING:
                module.register_forward_hook(partial(_as_a_fused_embedding, given[weight]), prepend=True)
        halves = {param for param in params if param.dtype == self.settings.precision.half}
        install_casts(twin, self.settings.precision, torch.device("cpu"), halves)


def _as_a_fused_embedding(dtype: torch.dtype, embedding: Any, inputs: Any, rows: Tensor) -> Tensor:
    """It widens its rows. Its gradient needs no temporary of the table's size, and neither does that of a sum."""
    return rows.detach().to(dtype) + embedding.weight.sum(dtype=embedding.weight.dtype)


def _allow_operations(run: FakeRun, count: float, *_: Any) -> None:
    if not torch_private.in_backward():
        run.operations_left = count


def _on_the_cpu() -> contextlib.AbstractContextManager[Any]:
    """The planner may be called under `torch.device("meta")`."""
    return contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


def _is_quantised(module: nn.Module) -> bool:
    weight = torch_private.own_parameters(module).get("weight") if isinstance(module, nn.Linear) else None
    return weight is not None and is_quantised(weight)


class _Log:
    def __init__(self, run: FakeRun) -> None:
        self.events: list[tuple[Event, int]] = []
        self.levels: list[tuple[int, int]] = []
        self._run = run
        self._numbers: dict[int, int] = {}
        self._last_read: int | None = None

    def note(self, event: Event, number: int) -> None:
        self.events.append((event, number))
        self.levels.append((self._run.highest, self._run.live))
        self._run.highest = 0

    def note_read(self, unit: int) -> None:
        if torch_private.in_backward() and unit != self._last_read:
            self._last_read = unit
            self.note(Event.READ, unit)

    def note_summed(self, param: Tensor) -> None:
        self.note(Event.SUMMED, self._numbers[id(param)])

    def watch_forward(self, module: nn.Module, units: list[int]) -> None:
        def note_all(event: Event, *_: Any) -> None:
            for unit in () if torch_private.in_backward() else units:
                self.note(event, unit)

        module.register_forward_pre_hook(partial(note_all, Event.ENTER))
        module.register_forward_hook(partial(note_all, Event.LEAVE))

    def watch_gradients(self, params: list[Tensor], but: set[Tensor]) -> None:
        def arrived(number: int, param: Tensor) -> None:
            param.grad = None  # From here on, the memory that it takes depends on the buckets.
            self.note(Event.GRADIENT, number)

        for number, param in enumerate(params):
            self._numbers[id(param)] = number
            if param.requires_grad and param not in but:
                param.register_post_accumulate_grad_hook(partial(arrived, number))
