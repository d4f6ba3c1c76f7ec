"""Samplers, prioritised replay among them. Observations of `logs()` begin with their row's number."""

from functools import partial

import lightning
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_sac import SAC, ReplayDataModule, Sampler, UsageError
from lightning_sac.data import PrioritizedSampler, RowPool
from tests.toys import (
    Batches,
    Counter,
    Sampled,
    differing,
    fit,
    last,
    logs,
    seeded_fit,
    tiny,
    tiny_settings,
    unit_box,
    weights,
    write_indices,
)

TWO = {"devices": 2, "strategy": "ddp_notebook"}


def online_pool(start, stop, capacity):
    return RowPool("online", range(start, stop), capacity, None)


@settings(max_examples=25)
@given(
    st.integers(1, 300),
    st.lists(st.integers(1, 200), min_size=1, max_size=4),
    st.floats(0, 1),
    st.integers(0, 9),
)
def test_rows_are_drawn_by_their_priority_however_the_ring_wraps(capacity, arrivals, alpha, seed):
    sampler, rng = PrioritizedSampler(alpha, beta=1.0, epsilon=0.1), np.random.default_rng(seed)
    priority, highest, stop = {}, 1.0, 0
    for count in arrivals:
        priority |= dict.fromkeys(range(stop, stop + count), highest)
        stop += count
        pool = online_pool(max(stop - capacity, 0), stop, capacity)
        rows = np.unique(sampler.sample(pool, 50, rng)[0])
        errors = 9 * rng.random(len(rows)) ** 4
        sampler.update(pool, rows, errors)
        priority |= dict(zip(rows.tolist(), (errors + 0.1) ** alpha, strict=True))
        highest = max(highest, *priority.values())
    restored = PrioritizedSampler(alpha, beta=1.0)
    restored.load_state_dict(sampler.state_dict())
    expected = np.array([priority[row] for row in pool.rows])
    for each, size in ((sampler, capacity), (restored, capacity + 77)):
        rows, weight = each.sample(pool._replace(capacity=size), 10_000, rng)
        found = np.bincount(rows - pool.rows.start, minlength=len(expected)) / 10_000
        assert np.abs(np.cumsum(found - expected / expected.sum())).max() < 0.025
        inverse = 1 / expected[rows - pool.rows.start]
        np.testing.assert_allclose(weight, inverse / inverse.mean(), rtol=1e-4)


def test_beta_rises_to_1():
    sampler, pool, ratios = PrioritizedSampler(1.0, 0.5, 2, 1.0), online_pool(0, 2, 2), []
    sampler.sample(pool, 1, rng := np.random.default_rng(0))
    for _ in range(3):
        sampler.update(pool, np.arange(2), np.array([0.0, 15.0]))
        weight = sampler.sample(pool, 500, rng)[1]
        ratios.append(weight.max() / weight.min())
    assert ratios == pytest.approx([8, 16, 16])


def test_priorities_multiply_the_clients_rule(tmp_path):
    folder = write_indices(tmp_path, range(100, 120), train={0: range(10), 1: range(10, 50)})
    options = {"sampling": {"clients": "equal", "public_share": 0.2}, "sampler": PrioritizedSampler(alpha=0)}
    fit(
        tiny(base={"kind": "none"}),
        ReplayDataModule(logs(), index_dir=folder, batch_size=2000, **options),
        steps=4,
        callbacks=[seen := Batches()],
    )
    rows = seen.column(lambda batch: batch.observation["observation"][:, 0])
    assert np.histogram(rows, [0, 10, 50, 100, 120])[0] / 8000 == pytest.approx([0.4, 0.4, 0, 0.2], abs=0.02)


class FirstRows(Sampler):
    def __init__(self, weight=None):
        self.weight, self.heard = weight, []

    def sample(self, pool, count, rng):
        rows = pool.rows.start + np.arange(count) % len(pool.rows)
        return rows if self.weight is None else (rows, np.resize(self.weight, count))

    def update(self, pool, rows, td_errors):
        self.heard.append((pool.name, rows, td_errors))


class Noted(SAC):
    def critic_losses(self, batch, update):
        self.batch, self.errors = batch, (update.q - update.target).detach()
        return super().critic_losses(batch, update)


@pytest.mark.usefixtures("brief_guide")
def test_a_sampler_chooses_the_rows_weights_the_loss_and_hears_each_rows_error():
    sampler, model = FirstRows([2.0, 0.0]), Noted(**tiny_settings(critic={"bins": None}))
    env = partial(Sampled, unit_box(3))
    fit(model, ReplayDataModule(logs(), env, sampler=sampler, batch_size=8, random_steps=9), steps=1)
    assert model.batch.observation["observation"][4:, 0].tolist() == [0, 1, 2, 3]
    assert model.last_metrics["critic_loss"] == pytest.approx(model.errors[:, ::2].square().mean(1).sum())
    assert [name for name, *_ in sampler.heard] == ["online", "dataset"]
    heard = np.concatenate([errors for *_, errors in sampler.heard])
    assert heard == pytest.approx(model.errors.abs().mean(0).numpy())


def test_rows_outside_the_pool_are_refused():
    class Beyond(Sampler):
        def sample(self, pool, count, rng):
            return np.full(count, pool.rows.stop)

    with pytest.raises(UsageError, match=r"Beyond must return 128 rows in range\(0, 120\)"):
        fit(tiny(), ReplayDataModule(logs(), sampler=Beyond))


def test_prioritised_replay_dwells_on_the_surprising_row():
    dataset, seen = logs(), Batches()
    dataset._ring.storage.rewards[77] = 60.0
    fit(
        tiny(),
        ReplayDataModule(dataset, sampler=PrioritizedSampler(alpha=1), batch_size=32),
        steps=60,
        callbacks=[seen],
    )
    rows = seen.column(lambda batch: batch.observation["observation"][:, 0])[-600:]
    assert (rows == 77).float().mean() > 10 / 120


@pytest.mark.parametrize("options", [{}, TWO], ids=["one rank", "two ranks"])
def test_a_prioritised_run_resumes_exactly(tmp_path, options):
    def data():
        return ReplayDataModule(logs(), sampler=PrioritizedSampler(anneal_updates=7), batch_size=8)

    whole = seeded_fit(tiny, data(), steps=9, **options)
    seeded_fit(tiny, data(), steps=4, root=tmp_path, **options)
    resumed = seeded_fit(SAC, data(), steps=9, ckpt_path=tmp_path / "checkpoints/last.ckpt", **options)
    assert not differing(weights(whole), weights(resumed))


def test_online_priorities_stay_with_their_rows_over_a_resume(tmp_path):
    class Priorities(lightning.Callback):
        def on_train_batch_start(self, trainer, *_):
            self.first = trainer.datamodule.sampler.state_dict()["online"]

    def data():
        return ReplayDataModule(
            env=Counter, sampler=PrioritizedSampler, random_steps=9, buffer={"capacity": 12}
        )

    path = last(fit(tiny(), before := data(), tmp_path, steps=8))
    fit(SAC(), data(), steps=9, ckpt_path=path, callbacks=[after := Priorities()])
    saved = before.sampler.state_dict()["online"]
    assert (after.first["start"], len(saved["priorities"].unique())) == (saved["start"] + 1, 12)
    assert torch.equal(after.first["priorities"][:-1], saved["priorities"][1:])
    with pytest.raises(UsageError, match="sampled with PrioritizedSampler"):
        fit(SAC(), ReplayDataModule(env=Counter), steps=9, ckpt_path=path)
