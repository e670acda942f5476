import pytest
import torch

from tests.kernels.paths import PATHS, taking


@pytest.fixture(params=PATHS)
def device(request):
    """Runs the test on each path of the kernels."""
    torch.manual_seed(0)
    with taking(request.param) as device:
        yield device


@pytest.fixture
def triton_device():
    torch.manual_seed(0)
    with taking("triton") as device:
        yield device
