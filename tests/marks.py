"""Marks that say where a test runs: in `make test` or only in `make test-all`, and on which torch."""

import pytest
import torch

# torch 2.16 has removed `torch.jit.script` and `torch.jit.trace`.
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript compiler")
# It also reads files from before torch 1.6, which are no zip archives, only if they are trusted.
READS_OLD_FILES_SAFELY = torch.__version__ < "2.16"


def slow_except(usual, cases):
    """For `parametrize`: all the cases, of which `make test` runs only the usual ones."""
    assert all(case in cases for case in usual)
    return [
        case if case in usual else pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.slow)
        for case in cases
    ]
