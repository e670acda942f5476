"""`fabric.save`, `fabric.load` and `fabric.load_raw`, in both formats."""

# The mixin is typed as a strategy of the Trainer's.
# mypy: disable-error-code="misc, override"
from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from lightning.fabric.strategies import DDPStrategy
from torch import nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_shard.checkpoint import version
from lightning_shard.checkpoint.files import PathLike
from lightning_shard.checkpoint.matching import check_state, saved_tensors
from lightning_shard.checkpoint.restoring import Restorer, loading_state, loading_weights
from lightning_shard.engine.params.state_dict import full_state_dict
from lightning_shard.plugin import lightning_private
from lightning_shard.plugin.checkpoint_files import CheckpointFiles
from lightning_shard.plugin.checkpoint_io import StreamingCheckpointIO, open_background_writer
from lightning_shard.plugin.fabric.wrapper import unwrapped


class FabricCheckpointing(CheckpointFiles, DDPStrategy):
    """Checkpoints have the user's own keys, so that a full one is the file that DDP would have written."""

    checkpoint_io_class = StreamingCheckpointIO
    _stamps_full_files = False  # it may be a bare state dict, which must load strictly

    def wait_for_checkpoints(self) -> None:
        """With `save_in_background`: returns when all saves are over, and raises the error of one that failed."""
        if self._writer is not None:
            self._meet_for("the end of the saves in the background")
            self._writer.wait()

    @override
    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        return full_state_dict(unwrapped(module))

    @override
    def load_module_state_dict(self, module: nn.Module, state_dict: dict[str, Any], strict: bool = True) -> None:
        module = unwrapped(module)
        # It may not be set up yet, and be on the meta device.
        with contextlib.closing(Restorer(module)), loading_weights(module, state_dict):
            module.load_state_dict(state_dict, strict=strict)

    @override
    def save_checkpoint(
        self,
        path: PathLike,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: dict[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        self.wait_for_checkpoints()  # so that the host holds one copy at a time
        if self.save_in_background and self._writer is None and self.control is not None:
            self._meet_for("saving a checkpoint")
            self._writer, _ = open_background_writer(self._timeout)
        collected = {key: self._state_of(value) for key, value in state.items()}
        checkpoint = lightning_private.filtered_fabric_state(self, collected, filter or {})
        self._write(checkpoint, path, storage_options, may_return_early=True)

    @override
    def load_checkpoint(
        self, path: PathLike, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        # `load_raw` has no barrier, so under DDP one rank may call it alone.
        if isinstance(state, nn.Module | Optimizer):
            checkpoint = self._read(path, weights_only)
        else:
            checkpoint = self._read_together(path, weights_only)
        if checkpoint.pop(version.KEY, None) is not None and isinstance(state, nn.Module | Optimizer):
            checkpoint = _entry_for(state, checkpoint)
        # Fabric's own method decides what goes where, and reads the checkpoint through this one.
        with contextlib.ExitStack() as stack:
            stack.enter_context(
                lightning_private.wrapped(self.checkpoint_io, "load_checkpoint", lambda *_, **__: checkpoint)
            )
            for key, target in state.items() if isinstance(state, Mapping) else [(None, state)]:
                saved = checkpoint.get(key) if isinstance(state, Mapping) else checkpoint  # type: ignore[arg-type]
                if isinstance(target, Optimizer) and isinstance(saved, Mapping):
                    check_state(target, saved, path)
                    stack.enter_context(loading_state(target, saved))
            return DDPStrategy.load_checkpoint(self, path, state, strict)  # type: ignore[arg-type]

    def _state_of(self, value: Any) -> Any:
        if isinstance(value, nn.Module):
            return self._state_of_module(unwrapped(value))
        return self._state_of_optimizer(value) if isinstance(value, Optimizer) else value


def _entry_for(target: nn.Module | Optimizer, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """`fabric.save` cannot write a bare state dict in shards, so `load_raw` takes the one entry that suits `target`."""
    keys = {"param_groups"} if isinstance(target, Optimizer) else saved_tensors(unwrapped(target)).keys()
    if not keys.isdisjoint(checkpoint):
        return checkpoint
    suited = [name for name, entry in checkpoint.items() if isinstance(entry, Mapping) and not keys.isdisjoint(entry)]
    if len(suited) > 1:
        raise ValueError(
            f"load_raw cannot choose among the checkpoint's entries {suited}. Name one: "
            f"fabric.load(path, {{{suited[0]!r}: ...}})."
        )
    return checkpoint[suited[0]] if suited else checkpoint
