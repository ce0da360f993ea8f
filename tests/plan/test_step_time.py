import pytest

from fp8_distopt.cli import main
from fp8_distopt.pretrain.gpt.settings import parse_settings

# 1B parameters and 1,000 tokens: 2 s of forward and 4 s of backward.
JOB = ["plan", "--params", "1B", "--tokens", "1000", "--flops", "1T", "--memory-bandwidth", "100GB"]


def time_rows(capsys):
    return capsys.readouterr().out.partition("Estimated ms")[2].partition("\n\n")[0].splitlines()[1:]


def times(capsys, *args):
    assert main([*JOB, "bucket_cap_mb=40", *args]) == 0
    lines = time_rows(capsys)
    keys = ("compute", "casts", "update", "communication", "exposed", "step")
    seconds = ([float(cell) / 1e3 for cell in line[26:].split()] for line in lines)
    return {
        line[:26].strip(): dict(zip(keys, row, strict=True))
        for line, row in zip(lines, seconds, strict=False)
    }


def about(value):
    return pytest.approx(value, rel=0.03)


def test_slow_network_dominates_the_step(capsys):
    rows = times(capsys, "--ranks", "2", "--bandwidth", "800Mbit")
    # Each rank sends half of 4 GB of gradients and of 1 GB of weights, at 0.1 GB/s.
    assert rows["full"]["communication"] == about(25)
    assert rows["full"]["compute"] == about(6)
    assert rows["full"]["update"] == about((33 / 2 + 2) / 100)
    assert rows["full"]["step"] == about(25.2)
    assert rows["compact"]["communication"] == about(10)
    # 2 GB are encoded into 1, and 1 GB is summed into half a billion elements.
    assert (rows["full"]["casts"], rows["compact"]["casts"]) == (0, about((2 + 1 + 1 + 2) / 100))


def test_four_bits_and_changes_shrink_the_transfers(capsys):
    job = "--ranks", "2", "--bandwidth", "800Mbit", "wire=int4", "gather_changes=true"
    # With no change a message has a bit for every 8 codes. When all change, the codes go whole.
    for changed, weights in (("0", 1 / 64), ("100%", 1)):
        rows = times(capsys, *job, "--changed", changed)
        assert rows["compact"]["communication"] == about(5 * (0.53 + weights))
    assert "compact, shard_params" not in rows


@pytest.mark.parametrize(
    ("args", "recommended"),
    [
        ("--bandwidth 1TB", "precision=full"),
        # That holds 2 + 4 + 12/2 bytes a parameter, and 2 less with sharded gradients.
        ("--bandwidth 1TB --max-held 11GB", "precision=full shard_grads=true"),
        ("--bandwidth 0.1GB", "precision=compact wire=int4 gather_changes=true"),
        ("--bandwidth 0.1GB wire=auto gather_changes=false", "precision=compact"),
        ("--bandwidth 0.1GB fp8=false", "precision=compact wire=int4"),
        ("--bandwidth 0.1GB device=xla", "precision=compact wire=int4"),
        (
            "--bandwidth 0.1GB shard_params=true keep_until_step=true",
            "precision=compact wire=int4 shard_params=true gather_changes=true keep_until_step=true",
        ),
        ("--bandwidth 1TB --max-held 1GB", None),
    ],
)
def test_the_most_exact_of_the_fastest_settings_that_fit_are_recommended(capsys, args, recommended):
    assert main([*JOB, "--ranks", "2", *args.split()]) == 0
    printed = capsys.readouterr().out
    assert (f"\nRecommended: {recommended}\n" if recommended else "Nothing fits --max-held") in printed


def test_the_link_alone_gives_a_recommendation_that_train_accepts(capsys):
    assert main(["plan", "--ranks", "2", "--bandwidth", "1Mbit", "device=cpu"]) == 0
    printed = capsys.readouterr().out
    assert "--flops 32G --memory-bandwidth 14GB --tokens 4096 --max-held 40GB" in printed
    config = parse_settings(printed.partition("Recommended: ")[2].splitlines()[0].split())
    assert (config.wire, config.gather_changes) == ("int4", True)


def test_fast_network_is_hidden_by_compute(capsys):
    row = times(capsys, "--ranks", "2", "--bandwidth", "2.5 GB/s")["full"]
    assert row["communication"] == about(1) and 0 < row["exposed"] < 0.03


