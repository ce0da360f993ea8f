"""The loss plot."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


def loss_figure(
    curves: Mapping[str, Mapping[int, float]], unigram_entropy: float | None, title: str, unit: str
) -> Figure:
    training, validation = curves["loss"], curves["val_loss"]
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(list(training), list(training.values()), linewidth=0.8, alpha=0.7, label="training")
    axes.plot(list(validation), list(validation.values()), marker="o", label="validation")
    if unigram_entropy is not None:
        axes.axhline(unigram_entropy, color="gray", linestyle="--", label="unigram entropy")
    axes.set(xlabel="step", ylabel=f"loss (nats per {unit})")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_title(title, parse_math=False, usetex=False)  # a file name may hold dollar signs
    axes.legend(loc="upper right")
    return figure


def save_figure(figure: Figure, target: Path | BinaryIO) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a file name in a script the font lacks
        figure.savefig(target, format="png", dpi=120)
