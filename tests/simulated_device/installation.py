"""Loads the simulated device into this process. That cannot be undone, so tests do it only in their ranks."""

import atexit
import ctypes
import functools
import importlib.util
import os
import threading
import traceback
import warnings

from tests.simulated_device import build, cuda_operators, nccl, torch_cuda, triton_kernels
from tests.simulated_device.checker import checker

_Listener = ctypes.CFUNCTYPE(
    ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64), ctypes.c_int
)
_lock = threading.RLock()  # autograd's thread reports too


def report(kind, text, *numbers):
    with _lock:
        try:
            return int(getattr(checker, kind)(text, *numbers) or 0)
        except Exception:  # ctypes would print it, and go on
            checker.fault(f"the checker failed: {traceback.format_exc()}")
            return 0


@_Listener
def _listen(kind, text, numbers, count):
    return report(kind.decode(), text.decode(), *numbers[:count])


@functools.cache
def _library():
    return ctypes.CDLL(str(build.library()))


def install(devices):
    """Call it before the process's first backward pass, in which autograd counts the devices for good."""
    library = _library()
    os.environ.setdefault("LIGHTNING_SHARD_KERNELS", "0")
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # or transformers would download kernels for a real GPU
    os.environ["TORCH_CUDNN_SDPA_DEPRIORITIZED"] = "1"  # or attention asks a CUDA build for cuDNN's version
    library.set_listener(_listen)
    atexit.register(library.set_listener, None)
    library.install(devices)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that kernels are overridden
        cuda_operators.install()
    torch_cuda.install(library, devices)
    nccl.install()
    if importlib.util.find_spec("triton"):
        triton_kernels.install(library, report)


def reset():
    """Makes the device ready for another test, once the last one's process groups are destroyed."""
    nccl.forget_communicators()
    _library().flush_frees()
    with _lock:
        checker.reset()
