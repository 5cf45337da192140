"""CSQ's training against the same loss, network, augmentation and optimiser in PyTorch.

    python -m benchmarks deep
    python -m benchmarks.deep [mlp] [cnn]

Both run on a GPU if JAX has one. Each side's time is a whole warm training run, from arrays on the
host to the last epoch's loss, so the ratio is that of an epoch with the set-up included.
"""

import functools
import math
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.

import jax
import numpy as np
import torch
from torch import nn
from torch.nn import functional

import jhash
from benchmarks.timing import HEADER, Comparison, compare, warm_up
from jhash.runtime.threads import CORE_COUNT

_CLASS_COUNT = 10


def build_mlp(method: Any, width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(width, method.hidden),
        nn.ReLU(),
        nn.Dropout(method.dropout),
        nn.Linear(method.hidden, method.bits),
    )


def build_cnn(method: Any) -> nn.Sequential:
    """`jhash.ConvolutionalNetwork` for 28 x 28 greyscale images."""
    channels = jhash.ConvolutionalNetwork.channels

    def build_block(inputs: int, outputs: int, size: int = 3, pool: bool = False) -> list[Any]:
        convolution = nn.Conv2d(inputs, outputs, size, size // 2, padding=1, bias=False)
        pooling = [nn.MaxPool2d(2, ceil_mode=True)] if pool else []
        return [convolution, *pooling, nn.BatchNorm2d(outputs), nn.ReLU()]

    return nn.Sequential(
        *build_block(1, channels, size=4),
        *build_block(channels, channels, pool=True),
        *build_block(channels, 2 * channels),
        *build_block(2 * channels, 2 * channels, pool=True),
        nn.Flatten(),
        *build_mlp(method, 4 * 4 * 2 * channels),
    ).to(memory_format=torch.channels_last)


def crop_and_flip(images: torch.Tensor, crop: float) -> torch.Tensor:
    item_count, size, device = len(images), images.shape[1], images.device
    max_shift = round(crop * size)
    shifts = torch.randint(-max_shift, max_shift + 1, (2, item_count, 1), device=device)
    rows, columns = (torch.arange(size, device=device) + shifts).clamp(0, size - 1)
    is_flipped = torch.rand(item_count, 1, device=device) < 0.5
    columns = torch.where(is_flipped, columns.flip(1), columns)
    items = torch.arange(item_count, device=device)[:, None, None]
    return images[items, rows[:, :, None], columns[:, None]]


def make_torch_fit(
    method: Any, inputs: np.ndarray, class_ids: np.ndarray, device: str, mode: str | None
) -> Callable[[], float]:
    """Returns a function that trains from scratch, and returns the last epoch's mean loss."""
    is_image = inputs.ndim > 2
    network = (build_cnn(method) if is_image else build_mlp(method, inputs.shape[1])).to(device)
    centres = jhash.build_class_centres(jax.random.key(0), _CLASS_COUNT, method.bits).centres
    centres = torch.tensor(np.asarray(centres), device=device)
    mean, deviation = float(inputs[:256].mean()), float(inputs[:256].std())

    def compute_loss(rows: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        if is_image:
            rows = ((crop_and_flip(rows, method.crop) - mean) / deviation)[:, None]
        else:
            rows = functional.dropout(rows, method.input_dropout)
        outputs = network(rows)
        penalty = ((outputs.tanh().abs() - 1) ** 2).mean()
        cross_entropy = functional.softplus(-2 * centres[ids] * outputs).mean()
        return cross_entropy + method.quantization * penalty

    loss_function = torch.compile(compute_loss, mode=mode) if mode else compute_loss

    def fit_network() -> float:
        rows, ids = torch.from_numpy(inputs).to(device), torch.from_numpy(class_ids).to(device)
        if not is_image:
            rows = functional.normalize(rows - rows.mean(0)) * rows.shape[1] ** 0.5
        for name, values in network.named_parameters():
            if values.ndim > 1:
                nn.init.normal_(values, std=values[0].numel() ** -0.5)
            else:
                nn.init.constant_(values, float(name.endswith("weight")))
        optimizer = torch.optim.AdamW(
            network.parameters(), method.learning_rate, weight_decay=method.weight_decay, fused=True
        )
        batch_count = len(rows) // method.batch
        for epoch in range(method.epochs):
            total = torch.zeros((), device=device)
            order = torch.randperm(len(rows), device=device)[: batch_count * method.batch]
            for index, batch in enumerate(order.view(batch_count, -1)):
                progress = (epoch + index / batch_count) / method.epochs
                factor = min(0.1 + 20 * progress, (1 + math.cos(math.pi * progress)) / 2)
                optimizer.param_groups[0]["lr"] = factor * method.learning_rate
                optimizer.zero_grad()
                loss = loss_function(rows[batch], ids[batch])
                loss.backward()
                optimizer.step()
                total += loss.detach()
        return total.item() / batch_count

    return fit_network


def compare_training(network: str, row_count: int, epochs: int) -> Comparison:
    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    torch.backends.cudnn.benchmark = True
    rng, shape = np.random.default_rng(0), (28, 28) if network == "cnn" else (512,)
    class_ids = rng.integers(0, _CLASS_COUNT, row_count)
    inputs = rng.normal(size=(_CLASS_COUNT, *shape))[class_ids] + rng.normal(
        size=(row_count, *shape)
    )
    inputs = (
        np.uint8(np.clip(128 + 30 * inputs, 0, 255)) if network == "cnn" else np.float32(inputs)
    )
    # A fifth of the labels are random, so that the loss settles at a value that can be compared.
    class_ids[::5] = rng.permutation(class_ids[::5])
    method = jhash.CSQ(bits=32, epochs=epochs)
    modes = {"PyTorch": None, "torch.compile": "default"}
    if device == "cuda":
        modes["torch.compile, CUDA graphs"] = "reduce-overhead"
    peers = {
        name: warm_up(make_torch_fit(method, inputs, class_ids, device, mode))
        for name, mode in modes.items()
    }
    fit_model = functools.partial(jhash.fit, method, jax.random.key(0), inputs, class_ids)
    size = " x ".join(map(str, shape))
    return compare(
        f"CSQ, {network.upper()}, {epochs} epochs of {row_count:,} x {size}",
        lambda: float(fit_model().objective[-1]),
        peers,
        lambda ours, peer_result: abs(ours / peer_result - 1) < 0.25,
        repeats=2,
        thread_counts=[CORE_COUNT] if network == "cnn" or device == "cuda" else [CORE_COUNT, 1],
    )


def compare_mlp() -> Iterator[Comparison]:
    yield compare_training("mlp", 5000, epochs=5)


def compare_cnn() -> Iterator[Comparison]:
    yield compare_training("cnn", 2048 if jax.default_backend() == "cpu" else 20_000, epochs=2)


def run() -> Iterator[Comparison]:
    yield from compare_mlp()
    yield from compare_cnn()


if __name__ == "__main__":
    print(HEADER)
    for name in sys.argv[1:] or ("mlp", "cnn"):
        for comparison in {"mlp": compare_mlp, "cnn": compare_cnn}[name]():
            print(comparison.format_row(), flush=True)
