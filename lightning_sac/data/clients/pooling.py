"""One spec for all, from the specs that ranks or sites have made of their own rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from lightning_sac.core.spec import LOG_TRAITS, DataSpec, Feature, describe
from lightning_sac.data.statistics import LEAST_REACH, MARGIN
from lightning_sac.errors import require

DECLARED = ("environment", "metadata")


def pool_specs(specs: dict[str, DataSpec]) -> DataSpec:
    """The statistics and bounds that all rows together would give. Messages use the names in `specs`."""
    (name, first), parts = next(iter(specs.items())), list(specs.values())
    for other, spec in specs.items():
        for what, ours in _layout(first).items():
            theirs = _layout(spec)[what]
            require(
                ours == theirs, f"The clients differ in {what}: {name} has {ours}, and {other} has {theirs}."
            )
    declared = {own: spec for own, spec in specs.items() if spec.bounds_from in DECLARED}
    for (one, a), (other, b) in zip(declared.items(), list(declared.items())[1:], strict=False):
        require(
            np.allclose([a.action_low, a.action_high], [b.action_low, b.action_high]),
            f"The clients differ in their action bounds: {one} has {a.action_low} to {a.action_high}, and "
            f"{other} has {b.action_low} to {b.action_high}. Give them the same action_low and action_high.",
        )
    if declared:
        name, first = next(iter(declared.items()))
        _require_within(first, name, specs)
    rows = np.array([spec.logged_rows for spec in parts], float)
    weights = rows / rows.sum() if rows.any() else np.full(len(rows), 1 / len(rows))
    traits: Any = {name: bool(weights @ [getattr(spec, name) for spec in parts] > 0.5) for name in LOG_TRAITS}
    return replace(
        first,
        observations={
            key: _pooled([spec.observations[key] for spec in parts], weights) for key in first.observations
        },
        action_low=np.min([spec.action_low for spec in parts], 0).tolist(),
        action_high=np.max([spec.action_high for spec in parts], 0).tolist(),
        action_dtype=np.result_type(*(spec.action_dtype for spec in parts)).name,
        logged_rows=int(rows.sum()),
        **traits,
    )


def _require_within(bounded: DataSpec, name: str, specs: dict[str, DataSpec]) -> None:
    for other, spec in specs.items():
        excess = np.subtract([bounded.action_low, spec.action_high], [spec.action_low, bounded.action_high])
        require(
            excess.max() < 1e-5,
            f"{other} has actions from {spec.action_low} to {spec.action_high}, outside the bounds that "
            f"{name} declares. Give them the same action_low and action_high.",
        )


def _layout(spec: DataSpec) -> dict[str, object]:
    return {
        "their observations": describe(spec.observations),
        "the kinds of their observations": [feature.kind for feature in spec.observations.values()],
        "their discrete actions": spec.discrete_actions,
        "the shape of an action": list(spec.action_shape),
        "their rewards": "rewards" if spec.rewarded else "none",
        "what they learn from": spec.mode,
    }


def _pooled(features: list[Feature], weights: np.ndarray) -> Feature:
    ranged = [feature for feature in features if feature.low is not None and feature.high is not None]
    if not ranged:
        return features[0]
    low, high = np.min([f.low for f in ranged], 0), np.max([f.high for f in ranged], 0)  # type: ignore[arg-type]
    pooled = replace(ranged[0], low=low.tolist(), high=high.tolist())
    known = [place for place, feature in enumerate(features) if feature.mean is not None and weights[place]]
    if not known:
        return pooled
    means, deviations = (
        np.array([getattr(features[place], name) for place in known]) for name in ("mean", "std")
    )
    mean = np.average(means, 0, weights[known])
    std = np.sqrt(np.average(deviations**2 + (means - mean) ** 2, 0, weights[known]))
    reach = np.maximum(LEAST_REACH * std, MARGIN * np.maximum(high - mean, mean - low))
    return replace(pooled, mean=mean.tolist(), std=std.tolist(), reach=pooled.reach and reach.tolist())
