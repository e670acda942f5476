"""Which cut an optimizer can work on."""

from __future__ import annotations

import copy
import inspect
from collections import Counter
from collections.abc import Iterator
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from lightning_shard._compat import optim_private
from lightning_shard.engine.comm.user_groups import UserGroups
from lightning_shard.kernels.host import is_accelerator
from lightning_shard.optim.lamb import DistributedFusedLamb

# Exact classes: a subclass may do anything.
EVEN_CUT = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Adagrad),
    *(optim.Adadelta, optim.Rprop, optim.ASGD, DistributedFusedLamb),
)
# The state of those that is one number. The rest has the parameter's shape.
SCALAR_STATE = ("step", "mu_product", "eta", "mu")
UNFUSED_ADAM_OPTIONS = ("amsgrad", "maximize", "capturable", "differentiable")
# Of each step's gradients. The last is above any clipping limit.
_PROBE_SIZES = (1, 4, 16, 1, 4, 16, 1, 4, 16, 1, 2**20)
_PROBE_LENGTH = 8


def inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer, and those that it wraps."""
    found = [optimizer]
    for outer in found:
        for value in vars(outer).values():
            values = (
                value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
            )
            found += [each for each in values if isinstance(each, Optimizer) and each not in found]
    return found


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (param for group in optimizer.param_groups for param in group["params"])


def narrowed_to(group: dict[str, Any], kept: set[Tensor]) -> dict[str, list[Any]]:
    """A group's list of parameters, and any list of their names, such as torch's `param_names`, with only the kept."""
    is_kept = [param in kept for param in group["params"]]
    lists = {"params": group["params"]}
    for key, value in group.items():
        if isinstance(value, list) and len(value) == len(is_kept) and all(isinstance(each, str) for each in value):
            lists[key] = value
    return {key: list(compress(value, is_kept)) for key, value in lists.items()}


def try_out(optimizer: Optimizer, device: torch.device) -> Trial:
    """Tries a copy of the optimizer on tiny tensors, together and apart, since each rank will see only its own.

    Raises if the optimizer cannot be sharded.
    """
    name = type(optimizer).__name__
    if isinstance(optimizer, optim.SparseAdam):
        raise _refusal(name, "needs sparse gradients, and buckets are dense")
    if hasattr(optimizer, "consolidate_state_dict"):
        raise _refusal(name, "shards its state itself; pass the optimizer that it wraps")
    for lamb in inner_optimizers(optimizer):
        # The trial would miss a clipping limit that its gradients stay under, and it has no half weights.
        if isinstance(lamb, DistributedFusedLamb) and (lamb.max_grad_norm or not lamb.use_master_param_norm):
            raise ValueError(
                f"{name} extends or wraps DistributedFusedLamb, so each rank steps only its own tensors, where "
                "max_grad_norm and use_master_param_norm=False cannot work. Use DistributedFusedLamb itself, or drop "
                "these options and clip with gradient_clip_val."
            )
    sample = _sample(optimizer)
    halves = [half for half in (sample[0::2], sample[1::2]) if half]
    devices = [device] if is_accelerator(device) else []
    with torch.random.fork_rng(devices, device_type=device.type if devices else "cpu"), torch.enable_grad():
        collectives_before = _collectives_so_far()
        together = Trial(optimizer, device, sample, sample)
        if _collectives_so_far() != collectives_before:
            raise _refusal(name, "runs collectives of its own; use its variant for a single device, if it has one")
        if together.reevaluated:
            raise _refusal(name, "evaluates the loss at other weights in the middle of a step")
        if together.error is not None:
            raise _refusal(name, f"could not be tried on small tensors ({together.error!r})") from together.error
        for half in halves:
            # Leaving tensors out would shift the draws of a random optimizer: there, the others only get other values.
            apart = Trial(optimizer, device, sample if together.was_random else half, half)
            if apart.error is not None or not all(all(map(_same, together.results[p], apart.results[p])) for p in half):
                raise _refusal(name, "updates a tensor from the values or gradients of others") from apart.error
    return together


def require_int8_possible(stock: type[Optimizer], optimizer: Optimizer) -> None:
    if stock not in (optim.Adam, optim.AdamW):
        raise int8_refusal(f"{stock.__module__}.{stock.__name__}", "Use torch.optim.Adam or AdamW itself")
    for option in UNFUSED_ADAM_OPTIONS:
        if any(group.get(option) for group in optimizer.param_groups):
            raise int8_refusal(f"{stock.__name__} with {option}=True", "Drop that option")


def require_step_on_host_possible(optimizer: Optimizer) -> None:
    def refusal(option: str, remedy: str) -> ValueError:
        return ValueError(
            f"offload=True updates the weights on the CPU, which {type(optimizer).__name__} cannot do with {option}. "
            f"{remedy}, or turn offload off."
        )

    for inner in inner_optimizers(optimizer):
        for group in getattr(inner, "param_groups", ()):
            if group.get("capturable"):
                raise refusal("capturable=True", "Pass capturable=False")
            for key, value in group.items():
                if isinstance(value, Tensor) and not value.is_cpu:
                    raise refusal(f"{key} on {value.device}", "Pass a number")


def int8_refusal(what: str, remedy: str) -> ValueError:
    return ValueError(f"state_dtype='int8' does not work with {what}. {remedy}, or pass state_dtype='fp32'.")


def _refusal(name: str, reason: str) -> ValueError:
    return ValueError(
        f"{name} cannot be sharded: it {reason}. Each rank updates only its own tensors. Use an optimizer that treats "
        "each tensor alone (AdamW, SGD, Muon, Adafactor, DistributedFusedLamb and so on), or strategy='ddp'."
    )


def _collectives_so_far() -> int:
    """On the user's process groups. Those of one rank do no harm, and are left out."""
    return UserGroups(dist.get_rank()).total() if dist.is_initialized() else 0


