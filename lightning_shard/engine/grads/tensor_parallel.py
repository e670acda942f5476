"""Notices a parameter that is not split, but whose gradient is only its tensor-parallel rank's part.

Such parameters are averaged over the group, which is right if each of its ranks has the whole gradient. One that sees
only its rank's heads, as Qwen3's `q_norm` does, needs the sum. So in a few early steps the ranks compare samples of
these gradients, just before they are averaged. Gradients that differ cannot simply be summed, since other data or
another dropout mask within the group makes them differ too.
"""

from __future__ import annotations

import math
from collections import defaultdict

from lightning_shard.engine.comm.mesh import Mesh
from lightning_shard.engine.grads.main_grad import GradBucket

_STEPS = (0, 1, 4, 16)  # In the first, a layer that starts at zero or an overflow may hide a gradient.
_SAMPLES = 32  # of each piece
_ROUNDING = 0.05  # the most, of a gradient's size, that kernels which are not deterministic may change
_ABOVE_NOISE = 10

Samples = dict[str, list[float]]


class GroupComparison:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._samples: Samples | None = None
        self._sampled_at: dict[GradBucket, int] = {}

    def sample(self, bucket: GradBucket) -> None:
        """Call it on all ranks as the bucket's sum leaves its shard group. Only a step's first sum is a rank's own."""
        step = bucket.gradients[0].sharded.source.updates
        if bucket.bucket.key.tensor_parallel or step not in _STEPS or self._sampled_at.get(bucket) == step:
            return
        self._sampled_at[bucket] = step
        self._samples = self._samples or {}
        for gradient in bucket.gradients_in(bucket.summed):
            piece = bucket.pieces[gradient.position]
            if len(piece) and gradient not in bucket.edits:
                self._samples[gradient.sharded.name] = piece[:: math.ceil(len(piece) / _SAMPLES)].tolist()

    def require_equal(self) -> None:
        """Collective."""
        if self._samples is None:
            return
        samples = self._samples
        self._samples = None
        of_ranks = self._mesh.control.all_gather_object(samples)
        groups = [[of_ranks[rank] for rank in group] for replica in self._mesh.ranks for group in replica]
        if names := differing(groups):
            raise RuntimeError(
                f"The ranks of a tensor-parallel group have different gradients for {len(names)} parameters that are "
                f"not split ({', '.join(names[:3])}). One that sees only its rank's heads or tokens needs their sum: "
                "give its module SequenceParallel in the plan, or all-reduce its gradient over the group in a hook. "
                "Otherwise give the group's ranks the same data, and the same seed for dropout."
            )


def differing(groups: list[list[Samples]]) -> list[str]:
    """A gradient that is zero in theory is all rounding, so a difference must also stand out from the others' noise."""
    pairs: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for first, *others in groups:
        for other in others:
            for name in first.keys() & other.keys():
                pairs[name] += zip(first[name], other[name], strict=True)
    noise = 0.0
    suspects = {}
    for name, values in pairs.items():
        ours, theirs = zip(*values, strict=True)
        distance = math.dist(ours, theirs)
        if not math.isfinite(distance):
            continue
        if distance > _ROUNDING * math.hypot(*ours):
            suspects[name] = distance / math.sqrt(len(values))
        else:
            noise = max(noise, distance / math.sqrt(len(values)))
    return sorted(name for name, distance in suspects.items() if distance > _ABOVE_NOISE * noise)
