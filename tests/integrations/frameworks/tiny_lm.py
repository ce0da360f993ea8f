"""Tiny Hugging Face models, a tokenizer and text, built without a network."""

import torch

WORDS = ["<pad>", "<eos>", *(f"w{number}" for number in range(30))]
TOKENS = (torch.arange(16)[:, None] * 7 + torch.arange(8)) % 30 + 2


def language_model(kind="llama", dtype=torch.float32):
    """A Llama, which has `nn.Linear` layers, or a GPT-2, which has `Conv1D` layers."""
    import transformers  # slow

    torch.manual_seed(0)
    common = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    common |= {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.2}
    if kind == "llama":
        config = transformers.LlamaConfig(intermediate_size=48, **common)
    else:
        config = transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **common)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def lora(**options):
    """Rank 16 gives the adapters sizes that FP8 could take."""
    import peft

    defaults = {"r": 16, "lora_alpha": 16, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    return peft.LoraConfig(**defaults | options)


def tokenizer():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def text(tokens):
    return "".join(f"{WORDS[token]} " for token in tokens)


def texts():
    import datasets

    return datasets.Dataset.from_list([{"text": text(row)} for row in TOKENS])


def preferences():
    import datasets

    rows = [(text(row[:4]), text(row[4:]), text(row[4:].flip(0))) for row in TOKENS]
    return datasets.Dataset.from_list([{"prompt": a, "chosen": b, "rejected": c} for a, b, c in rows])
