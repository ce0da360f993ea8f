import gc
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numba
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import fp8_distopt as fd
from fp8_distopt.kernels import cpu, resolve_kernels
from fp8_distopt.layout import CHUNK
from fp8_distopt.optim.grads import copying
from tests.models import mlp, train
from tests.oracle import assert_same_bits, assert_same_snapshots, snapshot

CPU = torch.device("cpu")
ONE_STEP = """
import torch, fp8_distopt as fd
model = fd.convert_to_fp8(torch.nn.Linear(16, 16))
optimizer = fd.DistributedAdam(model.parameters())
model(torch.randn(4, 16)).sum().backward()
optimizer.step()
"""
COUNT_COMPILATIONS = """
import json, sys, numba, torch
from numba.core import event
torch.set_num_threads(1)
counts = []
for program in sys.argv[1:]:
    with event.install_recorder("numba:compile") as compilations:
        exec(program)
    counts.append(len(compilations.buffer))
print(json.dumps([*counts, torch.get_num_threads()]))
"""


@pytest.mark.slow
def test_a_second_run_compiles_nothing_and_torch_keeps_its_thread_count(monkeypatch):
    monkeypatch.setenv("FP8_DISTOPT_KERNELS", "numba")
    exec(ONE_STEP, {})
    command = [sys.executable, "-c", COUNT_COMPILATIONS, ONE_STEP, "numba.njit(lambda: 0)()"]
    second_run, uncached, threads = json.loads(subprocess.check_output(command))
    assert second_run == 0
    assert uncached > 0
    assert threads == 1


def test_kernels_use_torchs_thread_count_and_results_do_not_depend_on_it():
    original, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            model = fd.convert_to_fp8(mlp())
            optimizer = fd.DistributedAdam(model.parameters(), kernels="numba", max_grad_norm=0.1)
            for param in model.parameters():
                param.grad = torch.randn(param.shape)
            optimizer.step()
            assert numba.get_num_threads() == min(threads, numba.config.NUMBA_NUM_THREADS)
            results.append(snapshot(model, optimizer))
    finally:
        torch.set_num_threads(original)
    assert_same_snapshots(*results)


def test_a_copy_past_the_cache_equals_torchs_and_falls_back_on_it():
    values = torch.randn(545, 544)  # not a whole number of tiles
    cases = [  # (the target's offset, the source, whether it is streamed)
        (16, values, True),
        (32, values.bfloat16().repeat(2, 1), False),
        (16, values.clone().requires_grad_(), True),
        (17, values, False),
        (16, values.view(-1)[1:], False),
        (16, values.t(), False),
        (16, torch._neg_view(values), False),
        (16, torch._efficientzerotensor(values.shape), False),
    ]
    for offset, source, is_streamed in cases:
        actual, expected = torch.ones(2, 2**20)
        span = slice(offset, offset + source.numel())
        with torch.no_grad(), mock.patch.object(cpu, "launch", wraps=cpu.launch) as launch:
            cpu.copy_past_cache(actual[span].view(source.shape), source)
            expected[span].view(source.shape).copy_(source)
        assert_same_bits(actual, expected)
        assert launch.called == is_streamed


def test_gradients_beyond_the_cache_are_streamed_and_then_accumulated(monkeypatch):
    monkeypatch.setattr(copying, "_BEYOND_CPU_CACHE", 2**20)
    param, grads = torch.nn.Parameter(torch.zeros(512, 512)), torch.randn(2, 512, 512)
    optimizer = fd.DistributedAdam([param], kernels="numba")
    with mock.patch.object(cpu, "launch", wraps=cpu.launch) as launch:
        for grad in grads:
            param.backward(grad)
    assert [call.args[0] for call in launch.call_args_list] == [cpu.tiles.stream]
    assert torch.equal(param.grad, grads.sum(0))
    optimizer.zero_grad()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_kept_view_follows_its_tensor_and_dies_with_it(dtype):
    grad, squares = torch.ones(2, CHUNK, dtype=dtype), torch.zeros(2)
    cpu.sum_squares(grad, squares)
    grad.share_memory_().fill_(2), squares.share_memory_()
    cpu.sum_squares(grad, squares)
    assert squares.tolist() == [4 * CHUNK] * 2
    storage = StorageWeakRef(grad.untyped_storage())
    gc.collect()  # a first call, which compiles or imports, can leave its arguments in a cycle
    del grad
    assert storage.expired()


@pytest.mark.parametrize(("build", "buckets"), [(fd.DistributedAdam, 1), (fd.DistributedMuon, 2)])
def test_one_rank_has_large_buckets_except_for_muon(build, buckets):
    params = [torch.nn.Parameter(torch.zeros(1536, 1536)) for _ in range(2)]  # 9 MiB each
    assert len(build(params)._engine.state.buffer.buckets) == buckets


def test_the_environment_overrides_only_auto(monkeypatch):
    monkeypatch.delenv("FP8_DISTOPT_KERNELS", raising=False)
    assert resolve_kernels("auto", CPU) == "numba"
    monkeypatch.setenv("FP8_DISTOPT_KERNELS", "torch")
    assert (resolve_kernels("auto", CPU), resolve_kernels("numba", CPU)) == ("torch", "numba")
    monkeypatch.setenv("FP8_DISTOPT_KERNELS", "nmba")
    with pytest.raises(fd.ConfigError, match="FP8_DISTOPT_KERNELS='nmba'"):
        resolve_kernels("auto", CPU)


def test_numba_is_refused_off_the_cpu():
    with pytest.raises(fd.ConfigError, match="CPU only"):
        resolve_kernels("numba", torch.device("cuda"))


def test_training_runs_outside_the_main_thread():
    def run(model):
        optimizer = fd.DistributedAdam(model.parameters(), kernels="numba")
        train(model, optimizer, 3)
        return snapshot(model, optimizer)

    models = [fd.convert_to_fp8(mlp()) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        assert_same_snapshots(*pool.map(run, models))


DECODE_EVERY_CODE = """
import torch
from fp8_distopt.kernels import cpu
from fp8_distopt.recipes import E4M3, E5M2
codes = torch.arange(256, dtype=torch.uint8).view(16, 16)
for fmt in (E4M3, E5M2):
    values = cpu.dequantize(codes, torch.ones(()), fmt, torch.float32)
    torch.testing.assert_close(values, codes.view(fmt.dtype).float(), rtol=0, atol=0, equal_nan=True)
"""


@pytest.mark.slow
def test_a_cpu_without_fp16_instructions_decodes_the_same(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_CPU_NAME", "generic")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    subprocess.run([sys.executable, "-c", DECODE_EVERY_CODE], check=True)
