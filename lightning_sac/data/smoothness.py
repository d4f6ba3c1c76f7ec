"""Whether logged actions follow a plan that the state does not show, as those of people do."""

import numpy as np

from lightning_sac.data.episodes import EpisodeTable

FEWEST_ROWS, MOST_ROWS, MOST_COLUMNS, RANDOM_FEATURES = 500, 4000, 256, 256
RATIO = 0.5
"""Logs are smooth if the last action leaves less than this part of the error that the state leaves."""


def is_smooth(recording: EpisodeTable, rows: np.ndarray, keys: list[str]) -> bool:
    """Whether the last action predicts the next far better than the state `keys` do in other episodes."""
    rows = rows[recording.followed[rows] & np.isin(rows + 1, rows)]
    if len(rows) < FEWEST_ROWS:
        return False
    rng = np.random.default_rng(0)
    rows = np.sort(rng.choice(rows, min(len(rows), MOST_ROWS), replace=False))
    last, action = (recording.actions[own].reshape(len(rows), -1).astype(float) for own in (rows, rows + 1))
    states = [recording.observations[key][rows + 1].reshape(len(rows), -1) for key in keys]
    x = _standardized(np.concatenate([np.zeros((len(rows), 1)), *states], axis=1)[:, :MOST_COLUMNS])
    weights = rng.normal(size=(x.shape[1], RANDOM_FEATURES)) / np.sqrt(x.shape[1])
    x = np.concatenate(
        [np.ones((len(x), 1)), x, np.maximum(x @ weights + rng.normal(size=RANDOM_FEATURES), 0)], 1
    )
    # Blocks of neighbouring rows are held out, since a row's neighbour would give its action away.
    held_out = np.arange(len(rows)) * 20 // len(rows) % 4 == 3
    known = x[~held_out]
    fit = np.linalg.solve(known.T @ known + np.eye(x.shape[1]), known.T @ action[~held_out])
    variance = action.var(0)
    if not (varies := variance > 0).any():
        return False
    by_state = np.minimum(np.square(x[held_out] @ fit - action[held_out]).mean(0), variance)
    by_last = np.square(action - last).mean(0)
    return bool(
        (by_last[varies] / variance[varies]).sum() < RATIO * (by_state[varies] / variance[varies]).sum()
    )


def _standardized(x: np.ndarray) -> np.ndarray:
    deviation = x.std(0)
    return ((x - x.mean(0)) / np.where(deviation > 0, deviation, 1)).clip(-10, 10)
