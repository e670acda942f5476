"""`make fuzz`: runs many scenarios, and describes those that fail."""

import argparse
import sys

import torch

from tests.differential.check import check
from tests.simulated_device import build


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.differential", description=__doc__)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=2000, help="how many to run")
    parser.add_argument("--max-failures", type=int, default=5, help="stop after so many")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda is the simulated device")
    options = parser.parse_args()
    if options.device == "cuda" and (obstacle := build.obstacle()):
        return obstacle
    torch.set_num_threads(1)
    failed, count = [], 0
    for count, seed in enumerate(range(options.start, options.start + options.seeds), 1):
        try:
            check(seed, options.device)
        except AssertionError as error:
            failed.append(seed)
            print(f"FAILED: {error}\n", flush=True)
            if len(failed) == options.max_failures:
                break
        if count % 100 == 0:
            print(f"{count} of {options.seeds} seeds run, {len(failed)} failed", flush=True)
    print(f"{count - len(failed)} of {count} seeds passed" + (f"; failed: {failed}" if failed else ""))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
