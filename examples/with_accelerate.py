"""Train with FP8 weights under Accelerate.

Run with `python examples/with_accelerate.py`, or with `torchrun --nproc-per-node 2` in place of `python`.
Only the three numbered lines differ from a script for stock Accelerate.
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fp8_distopt.integrations.accelerate import Accelerator, convert_to_fp8  # 1

accelerator = Accelerator(
    cpu=not torch.cuda.is_available(),
    gradient_accumulation_steps=2,
    optimizer_options={"precision": "compact"},  # 2, optional
)
torch.manual_seed(0)
inputs = torch.randn(2048, 32)
loader = DataLoader(TensorDataset(inputs, inputs.flip(1).sin()), batch_size=64, shuffle=True)
model = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))
model = convert_to_fp8(model)  # 3
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for epoch in range(4):
    for x, y in loader:
        with accelerator.accumulate(model):
            loss = nn.functional.mse_loss(model(x), y)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                norm = accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.print(f"epoch {epoch}  gradient norm {norm.item():.4f}  loss {loss.item():.4f}")
accelerator.end_training()
