import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

from lightning_shard import kernels
from lightning_shard.kernels import dispatch, language
from lightning_shard.kernels.accumulate import accumulate
from lightning_shard.kernels.dispatch import KERNELS, KernelFallbackWarning
from lightning_shard.kernels.norms import squared_norms
from tests.kernels.paths import GPU, counting_launches, python_calls

TRITON_KERNELS = [name for name, kernel in KERNELS.items() if kernel.needs_triton]


@pytest.fixture
def unchecked(triton_device, monkeypatch):
    """The device, before any self-check has run on it."""
    for kernel in KERNELS.values():
        monkeypatch.setattr(kernel, "passed", set())
    if not GPU:  # cuBLAS has no interpreter.
        monkeypatch.setattr(KERNELS["weight_grad"], "dtypes", ())
    return triton_device


def add_twice(device):
    """The warnings raised by two accumulations, whose result must be right whatever happened."""
    target = torch.zeros(3, device=device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for dtype in language.HALVES:
            accumulate(target, torch.ones(3, dtype=dtype, device=device), overwrite=False)
        assert squared_norms([target]).tolist() == [[12, 0]]
    return [str(warning.message) for warning in caught if warning.category is KernelFallbackWarning]


def test_warm_up_checks_once_and_leaves_the_random_state_alone(unchecked):
    state = torch.get_rng_state()
    kernels.warm_up(torch.device(unchecked.type), torch.float16)
    assert [name for name in TRITON_KERNELS if not KERNELS[name].passed] == ["adamw_int8"]
    kernels.warm_up(unchecked, torch.float16, int8_state=True)
    assert all((unchecked, torch.float16) in KERNELS[name].passed for name in TRITON_KERNELS)
    assert torch.equal(torch.get_rng_state(), state)
    with counting_launches() as launches:
        kernels.warm_up(unchecked, torch.float16)
        accumulate(torch.zeros(3, device=unchecked), torch.ones(3, device=unchecked).half(), overwrite=True)
    assert launches == ["_accumulate_kernel"]


@pytest.mark.parametrize("name", TRITON_KERNELS)
def test_the_self_check_notices_a_kernel_that_does_nothing(unchecked, monkeypatch, name):
    idle = type("Idle", (), {"__getitem__": lambda self, grid: lambda *args, **kwargs: None})()
    # Recycled memory might hold the right answer from an earlier check.
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    module = sys.modules[KERNELS[name].cuda_path.__module__]
    for attribute in [attribute for attribute in vars(module) if attribute.endswith("_kernel")]:
        monkeypatch.setattr(module, attribute, idle)
    with pytest.warns(KernelFallbackWarning, match=f"{name} kernel failed its self-check.*disagrees"):
        assert not KERNELS[name].ready(unchecked, torch.bfloat16)


def raising(error):
    def fail(*arguments):
        raise error

    return fail


def compile_errors():
    import triton
    from triton.runtime.errors import PTXASError

    return [triton.CompilationError(None, None, "bad code"), PTXASError("bad code"), triton.OutOfResources(2, 1, "x")]


def test_any_failure_of_a_self_check_warns_once_and_the_torch_path_goes_on(unchecked, monkeypatch):
    monkeypatch.setattr(KERNELS["accumulate"], "cuda_path", raising(RuntimeError("no C compiler")))
    (message,) = add_twice(unchecked)
    assert "accumulate kernel" in message and "no C compiler" in message and "LIGHTNING_SHARD_KERNELS=0" in message


@pytest.mark.parametrize("which", range(3))
def test_a_later_failure_to_compile_warns_once_and_the_torch_path_goes_on(unchecked, monkeypatch, which):
    assert add_twice(unchecked) == []
    error = compile_errors()[which]
    monkeypatch.setattr(KERNELS["accumulate"], "cuda_path", raising(error))
    (message,) = add_twice(unchecked)
    assert "accumulate kernel could not be compiled" in message and type(error).__name__ in message


def test_a_kernel_that_fails_after_it_has_written_is_not_run_again(unchecked, monkeypatch):
    kernel = KERNELS["accumulate"]
    assert kernel.ready(unchecked, torch.bfloat16)
    launch = kernel.cuda_path

    def write_and_fail(*arguments):
        launch(*arguments)
        raise RuntimeError("unspecified launch failure")

    monkeypatch.setattr(kernel, "cuda_path", write_and_fail)
    target = torch.zeros(3, device=unchecked)
    with pytest.raises(RuntimeError, match="unspecified launch failure"):
        accumulate(target, torch.ones(3, device=unchecked).bfloat16(), overwrite=False)
    assert target.tolist() == [1, 1, 1]


def test_lamb_updates_its_moments_once_if_its_second_launch_cannot_be_compiled(unchecked, monkeypatch):
    kernel = KERNELS["lamb_moments"]
    expected, got = (kernel.example(dispatch.Sampler(unchecked), torch.bfloat16) for _ in range(2))
    kernel.run(unchecked, torch.bfloat16, *expected)
    monkeypatch.setattr("lightning_shard.kernels.lamb.sum_by_piece", raising(compile_errors()[0]))
    with pytest.raises(RuntimeError, match=r"step is incomplete.*LIGHTNING_SHARD_KERNELS=0"):
        kernel.run(unchecked, torch.bfloat16, *got)
    torch.testing.assert_close(got[0].exp_avgs, expected[0].exp_avgs, rtol=0, atol=0)


def test_choosing_a_path_again_costs_no_python_call(device, monkeypatch):
    kernel = KERNELS["accumulate"]
    path = "cuda_path" if kernel.ready(device, torch.bfloat16) else "torch_path"
    monkeypatch.setattr(kernel, path, lambda: None)
    calls = python_calls(kernel.run, device, torch.bfloat16)
    assert [name for name in calls if name != "current_device_index"] == ["run", "<lambda>"]


def test_a_missing_triton_is_one_warning_for_all_kernels(unchecked, monkeypatch):
    monkeypatch.setattr(language, "import_error", "ModuleNotFoundError: triton")
    (message,) = add_twice(unchecked)
    assert "adamw" in message and "ModuleNotFoundError" in message


def test_the_switch_is_read_again_at_each_set_up(unchecked, monkeypatch):
    assert add_twice(unchecked) == []
    monkeypatch.setenv("LIGHTNING_SHARD_KERNELS", "0")
    kernels.warm_up(unchecked, torch.float16)
    with counting_launches() as launches:
        assert add_twice(unchecked) == []
    assert launches == []
    monkeypatch.setenv("LIGHTNING_SHARD_KERNELS", "maybe")
    with pytest.raises(ValueError, match=r"LIGHTNING_SHARD_KERNELS must be 0.*'maybe'"):
        dispatch.switched_on()


@pytest.mark.slow
def test_the_package_works_without_triton():
    program = """
import sys
sys.modules["triton"] = None
import torch
from lightning_shard.optim.lamb import DistributedFusedLamb
param = torch.ones(4)
param.grad = torch.ones(4)
DistributedFusedLamb([param], lr=0.5).step()
print(round(param[0].item(), 4))
"""
    root = Path(__file__).parents[2]
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=root, timeout=200)
    assert result.stdout.strip() == "0.5", result.stderr
