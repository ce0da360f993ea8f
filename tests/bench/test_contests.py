import dataclasses
import json
import multiprocessing
import os
import socket
import sys
from contextlib import closing

import pytest
import torch
import torch.distributed as dist

from fp8_distopt.bench import contest, link
from fp8_distopt.bench.contests import compare_first, describe_hiding
from fp8_distopt.bench.entrants import PEERS, pytorch
from fp8_distopt.bench.entrants.entrant import Entrant
from fp8_distopt.bench.oracle import STEPS, DifferentWorkError, Oracle
from fp8_distopt.bench.report import Report, Row
from fp8_distopt.bench.seat import Venue
from fp8_distopt.bench.tasks import Gpt, Linears
from fp8_distopt.bench.team import Team, TeamError
from fp8_distopt.cli import main
from fp8_distopt.errors import DistOptError
from fp8_distopt.pretrain.config import TrainConfig

CPU = torch.device("cpu")
LINEARS = Linears(3, 64, 4)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setenv("FP8_DISTOPT_KERNELS", "torch")
    monkeypatch.setattr(contest, "_MOST_ITERATIONS_PER_TURN", 2)


def history_of(training, task):
    history = []
    for step in range(STEPS):
        loss, norm = training.iterate(task.batch((dist.get_rank() + step) % 2))
        history.append((loss.item(), float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)))
    return history


def train_peer(key, task):
    return [history_of(PEERS[key].build(task, CPU, **settings), task) for settings in PEERS[key].fast]


@pytest.mark.parametrize("key", ["ddp", "ddp-bf16", "zero", "fsdp2"])
def test_a_peer_trains_as_adamw_in_each_of_its_settings(ranks, key):
    task = Gpt(TrainConfig(width=16, seq_len=8, batch_size=4), 2)
    oracle = Oracle(task, 2, CPU)
    for histories in zip(*ranks.run(2, train_peer, key=key, task=task), strict=True):
        assert oracle.check(histories, PEERS[key].rounds_values) < 0.01


def train_with_a_flaw(flaw):
    model = LINEARS.model(CPU)
    optimizer = pytorch.fused_adamw(model, LINEARS)
    if flaw == "no step":
        optimizer.param_groups[0]["lr"] = 0
    if flaw == "sum, not mean":
        for param in model.parameters():
            param.register_hook(lambda grad: 2 * grad)
    wrapped = model if flaw == "no reduction" else torch.nn.parallel.DistributedDataParallel(model)
    return history_of(pytorch._training(LINEARS, wrapped, optimizer), LINEARS)


@pytest.mark.parametrize("flaw", ["no step", "no reduction", "sum, not mean"])
def test_skipped_work_is_found_out_even_at_the_wider_tolerance(ranks, flaw):
    with pytest.raises(DifferentWorkError, match="AdamW's"):
        Oracle(LINEARS, 2, CPU).check(ranks.run(2, train_with_a_flaw, flaw=flaw), rounds_values=True)


@on_linux
def test_the_command_races_checks_and_counts(capsys, tmp_path):
    files = ["--json", str(tmp_path / "a.json"), "--plot", str(tmp_path / "a.png")]
    words = ["iteration", "--device", "cpu", "--millions", "0.1", "--rounds", "2", "--peers", "ddp,apex"]
    children = set(multiprocessing.active_children())
    assert main(["bench", *words, "--no-tune", *files]) == 0
    output = capsys.readouterr().out
    assert "Apex DistributedFusedAdam: needs a GPU" in output and "gradient_as_bucket_view=True" in output
    ours, ddp = json.loads((tmp_path / "a.json").read_text())["benchmarks"]["iteration"]["rows"]
    for row in (ours, ddp):
        assert len(row["seconds"]) == 2 and row["loss_error"] < 1e-3 and row["peak_bytes"] > 0
        assert row["sent_bytes"] == pytest.approx(7 * 128 * 128 * 4, rel=0.02)
    assert ours["ratio"] == ours["median_seconds"] / ddp["median_seconds"]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert set(multiprocessing.active_children()) == children


class ScriptedTeam:
    """In place of processes: a setting says how long it takes, or how it fails."""

    def __init__(self, venue):
        self.settings = {}

    def call(self, method, slot=0, *arguments):
        if method == "build":
            self.settings[slot] = arguments[-1]["does"]
        does = self.settings[slot]
        if does == "crash":
            raise TeamError("it crashed")
        history = [(9.0, 1.0)] * STEPS if does == "cheat" else Oracle(LINEARS, 1, CPU).history
        return [{"train": history, "turn": contest.Turn(does, None)}.get(method)]

    def close(self):
        self.settings.clear()


