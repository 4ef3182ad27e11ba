"""Muon (Jordan et al., 2024) in float32; torch's own needs bfloat16, which most CPUs emulate."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

_LEARNING_RATE_RATIO = 10  # Muon's learning rate divided by AdamW's
_MOMENTUM = 0.9
_WEIGHT_DECAY = 0.04
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # of x, x**3 and x**5
_NEWTON_SCHULZ_STEPS = 4


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Move a matrix's singular values toward 1, by Newton-Schulz steps on its Gram matrix."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-12)
    gram = matrix @ matrix.T
    product = torch.eye(len(matrix)).to(matrix)
    for iteration in range(_NEWTON_SCHULZ_STEPS):
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        polynomial.diagonal().add_(linear)
        product = polynomial @ product if iteration else polynomial
        if iteration < _NEWTON_SCHULZ_STEPS - 1:
            gram = polynomial @ gram @ polynomial
    return product @ matrix


class Muon(torch.optim.AdamW):
    """Orthogonalized momentum for ``matrices``, and AdamW for the other parameters."""

    def __init__(self, groups: Iterable[dict], lr: float, matrices: Sequence[Tensor]) -> None:
        self.momenta = {weight: torch.zeros_like(weight) for weight in matrices}
        adamw_parameters = [p for group in groups for p in group["params"] if p not in self.momenta]
        super().__init__(adamw_parameters, lr, betas=(0.9, 0.99), fused=True)

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        for weight in self.momenta:
            weight.grad = None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = super().step(closure)
        learning_rate = _LEARNING_RATE_RATIO * self.param_groups[0]["lr"]
        with torch.no_grad():
            for weight, momentum in self.momenta.items():
                if weight.grad is not None:
                    momentum.lerp_(weight.grad, 1 - _MOMENTUM)
                    update = orthogonalize_matrix(weight.grad.lerp(momentum, _MOMENTUM).flatten(1))
                    weight.mul_(1 - learning_rate * _WEIGHT_DECAY)
                    weight.sub_(update.reshape(weight.shape), alpha=learning_rate)
        return loss
