"""`lightning-shard plan`."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from lightning_shard.engine.plan.settings import DTYPES, StateDtype
from lightning_shard.planner import fine_tuning, limits
from lightning_shard.planner.models import model_of_config
from lightning_shard.planner.planning import plan
from lightning_shard.planner.quantities import looks_like_count

MOMENTS = {"adamw": 2, "adam": 2, "lamb": 2, "muon": 2, "sgd-momentum": 1, "sgd": 0}  # beside Muon, AdamW's
_PASSED_ON = (  # to `plan`, under their own names
    *("devices", "memory", "host_memory", "reserve", "dtype", "state_dtype", "accumulate_grad_batches"),
    *("activation_checkpointing", "activation_offload", "chunk_loss"),
    *("tensor_parallel_size", "context_parallel_size", "expert_parallel_size"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a config.json, its folder, a name on the Hub, or a parameter count such as 7B")
    add("--devices", type=int, default=1, metavar="N", help="the ranks that share the shards (default: 1)")
    add("--tensor-parallel-size", type=int, default=1, metavar="N", help="split each layer over N more devices")
    add("--memory", metavar="SIZE", help="of one device, such as 80GB or 24GiB")
    add("--host-memory", metavar="SIZE", help="for one rank (default: enough)")
    add("--reserve", default=0, metavar="SIZE", help="device memory to keep free (default: a tenth)")
    add("--dtype", choices=list(DTYPES), type=str.lower, default="bf16", help="default: bf16")
    add("--optimizer", choices=list(MOMENTS), type=str.lower, default="adamw", help="default: adamw")
    add("--state-dtype", choices=get_args(StateDtype), type=str.lower, default="fp32", help="of Adam's moments")
    add("--batch-size", type=int, metavar="N", help="of one device; with it, activations are counted")
    add("--sequence-length", type=int, metavar="N", help="in tokens")
    add("--activation-checkpointing", action="store_true", help="recompute each block in backward")
    add("--chunk-loss", action="store_true", help="never hold the logits")
    add("--activation-offload", action="store_true", help="keep the recomputed blocks' inputs on the host")
    add("--context-parallel-size", type=int, default=1, metavar="N", help="share each sequence among N devices")
    add("--expert-parallel-size", type=int, default=1, metavar="N", help="spread the experts over N devices")
    add("--accumulate-grad-batches", type=int, default=1, metavar="N", help="as for the Trainer (default: 1)")
    add("--lora-rank", type=int, metavar="R", help="freeze the model, and train adapters on all its linear layers")
    add("--quantize", choices=["4bit", "8bit"], type=str.lower, help="keep LoRA's base model as bitsandbytes does")
    add("--json", action="store_true", help="print the plan as JSON, with sizes in bytes")


def run(args: argparse.Namespace) -> int:
    _check_arguments(args)
    with contextlib.redirect_stdout(sys.stderr):  # what transformers prints must not spoil the JSON
        model, batch, notes = (args.model, None, []) if _is_count(args.model) else _from_config(args)
        options = {name: getattr(args, name) for name in _PASSED_ON}
        muon = args.optimizer == "muon"
        result = plan(model, moments=MOMENTS[args.optimizer], muon=muon, example_input=batch, **options)
    result = replace(result, notes=(*notes, *result.notes))
    print(json.dumps(result.as_dict(), indent=2) if args.json else result)
    return 0


def _is_count(model: str) -> bool:
    # Llama's own downloads are folders called 7B or 70B. Such a folder counts only if it has a config.
    return looks_like_count(model) and not (len(model) < 256 and Path(model, "config.json").exists())


def _check_arguments(args: argparse.Namespace) -> None:
    """Those that `plan` does not take. It checks the others."""
    sizes = {"batch_size": limits.BATCH_SIZE, "sequence_length": limits.SEQUENCE_LENGTH, "lora_rank": limits.LORA_RANK}
    for name, most in sizes.items():
        if getattr(args, name) is not None:
            limits.require_within(f"--{name.replace('_', '-')}", getattr(args, name), most)
    if (args.batch_size or 1) * (args.sequence_length or 1) > limits.TOKENS:
        raise ValueError(f"The batch has more than {limits.TOKENS:,} tokens. --batch-size is that of one device.")
    if args.state_dtype == "int8" and args.optimizer not in ("adam", "adamw"):
        raise ValueError(f"--state-dtype int8 is for adam and adamw, not for {args.optimizer}.")
    if args.tensor_parallel_size > 1 and (args.lora_rank or _is_count(args.model)):
        raise ValueError("--tensor-parallel-size needs a config.json, and cannot be planned with LoRA.")
    if args.quantize and not args.lora_rank:
        raise ValueError("Quantised weights cannot be trained, so --quantize needs --lora-rank too.")
    if (args.batch_size or args.sequence_length or args.lora_rank) and _is_count(args.model):
        raise ValueError("A batch or LoRA needs the model's layers. Give its config.json, not a parameter count.")


def _from_config(args: argparse.Namespace) -> tuple[Any, Any, list[str]]:
    """The model, its batch, and what the user must know of them."""
    model: Any = model_of_config(args.model)
    config, batch, notes = model.config, None, []
    if args.batch_size or args.sequence_length:
        batch = fine_tuning.example_batch(model, args.batch_size or 1, args.sequence_length)
        fine_tuning.use_fused_attention(model)
        if config.get_text_config() is not config and "input_ids" in batch:
            notes.append("The batch is text alone. The activations of images or audio come on top.")
        longest = getattr(config.get_text_config(), "max_position_embeddings", None)
        if isinstance(longest, int) and 0 < longest < (args.sequence_length or 0):
            notes.append(f"The sequences are longer than the {longest:,} positions that the config gives the model.")
    bits = int(args.quantize[0]) if args.quantize else fine_tuning.bits_in_config(config)
    if getattr(config, "quantization_config", None) and not (args.lora_rank and bits):
        warnings.warn(
            f"{args.model} describes quantised weights. The plan is for ordinary ones, unless you pass --lora-rank "
            "and --quantize.",
            stacklevel=2,
        )
    if args.lora_rank:
        model = fine_tuning.with_lora(model, args.lora_rank, DTYPES[args.dtype], bits)
        base = f"{bits} bits" if bits else args.dtype
        notes.append(f'It is for a base in {base}, and LoraConfig(r={args.lora_rank}, target_modules="all-linear").')
    return model, batch, notes
