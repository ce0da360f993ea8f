"""Train with FP8 weights under the transformers Trainer.

Run with `python examples/with_trainer.py`, or with `torchrun --nproc-per-node 2` in place of `python`.
Only the three numbered lines differ from a script for the stock transformers Trainer.
"""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, TrainingArguments

from fp8_distopt.integrations.transformers import Trainer, convert_to_fp8  # 1

torch.manual_seed(0)
counting = (torch.randint(64, (512, 1)) + torch.arange(16)) % 64
config = LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
)
model = AutoModelForCausalLM.from_config(config)
model = convert_to_fp8(model)  # 2
arguments = TrainingArguments(
    "runs/with_trainer",
    max_steps=24,
    learning_rate=2e-2,
    gradient_accumulation_steps=2,
    max_grad_norm=1.0,
    logging_steps=6,
    save_steps=12,
    use_cpu=not torch.cuda.is_available(),
)
trainer = Trainer(
    model,
    arguments,
    train_dataset=[{"input_ids": row, "labels": row} for row in counting],
    optimizer_options={"precision": "compact"},  # 3, optional
)
trainer.train()  # pass resume_from_checkpoint=True to resume from the last checkpoint
trainer.accelerator.end_training()
