"""Makes a transformers model split its sequences, with no change to its code. See Note [Split sequences].

The model is called with the whole batch, and so makes its own positions and masks. The sequence is cut as it enters the
first layer, and gathered after the last. The split travels as a keyword argument, which transformers hands through the
layers to the attention function. So a recomputed layer finds the split of its own forward pass.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_shard._compat import torch_private, transformers_private
from lightning_shard.engine.comm.exchange import Exchange
from lightning_shard.engine.hooks import context_parallel
from lightning_shard.engine.hooks.context_parallel import SequenceGroup, SequenceSplit, group_of, require_heads
from lightning_shard.engine.hooks.forwards import no_hook, set_attributes, view_with, wrap_forward
from lightning_shard.errors import RankFailure, RanksDiverged
from lightning_shard.hub.chunked_loss import call_deferring, outermost_models

_KEYWORD = "lightning_shard_split"
_EXIT = "_lightning_shard_last_split_module"
_PARTIAL = "_lightning_shard_is_partial"
_HOOK_KEY = -4
_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}
_MIXING_MODULES = (nn.Conv1d, nn.Conv2d, nn.RNNBase, nn.MultiheadAttention, nn.BatchNorm1d)
_PER_HEAD = ("s_aux", "sinks")  # keywords of the attention function


def adapt(root: nn.Module, group: SequenceGroup, undo: contextlib.ExitStack) -> None:
    for model in outermost_models(root):
        decoder, layers = _decoder_of(model, group.exchange.size)
        _wrap_attention_functions()
        if model is not decoder:
            wrap_forward(model, _model_forward, undo)
        # The final norm saves as much as a part of a layer does, so it is worth splitting too.
        last = decoder.norm if isinstance(getattr(decoder, "norm", None), nn.Module) else layers[-1]
        set_attributes(decoder, {_EXIT: last}, undo)
        unsplit = decoder.forward
        wrap_forward(decoder, _decoder_forward, undo)
        group.trials.append(functools.partial(_probe, decoder, unsplit, group.exchange.size))
        for layer in layers:
            undo.callback(torch_private.add_forward_hooks(layer, _HOOK_KEY, _cut_inputs, no_hook))


context_parallel.ADAPTERS.append(adapt)


def _decoder_of(model: Any, size: int) -> tuple[Any, nn.ModuleList]:
    """The module that calls the layers, and those. It refuses what can be seen without a forward pass."""
    config = model.config.get_text_config()
    if model.config.is_encoder_decoder:
        raise _refusal(model, "it has an encoder and a decoder")
    decoder = model.get_decoder()
    lists = [each for each in decoder.modules() if isinstance(each, nn.ModuleList) and len(each)]
    stacks = [each for each in lists if transformers_private.is_layer(each[0])]
    layers = stacks[0] if len(stacks) == 1 else None
    mixing = [module for module in (layers or decoder).modules() if isinstance(module, _MIXING_MODULES)]
    kinds = {type(module).__name__ for module in mixing} | {
        *(getattr(config, "layer_types", None) or ())
    } - _LAYER_TYPES
    if kinds:
        raise _refusal(model, f"it mixes positions outside attention, in {', '.join(sorted(kinds))}")
    if layers is None or not model.is_backend_compatible():
        raise _refusal(model, "it is not one stack of layers that use transformers' attention interface")
    for setting in ("attn_temperature_tuning", "layerdrop"):  # one counts positions from 0, one parts the ranks' ways
        if getattr(config, setting, None):
            raise _refusal(model, f"its config sets {setting}")
    if any(getattr(each, "alora_invocation_tokens", None) for each in vars(model).get("peft_config", {}).values()):
        raise _refusal(model, "its adapter begins at a position of the whole sequence")
    require_heads(config.num_attention_heads, size)
    return decoder, layers


def _refusal(model: nn.Module, reason: str) -> ValueError:
    return ValueError(
        f"The sequences of {type(model).__name__} cannot be split over ranks: {reason}. Use context_parallel_size=1, "
        "with chunk_loss, activation_checkpointing and activation_offload."
    )


def _model_forward(self: Any, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    group = _group_for(self, args, kwargs)
    return call_deferring(self, inner, args, kwargs, group and group.exchange)


@torch.compiler.disable
def _group_for(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> SequenceGroup | None:
    """None for generation, in which each rank computes all positions, and may have a batch of its own."""
    group, given = group_of(model), [*args, *kwargs.values()]
    caches = list(filter(transformers_private.is_cache, given))
    if any(_PARTIAL in vars(cache) for cache in caches):
        raise ValueError(
            "This cache holds only a rank's part of the positions. Pass use_cache=True to get a whole one."
        )
    if group is None or caches or (kwargs.get("use_cache") and not torch.is_grad_enabled()):
        return None
    group.require_same_batch(each for each in given if isinstance(each, Tensor))
    return group


def _decoder_forward(self: Any, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    group = _group_for(self, args, kwargs)
    if group is None:
        return inner(*args, **kwargs)
    return_dict = kwargs.pop("return_dict", None)
    output = _Pass(group.exchange).run(self, inner, args, kwargs)
    return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()


class _Pass:
    """One call of a decoder."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._split: SequenceSplit | None = None
        self._was_gathered = False
        self._position_ids: Tensor | None = None
        self._parts: dict[int, tuple[Tensor, Tensor]] = {}  # all layers share one part of each table of positions

    @property
    def split(self) -> SequenceSplit:
        assert self._split is not None
        return self._split

    @torch.compiler.disable(recursive=False)
    def run(self, decoder: Any, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if kwargs.get("output_attentions") or decoder.config.output_attentions:
            raise _refusal(decoder, "output_attentions needs all heads on one rank")
        if kwargs.get("visual_pos_masks") is not None:
            raise _refusal(decoder, "it adds images' features to the whole sequence between its layers")
        unhook = torch_private.add_forward_hooks(getattr(decoder, _EXIT), _HOOK_KEY - 1, no_hook, self._gather_output)
        try:
            output = forward(*args, **{**kwargs, _KEYWORD: self, "return_dict": True})
        finally:
            unhook()
            self._parts = {}
        if not self._was_gathered:
            raise _refusal(decoder, "it does not call all its layers with its keyword arguments")
        if "last_hidden_state" not in output:
            raise ValueError("its decoder returns no hidden states")  # the trial at set-up adds the remedy
        self._complete(output)
        return output

    def cut_inputs(self, given: dict[str, Any], hidden_name: str) -> dict[str, Any]:
        """Masks stay whole."""
        hidden = given[hidden_name]
        self._split = self._split or SequenceSplit(self._exchange, hidden.size(1))
        changed = {hidden_name: self._cut_hidden(hidden)} if hidden.size(1) == self.split.length else {}
        if (position_ids := given.get("position_ids")) is not None:
            self._position_ids = position_ids
            changed["position_ids"] = self._cut_table(position_ids, -1)
        if (tables := given.get("position_embeddings")) is not None:
            changed["position_embeddings"] = torch_private.tree_map_only(Tensor, self._cut_table, tables)
        return changed

    @torch.compiler.disable
    def attend(
        self, function: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        split = self.split
        query, key, value = split.to_heads(query, key, value)
        heads = slice(split.exchange.rank * query.size(1), (split.exchange.rank + 1) * query.size(1))
        changes: dict[str, Any] = {"num_key_value_groups": query.size(1) // key.size(1)}
        if isinstance(getattr(module, "sinks", None), Tensor):
            changes["sinks"] = module.sinks[heads]
        kwargs |= {name: kwargs[name][heads] for name in _PER_HEAD if kwargs.get(name) is not None}
        if kwargs.get("position_ids") is not None:  # flash attention finds packed documents by them
            kwargs["position_ids"] = self._position_ids
        if args and isinstance(mask := args[0], Tensor) and mask.ndim == 4 and mask.size(1) > 1:
            args = (mask[:, heads], *args[1:])
        output = function(view_with(module, changes), query, key, value, *args, **kwargs)[0]
        return split.to_positions(output.transpose(1, 2)).transpose(1, 2), None

    def _cut_hidden(self, hidden: Tensor) -> Tensor:
        return self.split.cut(hidden)

    def _cut_table(self, table: Tensor, dim: int = -2) -> Tensor:
        if id(table) not in self._parts:
            self._parts[id(table)] = table, self.split.cut(table, dim)
        return self._parts[id(table)][1]

    def _gather_output(self, module: nn.Module, args: Any, output: Any) -> Any:
        if self._split is None or output is None:  # the call has failed, or is about to be refused
            return None
        self._was_gathered = True
        return (self._gathered(output[0]), *output[1:]) if isinstance(output, tuple) else self._gathered(output)

    def _gathered(self, hidden: Tensor) -> Tensor:
        return self.split.gather(hidden)

    def _complete(self, output: Any) -> None:
        """Gathers what was recorded inside the layers. A router's auxiliary loss needs its logits for all tokens."""
        split, batch = self.split, len(output.last_hidden_state)
        if split.exchange.size == 1:
            return

        def whole(part: Tensor) -> Tensor:
            if part.ndim == 2:  # the tokens of all sequences in one dimension
                return split.gather(part.unflatten(0, (batch, -1))).flatten(0, 1)
            return part if part.size(1) == split.length else split.gather(part)

        for name, value in list(output.items()):
            if transformers_private.is_cache(value):
                vars(value)[_PARTIAL] = True
            elif isinstance(value, tuple):
                output[name] = torch_private.tree_map_only(Tensor, whole, value)


class _Probe(_Pass):
    """Finds out whether anything but attention mixes positions, exactly and whatever the weights are.

    One position is made NaN, and attention is replaced by a sum that keeps to its position. No other may become NaN.
    """

    _MARKED = 2
    has_mixed = False

    def _cut_hidden(self, hidden: Tensor) -> Tensor:
        part = self.split.cut(hidden)
        part[:, self._MARKED] = torch.nan
        return part

    def attend(
        self, function: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        known = ("position_ids", "attention_mask", *_PER_HEAD)
        unknown = [name for name, each in kwargs.items() if isinstance(each, Tensor) and name not in known]
        mask = args[0] if args else kwargs.get("attention_mask")
        if unknown or (isinstance(mask, Tensor) and mask.size(-1) != self.split.length):
            raise ValueError(f"{type(module).__name__} gives attention its own {', '.join(unknown) or 'mask'}")
        total = (query.sum((1, 3)) + key.sum((1, 3)) + value.sum((1, 3))) * 0
        return total[:, :, None, None].expand(-1, -1, query.size(1), value.size(3)).contiguous(), None

    def _gathered(self, hidden: Tensor) -> Tensor:
        self.has_mixed = hidden.isnan().flatten(2).any(2)[0].nonzero().flatten().tolist() != [self._MARKED]
        return super()._gathered(hidden).zero_()

    def _complete(self, output: Any) -> None:
        if self.has_mixed:
            raise ValueError("it mixes positions outside attention")


def _probe(decoder: Any, forward: Callable[..., Any], size: int, device: torch.device) -> None:
    tokens = torch.ones((1, 16 * size), dtype=torch.long, device=device)
    with contextlib.ExitStack() as undo:
        for module in decoder.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
            if isinstance(module, nn.Linear):
                undo.callback(module.register_forward_hook(_keep_nan_in_its_row).remove)
        try:
            _Probe(Exchange(size)).run(decoder, forward, (), {"input_ids": tokens, "use_cache": False})
        except (RankFailure, RanksDiverged, torch.OutOfMemoryError):
            raise
        except (ValueError, IndexError, TypeError, RuntimeError) as error:
            raise _refusal(decoder, f"in a trial with a part of a sequence, {str(error).rstrip('.')}") from error


def _keep_nan_in_its_row(layer: nn.Module, args: Any, output: Any) -> Any:
    """A float8 layer scales all rows by their largest value, which is no mixing that matters."""
    is_usual = args and isinstance(output, Tensor) and args[0].shape[:-1] == output.shape[:-1]
    return output.nan_to_num().masked_fill(args[0].isnan().any(-1, keepdim=True), torch.nan) if is_usual else None


@torch.compiler.disable
def _cut_inputs(layer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if _KEYWORD not in kwargs:
        return None
    names = _argument_names(type(layer).forward)
    changed = kwargs[_KEYWORD].cut_inputs({**dict(zip(names, args, strict=False)), **kwargs}, names[0])
    args = tuple(changed.pop(name, value) for name, value in zip(names, args, strict=False))
    return args, {**kwargs, **changed}


@functools.cache
def _argument_names(forward: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


@functools.cache
def _wrap_attention_functions() -> None:
    """Registering a function under a new name would change the config, by which masks and kernels are chosen too."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    get_interface = ALL_ATTENTION_FUNCTIONS.get_interface
    ALL_ATTENTION_FUNCTIONS.get_interface = lambda *args: functools.partial(_attention, get_interface(*args))


def _attention(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    one_pass = kwargs.pop(_KEYWORD, None)
    return function(*args, **kwargs) if one_pass is None else one_pass.attend(function, *args, **kwargs)
