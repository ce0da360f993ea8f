"""`fp8-distopt doctor` under a launcher."""

import contextlib
import io
import os
import re
import socket
import subprocess
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fp8_distopt.cli import main
from fp8_distopt.comm.sends import SendTransport
from fp8_distopt.comm.transport import Done
from fp8_distopt.doctor import checks, collectives, preflight, survey, training
from tests import warm
from tests.ranks import torchrun
from tests.tiers import slow

FEW_PROBES = dict(list(checks.PROBES.items())[:1])


@contextlib.contextmanager
def quick_kernel_checks():
    with (
        mock.patch.dict(os.environ, FP8_DISTOPT_KERNELS="torch"),
        mock.patch.object(checks, "PROBES", FEW_PROBES),
    ):
        yield


def check_all(fault=None, shard_size=None, node_size=None, folder=None):
    """Return the status and the report, on the pool's own process group."""
    settings = preflight.Settings("cpu", shard_size, node_size, folder, 0.05, 100)
    faulty = FAULTS[fault]() if fault and dist.get_rank() == 1 else contextlib.nullcontext()
    with quick_kernel_checks(), contextlib.redirect_stdout(io.StringIO()) as output, faulty:
        status = preflight.check_all(settings, torch.device("cpu"))
    return status, output.getvalue()


def failed_rows(report):
    return [line[2:22].strip() for line in report.splitlines() if "FAILED on" in line]


@pytest.mark.parametrize(
    ("grid", "titles"),
    [
        ({"shard_size": 2}, ["Shard groups: 2 ranks", "Replica groups: 2 ranks"]),
        ({"node_size": 2}, ["within a node: 2 ranks", "across nodes: 2 ranks", "both levels: 4 ranks"]),
    ],
    ids=["replicas", "nodes"],
)
def test_a_healthy_cluster_passes_and_leaves_no_file(ranks, tmp_path, grid, titles):
    (status, report), *others = ranks.run(4, check_all, folder=tmp_path, **grid)
    assert status == 0 and others == [(0, "")] * 3, report
    assert all(title in report for title in titles) and report.endswith("All checks passed.\n")
    for name in ("reduce-scatter", "all-to-all"):
        assert len(re.findall(rf"{name} +ok, [\d.e-]+ GB/s", report)) == 2
    assert "save and load       ok" in report and list(tmp_path.iterdir()) == []


def corrupting(name):
    """Make one rank's collective leave a wrong last value in the rows of all ranks."""
    original = getattr(SendTransport, name)

    def corrupt(transport, *arguments):
        (original(transport, *arguments) or Done()).wait()
        tensor = [each for each in arguments if isinstance(each, torch.Tensor)][-1]
        if tensor.dtype == torch.int32 or name == "reduce_scatter":
            tensor.view(transport.size, -1)[:, -1] += 1
        return Done()

    return lambda: mock.patch.object(SendTransport, name, corrupt)


def corrupting_a_delivery():
    deliver = SendTransport.deliver

    def corrupt(transport, outgoing, incoming, sizes):
        deliver(transport, outgoing, incoming, sizes).wait()
        incoming += 1
        return Done()

    return mock.patch.object(SendTransport, "deliver", corrupt)


def doubling_gradients():
    backward = torch.autograd.backward
    return mock.patch.object(
        torch.autograd, "backward", lambda ys, grads: backward(ys, [2 * g for g in grads])
    )


def loading_wrongly():
    load = training.load_checkpoint

    def load_and_damage(folder, model, optimizer):
        load(folder, model, optimizer)
        model[2].data[5] += 1

    return mock.patch.object(training, "load_checkpoint", load_and_damage)


FAULTS = {
    **{
        row: corrupting(method)
        for row, method in [
            ("reduce-scatter", "reduce_scatter"),
            ("all-to-all", "all_to_all"),
            ("all-gather", "all_gather"),
            ("broadcast", "broadcast"),
            ("small all-reduces", "all_reduce"),
        ]
    },
    "via one owner": corrupting_a_delivery,
    'a "compact" step': doubling_gradients,
    "save and load": loading_wrongly,
    "torch": lambda: mock.patch.object(checks, "run_all", lambda *_: {"E4M3 casts": "they differ"}),
    "old driver": lambda: mock.patch.object(survey, "optional_packages", lambda: {"triton": "0.1"}),
}


@pytest.mark.parametrize("row", [name for name in FAULTS if name != "old driver"])
def test_a_wrong_result_on_one_rank_is_named_and_fails_all(ranks, tmp_path, row):
    folder = tmp_path if row == "save and load" else None
    (status, report), other = ranks.run(2, check_all, fault=row, folder=folder)
    assert (status, other) == (1, (1, "")) and row in failed_rows(report)
    assert re.search(rf"{row} +FAILED on rank(s 0,)? 1\. On {re.escape(socket.gethostname())}: \w", report)


def test_a_rank_with_other_software_is_pointed_out(ranks):
    (status, report), _ = ranks.run(2, check_all, fault="old driver")
    assert status == 0 and re.search(r"Unlike rank 0\n  triton +0.1, on rank 1\n\n", report)


