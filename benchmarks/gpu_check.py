"""Checks and times the CUDA paths on this machine's GPUs, and writes one report.

    make gpu-check
    python benchmarks/gpu_check.py
    torchrun --nnodes 2 --nproc-per-node 8 --node-rank 0 --master-addr FIRST_NODE benchmarks/gpu_check.py

Needs Triton, pytest and the dependencies of lightning_shard, but not its installation or a network. Exits with 1 if a
check fails. A speed target that is missed is reported, and is no failure.
"""

import argparse
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main(arguments: list[str] | None = None) -> int:
    # These wait until the checkout is on the path.
    import torch

    from benchmarks.gpu_checks import launched, llama, run
    from benchmarks.gpu_checks.parts import all_parts

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=_positive, help="how many GPUs to use (default: all)")
    parser.add_argument("--cpu", action="store_true", help="try this script on CPU ranks, at tiny sizes")
    parser.add_argument("--out", type=Path, default=ROOT / "reports", help="the folder for the report")
    parser.add_argument("--parts", nargs="+", choices=all_parts("cpu", 2), help="run only these parts (default: all)")
    parser.add_argument("--llama", choices=llama.SIZES, help="the Llama's size (default: the largest that DDP fits)")
    parser.add_argument("--micro-batches", type=_positive, default=1, help="of the Llama, in each step (default: 1)")
    options = parser.parse_args(arguments)

    gpus = torch.cuda.device_count()
    if not options.cpu and not gpus:
        sys.exit(f"gpu-check needs a CUDA GPU, and torch {torch.__version__} finds none. Nothing was checked.")
    device_type = "cpu" if options.cpu else "cuda"
    ranks = options.ranks or (2 if options.cpu else gpus)
    if not options.cpu and ranks > gpus:
        parser.error(f"--ranks must be from 1 to the number of GPUs, which is {gpus}")
    parts = all_parts(device_type, ranks, options.llama, options.micro_batches)

    under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
    if under_torchrun:
        parts = {name: part for name, part in parts.items() if part.under_torchrun}
        if options.ranks or not set(options.parts or ()) <= set(parts):
            parser.error(f"under torchrun, leave out --ranks, and choose --parts from: {', '.join(parts)}")
    parts = {name: part for name, part in parts.items() if name in (options.parts or parts)}
    if under_torchrun:
        passed = launched.check_all(parts, device_type, options.out)
    else:
        passed = run.check_all(parts, device_type, ranks, options.out)
    return 0 if passed else 1


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


if __name__ == "__main__":
    # As a plain script, Python looks for imports in benchmarks/, where the checkout's root is needed.
    sys.path[:] = [str(ROOT), *(entry for entry in sys.path if Path(entry).resolve() != ROOT / "benchmarks")]
    sys.exit(main())
