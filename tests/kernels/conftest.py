import pytest
import torch

from fp8_distopt.kernels import select_kernels
from tests.models import BACK_ENDS


@pytest.fixture(params=BACK_ENDS)
def back_end(request):
    return request.param


@pytest.fixture
def device(back_end):
    return torch.device("cpu")


@pytest.fixture
def kernels(back_end, device):
    return select_kernels(back_end, device)
