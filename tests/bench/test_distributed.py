import dataclasses
import importlib.util
import json
import multiprocessing
import os
import socket
import sys
from contextlib import ExitStack, closing
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fp8_distopt.bench import harness, network
from fp8_distopt.bench.baselines import BASELINES, pytorch
from fp8_distopt.bench.candidate import Candidate, ours, ours_with_shard_params
from fp8_distopt.bench.distributed import describe_overlap, speedups
from fp8_distopt.bench.report import Report, Row
from fp8_distopt.bench.tasks import STEPS, Gpt, Linears, MismatchError, Reference, fused_adamw
from fp8_distopt.bench.workers import PoolConfig, WorkerError, WorkerPool
from fp8_distopt.cli import main
from fp8_distopt.errors import DistOptError
from fp8_distopt.pretrain.config import TrainConfig

CPU = torch.device("cpu")
LINEARS = Linears(3, 64, 4)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setenv("FP8_DISTOPT_KERNELS", "torch")
    monkeypatch.setattr(harness, "_MAX_ITERATIONS_PER_SAMPLE", 2)


def history_of(loop, task):
    history = []
    for step in range(STEPS):
        loss, norm = loop.iterate(task.batch((dist.get_rank() + step) % 2))
        history.append((loss.item(), float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)))
    return history


def train_baseline(key, task):
    return [
        history_of(BASELINES[key].build(task, CPU, **settings), task)
        for settings in BASELINES[key].speed_settings
    ]


@pytest.mark.slow
@pytest.mark.parametrize("key", ["ddp", "ddp-bf16", "zero", "fsdp2", "fsdp2-bf16", "fsdp2-bf16-gather"])
def test_a_baseline_matches_adamw_in_each_of_its_settings(ranks, key):
    task = Gpt(TrainConfig(width=16, seq_len=8, batch_size=4), 2)
    reference = Reference(task, 2, CPU)
    for histories in zip(*ranks.run(2, train_baseline, key=key, task=task), strict=True):
        assert reference.check(histories, BASELINES[key].low_precision) < 0.01


def train_from_meta(key):
    candidate = ours_with_shard_params("") if key == "ours" else BASELINES[key]
    settings = candidate.memory_settings[0] | ({"kernels": "torch"} if key == "ours" else {})
    with mock.patch.object(Linears, "model", side_effect=AssertionError("it was built whole")):
        return history_of(candidate.build(LINEARS, CPU, **settings), LINEARS)


@pytest.mark.parametrize("key", ["ours", "fsdp2-bf16-gather"])
def test_a_sharded_candidate_built_from_the_meta_device_matches_adamw(ranks, key):
    histories = ranks.run(2, train_from_meta, key=key)
    assert Reference(LINEARS, 2, CPU).check(histories, low_precision=True) < 0.05


def test_fp32_products_give_the_gradients_of_a_linear_and_save_no_copy_of_the_weight():
    layer = pytorch._LinearInFp32(8, 4, dtype=torch.bfloat16)
    x, grad, saved = torch.randn(2, 3, 8).bfloat16().requires_grad_(), torch.randn(2, 3, 4).bfloat16(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()) or t, lambda t: t):
        actual = layer(x)
    assert saved == [x.data_ptr(), layer.weight.data_ptr()]
    expected = torch.nn.functional.linear(x.double(), layer.weight.double(), layer.bias.double())
    grads = (torch.autograd.grad(y, (x, *layer.parameters()), grad.to(y)) for y in (actual, expected))
    torch.testing.assert_close(*grads)


def test_shard_params_selects_only_the_sharded_candidates(monkeypatch):
    names = []

    def record(task, runs, tune):
        names.extend(candidate.name for candidate, _ in runs)
        raise DistOptError("seen")

    monkeypatch.setattr("fp8_distopt.bench.distributed.Harness", record)
    assert main(["bench", "iteration", "--device", "cpu", "--shard-params"]) == 1
    assert main(["bench", "memory", "--device", "cpu", "--shard-params", "--peers", "fsdp2-bf16"]) == 1
    us = "fp8_distopt, FP8, compact, shard_params"
    assert names == [us, "FSDP2, BF16", "FSDP2, BF16, FP32 products", us, "FSDP2, BF16"]


def layer_types_of_the_float8_baseline():
    model, baseline = LINEARS.model(CPU), pytorch.FSDP2_FLOAT8
    with mock.patch.object(Linears, "model", return_value=model):
        baseline.build(LINEARS, CPU, **baseline.speed_settings[0])
    return [type(layer).__name__ for layer in model.modules() if isinstance(layer, torch.nn.Linear)]


