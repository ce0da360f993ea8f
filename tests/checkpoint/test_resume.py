"""What loading a checkpoint restores, in the same layout and in others."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import fp8_distopt as fd
from fp8_distopt.checkpoint.reader import CheckpointReader, read_extra
from tests.checkpoint.test_failures import data_bytes
from tests.live_memory import LiveBytes
from tests.models import Zoo, build, loss_of, mlp, train
from tests.oracle import assert_is_cast_of, assert_same_bits, assert_same_snapshots, rank, snapshot
from tests.tiers import product

PRESETS = ["full", "balanced", "compact"]
SHORT_HISTORY = fd.DelayedScaling(history=4, margin=1)
RECIPES = ["current", SHORT_HISTORY, "blockwise", "mxfp8"]


def as_arrays(tensors):
    """Convert to arrays, because tensors would be passed between processes through shared memory."""
    return {
        name: t.detach().reshape(-1).clone().view(torch.uint8).numpy().tobytes()
        for name, t in tensors.items()
    }


def full_snapshot(model, optimizer):
    histories = optimizer.full_state_dict()["fp8_distopt"]["fp8"]
    extras = {f"{i}/{name}": t for i, fp8 in histories.items() for name, t in fp8["parts"].items()}
    return as_arrays(snapshot(model, optimizer) | extras)


def cases():
    return enumerate(zip([*PRESETS, "compact"], RECIPES[1:] + RECIPES[1:2], strict=True))


def save_zoos(folder):
    saved = []
    for number, (precision, recipe) in cases():
        model, optimizer = build(Zoo, recipe, precision=precision)
        train(model, optimizer, 3)
        fd.save_checkpoint(folder / str(number), model, optimizer)
        saved.append(full_snapshot(model, optimizer))
    return saved


def load_zoos(folder, saved, **options):
    for number, (precision, recipe) in cases():
        model, optimizer = build(Zoo, recipe, seed=1, precision=precision, **options)
        train(model, optimizer, 1)
        fd.load_checkpoint(folder / str(number), model, optimizer)
        assert full_snapshot(model, optimizer) == saved[number]
        fd.save_checkpoint(folder / str(number), model, optimizer)


@pytest.mark.slow
def test_state_is_bit_equal_on_any_ranks_and_buckets(ranks, tmp_path):
    saved = ranks.run(3, save_zoos, folder=tmp_path)[0]
    load_zoos(tmp_path, saved, bucket_cap_mb=1)
    ranks.run(2, load_zoos, folder=tmp_path, saved=saved, bucket_cap_mb=0.001, shard_grads=True)
    ranks.run(4, load_zoos, folder=tmp_path, saved=saved, shard_size=2)
    ranks.run(4, load_zoos, folder=tmp_path, saved=saved, bucket_cap_mb=0.01)


def move_between_unequal_shards(folder):
    """In two levels, the ranks also own the shards in another order."""

    def build_muon(seed, **options):
        model = fd.convert_to_fp8(Zoo(seed), "blockwise")
        settings = {"model": model, "precision": "compact", "kernels": "torch", "bucket_cap_mb": 0.004}
        return model, fd.DistributedMuon(model.parameters(), 1e-2, **settings | options)

    model, optimizer = build_muon(0)
    train(model, optimizer, 2)
    expected = full_snapshot(model, optimizer)
    for options in ({"node_size": 2}, {"shard_size": 2}, {"node_size": 2, "bucket_cap_mb": 1}):
        fd.save_checkpoint(folder, model, optimizer)
        model, optimizer = build_muon(1, **options)
        fd.load_checkpoint(folder, model, optimizer)
        assert full_snapshot(model, optimizer) == expected


def test_state_is_bit_equal_through_unequal_and_permuted_shards(ranks, tmp_path):
    ranks.run(4, move_between_unequal_shards, folder=tmp_path)


def interrupt_a_run(folder, **options):
    model, optimizer = build(max_grad_norm=0.5, **options)
    train(model, optimizer, 3)
    pending = fd.save_checkpoint(folder, model, optimizer, background=True)
    train(model, optimizer, 3, first=3)
    pending.wait()
    assert pending.done()

    resumed = build(seed=1, lr=1.0, max_grad_norm=0.5, **options)
    fd.load_checkpoint(folder, *resumed)
    train(*resumed, 3, first=3)
    assert full_snapshot(*resumed) == full_snapshot(model, optimizer)


@pytest.mark.parametrize(
    ("precision", "recipe"),
    product(
        PRESETS,
        [*RECIPES, None],
        slow_if=lambda preset, recipe: preset != "compact" and recipe not in ("current", None),
    ),
    ids=str,
)
def test_three_steps_a_background_save_and_three_more_equal_six(ranks, tmp_path, precision, recipe):
    ranks.run(
        2, interrupt_a_run, folder=tmp_path / "c", precision=precision, recipe=recipe, dtype=torch.bfloat16
    )


def test_a_resumed_run_is_bit_equal_on_the_fused_kernels(tmp_path):
    interrupt_a_run(tmp_path, kernels="numba")


def test_scale_that_cannot_be_derived_from_the_master_is_restored(tmp_path):
    model, optimizer = build(recipe=fd.DelayedScaling(history=8))
    train(model, optimizer, 1)
    with torch.no_grad():
        model[0].weight.mul_(1 / 64)
    optimizer.param_groups[0]["lr"] = 1e-6
    train(model, optimizer, 1)
    assert model[0].weight.abs().max() / model[0].weight.scale < 448 / 16
    fd.save_checkpoint(tmp_path, model, optimizer)
    resumed = build(recipe=fd.DelayedScaling(history=8), seed=1)
    fd.load_checkpoint(tmp_path, *resumed)
    assert full_snapshot(*resumed) == full_snapshot(model, optimizer)


def save_one(folder, **options):
    model, optimizer = build(**options)
    train(model, optimizer, 3)
    fd.save_checkpoint(folder, model, optimizer)
    return {name: optimizer.full_state(param) for name, param in model.named_parameters()}


def convert(folder):
    settings = [
        {"recipe": "current"},
        {"recipe": None, "dtype": torch.bfloat16},
        {"recipe": "mxfp8", "dtype": torch.bfloat16, "precision": "balanced"},
        {"recipe": SHORT_HISTORY, "dtype": torch.bfloat16, "precision": "compact"},
        {"recipe": None, "dtype": torch.bfloat16, "precision": "compact"},
    ]
    # Half a step between codes, as a fraction of a chunk's largest value.
    errors = {"full": (0, 0, 0), "balanced": (2**-23, 2**-8, 2**-8), "compact": (2**-15, 1 / 126, 2 / 254)}
    for source in settings:
        saved = save_one(folder, **source)
        for target in settings:
            model, optimizer = build(seed=1, **target)
            fd.load_checkpoint(folder, model, optimizer)
            for name, param in model.named_parameters():
                state = optimizer.full_state(param)
                keys = ("master", "exp_avg", "exp_avg_sq")
                for key, error in zip(keys, errors[target.get("precision", "full")], strict=True):
                    expected = saved[name][key]
                    assert (state[key] - expected).abs().max() <= error * expected.abs().max(), (name, key)
                assert state["step"] == 3
                assert_is_cast_of(param, state["master"])
            train(model, optimizer, 1)
            assert optimizer.skipped_steps == 0


@pytest.mark.slow
def test_checkpoint_loads_under_every_other_precision_and_recipe(ranks, tmp_path):
    ranks.run(2, convert, folder=tmp_path)


def test_amax_history_of_another_length_keeps_the_newest_values(tmp_path):
    def history(optimizer):
        return optimizer.full_state_dict()["fp8_distopt"]["fp8"][0]["parts"]["amax_history"]

    model, optimizer = build(recipe=SHORT_HISTORY)
    train(model, optimizer, 3)
    fd.save_checkpoint(tmp_path, model, optimizer)
    for length in (2, 9):
        other, its_optimizer = build(recipe=fd.DelayedScaling(history=length, margin=3))
        train(other, its_optimizer, 5)
        fd.load_checkpoint(tmp_path, other, its_optimizer)
        expected = nn.functional.pad(history(optimizer), (0, length - 4))
        assert_same_bits(history(its_optimizer), expected)
    assert_same_bits(other[0].weight.delayed_scales[1:], model[0].weight.delayed_scales[1:] * 4)


@pytest.mark.parametrize("precision", PRESETS)
def test_master_just_above_one_is_restored_for_a_bf16_weight(tmp_path, precision):
    def make(dtype):
        model = nn.ParameterList([torch.full((3,), 1 + 2**-20).to(dtype)])
        return model, fd.DistributedAdam(model.parameters(), precision=precision)

    fd.save_checkpoint(tmp_path, *make(torch.float32))
    for _ in range(2):
        model, optimizer = make(torch.bfloat16)
        fd.load_checkpoint(tmp_path, model, optimizer)
        assert optimizer.full_state(model[0])["master"].tolist() == [1 + 2**-20] * 3
        assert model[0].tolist() == [1.0] * 3
        fd.save_checkpoint(tmp_path, model, optimizer)


def test_a_weight_written_since_the_last_step_is_the_one_saved(tmp_path):
    model, optimizer = build(recipe=None, dtype=torch.bfloat16)
    train(model, optimizer, 1)
    model[0].weight.data.fill_(3)
    model[2].weight.data = torch.full_like(model[2].weight, 5)
    fd.save_checkpoint(tmp_path, model, optimizer)
    other, its_optimizer = build(recipe=None)
    fd.load_checkpoint(tmp_path, other, its_optimizer)
    assert (other[0].weight == 3).all() and (other[2].weight == 5).all()


def change_strides(folder):
    def make(memory_format, seed):
        torch.manual_seed(seed)
        model = nn.Conv2d(9, 11, 3).to(memory_format=memory_format)
        optimizer = fd.DistributedAdam(model.parameters(), kernels="torch")
        model(torch.randn(2, 9, 5, 5)).square().mean().backward()
        optimizer.step()
        return model, optimizer

    for source, target in itertools.permutations([torch.channels_last, torch.contiguous_format]):
        saved, loaded = make(source, 0), make(target, 1)
        fd.save_checkpoint(folder, *saved)
        fd.load_checkpoint(folder, *loaded)
        assert_same_snapshots(snapshot(*loaded), snapshot(*saved))


def test_checkpoint_loads_into_another_memory_format(ranks, tmp_path):
    ranks.run(2, change_strides, folder=tmp_path)


def test_each_group_gets_the_settings_of_its_parameters(tmp_path):
    model = mlp()
    first = {"lr": 0.5, "betas": (0.1, 0.2), "weight_decay": 0.3, "eps": 1e-3, "label": "first"}
    second = {"lr": 0.25, "betas": (0.6, 0.7), "weight_decay": 0.0, "eps": 1e-5, "label": "rest"}
    groups = [{"params": model[:1].parameters(), **first}, {"params": model[1:].parameters(), **second}]
    optimizer = fd.DistributedAdam(groups, kernels="torch")
    fd.save_checkpoint(tmp_path, model, optimizer)
    train(model, optimizer, 1)

    other = mlp(seed=1)
    with pytest.raises(fd.CheckpointError, match=r"'0.weight' and '2.weight' are in one group"):
        fd.load_checkpoint(tmp_path, other, fd.DistributedAdam(other.parameters()))
    swapped = [{"params": other[1:].parameters()}, {"params": other[:1].parameters()}]
    loaded = fd.DistributedAdam(swapped, kernels="torch")
    fd.load_checkpoint(tmp_path, other, loaded)
    assert [{key: group[key] for key in first} for group in loaded.param_groups] == [second, first]
    train(other, loaded, 1)
    assert_same_snapshots(snapshot(other, loaded), snapshot(model, optimizer))


class Odd(nn.Module):
    """Has ties, buffers, extra state, a frozen FP8 weight, and a layer that another optimizer trains."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.second, self.frozen, self.unmanaged = (nn.Linear(32, 32) for _ in range(4))
        self.second.weight = self.first.weight
        self.norm, self.note = nn.BatchNorm1d(32), {"seed": seed}
        self.register_buffer("flags", torch.rand(5) > 0.5)
        fd.convert_to_fp8(self).frozen.requires_grad_(False)

    def forward(self, x):
        return self.norm(self.unmanaged(self.frozen(self.second(self.first(x)))))

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def resume_an_odd_model(folder):
    def make(seed):
        model, temperature = Odd(seed), nn.Parameter(torch.tensor(float(seed)))
        own = [p for name, p in model.named_parameters() if "unmanaged" not in name]
        return model, fd.DistributedAdam([*own, temperature], kernels="torch"), temperature

    model, optimizer, _ = make(3)
    train(model, optimizer, 2)
    model.note["rank"] = rank()
    fd.save_checkpoint(folder, torch.compile(model), optimizer)
    other, its_optimizer, temperature = make(4)
    fd.load_checkpoint(folder, other, its_optimizer)
    assert other.note == {"seed": 3, "rank": rank()} and temperature == 3
    assert_same_bits(
        other.unmanaged.weight.fp8.unrounded_values(), model.unmanaged.weight.fp8.unrounded_values()
    )
    states = [{k: v for k, v in m.state_dict().items() if k != "_extra_state"} for m in (other, model)]
    assert_same_snapshots(*states)

    model.unmanaged.bias.data += rank()
    with pytest.raises(fd.RankMismatchError, match=r"unmanaged.bias.*one copy of the model"):
        fd.save_checkpoint(folder, model, optimizer)
    return as_arrays(states[0])


