"""LAMB with trust ratios from whole-tensor norms, whether a rank holds whole tensors or pieces of them."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from lightning_shard.kernels.adamw import AdamHyperparams, Operands
from lightning_shard.kernels.edits import absorb_edits
from lightning_shard.kernels.host import upload
from lightning_shard.kernels.lamb import lamb_apply, lamb_moments
from lightning_shard.kernels.language import HALVES
from lightning_shard.kernels.norms import squared_norms

_OPTIONS = ("max_grad_norm", "clip_after_allreduce", "use_master_param_norm", "exclude_from_weight_decay_fn")


class Piece(NamedTuple):
    """This rank's part of one parameter, as dense 1-D tensors that may be empty."""

    param: Tensor  # The model's own parameter: the key of the state.
    group: dict[str, Any]
    master: Tensor
    grad: Tensor  # Left unchanged.
    grad_factor: Tensor  # 0-dim. Pieces that share this very tensor share their launches.
    weight: Tensor | None  # The half copy, which receives the rounded master.
    rounded_dtype: torch.dtype  # Of the model's copy, for use_master_param_norm=False.
    counted: bool  # False if another rank reports the same elements.


class DistributedFusedLamb(Optimizer):
    """LAMB. It runs alone, under DDP, and on the even cut at every sharding stage.

    With Adam's bias-corrected moments, `u = m / (√v + eps) + weight_decay · p` and `p -= lr · (‖p‖ / ‖u‖) · u`. The
    norms are those of each whole tensor, and their ratio is 1 if either is zero. A step with a non-finite gradient
    changes nothing.

    Args:
        params: Parameters, or groups with their own `lr`, `betas`, `eps` and `weight_decay`.
        lr: The learning rate.
        betas: The decay rates of the two moments.
        eps: Added to the root of the second moment.
        weight_decay: The share of `p` in `u`.
        max_grad_norm: Clips the gradient of all parameters together to this norm.
        clip_after_allreduce: If False, each rank clips its own gradient before the ranks' gradients are averaged.
            On several ranks that needs sharding stage 1.
        use_master_param_norm: If False, `‖p‖` is that of the half weights rather than of their fp32 masters.
        exclude_from_weight_decay_fn: Asked once about each parameter. True turns its decay off, not its trust ratio.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        max_grad_norm: float | None = None,
        clip_after_allreduce: bool = True,
        use_master_param_norm: bool = True,
        exclude_from_weight_decay_fn: Callable[[Tensor], bool] | None = None,
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive, or None for no clipping, but is {max_grad_norm!r}.")
        if exclude_from_weight_decay_fn is not None and not callable(exclude_from_weight_decay_fn):
            raise TypeError(
                "exclude_from_weight_decay_fn must be a function from a parameter to a bool, "
                f"but is {exclude_from_weight_decay_fn!r}."
            )
        defaults = {"lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay}
        _check_settings(defaults)
        self.max_grad_norm = max_grad_norm
        self.clip_after_allreduce = clip_after_allreduce
        self.use_master_param_norm = use_master_param_norm
        self.exclude_from_weight_decay_fn = exclude_from_weight_decay_fn
        self._excluded: dict[Tensor, bool] = {}
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **{name: getattr(self, name) for name in (*_OPTIONS, "_excluded")}}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            _check_settings({**self.defaults, **param_group})
            for name in _OPTIONS:
                if name in param_group:
                    raise ValueError(f"{name} holds for all parameters: pass it to DistributedFusedLamb, not a group.")
        super().add_param_group(param_group)
        # Asked now, while the parameter is as the user knows it: later it may be cast or released.
        for param in self.param_groups[-1]["params"]:
            self._is_excluded(param)

    def _is_excluded(self, param: Tensor) -> bool:
        if self.exclude_from_weight_decay_fn is None:
            return False
        if param not in self._excluded:
            self._excluded[param] = bool(self.exclude_from_weight_decay_fn(param))
        return self._excluded[param]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # torch has cast the state to each parameter's dtype, which rounds the fp32 state of a half parameter.
        for group, saved_group in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for param, key in zip(group["params"], saved_group["params"], strict=True):
                dtype = torch.promote_types(param.dtype, torch.float32)
                for name, saved in state_dict["state"].get(key, {}).items():
                    if name == "step":
                        self.state[param][name] = _step_count(float(saved))
                    elif isinstance(saved, Tensor):
                        layout = torch.contiguous_format
                        self.state[param][name] = saved.to(param.device, dtype, copy=True, memory_format=layout)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """One step on whole parameters. `.grad` is left as it is, also when it is clipped."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        several_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        if self.max_grad_norm is not None and not self.clip_after_allreduce and several_ranks:
            raise ValueError(
                "clip_after_allreduce=False clips each rank's own gradient, but DDP has averaged the gradients before "
                "the optimizer sees them. Use GroupShardedStrategy(stage=1), or clip_after_allreduce=True."
            )
        used = {param: group for group in self.param_groups for param in group["params"] if param.grad is not None}
        if not used:
            return loss
        grads = [_flat_grad(param) for param in used]
        norm, finite = _global_norm(grads)
        if not finite:
            warnings.warn("DistributedFusedLamb skipped a step: a gradient holds inf or NaN.", stacklevel=2)
            return loss
        factor = 1.0 if self.max_grad_norm is None else min(1.0, self.max_grad_norm / (norm + 1e-6))
        factors: dict[tuple[torch.device, torch.dtype], Tensor] = {}
        pieces = []
        for (param, group), grad in zip(used.items(), grads, strict=True):
            flat = param.detach().contiguous().view(-1)
            master, weight = self._whole_master(param, flat), flat if param.dtype in HALVES else None
            kind = (master.device, master.dtype)
            if kind not in factors:
                factors[kind] = master.new_full((), factor)
            pieces.append(Piece(param, group, master, grad, factors[kind], weight, param.dtype, True))
        self.update_pieces(pieces, skip=grads[0].new_zeros((), dtype=torch.float32), sum_over_ranks=lambda sums: None)
        for piece in pieces:
            if not piece.param.is_contiguous():
                piece.param.copy_((piece.master if piece.weight is None else piece.weight).view(piece.param.shape))
        # Triton writes through pointers, which autograd's check for stale saved weights would not notice.
        torch.autograd.graph.increment_version([piece.param for piece in pieces])
        return loss

    def _whole_master(self, param: Tensor, flat: Tensor) -> Tensor:
        """The flat values to update, with state in the parameter's shape. A half parameter gets an fp32 master."""
        state = self.state[param]
        if "exp_avg" not in state:
            state.update(_new_state(param.shape, torch.promote_types(param.dtype, torch.float32), param.device))
        if param.dtype not in HALVES:
            return flat
        if "master" not in state:
            state["master"] = flat.float().view(param.shape)
        absorb_edits(state["master"].view(-1), flat)
        return state["master"].view(-1)

    @torch.no_grad()
    def update_pieces(self, pieces: list[Piece], *, skip: Tensor, sum_over_ranks: Callable[[Tensor], None]) -> None:
        """One step on this rank's pieces. Every rank passes the same parameters in the same order.

        `sum_over_ranks` is called once, and all-reduces a small tensor in place. Clipping belongs in `grad_factor`.
        A nonzero `skip` leaves weights and moments alone, but not the step counts, which live on the host.
        """
        if not pieces:
            return
        states = [self._state_of(piece) for piece in pieces]
        counts = [state["step"] for state in states]
        torch._foreach_add_(counts, 1)
        steps = torch.stack(counts).tolist()

        kinds: dict[tuple[Any, ...], list[int]] = {}
        for index, piece in enumerate(pieces):
            if piece.master.numel():
                master, weight_dtype = piece.master, None if piece.weight is None else piece.weight.dtype
                kind = (master.device, master.dtype, piece.grad.dtype, weight_dtype, piece.rounded_dtype, piece.counted)
                kinds.setdefault((*kind, id(piece.grad_factor)), []).append(index)

        launches = []
        device = pieces[0].master.device
        dtype = torch.float64 if any(piece.master.dtype == torch.float64 for piece in pieces) else torch.float32
        sums = torch.zeros(len(pieces), 2, dtype=dtype, device=device)
        for indices in kinds.values():
            first = pieces[indices[0]]
            operands = Operands(
                [pieces[index].master for index in indices],
                [pieces[index].grad for index in indices],
                [_flat(states[index]["exp_avg"]) for index in indices],
                [_flat(states[index]["exp_avg_sq"]) for index in indices],
                None if first.weight is None else [w for index in indices if (w := pieces[index].weight) is not None],
                [self._settings(pieces[index], steps[index]) for index in indices],
            )
            rounds = not self.use_master_param_norm and first.rounded_dtype in HALVES
            flag = skip.to(first.master.device)
            partial = lamb_moments(
                operands,
                grad_factor=first.grad_factor,
                skip=flag,
                norm_dtype=first.rounded_dtype if rounds else first.master.dtype,
            )
            rows = upload(indices, torch.int64, device)
            if first.counted:
                sums.index_copy_(0, rows, partial.to(sums))
            launches.append((operands, rows, flag))
        sum_over_ranks(sums)
        for operands, rows, flag in launches:
            lamb_apply(operands, sums.index_select(0, rows).to(operands.masters[0]), skip=flag)

    def _state_of(self, piece: Piece) -> dict[str, Any]:
        state, master = self.state[piece.param], piece.master
        if "exp_avg" not in state:
            state.update(_new_state(master.shape, master.dtype, master.device))
        if not isinstance(state["step"], Tensor) or not state["step"].is_cpu:
            state["step"] = _step_count(float(state["step"]))
        for name in ("exp_avg", "exp_avg_sq"):
            moment = state[name]
            if moment.numel() != master.numel():
                raise ValueError(
                    f"LAMB's {name} has {moment.numel()} elements where the weights have {master.numel()}. "
                    "Was the optimizer's state loaded from another model?"
                )
            if moment.dtype != master.dtype or moment.device != master.device or not moment.is_contiguous():
                state[name] = moment.to(master).contiguous()
        return state

    def _settings(self, piece: Piece, step: float) -> AdamHyperparams:
        group = piece.group
        decay = 0.0 if self._is_excluded(piece.param) else float(group["weight_decay"])
        beta1, beta2 = group["betas"]
        return AdamHyperparams(step, float(group["lr"]), float(beta1), float(beta2), float(group["eps"]), decay)


