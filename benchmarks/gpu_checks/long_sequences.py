"""A chunked loss, offloaded activations, split sequences, spread experts and float8, each against one process."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.gpu_checks import training
from benchmarks.gpu_checks.devices import is_real_gpu
from benchmarks.gpu_checks.report import Check, left_out
from lightning_shard import deferred_logits, full_state_dict, split_sequence
from lightning_shard.engine.params.bucket import sharded_param_of

_OFFLOAD = {"activation_checkpointing": ["SplitBlock"], "activation_offload": True}


class SplitBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, split: Any) -> Tensor:
        query, key, value = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attention = F.scaled_dot_product_attention
        attend = attention if split is None else partial(split.attend, attention)
        return x + self.out(attend(query, key, value, is_causal=True).transpose(1, 2).flatten(2))


class SplitModel(nn.Module):
    """Maps tokens to a loss. Until it is sharded, it runs nothing of the package."""

    def __init__(self, vocabulary: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(SplitBlock(width, heads) for _ in range(layers))
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        split = split_sequence(self, inputs) if sharded_param_of(self.head.weight) else None
        x = self.embedding(inputs if split is None else split.cut(inputs))
        for block in self.blocks:
            x = block(x, split)
        if split is None:
            return F.cross_entropy(self.head(x).flatten(0, 1), targets.flatten())
        logits = deferred_logits(self.head, x).flatten(0, 1)
        losses = F.cross_entropy(logits, split.cut(targets).flatten(), reduction="none")
        return split.gather(losses.view(len(tokens), -1)).mean()


class _Mixtral(nn.Module):
    def __init__(self, device: torch.device) -> None:
        import transformers

        super().__init__()
        size = training.workload(device)
        config = transformers.MixtralConfig(
            vocab_size=size.vocabulary,
            hidden_size=size.width,
            intermediate_size=2 * size.width,
            num_hidden_layers=2,
            num_attention_heads=size.heads,
            num_key_value_heads=1,
            num_local_experts=2 * dist.get_world_size(),
            use_cache=False,
            # The simulated device has no grouped product.
            experts_implementation=None if is_real_gpu(device) else "eager",
        )
        self.model = transformers.MixtralForCausalLM(config)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, labels=tokens).loss


def _split_model(device: torch.device) -> nn.Module:
    size = training.workload(device)
    return SplitModel(size.vocabulary, size.width, size.heads, layers=3)


def _in_float8(device: torch.device) -> nn.Module:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    has_float8 = is_real_gpu(device) and torch.cuda.get_device_capability(device) >= (8, 9)
    config = Float8LinearConfig(emulate=not has_float8)
    model = training.workload(device).build()
    return convert_to_float8_training(model, config=config, module_filter_fn=lambda _, name: name.startswith("blocks"))


def checks(device: torch.device) -> Iterator[Check]:
    world = dist.get_world_size()
    split = {"context_parallel_size": 2}
    for name, package, build, stage, dtype, options in [
        ("A chunked loss", "torch", _split_model, 2, "bf16", {"fuse_grad_accumulation": True}),
        ("A chunked loss", "torch", _split_model, 3, "fp16", {"fuse_grad_accumulation": True}),
        ("Offloaded activations", "torch", _split_model, 3, "bf16", _OFFLOAD),
        ("Two ranks to a sequence", "torch", _split_model, 2, "bf16", split),
        ("Two ranks to a sequence, offloaded", "torch", _split_model, 3, "bf16", split | _OFFLOAD),
        # In fp32, since another rounding would send some tokens to other experts.
        ("Experts on all ranks", "transformers", _Mixtral, 3, "fp32", {"expert_parallel_size": world}),
        ("Experts and sequences on two", "transformers", _Mixtral, 3, "fp32", split | {"expert_parallel_size": 2}),
    ]:
        name = f"{name}, stage {stage}, {dtype}"
        if importlib.util.find_spec(package) is None:
            yield name, left_out(f"{package} is not installed")
        elif world % options.get("context_parallel_size", 1):
            yield name, left_out("the number of ranks is odd")
        else:
            yield name, partial(_row, device, build, dtype, stage, options)
    has_torchao = importlib.util.find_spec("torchao") is not None
    yield "float8, stage 3, bf16", partial(_float8_row, device) if has_torchao else left_out("torchao is not installed")


def _row(device: torch.device, build: Callable[..., nn.Module], dtype: str, stage: int, options: dict) -> dict:
    group = options.get("context_parallel_size", 1)
    torch.manual_seed(0)
    model = build(device)
    expected, start = training.reference(model, device, dtype, ranks=dist.get_world_size() // group)
    optimizer = training.shard(model, device, dtype, stage, **options)
    training.train(model, optimizer, training.batches(device, dist.get_rank() // group), dtype)
    return training.compare(full_state_dict(model), expected, start, dtype)


def _float8_row(device: torch.device) -> dict:
    """One step, since float8's coarse rounding would magnify the least difference in the weights."""
    reference, model = _in_float8(device).to(device), _in_float8(device)
    start, world = training.weights_of(model), dist.get_world_size()
    plain = training.adamw(reference.parameters())
    sharded = training.shard(model, device, "bf16", 3, keep_fp32=["Float8Linear"])
    for each, optimizer, sources in [(reference, plain, range(world)), (model, sharded, [dist.get_rank()])]:
        for source in sources:
            with training.autocast(device, "bf16"):
                loss = each(training.batches(device, source)[0])
            loss.backward()
        for param in reference.parameters() if each is reference else ():
            param.grad /= world
        optimizer.step()
    row = training.compare(full_state_dict(model), training.weights_of(reference), start, "bf16")
    return {name.replace("update_error", "error_of_one_step"): value for name, value in row.items()}
