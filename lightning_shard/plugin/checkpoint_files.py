"""How the ranks write and read a checkpoint together, for the Trainer and for Fabric."""

from __future__ import annotations

import os
from functools import partial
from typing import Any, ClassVar

from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_shard.checkpoint import folder
from lightning_shard.checkpoint.background import BackgroundWriter
from lightning_shard.checkpoint.checksums import EVERYTHING, Share
from lightning_shard.checkpoint.errors import CheckpointError, Exchange, agreed, alone, exchange_for
from lightning_shard.checkpoint.files import Location, PathLike
from lightning_shard.checkpoint.loading import agreed_share, load_checkpoint
from lightning_shard.checkpoint.sharded_writer import held_by_rank_zero, is_plain, save_sharded
from lightning_shard.checkpoint.version import check_version, stamped
from lightning_shard.engine.params import state_dict as module_state
from lightning_shard.engine.params.delivery import Form
from lightning_shard.engine.update import state as optimizer_state
from lightning_shard.engine.update.shard import optimizer_shard_of
from lightning_shard.plugin import lightning_private
from lightning_shard.plugin.base import StrategyBase
from lightning_shard.plugin.checkpoint_io import StreamingMixin, gather_on_rank_zero, refuse_storage_options
from lightning_shard.plugin.namespaces import is_exactly


class CheckpointFiles(StrategyBase):
    """Rank 0 names every checkpoint: a metric in a file name may differ between the ranks."""

    checkpoint_io_class: ClassVar[type[StreamingMixin]]
    _stamps_full_files = True
    _writer: BackgroundWriter | None = None
    _loaded_from: object = "The checkpoint"

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_writer": None}

    @property
    @override
    def checkpoint_io(self) -> CheckpointIO:
        if self._checkpoint_io is None or is_exactly(self._checkpoint_io, TorchCheckpointIO):
            self._checkpoint_io = self.checkpoint_io_class()
        lightning_private.offer_base_io(self._checkpoint_io, self.checkpoint_io_class())
        return self._checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: CheckpointIO) -> None:
        self._checkpoint_io = io

    @override
    def setup_environment(self) -> None:
        self._require_default_io()
        super().setup_environment()

    def _state_of_module(self, module: nn.Module, replacements: dict[int, Tensor] | None = None) -> dict[str, Any]:
        state = module_state.collect(module, self._form, replacements=replacements)
        if self._form == "sharded":  # Weights that are whole again, as after a fit, must still be read in parts.
            for name, _ in module.named_parameters(remove_duplicate=False):
                if is_plain(state.get(name)):
                    state[name] = held_by_rank_zero(state[name], self.global_rank)
        return state

    def _state_of_optimizer(self, optimizer: Optimizer) -> dict[str, Any]:
        sharding = optimizer_shard_of(optimizer)
        return optimizer.state_dict() if sharding is None else optimizer_state.collect(sharding, self._form)

    def _write(
        self, checkpoint: dict[str, Any], filepath: PathLike, storage_options: Any, may_return_early: bool
    ) -> None:
        """Collective. With `may_return_early`, a background writer may finish the work."""
        exchange = self._meet_for("saving a checkpoint")
        if exchange is alone and not self.is_global_zero:
            return
        if self.checkpoint_format == "full":

            def save() -> None:
                if self.is_global_zero:
                    contents = stamped(checkpoint) if self._stamps_full_files else checkpoint
                    self.checkpoint_io.save_checkpoint(contents, filepath, storage_options=storage_options)  # type: ignore[arg-type]

            agreed(exchange, save)
            return
        self._require_default_io()
        refuse_storage_options(storage_options)
        if self._writer is not None:
            if may_return_early:
                self._writer.save(checkpoint, filepath, exchange)
                return
            self._writer.settle()
        gather = None if exchange is alone or self.control is None else partial(gather_on_rank_zero, self.control)
        save_sharded(checkpoint, filepath, self.global_rank, exchange, gather)

    def _read_together(self, checkpoint_path: PathLike, weights_only: bool | None) -> dict[str, Any]:
        exchange = self._meet_for("loading a checkpoint")
        named = agreed(exchange, lambda: self._settled(checkpoint_path))[0]
        # Each node may have a copy of its own, under another name.
        path = checkpoint_path if named == os.fspath(checkpoint_path) or not Location.of(named).exists() else named
        together = self._has_default_io and exchange is not alone
        share = agreed_share(path, self.global_rank, exchange) if together else EVERYTHING
        loaded: dict[str, Any] = {}

        def read() -> tuple[Any, Any]:
            loaded.update(self._read(path, weights_only, share))
            return str(self._loaded_from), loaded.get("global_step")

        found = agreed(exchange, read)
        for rank, (other, step) in enumerate(found):
            if step != found[0][1]:
                raise CheckpointError(
                    f"The ranks see different checkpoints: {found[0][0]} is of step {found[0][1]} on rank 0, and "
                    f"{other} of step {step} on rank {rank}. Put one checkpoint where all ranks can read it."
                )
        return loaded

    @property
    def _form(self) -> Form:
        return "sharded" if self.checkpoint_format == "sharded" else "rank 0"

    def _meet_for(self, purpose: str) -> Exchange:
        return exchange_for(self.control, purpose)

    def _settled(self, path: PathLike) -> str:
        if self._writer is not None:
            self._writer.wait()
        return os.fspath(path)

    def _read(self, path: PathLike, weights_only: bool | None, share: Share = EVERYTHING) -> dict[str, Any]:
        if self._writer is not None:
            self._writer.settle(path)
        self._loaded_from = path
        if self._has_default_io or _is_sharded(path):
            return load_checkpoint(path, weights_only, share)
        checkpoint = self.checkpoint_io.load_checkpoint(path, weights_only=weights_only)  # type: ignore[arg-type]
        check_version(checkpoint, path)
        return checkpoint

    @property
    def _has_default_io(self) -> bool:
        return type(self.checkpoint_io) is self.checkpoint_io_class

    def _require_default_io(self) -> None:
        if self.checkpoint_format == "sharded" and not self._has_default_io:
            raise ValueError(
                f"{type(self.checkpoint_io).__name__} is given a whole checkpoint on one rank, and with "
                "checkpoint_format='sharded' no rank has one. Use checkpoint_format='full', or leave the plugin out: "
                "fsspec URLs and save_in_background=True work without it."
            )


def _is_sharded(path: PathLike) -> bool:
    """A `CheckpointIO` may have paths of its own, which fsspec does not know."""
    try:
        location = Location.of(path)
        return location.is_folder() and (location / folder.MARKER).exists()
    except (ValueError, ImportError, OSError):
        return False
