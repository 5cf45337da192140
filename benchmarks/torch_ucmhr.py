"""UCMHR in PyTorch, with the network, batch, loss and optimiser of jhash's defaults."""

from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional


class ViewNetwork(nn.Module):
    def __init__(self, width: int, method: Any) -> None:
        super().__init__()
        self.hidden = nn.Linear(width, method.hidden)
        self.hash = nn.Linear(method.hidden, method.bits)
        if method.gcn:
            self.first = nn.Linear(method.hidden, method.gcn_hidden, bias=False)
            self.second = nn.Linear(method.gcn_hidden, method.gcn_hidden, bias=False)
            self.graph_hash = nn.Linear(method.gcn_hidden, method.bits)
        for name, values in self.named_parameters():
            nn.init.normal_(values, std=values.shape[-1] ** -0.5 if "weight" in name else 0)

    def forward(self, rows: torch.Tensor, adjacency: torch.Tensor | None) -> list[torch.Tensor]:
        hidden = self.hidden(rows).relu()
        if adjacency is None:
            return [self.hash(hidden)]
        convolved = (adjacency @ self.second((adjacency @ self.first(hidden)).relu())).relu()
        return [self.hash(hidden), self.graph_hash(convolved)]


def fit_ucmhr(
    method: Any, views: dict[str, np.ndarray], device: str = "cpu", compiled: bool = False
) -> float:
    """Returns the mean loss of the last epoch. With `compiled`, the loss uses `torch.compile`."""
    torch.manual_seed(0)
    units = [torch.from_numpy(rows).to(device) for rows in views.values()]
    units = [functional.normalize(rows - rows.mean(0)) for rows in units]
    networks = nn.ModuleList(ViewNetwork(rows.shape[1], method) for rows in units).to(device)
    if method.optimizer == "adamw":
        optimizer: Any = torch.optim.AdamW(
            networks.parameters(),
            method.learning_rate,
            weight_decay=method.weight_decay,
            fused=True,
        )
    else:
        optimizer = torch.optim.SGD(
            networks.parameters(),
            method.learning_rate,
            method.momentum,
            weight_decay=method.weight_decay,
            fused=True,
        )
    compute_loss = _compiled_loss if compiled else _compute_loss
    row_count = len(units[0])
    for epoch in range(method.epochs):
        losses, sharpness = [], torch.tensor((epoch + 1) ** 0.5, device=device)
        for batch in torch.randperm(row_count, device=device)[
            : row_count - row_count % method.batch
        ].view(-1, method.batch):
            loss = compute_loss(method, networks, [rows[batch] for rows in units], sharpness)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
    return torch.stack(losses).mean().item()


def _compute_loss(
    method: Any, networks: Any, units: list[torch.Tensor], sharpness: torch.Tensor
) -> torch.Tensor:
    mean = (
        method.image_weight * units[0] @ units[0].T
        + (1 - method.image_weight) * units[1] @ units[1].T
    )
    target = method.scale * (
        (1 - method.second_order) * mean + method.second_order * mean @ mean.T / len(mean)
    )
    adjacency = None
    if method.gcn:
        adjacency = mean.relu() ** 2
        scale = adjacency.sum(1).rsqrt()
        adjacency = scale[:, None] * adjacency * scale
    rows = [x * x.shape[1] ** 0.5 for x in units]
    if method.image_noise:
        rows[0] = rows[0] + method.image_noise * 3**0.5 * torch.empty_like(rows[0]).uniform_(-1, 1)
    image, text = (
        [functional.normalize((sharpness * v).tanh()) for v in net(x, adjacency)]
        for net, x in zip(networks, rows, strict=True)
    )
    terms = [(method.consistency, *codes) for codes in (image, text) if method.gcn]
    for first, second in zip(image, text, strict=True):
        terms += [
            (method.alpha, first, second),
            (method.beta, first, first),
            (method.gamma, second, second),
        ]
    return sum(weight * functional.mse_loss(a @ b.T, target) for weight, a, b in terms)


_compiled_loss = torch.compile(_compute_loss)
