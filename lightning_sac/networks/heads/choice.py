"""Discrete choices, alone or beside continuous values."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lightning_sac.networks.heads.action import ActionHead

FORBIDDEN = -1e9
"""The logit of a choice that the mask forbids. Minus infinity would make the entropy NaN."""
MOST_CONSIDERED = 16
"""The critics value at most so many choices of one discrete element."""


class ChoiceHead(ActionHead):
    """An independent categorical distribution for each discrete element, times a `continuous` one.

    An action holds the continuous values, and then each choice as a one-hot vector. Log-probabilities are
    those of the continuous values alone, since the choices have a temperature of their own.

    Args:
        counts: The number of choices of each discrete element.
        continuous: The head of the continuous values, if there are any.
    """

    def __init__(self, counts: Sequence[int], continuous: ActionHead | None = None) -> None:
        super().__init__()
        self.counts, self.total, self.continuous = list(counts), sum(counts), continuous
        self.size = self.total + (0 if continuous is None else continuous.size)

    def split(self, columns: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """An output, an action or noise as its continuous columns, and those of each discrete element."""
        return columns[:, : -self.total], columns[:, -self.total :].split(self.counts, dim=1)

    def masked(self, output: Tensor, allowed: Tensor) -> Tensor:
        """The output under which only the `allowed` choices `[B, total]` are made."""
        logits = output[:, -self.total :].clamp(min=FORBIDDEN / 2).masked_fill(~allowed, FORBIDDEN)
        return torch.cat([output[:, : -self.total], logits], dim=1)

    def sample(self, output: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        (values, logits), (value_noise, noises) = self.split(output), self.split(noise)
        choices = [_chosen(x, x + _gumbel(z)) for x, z in zip(logits, noises, strict=True)]
        log_prob = output.new_zeros(len(output))
        if self.continuous is not None:
            values, log_prob = self.continuous.sample(values, value_noise)
        return torch.cat([values, *choices], dim=1), log_prob

    def mode(self, output: Tensor) -> Tensor:
        values, logits = self.split(output)
        modes = [] if self.continuous is None else [self.continuous.mode(values)]
        # To ONNX's argmax, a NaN is below even a forbidden choice.
        return torch.cat([*modes, *(_chosen(x, x.nan_to_num()) for x in logits)], dim=1)

    def entropy(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """`[B]` each: the entropy of the choices, and the largest that the mask allows."""
        logits = self.split(output)[1]
        entropies = [-(x.softmax(1) * x.log_softmax(1)).sum(1) for x in logits]
        largest = [(x > FORBIDDEN).sum(1).to(x.dtype).log() for x in logits]
        return torch.stack(entropies).sum(0), torch.stack(largest).sum(0)

    def expectation(
        self, value: Callable[[Tensor], Tensor], output: Tensor, action: Tensor, noise: Tensor
    ) -> Tensor:
        """The mean over each element's choices in turn, while the other elements stay as they were drawn.

        Its gradient is that of the mean over all combinations, at the cost of the sum of the choices. Of more
        than `MOST_CONSIDERED` choices, so many are drawn without replacement.
        """
        values, choices = self.split(action)
        drawn, start = action.detach(), values.shape[1]
        gain = output.new_zeros(len(output))
        for logits, choice_noise in zip(self.split(output)[1], self.split(noise)[1], strict=True):
            count = logits.shape[1]
            with torch.no_grad():
                considered = (logits + _gumbel(choice_noise)).topk(min(count, MOST_CONSIDERED)).indices
                rows = drawn.repeat(considered.shape[1], 1)
                swapped = rows[:, :start], _one_hot(considered.T.flatten(), logits), rows[:, start + count :]
                q = value(torch.cat(swapped, dim=1)).unflatten(0, (-1, len(drawn))).T
            # The first of them is the choice that was drawn.
            gain = gain + (logits.gather(1, considered).softmax(1) * q).sum(1) - q[:, 0]
            start += count
        if self.continuous is None:
            return q[:, 0] + gain
        return value(torch.cat([values, *(choice.detach() for choice in choices)], dim=1)) + gain


def _gumbel(normal: Tensor) -> Tensor:
    """Gumbel noise from standard normal noise. The largest sum of a logit and this is a categorical draw."""
    uniform = (0.5 + 0.5 * torch.erf(normal / math.sqrt(2))).clamp(1e-7, 1 - 1e-7)
    return -(-uniform.log()).log()


def _chosen(logits: Tensor, scores: Tensor) -> Tensor:
    """The best score's one-hot vector. It has the probabilities' gradient, so any loss on it trains them."""
    one_hot = _one_hot(scores.argmax(1), logits)
    if not logits.requires_grad:
        return one_hot
    probabilities = logits.softmax(1)
    return one_hot + (probabilities - probabilities.detach())


def _one_hot(index: Tensor, like: Tensor) -> Tensor:
    return (index[:, None] == torch.arange(like.shape[1], device=like.device)).to(like.dtype)
