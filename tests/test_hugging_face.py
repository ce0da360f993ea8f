import subprocess
import sys

import pytest
import torch

import fp8_distopt as fd
from tests.oracle import Oracle, rank

pytestmark = pytest.mark.integration

LOAD_WITHOUT_US = """
import sys, torch, transformers
for folder in sys.argv[1:]:
    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    assert model.lm_head.weight is model.get_input_embeddings().weight
    torch.testing.assert_close(model.state_dict(), torch.load(f"{folder}/expected.pt"), rtol=0, atol=0)
assert "fp8_distopt" not in sys.modules
"""


def make_model(family, tied=True):
    import transformers  # slow, and only some ranks need it

    shared = {"vocab_size": 64, "tie_word_embeddings": tied, "bos_token_id": 0, "eos_token_id": 0}
    if family == "gpt2":
        config = transformers.GPT2Config(n_embd=32, n_layer=2, n_head=2, n_positions=16, **shared)
    else:
        sizes = {
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
        }
        config = transformers.LlamaConfig(num_hidden_layers=2, **sizes, **shared)
    return transformers.AutoModelForCausalLM.from_config(config)


def train_and_save(family, folder):
    model = make_model(family)
    settings = {"lr": 1e-2, "eps": 1e-5, "max_grad_norm": 1.0}
    oracle = Oracle(model, **settings)
    fd.convert_to_fp8(model)
    assert sum(isinstance(p, fd.Fp8Weight) for p in model.parameters()) == {"gpt2": 8, "llama": 14}[family]
    optimizer = fd.DistributedAdam(model.parameters(), model=model, bucket_cap_mb=0.02, **settings)
    losses = []
    for step in range(30):
        tokens = (torch.arange(4 * 16).view(4, 16) + 5 * step + 3 * rank()) % 64
        loss = oracle.observe(model(tokens, labels=tokens).loss)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        oracle.step()
        losses.append(loss.item())
    model.save_pretrained(folder)
    oracle.check(optimizer)
    if rank() == 0:
        torch.save(model.state_dict(), folder / "expected.pt")
    assert losses[-1] < losses[0] / 3


@pytest.mark.slow
def test_unedited_models_train_and_plain_transformers_loads_them(ranks, tmp_path):
    folders = [tmp_path / family for family in ("llama", "gpt2")]
    for folder in folders:
        ranks.run(2, train_and_save, family=folder.name, folder=folder)
    subprocess.run([sys.executable, "-c", LOAD_WITHOUT_US, *folders], check=True)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_untied_head_is_left_alone_and_saving_needs_no_model_argument(family, tmp_path):
    model = fd.convert_to_fp8(make_model(family, tied=False))
    optimizer = fd.DistributedAdam(model.parameters())
    assert type(model.lm_head) is torch.nn.Linear
    tokens = torch.arange(16)[None]
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())
