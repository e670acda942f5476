"""The values that a model's parameters have when it is sharded."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lightning_shard._compat import torch_private
from lightning_shard.engine.comm.mesh import Mesh, MeshAxes
from lightning_shard.engine.plan.layout import ParameterSpec, lay_out
from lightning_shard.engine.plan.param_info import ParamInfo
from lightning_shard.engine.plan.settings import Settings
from lightning_shard.meta_init.materializer import Materializer
from lightning_shard.values import Box, StoredValue, announced


class GivenValues:
    """Of the values in `stored`, each rank reads its own piece. Any other is the first rank's, which calls this."""

    def __init__(self, params: Sequence[ParamInfo], materializer: Materializer, mesh: Mesh) -> None:
        """Collective."""
        self._params = params
        self._materializer = materializer
        self._mesh = mesh
        found = [materializer.stored_value(info.param) for info in params]
        # A program may load its weights on the first rank alone.
        lacking = sum(1 << index for index, value in enumerate(found) if value is None)
        [lacking] = mesh.control.union([lacking], [len(params)]) if params else [0]
        self.stored: dict[ParamInfo, StoredValue] = {
            info: value
            for index, (info, value) in enumerate(zip(params, found, strict=True))
            if value is not None and not lacking >> index & 1
        }

    def __call__(self, info: ParamInfo) -> Tensor:
        if info.param.is_meta:
            return info.local_part(self._materializer.value(info.param))
        return torch_private.local_tensor(info.param).detach()

    def announced(self, specs: Sequence[ParameterSpec], settings: Settings) -> contextlib.AbstractContextManager[None]:
        """Goes around the filling of the buckets, so that the pieces of many come in one request."""
        mesh, boxes = self._mesh, list[Box]()
        limit = settings.bucket_limit(mesh.shards, sum(info.slot_size for info in self._params))
        for layout in lay_out(specs, mesh.shards, limit) if self.stored else ():
            if mesh.is_first(
                MeshAxes.REPLICAS if layout.key.tensor_parallel else MeshAxes.REPLICAS_AND_TENSOR_PARALLEL
            ):
                for slot in layout.slots:
                    if (info := self._params[slot.index]) in self.stored:
                        piece = layout.piece(replace(slot, numel=info.numel), mesh.shard)
                        cut = info.boxes_of(piece, torch.empty(len(piece), device="meta"))
                        boxes += [(self.stored[info], corner, box.shape) for corner, box in cut]
        return announced(boxes, "Loading the weights")