@pytest.mark.skipif(not importlib.util.find_spec("torchao"), reason="needs the bench extra")
def test_the_float8_baseline_converts_its_layers_with_torchao(ranks):
    """Only its matmuls need a GPU."""
    for names in ranks.run(2, layer_types_of_the_float8_baseline):
        assert [name.removeprefix("FSDP") for name in names] == ["Float8Linear"] * LINEARS.layers


def train_with_a_flaw(flaw):
    model = LINEARS.model(CPU)
    optimizer = fused_adamw(model, LINEARS)
    if flaw == "no step":
        optimizer.param_groups[0]["lr"] = 0
    if flaw == "sum, not mean":
        for param in model.parameters():
            param.register_hook(lambda grad: 2 * grad)
    wrapped = model if flaw == "no reduction" else torch.nn.parallel.DistributedDataParallel(model)
    return history_of(pytorch.train_loop(LINEARS, wrapped, optimizer), LINEARS)


@pytest.mark.parametrize("flaw", ["no step", "no reduction", "sum, not mean"])
def test_the_reference_detects_wrong_training_at_the_low_precision_tolerance(ranks, flaw):
    with pytest.raises(MismatchError, match="AdamW's"):
        Reference(LINEARS, 2, CPU).check(ranks.run(2, train_with_a_flaw, flaw=flaw), low_precision=True)


@on_linux
@pytest.mark.slow
def test_the_command_reports_time_loss_error_memory_and_traffic(capsys, tmp_path):
    files = ["--json", str(tmp_path / "a.json"), "--plot", str(tmp_path / "a.png")]
    words = ["iteration", "--device", "cpu", "--millions", "0.1", "--rounds", "2", "--peers", "ddp,apex"]
    children = set(multiprocessing.active_children())
    assert main(["bench", *words, "--no-tune", *files]) == 0
    output = capsys.readouterr().out
    assert "Apex DistributedFusedAdam: needs a GPU" in output and "gradient_as_bucket_view=True" in output
    first, ddp = json.loads((tmp_path / "a.json").read_text())["benchmarks"]["iteration"]["rows"]
    for row in (first, ddp):
        assert len(row["seconds"]) == 2 and row["loss_error"] < 1e-3 and row["peak_bytes"] > 0
        assert row["sent_bytes"] == pytest.approx(7 * 128 * 128 * 4, rel=0.02)
    assert first["ratio"] == first["median_seconds"] / ddp["median_seconds"]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert set(multiprocessing.active_children()) == children


class FakePool:
    """A pool without processes. The setting `does` is an iteration's time, or a kind of failure."""

    def __init__(self, config):
        self.settings = {}

    def call(self, method, slot=0, *arguments):
        if method == "build":
            self.settings[slot] = arguments[-1]["does"]
        does = self.settings[slot]
        if does == "crash":
            raise WorkerError("it crashed")
        history = [(9.0, 1.0)] * STEPS if does == "mismatch" else Reference(LINEARS, 1, CPU).history
        return [{"train": history, "sample": (does, None)}.get(method)]

    def close(self):
        self.settings.clear()


def test_tuning_picks_the_fastest_correct_setting_and_reports_failures(monkeypatch):
    monkeypatch.setattr(harness, "WorkerPool", FakePool)

    def run(name, *behaviours, **options):
        return Candidate(name, None, [{"does": each} for each in behaviours], [], **options), PoolConfig(
            CPU, 1, 1
        )

    runs = [run("a", 3.0, "crash", "mismatch", 2.0, 4.0), run("b", "crash", "crash"), run("c", "mismatch")]
    bench = harness.Harness(LINEARS, [*runs, run("d", 1.0, package="fp8_distopt.absent")])
    (row,) = bench.measure_time(rounds=2)
    assert (row.name, row.settings, row.seconds) == ("a", "does=2.0", [2.0, 2.0])
    assert "does=2.0 (best of 3)" in str(Report("", [row], "a"))
    assert bench.skipped["b"] == "it crashed" and "its losses were 9 9" in bench.skipped["c"]
    assert bench.skipped["d"] == "fp8_distopt.absent is not installed"
    with pytest.raises(DistOptError, match="ours failed: it crashed"):
        harness.Harness(LINEARS, [run("ours", "crash", is_ours=True)]).measure_time(rounds=1)


