"""Runs a script or a module on simulated GPUs, with all Python processes that it starts, and prints their faults."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.simulated_device import build
from tests.simulated_device.checker import FAULT_LOG

HERE = Path(__file__).resolve().parent


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulated_device", description=__doc__, allow_abbrev=False)
    parser.add_argument("--devices", type=int, choices=range(1, 9), default=2, help="how many (default: 2)")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("program", help="the script or the module")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="its arguments")
    options = parser.parse_args()
    if obstacle := build.obstacle():
        return obstacle
    build.library()  # now, or the ranks' time limits would run meanwhile

    command = [sys.executable, *(["-m"] if options.is_module else []), options.program, *options.arguments]
    path = [str(HERE / "startup"), str(HERE.parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    with tempfile.NamedTemporaryFile("r") as log:
        settings = {"PYTHONPATH": os.pathsep.join(path), "SIMULATED_DEVICES": str(options.devices), FAULT_LOG: log.name}
        status = subprocess.run(command, env={"GLOO_SOCKET_IFNAME": "lo", **os.environ, **settings}).returncode
        faults = log.read()
    if faults:
        return f"The simulated device found faults:\n{faults}"
    print("The simulated device found no fault.", file=sys.stderr)
    return status


if __name__ == "__main__":
    sys.exit(main())
