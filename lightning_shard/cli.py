"""The `lightning-shard` command."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import pickle
import sys
from collections.abc import Sequence

import torch

from lightning_shard.checkpoint.convert import to_dcp, to_ours
from lightning_shard.checkpoint.errors import CheckpointError, printable, readable_size, some
from lightning_shard.checkpoint.summary import render, summarise
from lightning_shard.engine.plan.settings import DTYPES
from lightning_shard.hub.export import export_full, export_safetensors
from lightning_shard.planner import command as planning
from lightning_shard.planner.models import model_of_config
from lightning_shard.planner.quantities import byte_count

_DTYPE_NAMES = sorted(DTYPES, key=lambda name: -DTYPES[name].itemsize)
_FULL_SUFFIXES = (".ckpt", ".pt", ".pth", ".bin")
_TENSORS_SHOWN = 20


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 for an error or an incomplete checkpoint. Wrong usage exits with 2."""
    parser = argparse.ArgumentParser(prog="lightning-shard", description="Plan runs and work with checkpoints.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose, add_arguments, run in (
        ("plan", "work out a rank's memory under DDP and at each stage", planning.add_arguments, planning.run),
        ("inspect", "show what a checkpoint holds and whether it is complete", _inspect_arguments, _inspect),
        ("export", "write a checkpoint as one Lightning file or as safetensors", _export_arguments, _export),
        ("convert", "bring a run over from FSDP or DeepSpeed, or back to FSDP2", _convert_arguments, _convert),
    ):
        command = commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
        add_arguments(command)
        command.set_defaults(run=run, usage_error=command.error)
    args = parser.parse_args(argv)
    try:
        status = args.run(args) or 0
        sys.stdout.flush()
    except BrokenPipeError:  # As under `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (CheckpointError, pickle.UnpicklingError, OSError, ValueError, ImportError) as error:
        print(f"lightning-shard {args.command}: {printable(error)}", file=sys.stderr)
        return 1
    return status


def _source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a checkpoint file or sharded folder; a path or an fsspec URL")
    parser.add_argument(
        "--trust",
        dest="weights_only",
        action="store_const",
        const=False,
        default="skip",
        help="allow the checkpoint to import and run code (default: objects of other classes are skipped)",
    )


def _inspect_arguments(parser: argparse.ArgumentParser) -> None:
    _source_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print everything as JSON")
    parser.add_argument("--all", action="store_true", help=f"list every tensor, not only the first {_TENSORS_SHOWN}")
    parser.add_argument("--verify", action="store_true", help="read every byte and compare it with its checksum")


def _inspect(args: argparse.Namespace) -> int:
    summary = summarise(args.path, args.weights_only, args.verify)
    print(json.dumps(summary, indent=2) if args.json else render(summary, None if args.all else _TENSORS_SHOWN))
    return 0 if summary["complete"] else 1


def _export_arguments(parser: argparse.ArgumentParser) -> None:
    _source_arguments(parser)
    parser.add_argument("out", metavar="OUT", help="a .ckpt file, a .safetensors file, or a folder for safetensors")
    parser.add_argument("--format", choices=("full", "safetensors"), help="default: by the name of OUT")
    dtypes = "{" + ",".join(_DTYPE_NAMES) + "}"
    parser.add_argument("--dtype", type=_dtype, metavar=dtypes, help="of the weights (default: as saved)")
    parser.add_argument(
        "--strip-prefix", default="", metavar="PREFIX", help="keep only the keys under PREFIX, and drop it from them"
    )
    parser.add_argument("--only-weights", action="store_true", help="full: leave out optimizer, loops and callbacks")
    parser.add_argument("--max-file-size", type=_size, metavar="SIZE", help="safetensors: such as 500MB (default: 5GB)")
    parser.add_argument(
        "--config", metavar="PATH", help="safetensors: a config.json to put beside them, or the model's folder"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace files that exist")
    parser.add_argument(
        "--weights", choices=("ema", "trained"), help="of a run that kept an average of its weights (default: ema)"
    )
    parser.add_argument(
        "--lora",
        choices=("adapter", "merge", "keep"),
        help="safetensors: the adapter alone, the merged model, or the keys as they are (default: merge with --config, "
        "else adapter for a folder and keep for a file)",
    )
    parser.add_argument(
        "--adapter-config", metavar="PATH", help="the adapter_config.json, if the checkpoint lacks the LoRA settings"
    )


def _export(args: argparse.Namespace) -> int:
    shared = {name: getattr(args, name) for name in ("dtype", "strip_prefix", "overwrite", "weights_only", "weights")}
    if args.format == "full" or (args.format is None and args.out.lower().endswith(_FULL_SUFFIXES)):
        if args.max_file_size or args.config or args.lora or args.adapter_config:
            args.usage_error(
                "--max-file-size, --config and the options for LoRA apply to safetensors, which OUT is not"
            )
        exported = export_full(args.path, args.out, only_weights=args.only_weights, **shared)
    else:
        exported = export_safetensors(
            args.path,
            args.out,
            max_file_bytes=args.max_file_size,
            config=args.config,
            lora=args.lora,
            adapter_config=args.adapter_config,
            build_model=model_of_config,
            **shared,
        )
    lines = [f"wrote {file} ({readable_size(file.size())})" for file in exported.files]
    if exported.left_out:
        lines.append(f"left out {some(map(str, exported.left_out))}")
    print(*map(printable, [*lines, *exported.notes]), sep="\n")
    return 0


def _convert_arguments(parser: argparse.ArgumentParser) -> None:
    _source_arguments(parser)
    parser.add_argument("out", metavar="OUT", help="the folder to write, which must not exist")
    parser.add_argument(
        "--to", choices=("sharded", "dcp"), default="sharded", help="ours (default), or ModelParallelStrategy's format"
    )


def _convert(args: argparse.Namespace) -> int:
    (to_dcp if args.to == "dcp" else to_ours)(args.path, args.out, args.weights_only)
    print(printable(f"wrote {args.out}"))
    return 0


def _dtype(text: str) -> torch.dtype:
    for name, dtype in DTYPES.items():
        if text.lower() in (name, str(dtype), str(dtype).removeprefix("torch.")):
            return dtype
    raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(_DTYPE_NAMES)}")


def _size(text: str) -> int:
    with contextlib.suppress(ValueError, ArithmeticError):
        # Unlike the planner's sizes, this one may be a bare number of bytes.
        if size := byte_count("--max-file-size", text if text.strip()[-1:].isalpha() else f"{text}B"):
            return size
    raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB, 2GB or 2GiB")


if __name__ == "__main__":
    sys.exit(main())
