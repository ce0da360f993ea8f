"""Real values on the CPU, with only the dtypes and operators of MPS, over the transport that MPS gets."""

import pytest
import torch

import fp8_distopt as fd
from fp8_distopt.comm.staged import StagedTransport
from fp8_distopt.doctor import checks
from fp8_distopt.kernels import reference
from fp8_distopt.precision import PRESETS
from fp8_distopt.recipes import RECIPES
from tests.devices import mps_rules
from tests.devices.mps_rules import NotOnMpsError, OnlyWhatMpsHas
from tests.models import build, loss_of, mlp
from tests.optim.muon import oracle as muon
from tests.oracle import assert_same_snapshots, snapshot


@pytest.fixture(autouse=True)
def _plain_kernels(monkeypatch):
    monkeypatch.setenv("FP8_DISTOPT_KERNELS", "torch")


def test_rules_list_the_known_mps_dtypes():
    assert {torch.float32, torch.bfloat16, torch.float16, torch.uint8, torch.int64} <= mps_rules.dtypes()
    assert not {torch.float64, torch.float8_e4m3fn, torch.float8_e5m2} & mps_rules.dtypes()


@pytest.mark.parametrize(
    ("operation", "reason"),
    [
        (lambda x: x.to(torch.float8_e4m3fn), "float8_e4m3fn"),
        (lambda x: x.view(torch.uint8).view(torch.float8_e5m2), "float8_e5m2"),
        (lambda x: x.sum(dtype=torch.float64), "float64"),
        (lambda x: torch.tensor(1.0, dtype=torch.float64), "float64"),
        (lambda x: torch.ops.aten._pdist_forward(x), "no kernel for MPS"),
        (lambda x: torch.ops.aten.special_airy_ai(x), "on MPS"),
        (lambda x: torch.frexp(x), "on MPS"),
        (lambda x: x.byte().sort(), "uint8.* failing on MPS"),
        (lambda x: x.take(torch.tensor(0)), "MPS"),
        (lambda x: fd.convert_to_fp8(torch.nn.Linear(16, 16)).weight.sum(dtype=torch.float64), "float64"),
    ],
)
def test_the_mode_rejects_what_mps_lacks(operation, reason):
    x = torch.randn(4, 4)
    operation(x)
    with OnlyWhatMpsHas(), pytest.raises(NotOnMpsError, match=reason):
        operation(x)


def train_save_and_resume(folder, recipe, precision, dtype, transport, options):
    def start(seed):
        return build(
            lambda seed: mlp(depth=2, seed=seed),
            recipe,
            seed,
            dtype,
            precision=precision,
            max_grad_norm=0.5,
            bucket_cap_mb=1,
            transport=transport,
            **options,
        )

    def iterate(step, micro_batches):
        for micro in range(micro_batches):
            loss_of(model, 2 * step + micro).backward()
        optimizer.step()
        optimizer.zero_grad()

    model, optimizer = start(seed=0)
    assert isinstance(optimizer._engine.state.mesh.world, StagedTransport) == (transport == "staged")
    iterate(0, micro_batches=2)
    fd.save_checkpoint(folder, model, optimizer)
    model, optimizer = start(seed=1)
    fd.load_checkpoint(folder, model, optimizer)
    iterate(1, micro_batches=1)
    assert optimizer.skipped_steps == 0 and optimizer.grad_norm > 0
    return snapshot(model, optimizer)


def compare_with_the_plain_run(folder, **arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FP8_DISTOPT_KERNELS", "torch")
        expected = train_save_and_resume(folder / "plain", transport="auto", **arguments)
        with OnlyWhatMpsHas() as mode:
            actual = train_save_and_resume(folder / "mps", transport="staged", **arguments)
    assert {"sqrt", "tanh_backward"} <= {func._opname for func, _ in mode.passed}  # the step, and backward
    assert_same_snapshots(actual, expected)


@pytest.mark.parametrize("precision", PRESETS)
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.slow
def test_training_and_checkpoints_are_bit_equal_to_the_cpus(ranks, tmp_path, recipe, precision):
    dtype = torch.bfloat16 if recipe in ("delayed", "mxfp8") else torch.float32
    options = {"shard_grads": recipe == "blockwise"}
    arguments = {"recipe": recipe, "precision": precision, "dtype": dtype, "options": options}
    ranks.run(2, compare_with_the_plain_run, folder=tmp_path, **arguments)


@pytest.mark.parametrize("ns_dtype", [torch.bfloat16, torch.float32])
def test_muon_uses_only_what_mps_has(monkeypatch, ns_dtype):
    monkeypatch.setenv("FP8_DISTOPT_KERNELS", "torch")
    model, optimizer = muon.build("current", precision="compact", ns_dtype=ns_dtype)
    model(0).backward()
    with OnlyWhatMpsHas() as mode:
        optimizer.step()
    assert "baddbmm" in {func._opname for func, _ in mode.passed}


def test_the_doctors_probes_use_only_what_mps_has():
    for probe, _ in checks.PROBES.values():
        with OnlyWhatMpsHas():
            assert probe(reference, torch.device("cpu"))