def test_the_summary_sentences():
    rows = [
        Row("us", [1.0], is_ours=True),
        Row(BASELINES["ddp"].name, [4.0]),
        Row("b", [3.0]),
        Row("c", [0.5]),
    ]
    assert [line.partition(" is ")[2] for line in speedups(rows, {"c"})] == [
        "0.50 times as fast as c, the fastest baseline",
        "3.00 times as fast as b, the fastest at full precision",
        "4.00 times as fast as DDP, fused AdamW",
    ]
    assert "hides 75% of the 400 ms" in describe_overlap(0.2, 0.5, 0.1)
    assert "no time" in describe_overlap(0.2, 0.5, 0.5)


def allocate_or_exit(task, device, megabytes):
    if not megabytes:
        os.write(2, b"last output\n")
        os._exit(7)
    torch.ones(megabytes * 10**6, dtype=torch.uint8)


@on_linux
def test_a_worker_reports_its_peak_memory_and_its_exit():
    candidate = Candidate("", allocate_or_exit, [], [])
    with closing(WorkerPool(PoolConfig(CPU, 1, 1))) as pool:
        pool.call("build", 0, candidate, LINEARS, {"megabytes": 200})
        assert pool.call("peak_bytes") == [pytest.approx(200e6, rel=0.15)]
        with pytest.raises(WorkerError, match="rank 0 ended with status 7: last output"):
            pool.call("build", 0, candidate, LINEARS, {"megabytes": 0})


@pytest.mark.slow
def test_the_link_carries_the_ranks_traffic_and_leaves_nothing_behind():
    interfaces = socket.if_nameindex()
    try:
        with network.limited_link(1):
            pass
    except DistOptError as error:
        pytest.skip(str(error))
    with pytest.raises(ZeroDivisionError), network.limited_link(1) as ends:
        with closing(WorkerPool(dataclasses.replace(PoolConfig(CPU, 2, 1), namespaces=ends))) as pool:
            pool.call("build", 0, BASELINES["ddp"], Linears(4, 256, 4), {})
            before = ends[0].bytes_sent()
            sent = 3 * pool.call("sample", 0, 2)[0][1]
            assert ends[0].bytes_sent() - before == pytest.approx(sent, rel=0.1)
        raise ZeroDivisionError
    assert not any(os.path.exists(end.path) for end in ends) and socket.if_nameindex() == interfaces


@pytest.mark.slow
def test_two_levels_put_half_of_the_gradient_bytes_on_the_link():
    with ExitStack() as stack:
        try:
            first, second = stack.enter_context(network.limited_link(1))
        except DistOptError as error:
            pytest.skip(str(error))
        pool = stack.enter_context(closing(WorkerPool(PoolConfig(CPU, 4, 1, (first, first, second, second)))))

        def on_link(**options):
            pool.call("build", 0, ours("", kernels="torch", **options), Linears(2, 1024, 4), {})
            return max(pool.call("gradient_link_bytes", 0))

        for precision, size in (("full", 4), ("compact", 1)):
            flat, two_levels = (on_link(precision=precision, node_size=n) for n in (1, 2))
            assert flat == pytest.approx(2 * 1024**2 * size, rel=0.08)  # two ranks send half of theirs
            assert 0.45 < two_levels / flat <= 0.55


def test_missing_tools_or_privileges_for_the_link_are_named(monkeypatch, tmp_path, capsys):
    refusing = tmp_path / "unshare"
    refusing.write_text("#!/bin/sh\necho Operation not permitted >&2\nexit 1\n")
    refusing.chmod(0o755)
    for found, cause in ((None, "iproute2"), (str(refusing), "(Operation not permitted). Run it as root")):
        monkeypatch.setattr(network.shutil, "which", lambda tool, path=None, found=found: found)
        assert main(["bench", "link", "--device", "cpu"]) == 1
        assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["iteration", "--peers", "horovod"], "fsdp2"),
        (["step", "--peers", "ddp"], "only for bench iteration"),
        (["demo", "--shard-params"], "--shard-params is only for bench iteration"),
        (["step,nothing"], "'nothing'"),
        (["step,growth"], "alone"),
        (["link", "--gbit", "1e-9"], "0.001 to 1000"),
        (["link,iteration", "--nproc", "3", "--device", "cpu"], "2 ranks"),
        (["demo", "steps=3"], "its keys are"),
        (["demo", "--nproc", "5", "--device", "cpu"], "batch_size"),
        (["step", "--json", "no/such/folder.json"], "folder that exists"),
    ],
)
def test_bad_arguments_give_a_one_line_error(capsys, words, cause):
    assert main(["bench", *words]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