def test_unmanaged_tensors_are_restored_on_every_rank(ranks, tmp_path):
    first, second = ranks.run(2, resume_an_odd_model, folder=tmp_path)
    assert [name for name in first if first[name] != second[name]] == [
        "norm.running_mean",
        "norm.running_var",
    ]


class Observed(nn.Module):
    """A model whose observer resizes buffers on load, with a hook that derives a value from one."""

    def __init__(self, seed):
        super().__init__()
        self.layer, self.observer = (
            nn.Linear(32, 4),
            torch.ao.quantization.PerChannelMinMaxObserver(ch_axis=1),
        )
        self.register_load_state_dict_post_hook(lambda *_: setattr(self, "top", self.observer.max_val.max()))

    def forward(self, x):
        return self.observer(self.layer(x))


def save_an_observed_model(folder):
    model, optimizer = build(Observed, broadcast_buffers=False)
    train(model, optimizer, 1)
    fd.save_checkpoint(folder, model, optimizer, background=rank() == 0)
    return model.observer.max_val.tolist()


def test_module_load_hooks_run_and_other_world_sizes_get_rank_0s_buffers(ranks, tmp_path):
    first, second = ranks.run(2, save_an_observed_model, folder=tmp_path)
    model, optimizer = build(Observed)
    fd.load_checkpoint(tmp_path, model, optimizer)
    assert model.observer.max_val.tolist() == first != second and model.top == max(first)