def use_own_folders(parent, create):
    os.chdir(parent / str(dist.get_rank()))
    try:
        if create or dist.get_rank() == 0:
            os.mkdir("scratch")
        with mock.patch("fp8_distopt.checkpoint.visibility.CACHE_SECONDS", 0):
            return check_all(folder=type(parent)("scratch"))
    finally:
        os.chdir(warm.REPOSITORY)


@pytest.mark.parametrize(("create", "words"), [(False, "mount it on every node"), (True, "rank 0")])
def test_a_folder_that_is_not_shared_fails(ranks, tmp_path, create, words):
    for rank in "01":
        (tmp_path / rank).mkdir()
    (status, report), other = ranks.run(2, use_own_folders, parent=tmp_path, create=create)
    assert (status, other[0], failed_rows(report)) == (1, 1, ["save and load"])
    assert words in report.partition("save and load")[2]


def measure_with_a_clock():
    clock = iter([0, 9, 10, 10.001, 20, 20.002, 30, 30.5] if dist.get_rank() else [0, 0.001] * 4)
    mesh = preflight.comm.connect(None, cpu := torch.device("cpu"), "auto")
    reduce_scatter = next(collectives.collectives_of(mesh, cpu, 4_000_000))[1][0]
    with mock.patch.object(collectives, "time", mock.Mock(perf_counter=lambda: next(clock))):
        return collectives.measure(reduce_scatter, mesh.control, cpu)


def test_bandwidth_is_the_bytes_sent_to_peers_over_the_slowest_ranks_median_time(ranks):
    assert ranks.run(2, measure_with_a_clock) == [("1 GB/s, 2.00 ms on the slowest rank, 1", None)] * 2


def run_as_rank(environment, log, arguments, fault):
    os.environ.update(environment)
    with open(log, "w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    replacement = {"hangs": lambda *_: time.sleep(1000), "dies": lambda *_: os._exit(9)}.get(fault)
    if replacement:
        SendTransport.all_to_all = replacement
    with quick_kernel_checks():
        status = main(["doctor", "--device", "cpu", "--mib", "0.05", *arguments])
    print(flush=True)
    os._exit(status)


def launch(folder, *arguments, fault=None, started=2, **second_environment):
    """Start the ranks as a launcher does that kills none. Return each one's status and output."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    shared |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "GLOO_SOCKET_IFNAME": "lo"}
    own = [({"RANK": "0"}, None), ({"RANK": "1", **second_environment}, fault)][:started]
    logs = [folder / f"{rank}.log" for rank in range(started)]
    processes = [
        warm.start(run_as_rank, shared | environment, log, arguments, each)
        for (environment, each), log in zip(own, logs, strict=True)
    ]
    try:
        for process in processes:
            process.join(120)
        return [(process.exitcode, log.read_text()) for process, log in zip(processes, logs, strict=True)]
    finally:
        for process in processes:
            process.kill()


def test_it_joins_the_launchers_ranks(tmp_path):
    (first, report), (second, _) = launch(tmp_path, "--folder", str(tmp_path))
    assert (first, second) == (0, 0) and "2 rank(s) on 1 host(s)" in report and "All checks passed." in report


def test_a_wrong_interface_on_one_node_fails_every_rank_at_once(tmp_path):
    for status, output in launch(tmp_path, GLOO_SOCKET_IFNAME="no-such0"):
        assert status == 1 and re.search(r"On rank 1: .*GLOO_SOCKET_IFNAME is 'no-such0'", output)


def test_a_rank_that_dies_is_an_error_on_the_others(tmp_path):
    status, output = launch(tmp_path, fault="dies")[0]
    assert status == 1 and "the all-to-all (Shard groups: 2 ranks) failed" in output


def test_a_rank_that_never_starts_is_counted(tmp_path):
    ((status, output),) = launch(tmp_path, "--timeout", "2", started=1)
    assert status == 1 and re.search(r"connecting .*every rank was started.*unset RANK", output)


@pytest.mark.slow
def test_a_collective_that_hangs_ends_every_rank(tmp_path):
    results = launch(tmp_path, "--timeout", "15", fault="hangs")
    assert all(
        status == 1 and "the all-to-all (Shard groups: 2 ranks)" in output for status, output in results
    )
    assert any("did not end within 15 s" in output for _, output in results)


@pytest.mark.parametrize("device", [*slow("cpu"), pytest.param("cuda", marks=pytest.mark.gpu)])
def test_under_torchrun(tmp_path, device):
    size = min(2, torch.cuda.device_count()) if device == "cuda" else 2
    command = [*torchrun(size), "-m", "fp8_distopt", "doctor", "--device", device, "--folder", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0 and result.stdout.endswith("All checks passed.\n"), result


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--shard-size", "2"], "torchrun"),
        (["--timeout", "nan"], "--timeout nan is invalid"),
        (["--mib", "1e9"], "at most 4096"),
        (["--node-size", "0"], "above 0"),
    ],
)
def test_bad_arguments_are_refused(capsys, arguments, words):
    assert main(["doctor", *arguments]) == 2 and words in capsys.readouterr().err
