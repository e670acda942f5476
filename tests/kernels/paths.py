"""Makes the kernels take a chosen path, whatever the machine has."""

import contextlib
import gc
import os
import sys
import warnings
from unittest import mock

import torch

from lightning_shard.kernels import adamw, dispatch, lamb, norms, slices
from tests.simulated_device.triton_kernels import interpreting

# "torch" is the CPU's path and "unread" the form that it takes on a GPU. "triton" runs on a GPU, or else interpreted.
PATHS = ["torch", "unread", "triton"]
GPU = torch.cuda.is_available()


@contextlib.contextmanager
def choosing_afresh():
    """The kernels remember their paths, so what was chosen outside the block must not hold inside, nor the reverse."""
    dispatch.forget_choices()
    try:
        yield
    finally:
        dispatch.forget_choices()


@contextlib.contextmanager
def interpreted():
    """CPU tensors go to the Triton kernels, in Triton's interpreter."""
    with interpreting(), mock.patch.multiple(dispatch, FUSED_DEVICE_TYPES={"cpu"}, WORTH_A_LAUNCH=1), choosing_afresh():
        yield


@contextlib.contextmanager
def taking(path):
    """Yields the device to use. A kernel that falls back raises, and short slices make small tensors span several."""
    device = torch.device("cuda", torch.cuda.current_device()) if GPU and path != "torch" else torch.device("cpu")
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, {dispatch.SWITCH: "1" if path == "triton" else "0"}))
        stack.enter_context(mock.patch.multiple(slices, HOST_SLICE=2500, DEVICE_SLICE=2500))
        stack.enter_context(mock.patch.object(dispatch, "WORTH_A_LAUNCH", 1))
        stack.enter_context(choosing_afresh())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("error", dispatch.KernelFallbackWarning)
        for kernel in dispatch.KERNELS.values():
            stack.enter_context(mock.patch.object(kernel, "failure", None))
        if path == "triton" and not GPU:
            stack.enter_context(interpreted())
        if path == "unread" and not GPU:
            for module in (adamw, lamb, norms):
                stack.enter_context(mock.patch.object(module, "on_host", lambda tensor: False))
        yield device


@contextlib.contextmanager
def counting_launches():
    """Yields a list that receives the name of each Triton kernel launched."""
    from triton.runtime.jit import JITFunction

    names, run = [], JITFunction.run

    def counted(self, *args, **kwargs):
        names.append(self.fn.__name__)
        return run(self, *args, **kwargs)

    with mock.patch.object(JITFunction, "run", counted):
        yield names


def python_calls(function, *args, **kwargs):
    """The names of the Python functions that one call runs, itself included."""
    names = []
    gc.disable()  # a collection may run callbacks
    sys.setprofile(lambda frame, event, _: names.append(frame.f_code.co_name) if event == "call" else None)
    try:
        function(*args, **kwargs)
    finally:
        sys.setprofile(None)
        gc.enable()
    return names