def test_input_gradient_does_not_change_delayed_scales():
    results = []
    for probes in (False, True):
        model, optimizer = build(recipe=SHORT_HISTORY)
        train(model, optimizer, 1)
        if probes:
            x = torch.full((2, 32), 1000.0, requires_grad=True)
            assert torch.autograd.grad(model[0](x).sum() * 1000, x)[0].any()
        train(model, optimizer, 2, first=1)
        results.append(full_snapshot(model, optimizer))
    assert results[0] == results[1]


def test_state_survives_being_loaded_while_frozen_and_starts_afresh_if_it_was(tmp_path):
    def make(frozen):
        model = fd.convert_to_fp8(mlp(seed=frozen))
        model[frozen].requires_grad_(False)
        return model, fd.DistributedAdam(model.parameters(), kernels="torch")

    model, optimizer = make(frozen=0)
    train(model, optimizer, 2)
    fd.save_checkpoint(tmp_path, model, optimizer)
    other, its_optimizer = make(frozen=2)
    fd.load_checkpoint(tmp_path, other, its_optimizer)
    for each in (model, other):
        each.requires_grad_(True)
    train(model, optimizer, 2)
    train(other, its_optimizer, 2)
    assert_same_snapshots(snapshot(other, its_optimizer), snapshot(model, optimizer))


