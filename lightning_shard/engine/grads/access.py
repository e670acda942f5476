"""Reads and edits the gradients between backward and the step, as if each rank had them whole.

Norms, scaling, clamping and zeroing, which is all that clipping and logging need, move no gradient. Anything
else all-gathers the tensor. One rank may read alone: see Note [Fetching].
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

from lightning_shard._compat import torch_private
from lightning_shard.engine.comm import collectives
from lightning_shard.engine.comm.control import Channel
from lightning_shard.engine.comm.requests import Request
from lightning_shard.engine.comm.serving import Offer, Refused
from lightning_shard.engine.grads.main_grad import Gradient, SumState
from lightning_shard.engine.grads.norms import Selection
from lightning_shard.engine.grads.reducer import GradPhase, Reducer
from lightning_shard.engine.grads.user_edit import UserEdit
from lightning_shard.engine.params.reading import Reader
from lightning_shard.errors import RanksDiverged

_GRADIENT = "gradient"
_TERMS = "terms"


class GradAccess:
    def __init__(self, reducer: Reducer, channel: Channel, reader: Reader) -> None:
        self.reducer = reducer
        self._channel = channel
        self._reader = reader
        reducer.note_change = reader.note_change
        channel.handlers[Request.READ_GRADIENT] = self._all_gather
        channel.offers[_GRADIENT] = self._offer
        channel.offers[_TERMS] = self._offer_terms
        # Clipping passes the same gradients at every step.
        self.last_list: Selection | None = None
        self._lone_copies: list[tuple[Gradient, Tensor, Tensor]] = []  # handed out by `full`, with their values then
        self.read_in_vain: set[Gradient] = set()  # shown under `no_sync`, before it was known that no rank has them

    def is_present(self, gradient: Gradient) -> bool:
        """Whether any rank has a gradient for the parameter. It completes the sums first, if need be."""
        if self.reducer.phase is GradPhase.IN_BACKWARD:
            raise RuntimeError(f"The gradient of {gradient.sharded.name} is being summed. Read it after backward.")
        if self.reducer.phase is GradPhase.LOCAL:
            self._request_finish(gradient)
        return bool(gradient.bucket.present & gradient.bit)

    def norm(self, gradient: Gradient) -> Tensor:
        if self._is_left_alone(gradient):
            return torch.linalg.vector_norm(self._fetch_terms(gradient))
        bucket = gradient.bucket
        edit = _edit_of(gradient) if self.is_present(gradient) else UserEdit()
        if edit.full is not None:
            return torch.linalg.vector_norm(edit.full)
        if edit.main_grad_is_edited:
            self._request_finish(gradient)
        if not bucket.summed & gradient.bit:
            return torch.zeros((), dtype=_mean_dtype(gradient), device=bucket.mesh.device)
        if bucket.state is not SumState.MEASURED and not self._try_to_measure(gradient):
            return torch.linalg.vector_norm(self.full(gradient, keep=False))
        norm = self.reducer.norms.norms(Selection([gradient], self.reducer.norms.size))[0]
        norm = norm if edit.factor is None else norm * edit.factor.abs()
        return norm.to(bucket.mesh.device, torch.promote_types(bucket.dtype, torch.float32))

    def norms(self, selection: Selection) -> Tensor | None:
        """All at once, or None if some have to be taken one by one."""
        first = selection.gradients[0]
        if self._is_left_alone(first) or not self.are_present(selection):
            return None
        if min(map(attrgetter("state"), selection.masks)) is not SumState.MEASURED and not self._try_to_measure(first):
            return None
        for bucket, mask in selection.masks.items():
            if bucket.edits or mask & ~bucket.summed or bucket.dtype != first.bucket.dtype:
                return None
        norms = self.reducer.norms.norms(selection)
        return norms.to(first.bucket.mesh.device, torch.promote_types(first.bucket.dtype, torch.float32))

    def are_present(self, selection: Selection) -> bool:
        self.is_present(selection.gradients[0])
        return selection.lies_within("present")

    def multiply(self, gradient: Gradient, by: Tensor | float) -> None:
        if self.is_present(gradient):
            self.reducer.multiply(Selection([gradient], self.reducer.norms.size), by)

    def clamp(self, gradients: Sequence[Gradient], low: float | None, high: float | None) -> None:
        """Unlike scaling, it changes the shards, so the ranks meet first."""
        present = list(filter(self.is_present, gradients))
        if not present:
            return
        self._channel.before_edit(f"The gradient of {present[0].sharded.name}", f"{len(present)} from {present[0].row}")
        for gradient in present:
            self._clamp(gradient, low, high)
        self._reader.note_change()
        self.reducer.joint_changes += 1

    def _clamp(self, gradient: Gradient, low: float | None, high: float | None) -> None:
        low, high = -math.inf if low is None else low, math.inf if high is None else high
        bucket = gradient.bucket
        if bucket.summed & gradient.bit:
            # With a factor of zero, any raw values will do.
            ends = [(end / _factor_of(gradient)).nan_to_num(0, math.inf, -math.inf) for end in (low, high)]
            with bucket.lock:
                _clamp(bucket.pieces[gradient.position], torch.minimum(*ends), torch.maximum(*ends))
            bucket.state = min(bucket.state, SumState.COMPLETE)
        elif not low <= 0 <= high:
            self.full(gradient, keep=True)
        for copy in _edit_of(gradient).copies:
            _clamp(copy, low, high)

    def zero(self, gradient: Gradient) -> None:
        if self.is_present(gradient):
            gradient.bucket.summed &= ~gradient.bit
            edit = _edit_of(gradient)
            edit.factor = None
            for copy in edit.copies:
                copy.zero_()

    def full(self, gradient: Gradient, keep: bool) -> Tensor:
        """The whole mean gradient. With `keep`, writing to it changes the gradient, until the next backward or step."""
        bucket = gradient.bucket
        if self._is_left_alone(gradient):
            full = self._fetch_terms(gradient)
            self._lone_copies += [(gradient, full, full.clone())] if keep else []
            return full
        if not self.is_present(gradient):
            self.read_in_vain.add(gradient)
            return _zeros(gradient)
        edit = _edit_of(gradient)
        if edit.full is not None:
            return edit.full
        if edit.main_grad_is_edited:
            self._request_finish(gradient)
        with torch.inference_mode(False), torch.no_grad():
            if bucket.summed & gradient.bit:
                full = self._raw_sum(gradient).mul_(_factor_of(gradient))
            else:
                full = _zeros(gradient)
        if keep:
            bucket.edit_of(gradient).full = full
        return full

    @torch.no_grad()
    def renew_exports(self) -> None:
        """After a backward pass. A view that the user has kept of a gradient shows the new sum, as under DDP."""
        for bucket in filter(attrgetter("edits"), self.reducer.buckets):
            for gradient, edit in list(bucket.edits.items()):
                if edit.export is not None and (memory := edit.export.if_held()) is not None:
                    edit.full = memory.copy_(self.full(gradient, keep=False))

    def refuse_lone_edits(self) -> None:
        """Before gradients are added to, or used."""
        copies, self._lone_copies = self._lone_copies, []
        for gradient, copy, values in copies:
            if not torch.allclose(copy, values, rtol=0, atol=0, equal_nan=True):
                error = RanksDiverged(f"The gradient of {gradient.sharded.name} was edited on one rank, not on all.")
                self.reducer.mesh.network.fail_with(error)
                raise error

    def piece(self, gradient: Gradient, as_class: type[Tensor]) -> Tensor | None:
        """This rank's piece of the mean gradient. Writing to it changes the gradient, as with `full`."""
        sharded, bucket = gradient.sharded, gradient.bucket
        if not self.is_present(gradient):
            return None
        edit = bucket.edit_of(gradient)
        if edit.full is not None:
            return sharded.piece_of_local(sharded.local_part(edit.full))
        if edit.main_grad is None:
            # In fp16 the mean might not survive the way back. An inference tensor refuses edits.
            read_only = bucket.dtype == torch.float16
            with torch.inference_mode(read_only), torch.no_grad():
                piece = bucket.pieces[gradient.position].to(_mean_dtype(gradient), copy=True)
                piece = piece.mul_(_factor_of(gradient)) if bucket.summed & gradient.bit else piece.zero_()
                if read_only:
                    return piece
                edit.piece = piece
                edit.main_grad = piece.data.as_subclass(as_class)
            edit.clean_version = torch_private.version_of(edit.main_grad)
        return edit.main_grad

    def _is_left_alone(self, gradient: Gradient) -> bool:
        """Under `no_sync`, asks the other ranks to complete the sums. True if they wait for this rank elsewhere."""
        is_open = self.reducer.phase is GradPhase.LOCAL and not gradient.sharded.tensor_parallel
        return is_open and not self._try_to_measure(gradient)

    def _fetch_terms(self, gradient: Gradient) -> Tensor:
        """The mean gradient so far, from each rank's terms. It changes nothing on any rank."""
        passes, mesh = self.reducer.passes_ended, self.reducer.mesh
        with torch.inference_mode(False):
            terms = (
                self._channel.fetch(rank, (_TERMS, gradient.row, passes), 2 * passes)
                for rank in range(mesh.network.size)
            )
            return gradient.sharded.shaped(functools.reduce(Tensor.add_, terms).to(mesh.device))

    def _offer_terms(self, row: int, passes: int) -> Offer:
        gradient = self.reducer.gradients[row]

        def terms() -> Tensor:
            flat = torch.zeros(gradient.sharded.numel, dtype=_mean_dtype(gradient), device="cpu")
            with gradient.bucket.lock, self._reader.serving():
                if (own := gradient.bucket.terms_to_serve(gradient)) is not None:
                    flat[own[0] :][: own[1].numel()].copy_(own[1]).mul_(_factor_of(gradient).cpu())
            return flat

        # At stage 1 a rank may be ahead, since ranks do not meet under `no_sync`.
        return Offer(lambda: 2 * min(self.reducer.passes_ended, passes), terms)

    def _try_to_measure(self, gradient: Gradient) -> bool:
        """False if the other ranks do not come."""
        purpose = f"the gradient of {gradient.sharded.name}"
        return self._channel.try_request(Request.FINISH_GRADIENTS, 0, purpose) is not None

    def _request_finish(self, gradient: Gradient) -> None:
        self._channel.request(Request.FINISH_GRADIENTS, 0, f"the gradient of {gradient.sharded.name}")

    def _raw_sum(self, gradient: Gradient) -> Tensor:
        """The whole of it. This rank applies its own factor afterwards: another may have scaled its own already."""
        sharded, channel = gradient.sharded, self._channel
        # A part of a tensor-parallel gradient is of no use, so that one is not fetched.
        request = channel.request if sharded.tensor_parallel else channel.try_request
        answer = request(Request.READ_GRADIENT, gradient.row, f"the whole gradient of {sharded.name}")
        if answer is not None:
            return answer.result
        name = _GRADIENT, gradient.row
        return sharded.shaped(
            self._reader.fetch(name, self._version(gradient), sharded.piece_bounds, _mean_dtype(gradient))
        )

    def _version(self, gradient: Gradient) -> int:
        """An update may scale the shard, so the weights' version counts too."""
        return 2 * self.reducer.joint_changes + gradient.bucket.bucket.version

    def _offer(self, row: int) -> Offer:
        gradient = self.reducer.gradients[row]

        def piece() -> Tensor:
            with gradient.bucket.lock:
                if not _is_intact(gradient):
                    raise Refused(_out_of_step(gradient))
                return self._reader.on_host(gradient.bucket.piece_to_serve(gradient))

        return Offer(lambda: self._version(gradient), piece)

    def _all_gather(self, row: int) -> Tensor:
        """Collective."""
        gradient = self.reducer.gradients[row]
        sharded, bucket, mesh = gradient.sharded, gradient.bucket, self.reducer.mesh
        if any(mesh.control.union([not _is_intact(gradient)], [1])):
            raise RanksDiverged(_out_of_step(gradient))
        with torch.inference_mode(False), torch.no_grad():
            flat = torch.empty(sharded.numel, dtype=_mean_dtype(gradient), device=mesh.device)
            flat[sharded.piece.start : sharded.piece.stop].copy_(bucket.pieces[gradient.position])
            collectives.all_gather(mesh, collectives.Shards.of_bytes(flat, sharded.piece_bounds, mesh.shard)).wait()
            return sharded.full_value(flat.as_strided(sharded.shape, sharded.strides))


