import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
from torch import nn

import fp8_distopt as fd
from tests.integrations.te.support import Model, build, library, on_ranks

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("version", ["1.13.0", "2.6.0.post1"])
@on_ranks(1)
def test_an_old_version_is_refused(version):
    model = Model("current", fuse=True)
    with patch.object(sys.modules["transformer_engine"], "__version__", version):
        with pytest.raises(fd.ConfigError, match=rf"'up.weight' comes from Transformer Engine {version[:4]}"):
            build(model)
        optimizer = build(model.head)
        with pytest.raises(fd.UsageError, match=r"2\.7 or later"):
            model(0, ["head"]).backward()
    del optimizer


@pytest.mark.parametrize("version", ["2.22.0.dev0+abc", "3.0.0"])
@on_ranks(1)
def test_a_later_version_gets_one_warning_and_trains(version):
    model = Model("current", fuse=True)
    before = model.up.weight.dequantize()
    with patch.object(sys.modules["transformer_engine"], "__version__", version):
        with pytest.warns(UserWarning, match=r"is newer than 2\.21") as caught:
            optimizer = build(model)
        model(0).backward()
        optimizer.step()
    assert sum("is newer" in str(warning.message) for warning in caught) == 1
    assert not torch.equal(model.up.weight.dequantize(), before)


@on_ranks(1)
def test_unknown_tensors_are_refused():
    def refused(weight, message):
        with pytest.raises(fd.ConfigError, match=message):
            fd.DistributedAdam([("w", weight)])

    weight = Model("current").up.weight
    base = next(kind for kind in type(weight).__mro__ if kind.__name__ == "QuantizedTensor")
    refused(
        type("Int3Tensor", (base,), {})((32, 32), torch.float32), "'w' is Transformer Engine's Int3Tensor"
    )
    refused(nn.Parameter(weight._quantizer(torch.ones(24, 32))), r"shape \(24, 32\).* multiples of 16")
    weight._quantizer = None
    refused(weight, "no quantizer")
    quantizer = Model("blockwise").up.weight._quantizer
    quantizer.block_scaling_dim = 1
    refused(nn.Parameter(quantizer(torch.ones(128, 128))), "blocks of 1x128")
    weight = Model("mxfp8").up.weight
    weight._with_gemm_swizzled_scales = True
    refused(weight, "swizzled scales")


@on_ranks(1)
def test_a_weight_of_another_recipe_is_refused_later_too():
    model = Model("current")
    optimizer = build(model)
    model.up.weight.data = Model("delayed").up.weight.data
    with pytest.raises(fd.UsageError, match="another recipe"):
        optimizer.step()


@on_ranks(1)
def test_fusion_that_would_lose_a_gradient_is_refused():
    def refused(message, model, change=lambda weight: None):
        optimizer = build(model)
        change(model.up.weight)
        with pytest.raises(fd.UsageError, match=message):
            model(0).backward()
        optimizer.zero_grad()

    for fuse in (False, True):  # without fusion, it would skip a bias that has our .grad
        with pytest.raises(fd.ConfigError, match="delay_wgrad_compute"):
            build(Model("current", fuse=fuse, delay_wgrad_compute=True))
    refused("'up.weight' has a hook", Model("current", fuse=True), lambda w: w.register_hook(print))
    refused(
        "overwrite_main_grad", Model("current", fuse=True), lambda w: setattr(w, "overwrite_main_grad", 1)
    )
    frozen = Model("current", fuse=True)
    frozen.up.weight.requires_grad_(False)
    refused("was frozen", frozen, lambda w: w.requires_grad_())
    with patch.object(library().graph, "_IS_GRAPH_CAPTURING", True):
        refused("make_graphed_callables", Model("current", fuse=True))


def test_the_optimizer_never_imports_the_library(tmp_path):
    (tmp_path / "transformer_engine.py").write_text("raise SystemExit('imported')")
    script = (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import torch, fp8_distopt as fd; "
        "m = torch.nn.Linear(2, 2); fd.DistributedAdam(m.parameters(), model=m, kernels='torch').step()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
