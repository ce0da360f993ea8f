"""Runs of `fp8-distopt train` that were stopped halfway. Their paths are relative to the current folder."""

from pathlib import Path

from fp8_distopt.cli import main
from tests.pretrain.nemo import runs as nemo_runs
from tests.pretrain.runs import read_metrics

SAVED_AT, LAST = 3, 6
TEXT = " ".join(f"{number} squared is {number**2}." for number in range(400))
GPT_KEYS = ["device=cpu", "kernels=torch", "layers=1", "width=16", "heads=2", "seq_len=8", "batch_size=4"]
GPT_KEYS += ["recipe=delayed", "precision=compact", "lr=0.02", "warmup_steps=2", "val_batches=1"]
GPT_KEYS += [f"steps={LAST}", f"save_interval={SAVED_AT}", "sample_length=4"]
NEMO_KEYS = [f"steps={LAST}", "model.hidden_size=16", "model.ffn_hidden_size=16"]
NEMO_CONFIG = """
trainer: {precision: bf16, val_check_interval: 6, gradient_clip_val: 1.0}
model:
  num_layers: 1
  bias: false
  normalization: rmsnorm
  position_embedding_type: rope
  override_vocab_size: 288
  megatron_amp_O2: true
  fp8: true
  fp8_params: true
  fp8_hybrid: true
  fp8_amax_history_len: 4
  tokenizer: {library: byte-level}
  data: {data_impl: mock, seq_length: 16}
  optim: {name: distributed_fused_adam, weight_decay: 0.1, sched: {name: CosineAnnealing, min_lr: 1e-3}}
"""


def train_gpt(*words):
    """Train the built-in GPT in this process, or on the ranks that `words` ask for."""
    Path("text.txt").write_text(TEXT)
    assert main(["train", *GPT_KEYS, "--data", "text.txt", "--out", "run", *words]) == 0
    return read_metrics(Path("run"))


def train_nemo(ranks, **ending):
    """Train from a NeMo config on two ranks of the pool."""
    text, config, out = (Path(name).absolute() for name in ("text.txt", "config.yaml", "run"))
    text.write_text(TEXT)
    config.write_text(NEMO_CONFIG)
    nemo_runs.train(ranks, 2, out, *NEMO_KEYS, path=config, data=text, **ending)
    return read_metrics(out)


def losses_after_the_save(rows):
    return [row[key] for row in rows if row["step"] > SAVED_AT for key in ("loss", "val_loss") if key in row]
