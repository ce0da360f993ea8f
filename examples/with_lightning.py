"""Train with FP8 weights under Lightning.

Run with `python examples/with_lightning.py`. Lightning starts the second process itself.
Only the three numbered lines differ from a script for Lightning's "ddp" strategy.
"""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fp8_distopt.integrations.lightning import DistributedAdamStrategy, convert_to_fp8, grad_norm  # 1


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))

    def training_step(self, batch):
        loss = nn.functional.mse_loss(self.layers(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def on_before_optimizer_step(self, optimizer):
        self.log_dict(grad_norm(self, norm_type=2))

    def on_train_epoch_end(self):
        norm, loss = (self.trainer.callback_metrics[key] for key in ("grad_2.0_norm_total", "loss"))
        self.print(f"epoch {self.current_epoch}  gradient norm {norm:.4f}  loss {loss:.4f}")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


torch.manual_seed(0)
inputs = torch.randn(2048, 32)
loader = DataLoader(TensorDataset(inputs, inputs.flip(1).sin()), batch_size=64, shuffle=True)
model = convert_to_fp8(Regression())  # 2
trainer = lightning.Trainer(
    strategy=DistributedAdamStrategy(optimizer_options={"precision": "compact"}),  # 3
    accelerator="cuda" if torch.cuda.device_count() > 1 else "cpu",
    devices=2,
    max_epochs=4,
    accumulate_grad_batches=2,
    gradient_clip_val=1.0,
    log_every_n_steps=4,
    enable_progress_bar=False,
    default_root_dir="runs/with_lightning",
)
trainer.fit(model, loader)  # pass ckpt_path=... to resume from a checkpoint