def test_each_takes_its_best_sound_setting_and_a_failure_is_explained(monkeypatch):
    monkeypatch.setattr(contest, "Team", ScriptedTeam)

    def entry(name, *doings, **options):
        return Entrant(name, None, [{"does": each} for each in doings], [], **options), Venue(CPU, 1, 1)

    race = contest.Contest(LINEARS)
    entries = [entry("a", 3.0, "crash", "cheat", 2.0, 4.0), entry("b", "crash", "crash"), entry("c", "cheat")]
    (row,) = race.time([*entries, entry("d", 1.0, package="fp8_distopt.absent")], rounds=2)
    assert (row.name, row.settings, row.seconds) == ("a", "does=2.0", [2.0, 2.0])
    assert "does=2.0 (best of 3)" in str(Report("", [row], "a"))
    assert race.absent["b"] == "it crashed" and "its losses were 9 9" in race.absent["c"]
    assert race.absent["d"] == "fp8_distopt.absent is not installed"
    with pytest.raises(DistOptError, match="ours failed: it crashed"):
        race.time([entry("ours", "crash", is_ours=True)], rounds=1)


def test_findings():
    rows = [Row("us", [1.0], is_ours=True), Row(PEERS["ddp"].name, [4.0]), Row("b", [3.0]), Row("c", [0.5])]
    assert [line.partition(" is ")[2] for line in compare_first(rows, {"c"})] == [
        "0.50 times as fast as c, the fastest peer",
        "3.00 times as fast as b, the fastest at full precision",
        "4.00 times as fast as DDP, fused AdamW",
    ]
    assert "hides 75% of the 400 ms" in describe_hiding(0.2, 0.5, 0.1)
    assert "no time" in describe_hiding(0.2, 0.5, 0.5)


def hold_then_die(task, device, megabytes):
    if not megabytes:
        os.write(2, b"last words\n")
        os._exit(7)
    torch.ones(megabytes * 10**6, dtype=torch.uint8)


@on_linux
def test_a_rank_reports_its_peak_and_its_death():
    entrant = Entrant("", hold_then_die, [], [])
    with closing(Team(Venue(CPU, 1, 1))) as team:
        team.call("build", 0, entrant, LINEARS, {"megabytes": 200})
        assert team.call("peak_bytes") == [pytest.approx(200e6, rel=0.15)]
        with pytest.raises(TeamError, match="rank 0 ended with status 7: last words"):
            team.call("build", 0, entrant, LINEARS, {"megabytes": 0})


def bytes_through(end):
    with open(f"/proc/{end.pid}/net/dev") as table:
        return next(int(line.split()[9]) for line in table if link.INTERFACE in line)


def test_the_link_carries_the_ranks_traffic_and_leaves_nothing_behind():
    interfaces = socket.if_nameindex()
    try:
        with link.limited_link(1):
            pass
    except DistOptError as error:
        pytest.skip(str(error))
    with pytest.raises(ZeroDivisionError), link.limited_link(1) as ends:
        with closing(Team(dataclasses.replace(Venue(CPU, 2, 1), ends=ends))) as team:
            team.call("build", 0, PEERS["ddp"], Linears(4, 256, 4), {})
            before = bytes_through(ends[0])
            sent = 3 * team.call("turn", 0, 2)[0].sent_bytes
            assert bytes_through(ends[0]) - before == pytest.approx(sent, rel=0.1)
        raise ZeroDivisionError
    assert not any(os.path.exists(end.path) for end in ends) and socket.if_nameindex() == interfaces


def test_a_link_without_tools_or_rights_says_which(monkeypatch, tmp_path, capsys):
    refusing = tmp_path / "unshare"
    refusing.write_text("#!/bin/sh\necho Operation not permitted >&2\nexit 1\n")
    refusing.chmod(0o755)
    for found, cause in ((None, "iproute2"), (str(refusing), "(Operation not permitted). Run it as root")):
        monkeypatch.setattr(link.shutil, "which", lambda tool, path=None, found=found: found)
        assert main(["bench", "link", "--device", "cpu"]) == 1
        assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["iteration", "--peers", "horovod"], "fsdp2"),
        (["step", "--peers", "ddp"], "only for bench iteration"),
        (["step,nothing"], "'nothing'"),
        (["step,growth"], "alone"),
        (["link", "--gbit", "1e-9"], "0.001 to 1000"),
        (["link,iteration", "--nproc", "3", "--device", "cpu"], "2 ranks"),
        (["demo", "steps=3"], "its keys are"),
        (["demo", "--nproc", "5", "--device", "cpu"], "batch_size"),
        (["step", "--json", "no/such/folder.json"], "folder that exists"),
    ],
)
def test_a_bad_request_gets_one_line_before_any_rank_starts(capsys, words, cause):
    assert main(["bench", *words]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
