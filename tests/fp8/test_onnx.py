"""A model trained in FP8, exported to ONNX and run by onnxruntime."""

import pytest
import torch

import fp8_distopt as fd
from fp8_distopt.pretrain.data import Corpus
from fp8_distopt.pretrain.gpt.settings import parse_settings
from fp8_distopt.pretrain.trainer import Trainer
from tests.pretrain.runs import TINY

pytestmark = pytest.mark.integration
onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

CONFIG = parse_settings([*TINY, "kernels=torch"])
CORPUS = Corpus.load(None, CONFIG.seq_len)


def tokens(step, sequences=2):
    return CORPUS.training_batch(1, step, sequences)[:, :-1]


@pytest.fixture
def trainer():
    trainer = Trainer(CONFIG, torch.device("cpu"))
    for step in range(5):
        trainer.step(CORPUS.training_batch(0, step, CONFIG.batch_size), lr=1e-2)
    trainer.model.eval()
    return trainer


def run_in_onnxruntime(path, inputs):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (logits,) = session.run(None, {session.get_inputs()[0].name: inputs.numpy()})
    return torch.from_numpy(logits)


@pytest.mark.parametrize("dynamo", [True, False])
def test_a_converted_model_gives_the_same_outputs_in_onnxruntime(trainer, tmp_path, dynamo):
    inputs = tokens(1)
    in_fp8 = trainer.model(inputs).detach()
    model = fd.convert_from_fp8(trainer.model)
    torch.onnx.export(model, (tokens(0),), tmp_path / "gpt.onnx", dynamo=dynamo)

    logits = run_in_onnxruntime(tmp_path / "gpt.onnx", inputs)
    torch.testing.assert_close(logits, model(inputs), rtol=1e-4, atol=1e-5)
    assert (logits - in_fp8).norm() < 0.02 * in_fp8.norm()  # the FP8 layers also rounded their inputs
