import pytest
import torch

from fp8_distopt.kernels import select_kernels
from tests.models import BACK_ENDS

ON_GPU = [pytest.param(f"{name}:cuda", marks=pytest.mark.gpu) for name in ("torch", "triton")]
ALL_BACK_ENDS = BACK_ENDS + ON_GPU


@pytest.fixture(params=ALL_BACK_ENDS)
def back_end(request):
    return request.param


@pytest.fixture
def device(back_end):
    return torch.device("cuda", 0) if back_end.endswith(":cuda") else torch.device("cpu")


@pytest.fixture
def kernels(back_end, device):
    torch.set_num_threads(2 if back_end == "numba" else 1)  # so that a race in a loop can show
    yield select_kernels(back_end.removesuffix(":cuda"), device)
    torch.set_num_threads(1)


@pytest.fixture
def many_values(back_end, kernels, monkeypatch):
    """For sweeps of values. Triton's interpreter spends its time per program, however much that holds."""
    if back_end == "triton":
        monkeypatch.setitem(kernels._ADAM, "ROWS", 128)
