"""Models without weights, for a parameter count or a Hugging Face config."""

from __future__ import annotations

import contextlib
import copy
import fnmatch
import itertools
import json
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from lightning_shard._compat.transformers_private import build_from_config, no_split_class_names
from lightning_shard.engine.plan.settings import Settings
from lightning_shard.engine.plan.units import plan_units
from lightning_shard.planner import limits
from lightning_shard.planner.config import check_config, is_hub_name, read_config

_WIDTH_A_LAYER = 128
_SQUARES_A_LAYER = (1, 1, 1, 1, 4, 4)  # attention's four matrices and the MLP's two, in units of the width squared
_DEEPEST = 256  # reached at three trillion parameters
_SPLIT_DIMENSIONS = {"colwise": 0, "colwise_gather_output": 0, "embedding_rowwise": 0, "rowwise": 1}  # of the weight


def model_of_size(count: int) -> nn.Module:
    """Exactly `count` parameters, in tensors as large as those of a transformer of the usual proportions."""
    squares = sum(_SQUARES_A_LAYER)
    depth = min(max(1, round((count / (squares * _WIDTH_A_LAYER**2)) ** (1 / 3))), _DEEPEST)
    square, left_over = divmod(count, depth * squares)
    sizes = [[share * square for share in _SQUARES_A_LAYER] for _ in range(depth)]
    sizes[0][0] += left_over
    return nn.Sequential(
        *(nn.Sequential(*(nn.Linear(size, 1, bias=False, device="meta") for size in layer if size)) for layer in sizes)
    )


def block_classes(model: nn.Module) -> tuple[str, ...]:
    """The names of the classes of the blocks that a model repeats: those that stage 3 would gather one at a time."""
    units = plan_units(model, set(model.parameters()), Settings(stage=3, persist_below=0))
    blocks = {block for module, block in units.enclosing.items() if block is not module and block in units.needs}
    counts = Counter(type(block).__name__ for block in blocks if block is not model)
    named = frozenset().union(*map(no_split_class_names, model.modules()))
    return tuple(sorted(name for name, count in counts.items() if name in named or (count > 1 and not named)))


def block_matrices(model: nn.Module) -> set[Tensor]:
    """The two-dimensional parameters of the repeated blocks, which are what people give to Muon."""
    names = block_classes(model)
    blocks = [module for module in model.modules() if type(module).__name__ in names]
    matrices: set[Tensor] = {param for block in blocks for param in block.parameters() if param.ndim == 2}
    if matrices:
        return matrices
    raise ValueError(f"{type(model).__name__} repeats no block with matrices, so nothing shows what Muon would train.")


def one_tensor_parallel_part(model: nn.Module, size: int) -> nn.Module:
    """A copy on the meta device, with the shapes that one rank has under a transformers model's `tp_plan`."""
    if not (styles := getattr(model, "tp_plan", None)):
        raise ValueError(f"{type(model).__name__} has no tp_plan. Build one rank's part of it, and plan that.")
    config = model.config.get_text_config()  # type: ignore[union-attr, operator]
    if (heads := getattr(config, "num_key_value_heads", None) or config.num_attention_heads) % size:
        raise ValueError(f"tensor_parallel_size={size} must divide the model's {heads} key and value heads.")
    copies = {id(param): nn.Parameter(param.to("meta"), param.requires_grad) for param in model.parameters()}
    part = copy.deepcopy(model, dict(copies))
    split: set[Tensor] = set()
    for name, layer in part.named_modules():
        style = next((style for pattern, style in styles.items() if fnmatch.fnmatchcase(name, pattern)), "replicated")
        if style.startswith("replicated"):
            continue
        if style not in _SPLIT_DIMENSIONS or not isinstance(layer, nn.Linear | nn.Embedding):
            raise ValueError(f"The planner cannot split {name}, a {type(layer).__name__}, in the style {style!r}.")
        for param in set(layer.parameters()) - split:
            if param.ndim > _SPLIT_DIMENSIONS[style]:
                param.data = torch.empty_like(param.chunk(size, _SPLIT_DIMENSIONS[style])[0]).contiguous()
                split.add(param)
        if style == "colwise_gather_output":
            layer.register_forward_hook(lambda _, inputs, output: torch.cat([output] * size, -1))
    return part


def model_of_config(source: str) -> nn.Module:
    """The model of a config file, of a folder that has one, or of a name on the Hub, in fp32 on the meta device."""
    fields = None if is_hub_name(source) else read_config(source)
    try:
        import transformers
    except ImportError as error:
        raise ImportError("Reading a config needs `pip install transformers`. A parameter count does not.") from error
    try:
        if fields is None:
            fields = transformers.PretrainedConfig.get_config_dict(source)[0]
            check_config(fields, "it")
        config = _config_of(transformers, fields)
        with torch.device("meta"), _limited_modules():
            model: Any = build_from_config(_class_of(transformers, config), config, torch.float32)
    except Exception as error:  # transformers checks few fields, so a bad one may raise anything
        cause = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
        raise ValueError(
            f"No model could be built from {source}: {cause}. Give a parameter count instead, or build the model on "
            "the meta device and call lightning_shard.plan(model)."
        ) from error
    # T5's config ties the head whatever the file says. Loading unties it again, when it finds other values.
    if fields.get("tie_word_embeddings") is False and (head := model.get_output_embeddings()) is not None:
        head.weight = nn.Parameter(torch.empty_like(head.weight))
    return model


@contextlib.contextmanager
def _limited_modules() -> Iterator[None]:
    """For a config that counts its layers, or its experts, under a name that `check_config` does not know."""
    counter = itertools.count()

    def count(*_: Any) -> None:
        if next(counter) > limits.MODULES:
            raise ValueError(f"it has more than {limits.MODULES:,} modules, the most that the planner takes")

    with register_module_module_registration_hook(count):
        yield


def _config_of(transformers: Any, fields: dict[str, Any]) -> Any:
    kind = fields.get("model_type") or getattr(transformers, fields["architectures"][0]).config_class.model_type
    if kind not in transformers.CONFIG_MAPPING:
        raise ValueError(f"transformers {transformers.__version__} has no model type {kind!r}")
    # Through a file, so that transformers undoes its own encoding of special values.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps({**fields, "model_type": kind}))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _class_of(transformers: Any, config: Any) -> Any:
    """The class that the config names, or else its language model, or else its model without a head."""
    for name in config.architectures or ():
        if (named := getattr(transformers, name, None)) is None:
            continue
        if not (isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)):
            raise ValueError(f"{name!r} under 'architectures' is not a model class")
        return named
    for mapping in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING):
        if type(config) in mapping:
            found = mapping[type(config)]
            return found[0] if isinstance(found, tuple | list) else found
    raise ValueError("it names no class under 'architectures'")