def _is_intact(gradient: Gradient) -> bool:
    """Whether this rank's piece is still a part of the sum that the ranks last agreed on."""
    bucket = gradient.bucket
    return bool(bucket.present & gradient.bit) and bucket.state is not SumState.OPEN and not bucket.changed_on_this_rank


def _out_of_step(gradient: Gradient) -> str:
    return (
        f"One rank reads the whole gradient of {gradient.sharded.name}, but another has already changed or cleared its "
        "part. Read it on all ranks, or before it is edited or cleared."
    )


def _edit_of(gradient: Gradient) -> UserEdit:
    """For reading: a gradient without edits gets no entry."""
    return gradient.bucket.edits.get(gradient) or UserEdit()


def _factor_of(gradient: Gradient) -> Tensor:
    own = _edit_of(gradient).factor
    return gradient.bucket.factor if own is None else gradient.bucket.factor * own


def _zeros(gradient: Gradient) -> Tensor:
    layout = gradient.sharded.global_shape, gradient.sharded.global_strides
    return torch.empty_strided(*layout, dtype=_mean_dtype(gradient), device=gradient.bucket.mesh.device).zero_()


def _mean_dtype(gradient: Gradient) -> torch.dtype:
    """Unscaled, an fp16 gradient would underflow."""
    return torch.float32 if gradient.bucket.dtype == torch.float16 else gradient.bucket.dtype


def _clamp(values: Tensor, low: Tensor | float, high: Tensor | float) -> None:
    """An overflow must not be clipped out of sight. NaN survives a clamp, so inf is made NaN first."""
    values.nan_to_num_(math.nan, math.nan, math.nan).clamp_(low, high)  # type: ignore[arg-type]