def _check_settings(group: dict[str, Any]) -> None:
    for name in ("lr", "weight_decay"):
        if not 0 <= group[name] < math.inf:
            raise ValueError(f"{name} must be zero or positive, but is {group[name]!r}.")
    if not 0 < group["eps"] < math.inf:
        raise ValueError(
            f"eps must be positive, or one zero gradient makes a whole tensor NaN, but is {group['eps']!r}."
        )
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"betas must be two numbers from 0 up to, but not including, 1, but are {group['betas']!r}.")


def _flat(tensor: Tensor) -> Tensor:
    """In a sharded step the view of a marked piece is a plain tensor, which a kernel may take."""
    return tensor if tensor.dim() == 1 and type(tensor) is Tensor else tensor.view(-1)


def _step_count(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float32, device="cpu")


def _new_state(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
    moments = {name: torch.zeros(shape, dtype=dtype, device=device) for name in ("exp_avg", "exp_avg_sq")}
    return {"step": _step_count(0), **moments}


def _flat_grad(param: Tensor) -> Tensor:
    grad = param.grad
    assert grad is not None
    if grad.layout != torch.strided or not grad.is_floating_point():
        raise ValueError(
            f"DistributedFusedLamb needs dense, real gradients, but a parameter of shape {tuple(param.shape)} has one "
            f"of layout {grad.layout} and dtype {grad.dtype}. For an embedding, pass sparse=False."
        )
    if hasattr(grad, "placements"):
        raise ValueError(
            "DistributedFusedLamb cannot step DTensor parameters by itself. "
            "Shard the model with GroupShardedStrategy or shard_optimizer, which also handle tensor parallelism."
        )
    return grad.contiguous().view(-1)


def _global_norm(grads: list[Tensor]) -> tuple[float, bool]:
    """The norm of all gradients together, and whether they are finite, for one read of the device."""
    kinds: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for grad in grads:
        kinds.setdefault((grad.device, grad.dtype), []).append(grad)
    rows = torch.cat([squared_norms(alike).to(grads[0].device) for alike in kinds.values()])
    square, flagged = rows.cpu().double().sum(0).tolist()
    return math.sqrt(square), not flagged
