"""A plain pre-norm GPT, with no FP8 or distributed code."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from fp8_distopt.runtime import devices

_INIT_STD = 0.02


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_in = nn.Linear(width, 4 * width, bias=False)
        self.mlp_out = nn.Linear(4 * width, width, bias=False)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.attention_norm(hidden)).unflatten(-1, (3, self.heads, -1))
        query, key, value = (part.transpose(1, 2) for part in qkv.unbind(2))  # [batch, heads, time, dim]
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.attention_out(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(hidden))))


class GPT(nn.Module):
    def __init__(self, vocab_size: int, seq_len: int, layers: int, width: int, heads: int) -> None:
        super().__init__()
        self.seq_len = seq_len
        self.token_embedding = nn.Embedding(vocab_size, width)
        self.position_embedding = nn.Embedding(seq_len, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.final_norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab_size, bias=False)
        self.head.weight = self.token_embedding.weight  # tied, which also keeps the logits out of FP8
        self._draw_matrices()

    def init_as_constructed(self) -> None:
        """Give a model that was built on the meta device the values that the constructor would have."""
        device = self.final_norm.weight.device
        for module in self.modules():
            # The layers' own draws are overwritten, but they advance the generator.
            if isinstance(module, nn.Linear):
                nn.Linear(module.in_features, module.out_features, bias=False, device=device)
            elif isinstance(module, nn.Embedding):
                nn.Embedding(module.num_embeddings, module.embedding_dim, device=device)
            elif isinstance(module, nn.LayerNorm):
                module.reset_parameters()
        self._draw_matrices()

    @torch.no_grad()
    def _draw_matrices(self) -> None:
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                # As in GPT-2: the residual stream's variance should not grow with depth.
                depth = 2 * len(self.blocks) if name.endswith("_out.weight") else 1
                values = torch.empty(parameter.shape, device=parameter.device)  # FP32, whatever the model's
                parameter.copy_(values.normal_(std=_INIT_STD / math.sqrt(depth)))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """Map [batch, time] tokens to [batch, time, vocabulary] logits."""
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        hidden = self.token_embedding(tokens) + self.position_embedding(positions)
        return self.head(self.final_norm(self.blocks(hidden)))


def next_token_loss(model: nn.Module, sequences: torch.Tensor) -> torch.Tensor:
    """Return the mean next-token cross-entropy, in FP32, of [batch, time + 1] sequences."""
    logits = model(sequences[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1).float(), sequences[:, 1:].flatten())


@torch.no_grad()
def generate(model: GPT, prompt: bytes, length: int, temperature: float, seed: int) -> bytes:
    """Sample the `length` bytes that follow the prompt."""
    device = model.token_embedding.weight.device
    generator = torch.Generator().manual_seed(seed)
    tokens = list(prompt or b"\n")
    start = len(tokens)
    for _ in range(length):
        context = tokens[-model.seq_len :]
        padding = [0] * (model.seq_len - len(context)) * devices.is_xla(device)  # XLA compiles per shape
        logits = model(torch.tensor([context + padding], device=device)).cpu()[0, len(context) - 1].float()
        # The Gumbel-max trick samples the softmax without dividing by a temperature that may be zero.
        noise = -torch.empty_like(logits).exponential_(generator=generator).log()
        tokens.append(int((logits + temperature * noise).argmax()))
    return bytes(tokens[start:])
