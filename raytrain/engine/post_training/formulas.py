"""The losses of post-training, unreduced. They know no layout, so `raytrain verify` uses them too."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from raytrain.config.schema.loss import Dpo, Ipo, Kto, Orpo, Simpo

_ADVANTAGE_EPS, _CLIP_EPS = 1e-4, 0.2


class PairValues(NamedTuple):
    losses: Tensor
    rewards: Tensor
    """Pairs x (chosen, rejected), as are all that the formulas take."""


def preference(
    config: Dpo | Ipo | Simpo | Orpo, log_probs: Tensor, reference: Tensor | None, lengths: Tensor
) -> PairValues:
    """From the answers' summed log-probabilities. For ORPO this is the odds ratio's part."""
    if isinstance(config, Dpo | Ipo):
        assert reference is not None
        ratios = log_probs - reference
        if isinstance(config, Ipo):
            return PairValues((_margins(ratios / lengths) - 1 / (2 * config.beta)).square(), config.beta * ratios)
        return bradley_terry(config.beta * ratios)
    means = log_probs / lengths
    if isinstance(config, Simpo):
        return PairValues(-F.logsigmoid(config.beta * _margins(means) - config.gamma), config.beta * means)
    log_odds = means - (-means.clamp(max=-1e-7).expm1()).log()
    return PairValues(-config.beta * F.logsigmoid(_margins(log_odds)), config.beta * means)


def bradley_terry(rewards: Tensor) -> PairValues:
    return PairValues(-F.logsigmoid(_margins(rewards)), rewards)


def _margins(pairs: Tensor) -> Tensor:
    return pairs[:, 0] - pairs[:, 1]


def kto(config: Kto, ratios: Tensor, desirable: Tensor, baseline: Tensor) -> Tensor:
    """`baseline` is the global batch's mean log-ratio of mismatched answers, if that is positive."""
    gains = config.beta * (ratios - baseline)
    return torch.where(
        desirable, config.desirable_weight * (-gains).sigmoid(), config.undesirable_weight * gains.sigmoid()
    )


def similarities(embeddings: Tensor, present: Tensor, temperature: float) -> Tensor:
    """Takes samples x (anchor, positive, negatives...) x features. Anchor `i` belongs to candidate `i`."""
    vectors = F.normalize(embeddings, dim=-1)
    candidates, are_real = (one[:, 1:].transpose(0, 1).flatten(0, 1) for one in (vectors, present))
    return (vectors[:, 0] @ candidates.T / temperature).where(are_real, -torch.inf)


def advantages(rewards: Tensor) -> Tensor:
    """Takes prompts x completions, with NaN where no function had a reward. Such a completion has no advantage."""
    centred = rewards - rewards.nanmean(1, keepdim=True)
    variance = centred.square().nansum(1, keepdim=True) / ((~rewards.isnan()).sum(1, keepdim=True) - 1)
    return (centred / (variance.sqrt() + _ADVANTAGE_EPS)).nan_to_num(0)


def grpo(log_probs: Tensor, advantage: Tensor, reference: Tensor | None, beta: float) -> tuple[Tensor, Tensor]:
    """Each token's loss, and its estimate of the KL divergence. The policy that wrote them is the present one."""
    ratio = (log_probs - log_probs.detach()).exp()
    loss = -torch.minimum(ratio * advantage, ratio.clamp(1 - _CLIP_EPS, 1 + _CLIP_EPS) * advantage)
    if reference is None:
        return loss, torch.zeros_like(loss)
    divergence = ((reference - log_probs).exp() - (reference - log_probs) - 1) * ratio
    return loss + beta * divergence, divergence