def test_sharding_reduces_and_gathers_in_every_micro_batch(capsys):
    rows = times(capsys, "--ranks", "2", "--bandwidth", "1GB", "micro_batches=4")
    assert rows["full"]["communication"] == about(2.5)
    assert rows["full, shard_grads"]["communication"] == about(8.5)
    assert rows["full, shard_params"]["communication"] == about(4 * (2 + 2 * 0.5))
    assert rows["full, shard_params"]["casts"] == about(4 * 2 / 100)  # a transpose for each backward
    # Each forward hides its 0.5 s of gathers, and each backward 1 s of its 2.5.
    assert rows["full, shard_params"]["exposed"] == about(4 * 1.52)
    assert rows["full"]["exposed"] == about(1.02)  # 2 s of gradients, against the last 1 s of backward


@pytest.mark.parametrize(("key", "gathers"), [("keep_for_backward", 4), ("keep_until_step", 1)])
def test_kept_weights_are_gathered_less_often(capsys, key, gathers):
    rows = times(
        capsys, "--ranks", "2", "--bandwidth", "1GB", "micro_batches=4", "shard_params=true", f"{key}=true"
    )
    assert rows["full, shard_params"]["communication"] == about(4 * 2 + gathers * 0.5)


def test_rings_share_a_nodes_ports_and_an_all_to_all_does_not(capsys):
    cluster = ["--ranks", "16", "--bandwidth", "1GB", "--node-size", "8", "--node-bandwidth", "1TB", "--flat"]
    rows = times(capsys, *cluster)
    assert rows["full"]["communication"] == about(5 * 15 / 16 / 8)
    assert rows["compact"]["communication"] == about(1 / 2 + 15 / 16 / 8)
    # Only the shards' gradients leave the node: half of 0.5 GB to be summed, and half again when summed.
    assert times(capsys, *cluster, "shard_size=8")["full"]["communication"] == about(0.5)


@pytest.mark.slow
def test_the_levels_of_neighbouring_buckets_overlap(capsys):
    cluster = ["--ranks", "16", "--bandwidth", "1GB", "--node-size", "8", "--node-bandwidth"]
    # Across the nodes a rank sends half of an eighth of 5 GB, and within its node 7/8 of all.
    for within, slowest in (("1TB", 5 / 16), ("14GB", 5 / 16), ("1GB", 5 * 7 / 8)):
        assert times(capsys, *cluster, within)["full"]["communication"] == about(slowest)


def test_the_sum_across_replicas_overlaps_backward(capsys):
    row = times(capsys, "--ranks", "2", "--bandwidth", "2GB", "shard_size=1")["full"]
    assert row["communication"] == about(2) and 0 < row["exposed"] < 0.05


def test_compact_is_not_behind_full_on_128_nodes_of_8(capsys):
    job = "--params 7B --ranks 1024 --tokens 4096 --flops 800T --memory-bandwidth 2.4TB --bandwidth 400Gbit"
    nodes = "--node-size 8 --node-bandwidth 300GB --latency 5us"
    assert main(["plan", *job.split(), *nodes.split()]) == 0
    step = {line[:26].strip(): float(line.split()[-1]) for line in time_rows(capsys)}
    assert step["compact"] <= step["full"]


def test_latency_counts_for_each_peer(capsys):
    few, many = (
        times(capsys, "--ranks", ranks, "--bandwidth", "1PB", "--latency", "1ms", "bucket_cap_mb=1e6")["full"]
        for ranks in ("2", "8")
    )
    assert (few["communication"], many["communication"]) == (0.002, 0.014)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        *(
            ([*JOB, f"--bandwidth={rate}"], "400Gbit")
            for rate in ("400", "400Gb", "0GB", "-1GB", "nanGB", "")
        ),
        (JOB, "needs --bandwidth too"),
        (["plan", "--latency", "5us"], "--bandwidth"),
        ([*JOB, "--bandwidth", "1GB", "--max-held", "40"], "40GB"),
        (["plan", "--changed", "15"], "15%"),
        ([*JOB, "--bandwidth", "1GB", "--node-size", "8"], "--node-bandwidth"),
        (
            [*JOB, "--bandwidth=1GB", "--node-size=8", "--node-bandwidth=1TB", "--ranks=24", "shard_size=6"],
            "straddle",
        ),
        ([*JOB, "--bandwidth", "1GB", "--tokens", "0"], "--tokens"),
        (["plan", "--config", "job.yaml", "--bandwidth", "1GB"], "--params"),
    ],
)
def test_bad_rate_gives_a_one_line_error(capsys, args, cause):
    assert main(args) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_a_plan_for_xla_has_no_row_that_xla_refuses(capsys):
    job = "--ranks", "2", "--bandwidth", "1GB"
    assert "full, shard_params" in times(capsys, *job)
    assert not any("shard_params" in row for row in times(capsys, *job, "device=xla"))
