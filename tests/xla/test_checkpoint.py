import copy

import pytest

import fp8_distopt as fd
from tests.oracle import assert_same_snapshots, snapshot
from tests.xla.replicas import Small, assert_close_snapshots, build, fallbacks, feed, on_host, on_replicas


@pytest.mark.parametrize(("recipe", "precision"), [("current", "full"), ("delayed", "compact")])
def test_a_checkpoint_moves_from_two_replicas_to_the_cpu_and_back(tmp_path, recipe, precision):
    templates = [Small(seed) for seed in range(3)]

    def save(rank, device):
        model, optimizer = build(templates[0], device, recipe, precision=precision)
        feed(model, optimizer, range(2), rank)
        fd.save_checkpoint(tmp_path / "xla", model, optimizer, {"step": 2}, background=True).wait()
        return snapshot(model, optimizer)

    def load(rank, device):
        model, optimizer = build(templates[2], device, recipe, precision=precision)
        assert fd.load_checkpoint(tmp_path / "cpu", model, optimizer) == {"step": 3}
        loaded = on_host(snapshot(model, optimizer))
        feed(model, optimizer, [3], rank=0)  # the mean of both replicas' gradients is then the CPU's
        return loaded, snapshot(model, optimizer)

    saved = on_replicas(2, save)[0]
    model, optimizer = build(templates[1], "cpu", recipe, precision=precision)
    assert fd.load_checkpoint(tmp_path / "xla", model, optimizer) == {"step": 2}
    assert_same_snapshots(snapshot(model, optimizer), saved)

    feed(model, optimizer, [2], rank=0)
    fd.save_checkpoint(tmp_path / "cpu", model, optimizer, {"step": 3})
    saved = snapshot(model, optimizer)
    feed(model, optimizer, [3], rank=0)
    for loaded, stepped in on_replicas(2, load):
        assert_same_snapshots(loaded, saved)
        if precision == "full":  # another wire would round what one rank does not
            assert_close_snapshots(stepped, snapshot(model, optimizer))


@pytest.mark.parametrize(
    ("kind", "recipe"), [(fd.DistributedAdam, "delayed"), (fd.DistributedMuon, "current")]
)
def test_only_registered_operators_fall_back_from_building_to_loading(tmp_path, kind, recipe):
    """Two threads can crash torch_xla with an operator's first fallback. These have theirs under a lock."""
    template, before = Small(), fallbacks()

    def run(rank, device):
        model = fd.convert_to_fp8(copy.deepcopy(template).to(device), recipe)
        model.narrow.requires_grad_(False)
        optimizer = kind([param for param in model.parameters() if param.requires_grad], model=model)
        feed(model, optimizer, [0], rank)
        fd.save_checkpoint(tmp_path / "saved", model, optimizer)
        fd.load_checkpoint(tmp_path / "saved", model, optimizer)

    on_replicas(2, run)
    used = {name for name, count in fallbacks().items() if count != before.get(name)}
    assert used == {"aten::_local_scalar_dense", "aten::equal"}


def test_state_dicts_and_a_new_group():
    template, other = Small(), Small(seed=1)

    def run(rank, device):
        model, optimizer = build(template, device)
        feed(model, optimizer, [0], rank)
        before, state = on_host(snapshot(model, optimizer)), optimizer.full_state_dict()
        model, optimizer = build(other, device)
        optimizer.load_state_dict(state)
        optimizer.add_param_group({"params": [model.gain.new_ones(3).requires_grad_()]})
        return before, snapshot(model, optimizer)

    for before, after in on_replicas(2, run):
        del before["count"], after["count"]
        assert_same_snapshots(after, before)
