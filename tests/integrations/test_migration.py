"""Trains with each row of the tables in docs/migrating.md, as it is written there."""

import contextlib
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fp8_distopt as fd

PAGE = Path(__file__).parents[2] / "docs" / "migrating.md"
ADAMW = {"lr": 5e-3, "eps": 1e-5, "weight_decay": 0.1}
STEPS, MICRO_BATCHES = 12, 2

# What the other project's setting stands for: bytes per parameter on each of two ranks, of the weights, held
# gradients, sent gradients, masters and moments. Then how far the weights' change may be from AdamW's.
EXPECTED = {
    "O1": ((1, 2, 1, 1, 4), 0.2),
    "O2": ((1, 2, 1, 1, 1.5), 0.2),
    "O3 with ZeRO-2": ((1, 1, 1, 1, 1.5), 0.2),
    '"stage": 1': ((4, 4, 4, 0, 4), 1e-4),
    '"stage": 2': ((4, 2, 4, 0, 4), 1e-4),
    '"stage": 3': ((2, 2, 4, 0, 4), 1e-4),
    '"bf16": {"enabled": true}': ((2, 4, 4, 2, 4), 0.03),
    '"fp16": {"enabled": true}': ((2, 4, 4, 2, 4), 0.01),
    '"communication_data_type": "bf16"': ((4, 4, 2, 0, 4), 0.01),
    '"grad_accum_dtype": "bf16"': ((2, 2, 2, 2, 4), 0.03),
    '"gradient_clipping": 0.05': ((4, 4, 4, 0, 4), 1e-4),
    '"reduce_bucket_size": 5e7': ((4, 4, 4, 0, 4), 1e-4),
    '"overlap_comm": false': ((4, 4, 4, 0, 4), 1e-4),
}


def read_rows():
    rows = {}
    for block in PAGE.read_text().split("\n\n"):
        header, *lines = block.splitlines()
        for line in lines[1:] if header.endswith("| Model | Keywords |") else ():
            setting, model, keywords = (cell.strip().strip("`") for cell in line.split("|")[1:-1])
            rows[setting.partition("`")[0]] = (model or "model", keywords)
    return rows


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 64, bias=False), nn.GELU(), nn.Linear(64, 32, bias=False))


def train(model, optimizer, no_sync, clip=None):
    dtype = next(model.parameters()).dtype
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10, enabled=dtype == torch.float16)
    data, losses = torch.Generator().manual_seed(dist.get_rank()), []
    for _ in range(STEPS):
        for number in range(1, MICRO_BATCHES + 1):
            x = torch.randn(64, 32, generator=data)
            with no_sync() if number < MICRO_BATCHES else contextlib.nullcontext():
                loss = nn.functional.mse_loss(model(x.to(dtype)).float(), x.flip(1).sin())
                scaler.scale(loss / MICRO_BATCHES).backward()
        if clip:
            assert nn.utils.clip_grad_norm_(model.parameters(), clip) > clip
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def follow_row(setting):
    (model_cell, keywords_cell), (sizes, tolerance) = read_rows()[setting], EXPECTED[setting]
    model = eval(model_cell, {"fd": fd, "model": make_model()})
    keywords = eval(f"dict({keywords_cell})", {"fd": fd})
    optimizer = fd.DistributedAdam(model.parameters(), model=model, kernels="torch", **ADAMW, **keywords)
    losses = train(model, optimizer, optimizer.no_sync)

    ddp = nn.parallel.DistributedDataParallel(make_model())
    clip = 0.05 if "gradient_clipping" in setting else None
    expected = train(ddp, torch.optim.AdamW(ddp.parameters(), **ADAMW), ddp.no_sync, clip)
    assert losses[-1] < 0.8 * losses[0]
    assert losses == pytest.approx(expected, rel=tolerance / 4)
    for param, stock, start in zip(
        model.parameters(), ddp.parameters(), make_model().parameters(), strict=True
    ):
        assert (optimizer.full_state(param)["master"] - stock).norm() < tolerance * (stock - start).norm()

    report = optimizer.memory_report()
    held, sent = report["held"], report["sent"]
    counted = (held["weights"], held["gradients"], sent["gradients"], held["masters"], held["moments"])
    assert [size / report["parameters"] for size in counted] == pytest.approx(sizes, rel=0.05)


def run_both_sides_of_the_diff():
    lines = PAGE.read_text().partition("```diff\n")[2].partition("```")[0].splitlines()
    results = []
    for dropped in "+-":
        torch.manual_seed(dist.get_rank())
        model = nn.Sequential(nn.BatchNorm1d(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
        loader = [(x, x.flip(1).sin()) for x in torch.randn(5, 16, 32)]
        names = {"torch": torch, "nn": nn, "fd": fd, "model": model, "loader": loader}
        exec("\n".join(line[2:] for line in lines if line[0] != dropped), names)
        with torch.no_grad():
            results.append((names["norm"], names["model"].eval()(loader[0][0]), model.state_dict()))
    assert isinstance(names["optimizer"], fd.DistributedAdam) and names["norm"] > 0.1
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_a_ddp_script_ports_by_deleting_the_wrapper_and_changing_the_optimizer(ranks):
    ranks.run(2, run_both_sides_of_the_diff)


def test_every_row_has_an_expectation():
    assert read_rows().keys() == EXPECTED.keys()


@pytest.mark.parametrize("setting", EXPECTED)
def test_a_row_trains_as_ddp_and_adamw_do(ranks, setting):
    ranks.run(2, follow_row, setting=setting)
