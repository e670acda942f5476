"""What becomes of the arguments that `DDPStrategy` has, or hands on to `DistributedDataParallel`, and we do not."""

from __future__ import annotations

from collections.abc import Mapping

from lightning_shard.engine.plan.settings import require_choice

# They tell DDP what it may assume, or where to keep gradients. The engine needs no such hints, and finds unused
# parameters in every step, so the result is DDP's with either value.
_HINTS = ("find_unused_parameters", "static_graph", "gradient_as_bucket_view")

_NO_COMMUNICATION_HOOKS = "No rank holds a whole bucket for a hook to reduce. For a half wire, pass reduce_dtype='bf16'"
_BUCKETS = "Buckets are counted in elements: pass bucket_size"
_BUFFERS = "Pass sync_buffers in its place"
_DEVICES = "Each rank has one device, which Lightning chooses: leave it out"
_GROUPS = "The strategy makes its own groups: pass shard_size or tensor_parallel_size to shape them"
_REFUSED = {
    "bucket_cap_mb": _BUCKETS,
    "bucket_cap_mb_list": _BUCKETS,
    "broadcast_buffers": _BUFFERS,
    "forward_sync_buffers": _BUFFERS,
    "ddp_comm_hook": _NO_COMMUNICATION_HOOKS,
    "ddp_comm_state": _NO_COMMUNICATION_HOOKS,
    "ddp_comm_wrapper": _NO_COMMUNICATION_HOOKS,
    "model_averaging_period": "The ranks share one set of weights, so there is none to average: use strategy='ddp'",
    "mixed_precision": "Pass dtype and reduce_dtype in its place",
    "init_sync": "The ranks always start from the first one's weights: leave it out",
    "device_ids": _DEVICES,
    "output_device": _DEVICES,
    "process_group": _GROUPS,
    "device_mesh": _GROUPS,
}


def check_ddp_arguments(owner: str, arguments: Mapping[str, object]) -> None:
    for name, value in arguments.items():
        if name in _HINTS:
            require_choice(name, value, (True, False))
        elif name not in _REFUSED:
            raise TypeError(f"{owner}() got an unexpected keyword argument {name!r}")
        elif value is not None:
            raise ValueError(f"{name} is an argument of DDP that {owner} does not have. {_REFUSED[name]}.")