def _same(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)


def _sample(optimizer: Optimizer) -> list[Tensor]:
    """Two parameters of each rank of tensor, from each of the first groups."""
    seen: Counter[tuple[int, int]] = Counter()
    sample = []
    for index, group in enumerate(optimizer.param_groups):
        for param in group["params"]:
            seen[kind := (min(index, 8), param.ndim)] += 1
            if seen[kind] <= 2 and param.is_floating_point():
                sample.append(param)
    return sample


class Trial:
    """A few steps of a copy that holds tiny twins of `params`. Those not in `subjects` get other values."""

    def __init__(
        self, optimizer: Optimizer, device: torch.device, params: list[Tensor], subjects: list[Tensor]
    ) -> None:
        self.error: Exception | None = None
        self.reevaluated = self.calls_closure = False
        twins = {param: _twin(param, device) for param in parameters_of(optimizer)}
        places = {param: place for place, param in enumerate(twins)}
        self.results: dict[Tensor, list[Tensor]] = {param: [] for param in params}
        self._twins = [twins[param] for param in params]

        def noise(param: Tensor, step: int, size: float) -> Tensor:
            seed = places[param] * 2 + (not any(param is subject for subject in subjects))
            # Mostly one direction, at changing sizes, so that adaptive step sizes and global clipping both show.
            steady, varying = (
                torch.randn(twins[param].shape, generator=torch.Generator().manual_seed(value), device="cpu")
                for value in (seed, seed + 7919 * (step + 1))
            )
            return ((steady + varying / 4) * (1 + seed % 2) * size).to(device)

        torch.manual_seed(0)
        random_state = _random_state(device)
        try:
            for param in params:
                twins[param].detach().copy_(noise(param, 0, 1 / 1024))
            clone = _copy_onto(optimizer, twins, set(self._twins), device)
            if callable(train := getattr(clone, "train", None)):  # a schedule-free optimizer refuses to step otherwise
                train()
            for step, size in enumerate(_PROBE_SIZES, 1):
                for param in params:
                    twins[param].grad = noise(param, step, size)
                self._start = [twin.detach().clone() for twin in self._twins]
                closures: list[Any] = [self._closure] if takes_closure(type(optimizer)) else []
                clone.step(*closures)
                for param in params:
                    self.results[param].append(twins[param].detach().clone())
        except Exception as error:
            self.error = error
        self.was_random = not torch.equal(random_state, _random_state(device))

    def _closure(self) -> Any:
        self.calls_closure = True
        self.reevaluated |= not all(map(_same, self._start, (twin.detach() for twin in self._twins)))
        return sum((twin.detach().square().sum() for twin in self._twins), torch.ones(())).requires_grad_()


def takes_closure(cls: type[Optimizer]) -> bool:
    return len(inspect.signature(cls.step).parameters) > 1


def _random_state(device: torch.device) -> Tensor:
    of_device = [torch.get_device_module(device).get_rng_state(device)] if is_accelerator(device) else []
    return torch.cat([torch.get_rng_state(), *of_device])


def _twin(param: Tensor, device: torch.device) -> Tensor:
    twin = nn.Parameter(torch.zeros([min(length, _PROBE_LENGTH) for length in param.shape], device=device))
    vars(twin).update({name: value for name, value in vars(param).items() if isinstance(value, int | float | str)})
    return twin


def _copy_onto(optimizer: Optimizer, twins: dict[Tensor, Tensor], kept: set[Tensor], device: torch.device) -> Optimizer:
    """`deepcopy` alone would drop an optimizer's own attributes, and copy every parameter and all state."""
    originals = inner_optimizers(optimizer)
    memo: dict[int, Any] = {id(param): twin for param, twin in twins.items()}
    memo.update({id(original): object.__new__(type(original)) for original in originals})
    for original in originals:
        memo.update({id(value): value for value in vars(original).values() if isinstance(value, nn.Module)})
        for param, state in original.state.items():
            for value in state.values() if isinstance(state, dict) and param in twins else ():
                if isinstance(value, Tensor) and value.ndim:  # a factored moment has a shape of its own
                    corner = value.detach()[(slice(_PROBE_LENGTH),) * value.ndim]
                    corner = torch.zeros_like(corner, device=device) if value.is_meta else corner
                    memo[id(value)] = corner.to(device, torch.float32 if value.is_floating_point() else None, copy=True)
    for original in originals:
        attributes = {name: value for name, value in vars(original).items() if name != "step"}
        attributes.update({name: {} for name in attributes if optim_private.is_hook_table(name)})
        vars(memo[id(original)]).update(copy.deepcopy(attributes, memo))
    for original in originals:
        for group in memo[id(original)].param_groups:
            group.update(narrowed_to(group, kept))
            if isinstance(group.get("lr"), float):  # a warm-up starts it at about zero
                group["lr"] = max(group["lr"], group.get("initial_lr", 0.0), 1e-3)
    return memo[id(optimizer)]
