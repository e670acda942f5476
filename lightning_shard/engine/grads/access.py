"""Reads and edits the gradients between backward and the step, as if each rank had them whole.

Norms, scaling, clamping and zeroing, which is all that clipping and logging need, are local and move no data. Anything
else all-gathers the tensor. One rank may read alone: see Note [Fetching].
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

from lightning_shard._compat import torch_private
from lightning_shard.engine.comm import collectives
from lightning_shard.engine.comm.control import Channel, Request
from lightning_shard.engine.comm.serving import Offer, Refused
from lightning_shard.engine.grads.main_grad import Gradient, SumState, UserEdit
from lightning_shard.engine.grads.norms import Selection
from lightning_shard.engine.grads.reducer import GradPhase, Reducer
from lightning_shard.engine.params.reading import Reader
from lightning_shard.errors import RanksDiverged

_GRADIENT = "gradient"


class GradAccess:
    def __init__(self, reducer: Reducer, channel: Channel, reader: Reader) -> None:
        self.reducer = reducer
        self._channel = channel
        self._reader = reader
        reducer.note_change = reader.note_change
        channel.handlers[Request.READ_GRADIENT] = self._all_gather
        channel.offers[_GRADIENT] = self._offer
        # Clipping passes the same gradients at every step.
        self.last_list: Selection | None = None

    def is_present(self, gradient: Gradient) -> bool:
        """Whether any rank has a gradient for the parameter. It completes the sums first, if need be."""
        if self.reducer.phase is GradPhase.IN_BACKWARD:
            raise RuntimeError(f"The gradient of {gradient.sharded.name} is being summed. Read it after backward.")
        if self.reducer.phase is GradPhase.LOCAL:
            self._request_finish(gradient)
        return bool(gradient.bucket.present & gradient.bit)

    def norm(self, gradient: Gradient) -> Tensor:
        bucket = gradient.bucket
        edit = _edit_of(gradient) if self.is_present(gradient) else UserEdit()
        if edit.full is not None:
            return torch.linalg.vector_norm(edit.full)
        if edit.main_grad_is_edited or (bucket.summed & gradient.bit and bucket.state is not SumState.MEASURED):
            self._request_finish(gradient)
        if not bucket.summed & gradient.bit:
            return torch.zeros((), dtype=_mean_dtype(gradient), device=bucket.mesh.device)
        if not self._measure_clamps(gradient):
            return torch.linalg.vector_norm(self.full(gradient, keep=False))
        norm = self.reducer.norms.norms(Selection([gradient], self.reducer.norms.size))[0]
        norm = norm if edit.factor is None else norm * edit.factor.abs()
        return norm.to(bucket.mesh.device, torch.promote_types(bucket.dtype, torch.float32))

    def norms(self, selection: Selection) -> Tensor | None:
        """All at once, or None if some have to be taken one by one."""
        first = selection.gradients[0]
        if not self.are_present(selection):
            return None
        if min(map(attrgetter("state"), selection.masks)) is not SumState.MEASURED:
            self._request_finish(first)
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
        if present:
            self._channel.before_edit(f"The gradient of {present[0].sharded.name}")
        for gradient in present:
            self._clamp(gradient, low, high)

    def _clamp(self, gradient: Gradient, low: float | None, high: float | None) -> None:
        low, high = -math.inf if low is None else low, math.inf if high is None else high
        bucket, edit = gradient.bucket, gradient.bucket.edit_of(gradient)
        if bucket.summed & gradient.bit:
            # With a factor of zero, any raw values will do.
            ends = [(end / _factor_of(gradient)).nan_to_num(0, math.inf, -math.inf) for end in (low, high)]
            with bucket.lock:
                _clamp(bucket.pieces[gradient.position], torch.minimum(*ends), torch.maximum(*ends))
                self._reader.note_change()
                edit.clamps += 1
        elif not low <= 0 <= high:
            self.full(gradient, keep=True)
        for copy in edit.copies:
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
        if not self.is_present(gradient):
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
                edit.piece, edit.main_grad = piece, piece.data.as_subclass(as_class)
            edit.clean_version = torch_private.version_of(edit.main_grad)
        return edit.main_grad

    def compare_clamps(self) -> int:
        """After norms were measured for a reader. Returns how many clamps all ranks have made. Collective.

        Where one rank has gone ahead, a norm covers clamped and unclamped pieces, and must not be used.
        """
        own = torch.tensor([_edit_of(each).clamps for each in self.reducer.gradients], dtype=torch.int64, device="cpu")
        most, negated_least = self.reducer.mesh.control.maximum(torch.stack([own, -own]))
        for row in (most + negated_least).nonzero().flatten().tolist():
            gradient = self.reducer.gradients[row]
            gradient.bucket.edit_of(gradient).measured_clamps = -1
        return -int(negated_least.sum())

    def _measure_clamps(self, gradient: Gradient) -> bool:
        """Asks again for as long as slower ranks are catching up. False if they do not come."""
        made_by_all = None
        while _edit_of(gradient).outdates_norm:
            answer = self._channel.try_request(Request.FINISH_GRADIENTS, 0, f"the gradient of {gradient.sharded.name}")
            if answer is None:
                return False
            before, made_by_all = made_by_all, answer.result
            if made_by_all == before and _edit_of(gradient).outdates_norm:
                error = RanksDiverged(
                    f"One rank reads the norm of the gradient of {gradient.sharded.name}, but another has clamped its "
                    "part more often, or less. Clamp on all ranks alike, and read this norm on all ranks."
                )
                self.reducer.mesh.network.fail_with(error)
                raise error
        return True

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
        name = _GRADIENT, gradient.row, _edit_of(gradient).clamps
        return sharded.shaped(
            self._reader.fetch(name, self._version(gradient), sharded.piece_bounds, _mean_dtype(gradient))
        )

    def _version(self, gradient: Gradient) -> int:
        """An update may scale the shard, so the weights' version counts too."""
        return 2 * self.reducer.agreements + gradient.bucket.bucket.version

    def _offer(self, row: int, clamps: int) -> Offer:
        gradient = self.reducer.gradients[row]

        def piece() -> Tensor:
            with gradient.bucket.lock:
                if _clamps_if_intact(gradient) != clamps:
                    raise Refused(_out_of_step(gradient))
                return self._reader.on_host(gradient.bucket.piece_to_serve(gradient))

        return Offer(lambda: self._version(gradient), piece)

    def _all_gather(self, row: int) -> Tensor:
        """Collective."""
        gradient = self.reducer.gradients[row]
        sharded, bucket, mesh = gradient.sharded, gradient.bucket, self.reducer.mesh
        clamps = _clamps_if_intact(gradient)
        most, least = mesh.control.maximum(torch.tensor([clamps, -clamps], device="cpu")).tolist()
        if most != -least or most < 0:
            raise RanksDiverged(_out_of_step(gradient))
        with torch.inference_mode(False), torch.no_grad():
            flat = torch.empty(sharded.numel, dtype=_mean_dtype(gradient), device=mesh.device)
            flat[sharded.piece.start : sharded.piece.stop].copy_(bucket.pieces[gradient.position])
            collectives.all_gather(mesh, collectives.Shards.of_bytes(flat, sharded.piece_bounds, mesh.shard)).wait()
            return sharded.full_value(flat.as_strided(sharded.shape, sharded.strides))


def _clamps_if_intact(gradient: Gradient) -> int:
    """Ranks with the same number hold parts of the same tensor. It is -1 if this rank's part is no longer the sum."""
    bucket = gradient.bucket
    intact = bucket.present & gradient.bit and bucket.state is not SumState.OPEN and not bucket.rebased_alone
    return _edit_of(gradient).clamps if intact else -1


def _out_of_step(gradient: Gradient) -> str:
    return (
        f"One rank reads the whole gradient of {gradient.sharded.name}, but another has already clamped or cleared its "
        "part. Read it on all ranks, or before it is clamped or cleared."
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
