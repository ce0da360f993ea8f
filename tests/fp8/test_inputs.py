"""A converted layer takes the inputs that the dense layer takes."""

import pytest
import torch
from torch import nn

import fp8_distopt as fd
from tests.fp8.test_autograd import assert_near, dense_twin


class Tagged(torch.Tensor):
    pass


def jagged(x):
    return torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 3, 3, len(x)], device=x.device))


INPUTS = {
    "jagged": jagged,
    "jagged with heads": lambda x: jagged(x.view(6, 2, 32)),
    "strided nested": lambda x: torch.nested.as_nested_tensor([x[:5], x[5:]]),
    "sparse": lambda x: x.to_sparse(),
    "sparse rows": lambda x: x.to_sparse_csr(),
    "MKL-DNN": lambda x: x.to_mkldnn(),
    "expanded": lambda x: x[:1].expand(3, 4, 32),
    "transposed": lambda x: x.t().contiguous().t()[::2],
    "subclass": lambda x: x.as_subclass(Tagged),
}


def flat(y):
    return torch.cat([part.flatten() for part in y.unbind()]) if y.is_nested else y.to_dense().flatten()


def check_input(make, recipe="current", device="cpu", wrap=lambda layer: layer):
    layer, results = fd.convert_to_fp8(nn.Linear(32, 48, device=device), recipe), []
    values = torch.randn(12, 32, device=device, requires_grad=True)
    for run, each in ((wrap(layer), layer), (dense := dense_twin(layer), dense)):
        y = run(x := make(values))
        if x.layout == torch.jagged:  # a residual connection needs the same ragged dimension
            assert y.shape[:-1] == x.shape[:-1]
        grads = torch.autograd.grad(flat(y).square().sum(), [values, *each.parameters()])
        results.append(((type(y), y.layout, y.is_nested), [flat(y), *grads]))
    assert results[0][0] == results[1][0]
    assert_near(results[0][1], results[1][1])


@pytest.mark.parametrize("recipe", ["current", "blockwise"])
@pytest.mark.parametrize("name", INPUTS)
def test_an_input_gives_the_output_and_gradients_of_the_dense_layer(name, recipe):
    check_input(INPUTS[name], recipe)


@pytest.mark.slow
def test_a_jagged_input_compiles():
    torch.compiler.reset()
    check_input(jagged, wrap=lambda layer: torch.compile(layer, backend="aot_eager", fullgraph=True))


def test_a_jagged_input_under_autocast_and_inference_mode():
    layer, x = fd.convert_to_fp8(nn.Linear(32, 48)), jagged(torch.randn(12, 32))
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        assert torch.equal(layer(x).values(), layer(x.values()))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["jagged", "strided nested"])
def test_nested_inputs_on_a_gpu(name):
    check_input(INPUTS[name], device="cuda")


def test_the_input_may_be_another_fp8_weight():
    layer, other = (fd.convert_to_fp8(nn.Linear(32, 48)) for _ in range(2))
    assert torch.equal(layer(other.weight), layer(other.weight.dequantize()))


def test_torchs_encoder_runs_on_the_nested_tensors_that_it_makes_from_a_padding_mask():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2).eval()
    x, mask = torch.randn(2, 4, 32), torch.tensor([[False] * 4, [False, False, True, True]])
    fd.convert_to_fp8(model)
    with torch.no_grad():
        ours, dense = (each(x, src_key_padding_mask=mask)[~mask] for each in (model, dense_twin(model)))
    assert_near(ours, dense)


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_a_nested_input_of_the_wrong_width_raises(layout):
    x = torch.nested.nested_tensor([torch.ones(2, 16), torch.ones(4, 16)], layout=layout)
    with pytest.raises(fd.UsageError, match="32 features"):
        fd.convert_to_fp8(nn.Linear(32, 48))(x)
