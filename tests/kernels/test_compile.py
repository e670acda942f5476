"""Compiles every kernel for real GPUs, which needs none, with the arguments that its launcher passes."""

import re
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from lightning_shard.kernels import dispatch
from tests import ranks

pytestmark = pytest.mark.slow

NAMES = {
    "_absorb_kernel",
    "_accumulate_kernel",
    "_adamw_int8_kernel",
    "_adamw_kernel",
    "_apply_kernel",
    "_moments_kernel",
    "_norms_kernel",
    "_sum_by_piece_kernel",
}
# A100, H100 and MI300: the backend, the architecture and the size of a warp.
TARGETS = [("cuda", 80, 32), ("cuda", 90, 32), ("hip", "gfx942", 64)]
TABLE_KERNELS = ["_accumulate_kernel", "_adamw_kernel", "_apply_kernel", "_moments_kernel", "_norms_kernel"]


def compile_all():
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction

    target = GPUTarget(*TARGETS[torch.distributed.get_rank()])
    assembly, binary = ("ptx", "cubin") if target.backend == "cuda" else ("amdgcn", "hsaco")
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda device: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    compiled, run = [], JITFunction.run

    def compile_only(self, *args, **kwargs):
        code = run(self, *args, **kwargs | {"warmup": True}).asm
        compiled.append(
            {"name": self.fn.__name__, "ttir": code["ttir"], assembly: code[assembly], "size": len(code[binary])}
        )

    with mock.patch.object(JITFunction, "run", compile_only):
        for kernel in dispatch.KERNELS.values():
            for dtype in kernel.dtypes if kernel.needs_triton else ():
                kernel.cuda_path(*kernel.example(dispatch.Sampler(torch.device("cpu")), dtype))
    return compiled


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    cache = {"TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}
    results = ranks.run(len(TARGETS), compile_all, env=cache, limit=280)
    return {architecture: result for (_, architecture, _), result in zip(TARGETS, results, strict=True)}


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(compiled, capability):
    assert {code["name"] for code in compiled[capability]} == NAMES
    assert all(code["size"] and f".target sm_{capability}" in code["ptx"] for code in compiled[capability])


@pytest.mark.parametrize("capability", [80, 90])
def test_aligned_blocks_use_wide_loads_and_others_do_not(compiled, capability):
    for code in compiled[capability]:
        loads = Counter(re.findall(r"ld\.global\.(\S+)", code["ptx"]))
        wide = 16 * (loads["v4.b32"] + loads["v2.b64"])
        assert wide or code["name"] == "_sum_by_piece_kernel", (code["name"], loads)
        if code["name"] in TABLE_KERNELS:
            # A wide load from an odd address is a fault, so the other branch must read as many bytes one by one.
            assert 4 * loads["b32"] + 2 * loads["b16"] >= wide, (code["name"], loads)


def test_every_kernel_compiles_for_amd_with_wide_loads(compiled):
    assert {code["name"] for code in compiled["gfx942"]} == NAMES
    for code in compiled["gfx942"]:
        assert code["size"] and "gfx942" in code["amdgcn"]
        assert "_load_dwordx4" in code["amdgcn"] or code["name"] == "_sum_by_piece_kernel", code["name"]


def test_no_kernel_uses_atomics(compiled):
    assert not [code["name"] for code in compiled[90] if re.search(r"\b(atom|red)\.global", code["ptx"])]


def test_offsets_into_whole_tensors_are_64_bit(compiled):
    """The table kernels add small offsets to a block's address. test_tables.py runs them far into a piece."""
    for code in compiled[90]:
        if code["name"] == "_absorb_kernel":
            widths = re.findall(r"tt\.addptr .*, tensor<[\dx]+i(\d+)>", code["ttir"])
            assert set(widths) == {"64"}, code["name"]
