"""What the logs tell a base: which kind of policy made them, and which of their episodes are better."""

from functools import partial

import numpy as np

from lightning_sac.core.batch import ABOVE_AVERAGE, Batch
from lightning_sac.core.devices import beside
from lightning_sac.data.episodes import EpisodeTable
from lightning_sac.data.offline import OfflineData
from lightning_sac.data.replay.samplers import RowPool

FEWEST_ROWS, MOST_ROWS, MOST_COLUMNS, RANDOM_FEATURES = 500, 4000, 256, 256
RATIO = 0.5
"""Logs are smooth if the last action leaves less than this part of the error that the state leaves."""
WINDOW = 3
"""A PID's next action follows from so many of its latest readings and actions."""
NEIGHBOURS, QUERIES, NEAR = 40, 500, 0.3
"""A state's neighbours count if they lie within this many deviations of it, in the mean over its elements."""
ALIKE = 1 / 3
"""Most returns lie this close together, as a part of their size, if no way is better than another."""
SEPARATION = 0.87
"""The part of the variance that lies between two distinct groups. Halving uniform values gives 0.75."""
LEAST_GAP = 0.6
"""Deviations of empty space between them. An action that swings to and fro leaves none."""


def with_ratings(pool: RowPool, offline: OfflineData) -> RowPool:
    """The data set's pool, with the extra `ABOVE_AVERAGE`. The average is that of all rows' returns."""
    episode = offline.episodes
    returns = np.bincount(episode, offline.rewards)[episode]
    better = returns * len(returns) > returns.sum()
    ratings = better[offline.pool_indices].astype(np.float32)
    if better.any() and not better.all():
        longer, shorter = (rows.sum() / len(np.unique(episode[rows])) for rows in (better, ~better))
        ratings *= np.float32(max(longer / shorter, 1))
    return pool._replace(read=partial(_rated, pool, ratings))


def _rated(pool: RowPool, ratings: np.ndarray, rows: np.ndarray) -> Batch:
    batch = pool.read(rows)
    return batch.with_extras({ABOVE_AVERAGE: beside(batch.action, ratings[rows])})


def is_smooth(recording: EpisodeTable, rows: np.ndarray, keys: list[str]) -> bool:
    """Whether the last action predicts the next far better than the state `keys` do in other episodes."""
    rows = rows[recording.followed[rows] & np.isin(rows + 1, rows)]
    if len(rows) < FEWEST_ROWS:
        return False
    rng = np.random.default_rng(0)
    rows = np.sort(rng.choice(rows, min(len(rows), MOST_ROWS), replace=False))
    last, action = (recording.actions[rows + k].reshape(len(rows), -1).astype(float) for k in (0, 1))
    states = [recording.observations[key][rows + 1].reshape(len(rows), -1) for key in keys]
    x = _standardized(np.concatenate([np.zeros((len(rows), 1)), *states], axis=1)[:, :MOST_COLUMNS])
    weights = rng.normal(size=(x.shape[1], RANDOM_FEATURES)) / np.sqrt(x.shape[1])
    hidden = np.maximum(x @ weights + rng.normal(size=RANDOM_FEATURES), 0)
    x = np.concatenate([np.ones((len(x), 1)), x, hidden], axis=1)
    # Blocks of neighbouring rows are held out, since a row's neighbour would give its action away.
    held_out = np.arange(len(rows)) * 20 // len(rows) % 4 == 3
    known = x[~held_out]
    fit = np.linalg.solve(known.T @ known + np.eye(x.shape[1]), known.T @ action[~held_out])
    variance = action.var(0)
    if not (varies := variance > 0).any():
        return False
    by_state = np.minimum(np.square(x[held_out] @ fit - action[held_out]).mean(0), variance)
    by_last = np.square(action - last).mean(0)
    left_by_last, left_by_state = ((error[varies] / variance[varies]).sum() for error in (by_last, by_state))
    return bool(left_by_last < RATIO * left_by_state)


