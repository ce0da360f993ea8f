from functools import partial
from unittest import mock

import pytest
import torch

import fp8_distopt as fd
from fp8_distopt import comm
from fp8_distopt.fp8 import matmul
from fp8_distopt.runtime import devices
from tests.fp8.test_linear import check_three_matmuls

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("capability", "cuda", "hip", "reason"),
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
def test_fp8_matmuls_need_ada_and_older_gpus_warn_once(monkeypatch, caplog, capability, cuda, hip, reason):
    monkeypatch.setattr(devices, "compute_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.version, "hip", hip)
    matmul._warn_once.cache_clear()
    assert [matmul.multiplies_natively(GPU) for _ in range(3)] == [reason is None] * 3
    assert len(caplog.messages) == (reason is not None)
    assert all(reason in message and "decoded" in message for message in caplog.messages)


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


def _refuses(real, *args, **kwargs):
    raise RuntimeError("could not create a primitive descriptor\nand much more")


def _ignores_a_scale(real, a, b, scale_a, scale_b, **kwargs):
    return real(a, b, scale_a, torch.ones(()), **kwargs)


def _misreads_e5m2(real, a, *args, **kwargs):
    return real(a.view(torch.float8_e4m3fn), *args, **kwargs)


def _drops_the_bias(real, *args, bias=None, **kwargs):
    return real(*args, **kwargs)


def _leaves_out_unwritten(real, *args, out=None, **kwargs):
    return real(*args, **kwargs)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (None, None),
        (_refuses, "(could not create a primitive descriptor)"),
        *(
            (f, "gave a wrong")
            for f in (_ignores_a_scale, _misreads_e5m2, _drops_the_bias, _leaves_out_unwritten)
        ),
    ],
)
def test_an_fp8_matmul_that_fails_its_self_test_is_not_used(monkeypatch, caplog, fault, said):
    """The CPU and its `_scaled_mm` stand in for an XPU."""
    monkeypatch.setenv("FP8_DISTOPT_KERNELS", "torch")
    monkeypatch.setattr(devices, "is_host", lambda device: False)
    monkeypatch.setattr(devices, "fp8_matmul_problem", lambda device: None)
    scaled_mm = mock.Mock(wraps=partial(fault, torch._scaled_mm) if fault else torch._scaled_mm)
    monkeypatch.setattr(matmul, "scaled_mm", scaled_mm)
    for cached in (matmul._warn_once, matmul._run_self_test):
        cached.cache_clear()
    random_state = torch.get_rng_state()
    with torch.autocast("cpu"):
        assert matmul.multiplies_natively(torch.device("cpu")) == (fault is None)
    assert torch.equal(torch.get_rng_state(), random_state)
    scaled_mm.reset_mock()
    check_three_matmuls(torch.nn.Linear(32, 48), (16,))
    assert scaled_mm.call_count == (0 if fault else 3)
    assert [said in message for message in caplog.messages] == [True] * (fault is not None)


def transport_of(kind):
    mesh = comm.connect(None, torch.device(kind), "auto")
    mesh.close()
    return type(mesh.world).__name__


@pytest.mark.parametrize(("kind", "expected"), [("mps", "StagedTransport"), ("xpu", "NativeTransport")])
def test_transport_is_chosen_by_device(ranks, kind, expected):
    assert ranks.run(2, transport_of, kind=kind) == [expected] * 2


@pytest.mark.parametrize(("pointers", "storage_bytes"), [(True, 16), (False, 2048)])
def test_no_storage_is_sliced_on_a_device_without_pointers(monkeypatch, pointers, storage_bytes):
    assert not devices.has_pointers(torch.device("mps"))
    monkeypatch.setattr(devices, "has_pointers", lambda device: pointers)
    module = torch.nn.LayerNorm(4)
    optimizer = fd.DistributedAdam(module.parameters(), lr=0, kernels="torch")
    module.weight.data = torch.full((4,), 3.0)
    optimizer.step()
    assert module.weight.untyped_storage().nbytes() == storage_bytes and module.weight.tolist() == [3] * 4


def test_broken_torch_xla_falls_back_to_the_cpu(monkeypatch, tmp_path, caplog):
    (tmp_path / "torch_xla.py").write_text("raise ImportError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(devices, "device_count", lambda kind: 0)
    assert devices.default_device_type() == "cpu" and "undefined symbol" in caplog.text
