"""Hugging Face models from the meta device, against `from_pretrained` and `apply` on the whole model."""

import pytest
import torch

import fp8_distopt as fd
from tests.optim.sharded.test_building import assert_same_results, optimizer_for
from tests.optim.sharded.twins import VOCABULARY, tokens
from tests.oracle import snapshot

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
CONFIGS = {
    "llama": SIZES | {"tie_word_embeddings": True},
    "mixtral": SIZES | {"num_key_value_heads": 2, "num_local_experts": 11},  # renamed, and fused in order
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 8},  # parents draw their children's
}
OPTIONS = {"shard_params": True, "precision": "compact"}


def make(kind, dtype=torch.float32):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(kind, vocab_size=VOCABULARY, pad_token_id=3, **CONFIGS[kind])
    return AutoModelForCausalLM.from_config(config, dtype=dtype)


def on_meta(kind, dtype=torch.float32):
    with torch.device("meta"):
        return make(kind, dtype)


def results(model, frozen=False, **options):
    optimizer = optimizer_for(fd.convert_to_fp8(model.train(), frozen=frozen), **OPTIONS, **options)
    before, buffers = snapshot(model, optimizer), [buffer.clone() for buffer in model.buffers()]
    torch.manual_seed(0)
    (loss := model(tokens(0))[0].float().square().mean()).backward()
    optimizer.step()
    return before, [*buffers, loss.detach()], snapshot(model, optimizer)


def initialized():
    for kind in CONFIGS:
        whole, model = make(kind), on_meta(kind)
        torch.manual_seed(1)
        expected = results(whole.apply(whole._init_weights))
        torch.manual_seed(1)
        assert_same_results(results(model, init_fn=model._init_weights), expected)
    model = on_meta(kind)
    torch.manual_seed(1)
    assert_same_results(results(model, init_fn=lambda m: m is model and m.initialize_weights()), expected)


def test_init_weights(ranks):
    ranks.run(2, initialized)


def loaded(root):
    from accelerate import init_empty_weights
    from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

    def pretrained(name, auto=AutoModelForCausalLM, **options):
        return auto.from_pretrained(root / name, **options)

    for kind, name in [("mixtral", "mixtral"), ("gpt2", "gpt2"), ("llama", "base")]:
        assert_same_results(
            results(on_meta(kind), init_from=root / name), results(pretrained(name, dtype=torch.float32))
        )
    expected = results(pretrained("llama", AutoModel, dtype=torch.bfloat16))
    assert_same_results(results(on_meta("llama", torch.bfloat16).model, init_from=root / "llama"), expected)

    with init_empty_weights():
        model = make("llama")
    if model.lm_head.weight is not model.model.embed_tokens.weight:
        with pytest.raises(fd.ConfigError, match="tie_weights"):
            results(model, init_from=root / "llama")
        model.tie_weights()
    assert_same_results(results(model, init_from=root / "llama"), results(pretrained("llama")))

    torch.manual_seed(1)
    expected = results(whole := pretrained("llama", AutoModelForSequenceClassification))
    with torch.device("meta"):
        model = AutoModelForSequenceClassification.from_config(whole.config)
    with pytest.raises(fd.ConfigError, match=r"no values for 'score\.weight'"):
        results(model, init_from=root / "llama")
    torch.manual_seed(1)
    assert_same_results(results(model, init_from=root / "llama", init_fn=model._init_weights), expected)


def with_lora(root):
    from peft import LoraConfig, get_peft_model
    from peft.tuners.lora import LoraLayer
    from transformers import AutoModelForCausalLM

    def adapted(base):
        return get_peft_model(base, LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=["norm"]))

    def reset_adapter(module):
        if isinstance(module, LoraLayer):
            module.reset_lora_parameters("default", True)

    whole, model = adapted(AutoModelForCausalLM.from_pretrained(root / "llama")), adapted(on_meta("llama"))
    torch.manual_seed(1)
    expected = results(whole.apply(reset_adapter), frozen=True)
    torch.manual_seed(1)
    assert_same_results(
        results(model, frozen=True, init_from=root / "llama", init_fn=reset_adapter), expected
    )
    assert model.base_model.model.model.layers[0].mlp.up_proj.weight.fp8.place is not None


def as_stages(root):
    """The last stage has only the head, which the files have under the embedding's name."""
    from transformers import AutoModelForCausalLM

    whole = AutoModelForCausalLM.from_pretrained(root / "llama")
    stages = torch.nn.ModuleList([on_meta("llama"), on_meta("llama")])
    stages[0].lm_head = stages[1].model = None
    optimizer_for(stages, init_from=root / "llama")
    assert torch.equal(stages[1].lm_head(stages[0].model(tokens(0))[0]), whole(tokens(0)).logits)


def write_folders(root):
    for kind in CONFIGS:
        model = make(kind)
        for param in model.parameters():
            param.data.normal_(std=0.1)
        model.save_pretrained(root / kind, max_shard_size="20KB")
        if kind == "llama":
            model.model.to(torch.bfloat16).save_pretrained(root / "base")


def from_folders(root):
    if torch.distributed.get_rank() == 0:
        write_folders(root)
    torch.distributed.barrier()
    assert "block_sparse_moe.experts.10.w1" in (root / "mixtral/model.safetensors.index.json").read_text()
    loaded(root)
    with_lora(root)
    as_stages(root)


def test_from_pretrained(ranks, tmp_path):
    ranks.run(2, from_folders, root=tmp_path)
