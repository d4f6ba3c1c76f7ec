"""Online sampling favours recent rows."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_sac import SAC, ReplayDataModule, Sampler, UsageError, presets
from lightning_sac.data import ClientSampler, PrioritizedSampler, RowPool
from tests.toys import Batches, Counter, fit, last, online, tiny


class Listener(Sampler):
    def sample(self, pool, count, rng):
        self.recency = pool.recency
        return np.full(count, pool.rows.start)


def pool_of(rows, recency):
    return RowPool("online", rows, len(rows), None, recency=recency)


def test_at_1_the_probability_grows_in_a_straight_line():
    assert pool_of(range(7, 11), 1).probabilities() * 16 == pytest.approx([1, 3, 5, 7])


@given(st.integers(0, 10**9), st.integers(1, 200), st.floats(0, 100))
def test_rows_are_drawn_with_the_pools_probabilities(start, size, recency):
    pool = pool_of(range(start, start + size), recency)
    rows = ClientSampler().sample(pool, 10_000, np.random.default_rng(0))
    found = np.bincount(rows - start, minlength=size) / len(rows)
    assert np.abs(np.cumsum(found - pool.probabilities())).max() < 0.02


@pytest.mark.parametrize(("recency", "mean"), [(None, 2 / 3), (0, 1 / 2), (3, 4 / 5)])
def test_a_runs_batches_have_it(recency, mean):
    data = online(lambda: Counter(10**4), random_steps=500, batch_size=2000, sampling={"recency": recency})
    fit(tiny(), data, steps=1, callbacks=[batches := Batches()], limit_val_batches=0)
    times = batches.column(lambda batch: batch.observation["observation"][:, 1])
    assert float(times.mean()) / 500 == pytest.approx(mean, abs=0.02)


@pytest.mark.parametrize(("given", "heard"), [(None, 1), (0, 0), (2, 2)])
def test_any_sampler_hears_the_same(given, heard):
    fit(tiny(), online(sampler=(sampler := Listener()), sampling={"recency": given}), steps=1)
    assert sampler.recency == heard


def test_where_it_could_have_no_effect_it_is_refused():
    with pytest.raises(UsageError, match="give env"):
        ReplayDataModule("logs.h5", sampling={"recency": 1}).setup("fit")


@pytest.mark.parametrize("recency", [0.5, 1, 6])
def test_it_multiplies_the_priorities(recency):
    sampler, pool, rng = (
        PrioritizedSampler(1, epsilon=1),
        pool_of(range(7, 11), recency),
        np.random.default_rng(0),
    )
    sampler.sample(pool, 1, rng)
    sampler.update(pool, np.arange(7, 11), np.array([7.0, 0, 3, 1]))
    expected = pool.probabilities() * [8, 1, 4, 2]
    found = np.bincount(sampler.sample(pool, 50_000, rng)[0] - 7) / 50_000
    assert found == pytest.approx(expected / expected.sum(), abs=0.007)


@pytest.mark.parametrize(("recency", "sampler"), [(4, None), (0, PrioritizedSampler)])
def test_a_resumed_run_keeps_and_stores_what_it_had(tmp_path, recency, sampler):
    path = last(fit(tiny(), online(sampler=sampler, sampling={"recency": recency}), tmp_path, steps=2))
    fit(SAC(), data := online(sampler=sampler), steps=3, ckpt_path=path)
    assert data._online.run.recency == data.resolved.get("sampling.recency", data.sampling.recency) == recency


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_run_of_an_earlier_release_goes_on_uniformly(version, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[2] / "released" / f"version_{version}", tmp_path / "run")
    data = online("Pendulum-v1", sampler=ClientSampler)
    fit(SAC(), data, steps=5, ckpt_path=folder / "last.ckpt", limit_val_batches=0)
    assert data._online.run.recency == 0


@pytest.mark.parametrize("preset", ["sac", "redq", "droq", "crossq", "lerobot", "flashsac", "xqc"])
def test_a_papers_preset_samples_uniformly(preset):
    assert presets.load(preset, env="Pendulum-v1")[1].sampling.recency == 0