def test_extra_keeps_its_types(tmp_path):
    model, optimizer = build()
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5])
    plain = {
        "scheduler": scheduler.state_dict(),
        "python": random.getstate(),
        (1, None): [float("inf"), -0.0, 2**80, b"\xff", "\ud800é", {1.5}, tmp_path, torch.int8, {"dict": []}],
    }
    arrays = [torch.get_rng_state(), torch.ones(0, 2), torch.randn(3, 2).bfloat16().t(), torch.tensor(True)]
    fd.save_checkpoint(tmp_path, model, optimizer, [plain, arrays, np.random.get_state(), np.float32(0.1)])
    loaded = fd.load_checkpoint(tmp_path, model, optimizer)
    assert repr(loaded[0]) == repr(plain) and type(loaded[0]["scheduler"]["milestones"]) is Counter
    for actual, expected in zip(loaded[1], arrays, strict=True):
        assert_same_bits(actual, expected)
    np.testing.assert_equal(loaded[2], np.random.get_state())
    assert repr(loaded[3]) == repr(np.float32(0.1))

    with pytest.raises(fd.ConfigError, match=r"extra\['s'\]\[0\] is a MultiStepLR.*state_dict"):
        fd.save_checkpoint(tmp_path, model, optimizer, {"s": [scheduler]})


