"""From the output of the head's matmul, [rows, vocabulary], to log-probabilities and their gradients.

The logits are (outputs + bias) × scale, or with a soft cap tanh((outputs + bias) × scale) × cap. `targets` and the
results for each row are [rows, 1]. Gradients are by the outputs, in their type, and leave out the factor `scale`.
"""

import torch
from torch import Tensor


def logits(outputs: Tensor, bias: Tensor | None, scale: float, cap: float) -> Tensor:
    """In fp32. They may be `outputs` itself."""
    result = outputs.float() if bias is None else outputs + bias.float()
    result = result if scale == 1 else result * scale
    return result.tanh() * cap if cap else result


def logprobs(outputs: Tensor, targets: Tensor, bias: Tensor | None, scale: float, cap: float) -> Tensor:
    return _softmax(logits(outputs, bias, scale, cap), targets)[0]


def logprobs_with_gradient(
    outputs: Tensor, targets: Tensor, bias: Tensor | None, scale: float, cap: float
) -> tuple[Tensor, Tensor]:
    """log p of the targets, and the gradient of −log p: the probabilities less the one-hot targets."""
    scores = logits(outputs, bias, scale, cap)
    chosen, grad = _softmax(scores, targets)
    at_targets = chosen.expm1()
    if cap:
        slopes = _cap_slopes(scores, cap)
        grad, at_targets = grad * slopes, at_targets * slopes.gather(1, targets)
    rows = torch.arange(len(targets), device=targets.device)[:, None]
    return chosen, grad.to(outputs.dtype).index_put_((rows, targets), at_targets.to(outputs.dtype))


def entropies_with_gradient(outputs: Tensor, bias: Tensor | None, scale: float, cap: float) -> tuple[Tensor, Tensor]:
    """H = −Σ p log p, and the gradient of −H: p (log p + H)."""
    scores = logits(outputs, bias, scale, cap)
    distribution, probabilities = scores.log_softmax(-1), scores.softmax(-1)
    entropies = -(probabilities * distribution).sum(-1, keepdim=True)
    grad = probabilities.mul_(distribution.add_(entropies))
    return entropies, (grad * _cap_slopes(scores, cap) if cap else grad).to(outputs.dtype)


def _softmax(scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """log p of the targets, and all probabilities, with one pass of exponentials. A target's p could underflow."""
    probabilities = scores.softmax(-1)
    below_top = scores.gather(1, targets) - scores.amax(-1, keepdim=True)
    return below_top + probabilities.amax(-1, keepdim=True).log(), probabilities


def _cap_slopes(scores: Tensor, cap: float) -> Tensor:
    return cap - scores.square() / cap
