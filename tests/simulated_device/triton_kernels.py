"""Runs Triton's kernels in its interpreter, on the device's memory, and reports each one's loads and stores."""

import warnings
from unittest import mock

from tests.simulated_device.checker import PINNED, checker


def interpreting():
    """A patch under which every Triton kernel is interpreted.

    TRITON_INTERPRET=1 does the same, but only if it is set before anything has imported Triton.
    """
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    def launch(self, *args, **kwargs):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # NumPy's, about inf and NaN
            return InterpretedFunction(self.fn).run(*args, **kwargs)

    def call(self, *args, **kwargs):
        return InterpretedFunction(self.fn)(*args, **kwargs)

    return mock.patch.multiple(JITFunction, run=launch, __call__=call)


def install(library, report):
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    triples = []
    stock_load = InterpreterBuilder.create_masked_load
    stock_store = InterpreterBuilder.create_masked_store
    stock_launch = GridExecutor.__call__

    def note(pointers, mask, writes):
        addresses = pointers.data[mask.data.astype(bool)]
        if addresses.size == 0:
            return
        start = int(addresses.min())
        end = int(addresses.max()) + max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        block = checker.block_at(start)
        if block is None or end > block.end or block.stream == PINNED:
            report("fault", "illegal memory access in a Triton kernel")
            raise RuntimeError("illegal memory access in a Triton kernel")
        triples.extend((start, end - start, writes))

    def load(self, pointers, mask, *rest):
        note(pointers, mask, writes=False)
        return stock_load(self, pointers, mask, *rest)

    def store(self, pointers, values, mask, *rest):
        note(pointers, mask, writes=True)
        return stock_store(self, pointers, values, mask, *rest)

    def launch(self, *args, **kwargs):
        library.flush_frees()
        triples.clear()
        stock_launch(self, *args, **kwargs)
        report("launch", self.fn.__name__, library.current_stream_key(), *triples)

    InterpreterBuilder.create_masked_load = load
    InterpreterBuilder.create_masked_store = store
    GridExecutor.__call__ = launch
    # The interpreter would work on copies on the host.
    GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    GridExecutor._restore_args_dev = lambda *_: None
    interpreting().__enter__()  # for good: after `start`, `mock.patch.stopall` would undo it
