"""What each rank keeps and samples, without starting processes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_sac.core.distributed import DistributedContext
from lightning_sac.data import ClientSampler
from lightning_sac.data.clients.splits import NO_ROWS, Splits
from lightning_sac.data.offline import OfflineData
from lightning_sac.data.replay.storage import SampleWindow
from lightning_sac.data.settings import SamplingSettings
from tests.toys import logs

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
    assert kept == sum(sizes) + 20 or min(sizes) < count  # Only a client too small to share is replicated.
