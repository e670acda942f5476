"""Runs an example's `main` on forked ranks, as if a launcher had started the script with these arguments."""

import contextlib
import csv
import importlib
import io
import os
import re
import sys

from text_files import run_script

from tests import ranks


def _run_in_turn(script, folder, command_lines):
    os.chdir(folder)
    printed = []
    for arguments in command_lines:
        sys.argv = [f"{script}.py", *map(str, arguments)]
        terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
        with contextlib.redirect_stdout(terminal):
            run_script(importlib.import_module(script).main)
        printed.append(terminal.buffer.getvalue().decode())
    return printed


def run_example(script, folder, *command_lines, world=2, limit=120):
    """What rank 0 printed for each command line. They share one set of ranks, which saves importing again."""
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    return ranks.run(world, _run_in_turn, script, folder, command_lines, backend=None, env=hidden, limit=limit)[0]


def run_example_on_simulated_gpus(script, folder, *command_lines):
    """The same on two simulated GPUs. A race fails the test."""
    return ranks.run_simulated(2, _run_in_turn, script, folder, command_lines, backend=None, fresh=True)[0]


def perplexities(printed):
    """Before and after training."""
    return tuple(map(float, re.search(r"perplexity: (\S+) before, (\S+) after", printed).groups()))


def logged_losses(run_folder):
    with open(run_folder / "metrics.csv", newline="") as file:
        return [float(row["loss"]) for row in csv.DictReader(file) if row["loss"]]
