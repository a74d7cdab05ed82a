"""Muon (Jordan et al., 2024) for a head's hidden matrices and AdamW for the rest.

Orthogonal updates learn much more than AdamW's from the few thousand steps that a CPU has time for.
torch's own Muon works in bfloat16, which most CPUs emulate slowly, and takes no convolutions.
"""

import torch
from torch import Tensor, nn

MUON_LEARNING_RATE = 0.004
MUON_MOMENTUM = 0.9
ADAM_LEARNING_RATE = 0.004
ADAM_BETAS = (0.9, 0.99)
WEIGHT_DECAY = 0.05
MAX_GRADIENT_NORM = 10.0

# Muon takes the matrices with at least this many rows and columns. Narrower ones are output layers.
MIN_MUON_WIDTH = 24
# An orthogonal update is scaled to this root mean square. It is typical of AdamW's, so both can use one learning rate.
MUON_UPDATE_RMS = 0.2
# Muon's iteration is X <- aX + (bG + cG^2)X, where G is X times its transpose. These are its authors' a, b and c.
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_STEPS = 5
_EPSILON = 1e-12


class Optimiser:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._muon_momenta: dict[Tensor, Tensor] = {}
        adam_parameters = []
        for parameter in module.parameters():
            if _is_hidden_matrix(parameter):
                self._muon_momenta[parameter] = torch.zeros_like(parameter)
            else:
                adam_parameters.append(parameter)
        self._adam = torch.optim.AdamW(adam_parameters, betas=ADAM_BETAS, weight_decay=WEIGHT_DECAY, fused=True)

    @torch.no_grad()
    def step(self, learning_rate_factor: float) -> None:
        """Apply the gradients at that multiple of the full learning rates, and then clear them."""
        nn.utils.clip_grad_norm_(self._module.parameters(), MAX_GRADIENT_NORM, foreach=True)
        self._adam.param_groups[0]["lr"] = learning_rate_factor * ADAM_LEARNING_RATE
        self._adam.step()
        for weight, momentum in self._muon_momenta.items():
            if weight.grad is not None:
                _muon_step(weight, weight.grad, momentum, learning_rate_factor * MUON_LEARNING_RATE)
        self._module.zero_grad()


def _is_hidden_matrix(parameter: Tensor) -> bool:
    """A convolution counts as a matrix with one row for each filter."""
    return parameter.ndim > 1 and min(len(parameter), parameter[0].numel()) >= MIN_MUON_WIDTH


def _muon_step(weight: Tensor, gradient: Tensor, momentum: Tensor, learning_rate: float) -> None:
    """Update `weight` and `momentum` in place."""
    momentum.lerp_(gradient, 1 - MUON_MOMENTUM)
    nesterov = gradient.lerp(momentum, MUON_MOMENTUM)
    update = _orthogonalised(nesterov.flatten(1))
    # An orthogonal matrix has a root mean square of 1 over the root of its longer side.
    step_size = learning_rate * MUON_UPDATE_RMS * max(update.shape) ** 0.5
    weight.mul_(1 - learning_rate * WEIGHT_DECAY)
    weight.sub_(update.view(weight.shape), alpha=step_size)


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Approximately the closest orthogonal matrix, by Newton-Schulz iteration."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    # A wide matrix has the smaller Gram matrix.
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix
    x = x / (matrix.norm() + _EPSILON)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        polynomial = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.addmm(x, polynomial, x, beta=a)
    return (x.T if tall else x).contiguous()
