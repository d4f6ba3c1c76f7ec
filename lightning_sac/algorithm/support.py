"""Values that are larger than a categorical critic can hold."""

import warnings

from torch import Tensor

from lightning_sac.core.batch import RewardSummary
from lightning_sac.errors import UsageError
from lightning_sac.networks.normalizers import RewardScale

AT_THE_END = 0.98
"""A mean value beyond this part of the support is held back by it."""


def check_support(scale: RewardScale, scaled: bool, seen: RewardSummary, q: Tensor) -> None:
    """Raise if unscaled rewards do not fit, and warn once if the entropy bonus does not.

    `q` holds a batch's values, in the rewards' units.
    """
    end, mean = scale.support * float(scale.value), float(q.mean())
    if not scaled and (largest := max(seen.return_peak, -seen.lowest, seen.highest)) > end:
        raise UsageError(
            f"The critics' support holds values from {-end:.4g} to {end:.4g}, but rewards or discounted "
            f"returns reach {largest:.4g} in size, and would be clipped. Set critic.scale_rewards to true, "
            "raise critic.support, or set critic.bins to null."
        )
    earned = (seen.highest if mean > 0 else -seen.lowest) * scale.horizon
    if abs(mean) > AT_THE_END * end and not (scale.warned or (scaled and earned > 0.9 * end)):
        scale.warned = True
        warnings.warn(
            f"The critics' support holds values from {-end:.4g} to {end:.4g}, and the mean value has reached "
            f"{mean:.4g}. If that comes from the entropy bonus, reduce it or set critic.bins to null.",
            stacklevel=2,
        )
