"""`torch.cuda`, which a CPU build has only as stubs, written on top of `torch.accelerator`."""

import contextlib
import ctypes
import types

import torch
from torch import accelerator

from tests.simulated_device.checker import checker

PROPERTIES = types.SimpleNamespace(
    name="Simulated GPU", major=9, minor=0, total_memory=2**36, multi_processor_count=132
)


def _index(device):
    index = torch.device(device).index if isinstance(device, str | torch.device) else device
    return accelerator.current_device_index() if index is None else index


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        """With `stream_id`, `device_index` and `device_type`, it stands for a stream that exists."""
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("cuda", _index(device)))

    @property
    def cuda_stream(self):
        return self.stream_id


def _current_stream(device=None):
    stream = accelerator.current_stream(_index(device))
    return Stream(stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type)


def _default_stream(device=None):
    return Stream(stream_id=0, device_index=_index(device), device_type=_current_stream(device).device_type)


@contextlib.contextmanager
def _on_stream(stream):
    before = _current_stream(None if stream is None else stream.device)
    accelerator.set_stream(stream or before)
    try:
        yield
    finally:
        accelerator.set_stream(before)


def _exchange_device(index):
    before = accelerator.current_device_index()
    accelerator.set_device_index(index)
    return before


def _returning(value):
    """Dynamo wants each name of `torch.cuda` to have a function of its own."""
    return lambda *_, **__: value


def _devices_and_streams(count):
    return {
        "is_available": _returning(True),
        "is_initialized": _returning(True),
        "is_bf16_supported": _returning(True),
        "init": _returning(None),
        "_lazy_init": _returning(None),
        "device_count": _returning(count),
        "get_device_properties": _returning(PROPERTIES),
        "get_device_capability": _returning((PROPERTIES.major, PROPERTIES.minor)),
        "get_device_name": _returning(PROPERTIES.name),
        "current_device": lambda: accelerator.current_device_index(),
        "set_device": lambda device: accelerator.set_device_index(_index(device)),
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": lambda index: _exchange_device(index),
        "Event": Event,
        "Stream": Stream,
        "current_stream": _current_stream,
        "default_stream": _default_stream,
        "set_stream": lambda stream: accelerator.set_stream(stream),
        "stream": _on_stream,
        "synchronize": lambda device=None: accelerator.synchronize(_index(device)),
        "is_current_stream_capturing": _returning(False),
        "set_sync_debug_mode": lambda mode: setattr(checker, "warns_of_host_waits", mode in ("warn", 1)),
        "_sleep": _returning(None),  # the checker already takes every stream to be as late as it may be
    }


def _random_state():
    """The device draws from the CPU's generator, which `torch.manual_seed` seeds."""
    return {
        "manual_seed": _returning(None),
        "manual_seed_all": _returning(None),
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
        "get_rng_state_all": lambda: [],
        "set_rng_state_all": _returning(None),
    }


def _memory(library):
    """The bytes that tensors have asked for. There is no cache, and nothing is rounded up."""

    def allocated(device=None):
        library.flush_frees()
        return checker.allocated

    def reset_peak(device=None):
        checker.peak = allocated()

    return {
        "memory_allocated": allocated,
        "max_memory_allocated": lambda device=None: checker.peak,
        "reset_peak_memory_stats": reset_peak,
        "empty_cache": _returning(None),
    }


def _patch_storages(library):
    """torch compiles CUDA's branch of these two methods only into a CUDA build."""
    stock_resize = torch.UntypedStorage.resize_
    stock_clone = torch.UntypedStorage.clone

    def resize_(self, size):
        if self.device.type != "cuda" or not self.resizable():
            return stock_resize(self, size)
        library.resize_storage(ctypes.c_void_p(self._cdata), ctypes.c_int64(size))
        return self

    def clone(self):
        if self.device.type != "cuda":
            return stock_clone(self)
        return torch.empty(0, dtype=torch.uint8, device=self.device).set_(self).clone().untyped_storage()

    torch.UntypedStorage.resize_ = resize_
    torch.UntypedStorage.clone = clone


def install(library, devices):
    vars(torch.cuda).update(_devices_and_streams(devices) | _random_state() | _memory(library))
    torch._C._cuda_getCurrentRawStream = lambda index: accelerator.current_stream(index).stream_id
    torch._C._cuda_clearCublasWorkspaces = _returning(None)
    _patch_storages(library)
