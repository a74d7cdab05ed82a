"""Muon (Jordan et al., 2024) for a head's hidden matrices and AdamW for the rest.

Orthogonal updates learn much more than AdamW's from the few thousand steps that a CPU has time for.
torch's own Muon works in bfloat16, which most CPUs emulate slowly, and takes no convolutions.
"""

import torch
from torch import Tensor, nn

MUON_RATE, ADAM_RATE, WEIGHT_DECAY, MOMENTUM = 0.004, 0.004, 0.05, 0.9


class Optimiser:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        hidden = {p for p in module.parameters() if p.ndim > 1 and len(p) >= 24 and p[0].numel() >= 24}
        self._momenta = {p: torch.zeros_like(p) for p in module.parameters() if p in hidden}
        rest = [p for p in module.parameters() if p not in hidden]
        self._adam = torch.optim.AdamW(rest, betas=(0.9, 0.99), weight_decay=WEIGHT_DECAY, fused=True)

    @torch.no_grad()
    def step(self, pace: float) -> None:
        """Applies and clears the gradients, at `pace` times the full learning rates."""
        nn.utils.clip_grad_norm_(self._module.parameters(), 10.0, foreach=True)
        self._adam.param_groups[0]["lr"] = pace * ADAM_RATE
        self._adam.step()
        for weight, momentum in self._momenta.items():
            if weight.grad is not None:
                momentum.lerp_(weight.grad, 1 - MOMENTUM)
                update = _orthogonal(weight.grad.lerp(momentum, MOMENTUM).flatten(1))
                weight.mul_(1 - pace * MUON_RATE * WEIGHT_DECAY)
                weight.sub_(update.view(weight.shape), alpha=pace * MUON_RATE * 0.2 * max(update.shape) ** 0.5)
        self._module.zero_grad()


def _orthogonal(matrix: Tensor) -> Tensor:
    """Nearly the closest orthogonal matrix, by Newton-Schulz iteration."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if tall else matrix) / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return (x.T if tall else x).contiguous()