def save_and_load_own_extra(folder):
    model, optimizer = build()
    (loss_of(model, 0) * float("nan")).backward()
    optimizer.step()
    fd.save_checkpoint(folder, model, optimizer, {"half": rank() // 2})
    model, optimizer = build()
    assert fd.load_checkpoint(folder, model, optimizer) == {"half": rank() // 2}
    assert optimizer.skipped_steps == 1


def test_each_rank_gets_its_own_extra_or_a_warning(ranks, tmp_path):
    ranks.run(3, save_and_load_own_extra, folder=tmp_path)
    with pytest.warns(UserWarning, match="different values of extra"):
        assert fd.load_checkpoint(tmp_path, *build()) == read_extra(tmp_path) == {"half": 0}


def save_odd_sizes(folder):
    model = nn.ParameterList(torch.arange(float(size)) for size in (7, 13, 129, 1, 1000))
    fd.save_checkpoint(folder, model, fd.DistributedAdam(model.parameters(), bucket_cap_mb=0.001))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_files_hold_each_element_once_and_stock_dcp_reads_them(ranks, tmp_path):
    ranks.run(3, save_odd_sizes, folder=tmp_path)
    sizes = data_bytes(tmp_path)
    assert sum(sizes) == 12 * 1150 + len("null") + len('{"dict":[]}') and sizes[1] == 12 * 488
    wanted = {"4/master": torch.zeros(1000), "1/master": torch.zeros(13, dtype=torch.float64)}
    dcp.load(wanted, storage_reader=CheckpointReader(tmp_path), no_dist=True)
    assert [tensor.tolist() for tensor in wanted.values()] == [list(range(1000)), list(range(13))]


def count_bytes_while_loading(folder):
    def make(seed):
        return nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(8)))

    bucket = 4 * 512 * 512
    fd.save_checkpoint(folder, *build(make, "delayed"))
    for options in (
        {"recipe": "delayed"},
        {"precision": "compact", "bucket_cap_mb": 0.5},  # the same elements, as BF16 gradients
        {"recipe": None, "dtype": torch.bfloat16},
    ):
        model, optimizer = build(make, **{"bucket_cap_mb": 1, "kernels": "numba"} | options)
        with LiveBytes() as live:
            fd.load_checkpoint(folder, model, optimizer)
        assert 0 < live.peak < 1.75 * bucket, (options, live.peak / bucket)


@pytest.mark.slow
def test_loading_takes_about_one_bucket_more(ranks, tmp_path):
    ranks.run(2, count_bytes_while_loading, folder=tmp_path)


def test_empty_numpy_strings_come_back(tmp_path):
    state, extra = build(), [np.str_(""), np.bytes_(b"")]
    fd.save_checkpoint(tmp_path, *state, extra)
    assert repr(fd.load_checkpoint(tmp_path, *state)) == repr(extra)
