"""Compiles `native/` once for each version of its sources and of torch, into the user's cache folder."""

import fcntl
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

SOURCES = Path(__file__).parent / "native"
# Without NDEBUG, which torch was built with, `RecordFunction` would have another layout here than there.
FLAGS = ["-std=c++20", "-O1", "-shared", "-fPIC", "-w", "-DNDEBUG", "-DUSE_DISTRIBUTED"]


def _torch_folder():
    """Found without importing torch, which the launcher of a script has no other need of."""
    return Path(importlib.util.find_spec("torch").origin).parent


def _compiler():
    return shutil.which(os.environ.get("CXX", "c++"))


def obstacle():
    """Why the device cannot be simulated here, or None."""
    if (_torch_folder() / "lib" / "libtorch_hip.so").exists():
        return "The simulated device needs a CPU or a CUDA build of torch."
    if _compiler() is None:
        return "The simulated device needs a C++ compiler. Install g++, or name another in CXX."
    return None


@functools.cache
def library():
    """The compiled library's path. Processes that ask at the same time wait for one compilation."""
    digest = hashlib.sha256(" ".join(FLAGS).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lightning-shard-tests"
    path = folder / f"simulated-device-{importlib.metadata.version('torch')}-{digest.hexdigest()[:16]}.so"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with open(path.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                _compile(path)
    return path


def _compile(path):
    torch = _torch_folder()
    unfinished = path.with_suffix(".unfinished")
    includes = [f"-I{torch}/include", f"-I{torch}/include/torch/csrc/api/include"]
    # No run path is needed: torch's libraries are loaded before this one is.
    links = [f"-L{torch}/lib", "-lc10", "-ltorch_cpu"]
    subprocess.run([_compiler(), *FLAGS, *includes, SOURCES / "library.cpp", "-o", unfinished, *links], check=True)
    unfinished.rename(path)
