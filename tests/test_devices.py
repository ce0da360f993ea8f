import pytest
import torch

from fp8_distopt import devices
from fp8_distopt.fp8 import matmul

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("capability", "cuda", "hip", "obstacle"),
    [
        ((7, 5), "12.8", None, "has 7.5"),
        ((8, 0), "12.8", None, "need compute capability 8.9"),
        ((8, 6), "13.0", None, "has 8.6"),
        ((8, 9), "12.0", None, "CUDA 12.1"),
        ((8, 9), "12.1", None, None),
        ((8, 9), "12.10", None, None),
        ((9, 0), "11.8", None, None),
        ((12, 0), "13.0", None, None),
        (None, None, "6.4", "fnuz"),
    ],
)
def test_fp8_matmuls_start_at_ada_and_older_gpus_are_told_why_once(
    monkeypatch, caplog, capability, cuda, hip, obstacle
):
    monkeypatch.setattr(devices, "compute_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.version, "hip", hip)
    matmul._say_once.cache_clear()
    assert [matmul.multiplies_natively(GPU) for _ in range(3)] == [obstacle is None] * 3
    assert len(caplog.messages) == (obstacle is not None)
    assert all(obstacle in message and "BF16" in message for message in caplog.messages)


def test_rocms_version_numbers_are_not_taken_for_nvidias(monkeypatch):
    monkeypatch.setattr(devices, "_has_streams", lambda device: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 4))
    assert devices.compute_capability.__wrapped__(GPU) == (None if torch.version.hip else (9, 4))
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert devices.compute_capability.__wrapped__(GPU) is None


def test_triton_is_the_default_on_gpus():
    kinds = ["cuda", "xpu", "cpu", "mps"]
    assert [devices.default_kernels(torch.device(kind)) for kind in kinds] == [
        "triton",
        "triton",
        "numba",
        "torch",
    ]