def has_memory(recording: EpisodeTable, rows: np.ndarray, keys: list[str]) -> bool:
    """Whether smooth actions are a controller's: the latest states tell much more than the latest actions.

    A person's next move is told about as well by their latest moves alone.
    """
    for _ in range(WINDOW):
        rows = rows[np.isin(rows - 1, rows) & recording.followed[rows - 1]]
    if len(rows := rows[:: len(rows) // MOST_ROWS + 1]) < FEWEST_ROWS // 2:
        return False
    action, *earlier = (recording.actions[rows - back].reshape(len(rows), -1) for back in range(WINDOW + 1))
    states = [recording.observations[key][rows - back] for back in range(WINDOW) for key in keys]
    x = np.concatenate([*earlier, *(state.reshape(len(rows), -1) for state in states)], axis=1, dtype=float)
    x = np.concatenate([np.ones((len(x), 1)), _standardized(x[:, : min(MOST_COLUMNS, len(x) // 8)])], axis=1)
    change = action.astype(float) - earlier[0]
    by_actions = _median_errors(x[:, : 1 + WINDOW * change.shape[1]], change)
    by_both = _median_errors(x, change)
    is_uncertain = by_actions > 0.01 * np.median(np.abs(change), axis=0)
    mostly_moves = np.mean(change != 0, axis=0) > 1 / 2
    return bool((is_uncertain & mostly_moves & (by_both < RATIO * by_actions)).any())


def has_forks(recording: EpisodeTable, rows: np.ndarray, keys: list[str], discrete: list[int]) -> bool:
    """Whether equally good episodes go two distinct ways in some states, as round an obstacle.

    The `discrete` actions do not count: their choices are always distinct, and none lies between two others.
    """
    if recording.rewards is not None and len(rows):
        episode, rewards = np.unique(recording.episode[rows], return_inverse=True)[1], recording.rewards[rows]
        poor, good = np.quantile(np.bincount(episode, rewards), [0.1, 0.9])
        if good - poor > ALIKE * np.median(np.bincount(episode, np.abs(rewards))):
            return False
    rows = np.sort(np.random.default_rng(0).permutation(rows)[:MOST_ROWS])
    if len(rows) < FEWEST_ROWS or not keys:
        return False
    states = np.hstack([recording.observations[key][rows].reshape(len(rows), -1) for key in keys])
    x = _standardized(states[:, :MOST_COLUMNS].astype(float))
    queries, lengths = slice(None, None, len(x) // QUERIES), np.square(x).sum(1)
    distances = (lengths[queries, None] + lengths - 2 * x[queries] @ x.T) / x.shape[1]
    nearest = distances.argpartition(NEIGHBOURS, axis=1)[:, :NEIGHBOURS]
    spans = np.sort(np.take_along_axis(distances, nearest, axis=1), axis=1)
    distinct = 1 + (np.diff(spans, axis=1) > 1e-12).sum(1)
    # Copies of a few states, as in logs that were given twice, fall into groups by chance.
    are_near = (spans[:, -1] < NEAR**2) & ((distinct == 1) | (distinct > NEIGHBOURS // 4))
    continuous = np.delete(recording.actions[rows].reshape(len(rows), -1), discrete, axis=1)
    actions = np.sort(_standardized(continuous)[nearest], axis=1)
    actions, below = actions - actions.mean(1, keepdims=True), np.arange(1, NEIGHBOURS)[:, None]
    between = np.square(actions.cumsum(1)[:, :-1]) / (below * (NEIGHBOURS - below))  # For each cut.
    between = np.where(np.diff(actions, axis=1) > LEAST_GAP, between, 0)
    is_split = between[:, 4:-4].max(1) > SEPARATION * np.maximum(actions.var(1), 1 / 2)
    return bool(np.mean(are_near & is_split.any(1)) > 0.01)


def _median_errors(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Of a linear fit to each column. It is refitted to the better rows, as an actuator's limits bend it."""
    kept = np.ones(len(x), bool)
    for _ in range(4):
        errors = np.abs(y - x @ np.linalg.lstsq(x[kept], y[kept])[0])
        total = _standardized(errors).sum(1)
        kept = total <= np.quantile(total, 0.75)
    return np.median(errors, axis=0)


def _standardized(x: np.ndarray) -> np.ndarray:
    deviation = x.std(0)
    return ((x - x.mean(0)) / np.where(deviation > 0, deviation, 1)).clip(-10, 10)
