"""What each rank keeps and samples, without starting processes."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_sac.core.distributed import DistributedContext
from lightning_sac.data import ClientSampler
from lightning_sac.data.clients.splits import NO_ROWS, Splits, load_splits
from lightning_sac.data.offline import OfflineData
from lightning_sac.data.replay.storage import SampleWindow
from lightning_sac.data.settings import SamplingSettings
from lightning_sac.extensions.history.data import Stacks
from tests.toys import logs, write_indices

RECORDING = logs().recording()


@settings(max_examples=40)
@given(
    st.lists(st.integers(1, 25), min_size=1, max_size=4),
    st.integers(1, 5),
    st.sampled_from(["size", "equal"]),
)
def test_the_sampling_rule_means_the_same_on_any_number_of_ranks(sizes, count, rule):
    train = dict(enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])))
    splits = Splits(
        {"train": train, "val": {0: np.arange(100, 113), "visitor": np.arange(113, 120)}, "test": {}}, NO_ROWS
    )
    found, held_out, kept = np.zeros(120), [], 0
    for rank in range(count):
        data = OfflineData(RECORDING, splits, SamplingSettings(rule), DistributedContext(rank, count))
        pool = data.pool(SampleWindow())
        batch = pool.read(ClientSampler().sample(pool, 20_000, np.random.default_rng(rank)))
        rows = batch.observation["observation"][:, 0]
        assert (batch.next_observation["observation"][:, 0] == rows + 1).all()
        found += data.share * np.bincount(rows.long(), minlength=120) / 20_000
        held_out += [
            row
            for make in data.held_out("val", 4, SampleWindow())
            for row in make().observation["observation"][:, 0].tolist()
        ]
        kept += len(data.storage.actions)
    expected = np.zeros(120)
    for rows in train.values():
        expected[rows] = 1 / sum(sizes) if rule == "size" else 1 / len(sizes) / len(rows)
    assert found.sum() == pytest.approx(1)
    np.testing.assert_allclose(found, expected, rtol=0.3)
    assert sorted(held_out) == list(range(100, 120))
    # Only a client with too few episodes to share is replicated.
    assert kept == sum(sizes) + 20 or (len(sizes) < count and min(sizes) <= 10 * (count - 1))


@pytest.mark.filterwarnings("ignore:.*(overlap|held-out row)")
@pytest.mark.parametrize("seed", range(12))
def test_what_a_row_yields_depends_neither_on_other_clients_nor_on_ranks(seed, tmp_path):
    rng = np.random.default_rng(seed)
    owner = np.repeat(rng.integers(6, size=40), 3) if seed % 2 else rng.integers(6, size=120)
    train, val = ({c: np.flatnonzero(owner == first + c).tolist() for c in (0, 1)} for first in (0, 2))
    train[1] += train[0][::3]  # Clients may share rows.
    train[2] = [row for row in range(10) if owner[row] not in (2, 3)]
    public, held_out = np.flatnonzero(owner == 4).tolist(), {*val[0], *val[1]}
    folder = write_indices(tmp_path, public, train=train, val=val)
    window = SampleWindow(n_step=3, stack=Stacks({"observation": 3}))

    def stack(row, barred=()):
        rows = [row]
        for _ in range(2):
            rows.insert(0, rows[0] - (rows[0] % 10 > 0 and rows[0] - 1 not in barred))
        return rows

    def transition(row, pool):
        last = row
        while last < row + 2 and last % 10 < 9 and last + 1 in pool:
            last += 1
        return (*stack(row, held_out), *stack(last, held_out)[1:], last + 1, last - row + 1)

    for chosen, count in [([0], 1), ([1], 2), ([2], 3), ([0, 1], 1), (None, 2), (None, 5)]:
        splits, trained, validated = load_splits(RECORDING, folder, chosen, "train", stacks=True), set(), []
        for rank in range(count):
            data = OfflineData(
                RECORDING, splits, SamplingSettings(), DistributedContext(rank, count), frames=3
            )
            pool = data.pool(window)
            batch = pool.read(np.array(pool.rows))
            columns = [part["observation"][..., 0] for part in (batch.observation, batch.next_observation)]
            trained |= {*map(tuple, torch.cat([*columns, batch.steps[:, None]], 1).tolist())}
            for make in data.held_out("val", 50, window._replace(n_step=1)):
                validated += make().observation["observation"][..., 0].tolist()
        pools = [public, *(train[client] for client in chosen or train)]
        assert trained == {transition(row, pool) for pool in pools for row in pool}
        assert sorted(validated) == sorted(stack(row) for c in chosen or val for row in val.get(c, ()))


def test_stacks_that_a_held_out_row_cuts_short_are_counted(tmp_path):
    folder = write_indices(tmp_path, train={0: [0, 1, 3, 4, 6, 10]}, test={1: [2, 5, 9]})
    splits = load_splits(RECORDING, folder, [0], "train", stacks=True)
    with pytest.warns(UserWarning, match="2 of the 6 training rows .* after a held-out row"):
        OfflineData(RECORDING, splits, SamplingSettings(), DistributedContext(), frames=2)
