"""State dicts and torch.distributed.checkpoint, with DTensor parameters."""

import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import fp8_distopt as fd
from tests.checkpoint.parallel import (
    COLUMNS,
    ROWS,
    adamw_after,
    assert_follows_adamw,
    assert_same_state,
    build,
    distribute,
    groups_of,
    local_bits,
    mesh_of,
    state_by_name,
    train,
    whole_model,
)
from tests.oracle import rank
from tests.tiers import slow_among

DELAYED = {"recipe": fd.DelayedScaling(history=4), "precision": "compact"}


def through_dcp(folder, saved, loaded, save=dcp.save, **options):
    options = StateDictOptions(**options)
    pending = save({"o": get_optimizer_state_dict(*saved, options=options)}, checkpoint_id=folder)
    if save is dcp.async_save:
        pending.result()
    state = {"o": get_optimizer_state_dict(*loaded, options=options)}
    dcp.load(state, checkpoint_id=folder)
    set_optimizer_state_dict(*loaded, state["o"], options=options)


def through_files(_folder, saved, loaded):
    with pytest.warns(UserWarning, match="only this rank's part"):
        torch.save(saved[1].state_dict(), file := io.BytesIO())
    loaded[1].load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


def from_rank_0(_folder, saved, loaded):
    state = get_optimizer_state_dict(*saved, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_optimizer_state_dict(*loaded, state, options=options)


ROUTES = {
    "dcp": through_dcp,
    "full": lambda _, saved, loaded: loaded[1].load_state_dict(saved[1].full_state_dict()),
    "files": through_files,
    "async": lambda *arguments: through_dcp(*arguments, save=dcp.async_save),
    "flat": lambda *arguments: through_dcp(*arguments, flatten_optimizer_state_dict=True),
    "broadcast": from_rank_0,
}


def trained(state):
    return {name: value for name, value in state.items() if "/" in name}


def move(folder, route):
    saved = build(tp=2, **DELAYED)
    with torch.no_grad():  # so that the tensor ranks' scales differ
        saved[0]["0"].a.weight.to_local().mul_(8 ** mesh_of(tp=2)["tp"].get_local_rank())
    train(*saved, range(2))
    ROUTES[route](folder / "same", saved, loaded := build(seed=1, tp=2, **DELAYED))
    for each in (saved, loaded):
        train(*each, [2])
    expected = state_by_name(*saved)
    assert_same_state(trained(state_by_name(*loaded)), expected)
    assert_same_state({k: t for k, t in local_bits(*loaded).items() if "frozen" not in k}, local_bits(*saved))
    if route in ("files", "flat", "async"):
        return
    for layout in ({}, {"tp": 2, "plan": ROWS}):
        model, optimizer = build(seed=1, recipe=DELAYED["recipe"], **layout)
        ROUTES[route](folder / str(len(layout)), saved, (model, optimizer))
        assert_same_state(trained(state_by_name(model, optimizer)), expected)
        weight, master = model["0"].a.weight, expected["0.a.weight/master"]
        values = weight.full_tensor() if layout else weight
        torch.testing.assert_close(values.detach() + 0, master, rtol=2**-4, atol=1e-4)


@pytest.mark.parametrize("route", slow_among(list(ROUTES), "full", "files", "async", "flat", "broadcast"))
def test_state_keeps_its_bits_in_its_layout_and_its_values_in_others(ranks, tmp_path, route):
    ranks.run(4 if route == "async" else 2, move, folder=tmp_path, route=route)


def exchange_with_adamw(folder):
    model = whole_model(0)
    distribute(model, mesh_of(tp=2)["tp"], COLUMNS)
    theirs = model, torch.optim.AdamW(groups_of(model))
    train(*theirs, range(2))
    ours = build(tp=2)
    train(*ours, range(2))
    through_dcp(folder / "ours", ours, plain := adamw_after(1))
    torch.testing.assert_close(plain[1].state_dict()["state"], adamw_after(2)[1].state_dict()["state"])
    for load in (
        lambda: through_dcp(folder / "theirs", theirs, ours),
        lambda: ours[1].load_state_dict(theirs[1].state_dict()),
    ):
        saved = ours[1].full_state_dict()
        for record in saved["state"].values():
            record["exp_avg"].zero_()
        ours[1].load_state_dict(saved)
        load()
        assert_follows_adamw(*ours, 2)

    files = [None] * 4
    with pytest.warns(UserWarning, match="only this rank's part"):
        dist.all_gather_object(files, ours[1].state_dict()["state"])
    with pytest.raises(fd.ConfigError, match=r"has \[.*\] of '0\..*', and this rank holds"):
        ours[1].load_state_dict(ours[1].state_dict() | {"state": files[rank() ^ 1]})


@pytest.mark.slow
def test_state_moves_to_and_from_adamw_but_not_to_another_tensor_rank(ranks, tmp_path):
    ranks.run(4, exchange_with_adamw, folder=tmp_path)
