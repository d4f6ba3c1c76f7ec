"""Further columns, batch transforms and collectors."""

from functools import partial

import h5py
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from lightning_sac import SAC, BatchTransform, ReplayBuffer, ReplayDataModule, TrainingError, UsageError
from lightning_sac.data import RandomShift
from lightning_sac.envs import BatchedCollector, BatchedPendulum, Collector
from tests.toys import Batches, Counter, differing, fit, last, logs, seeded_fit, tiny, weights


class Costly(Counter):
    """The cost is ten times the reward, and the force that reward with both signs."""

    def reset(self, **options):
        return super().reset(**options)[0], {"cost": -1.0}

    def step(self, action):
        observation, reward, *ends, _ = super().step(action)
        return observation, reward, *ends, {"cost": 10 * reward, "force": np.array([reward, -reward])}


def batches(data, model=None, **options):
    fit(
        model or tiny(backend="eager", base={"kind": "none"}),
        data,
        callbacks=[seen := Batches()],
        **{"steps": 4} | options,
    )
    return seen.seen


@pytest.mark.parametrize("mode", AutoresetMode)
def test_info_keys_stay_with_their_steps_and_are_summed_as_rewards_are(mode, tmp_path):
    def data():
        env = partial(SyncVectorEnv, [partial(Costly, 3), partial(Costly, 5)], autoreset_mode=mode)
        return ReplayDataModule(env=env, extras=["cost", "force"], random_steps=20, buffer={"capacity": 17})

    first = batches(data(), root=tmp_path, limit_val_batches=0)
    resumed = batches(
        data(), SAC(), steps=6, ckpt_path=tmp_path / "checkpoints/last.ckpt", limit_val_batches=0
    )
    for batch in first + resumed:
        assert torch.equal(batch.extras["cost"], 10 * (batch.observation["observation"][:, 1] + 1))
        torch.testing.assert_close(batch.summed_extras["cost"], 10 * batch.reward)
        torch.testing.assert_close(batch.summed_extras["force"][:, 1], -batch.reward)
    assert set(first[0].steps.tolist()) == {1, 2, 3}


def with_costs():
    return [step | {"cost": 2 * step["reward"]} for step in logs()]


def d4rl_file():
    logs().save("logs.h5")
    with h5py.File("logs.h5", "a") as file:
        file["infos/cost"] = 2 * file["rewards"][:]
    return "logs.h5"


def our_folder():
    ReplayBuffer.load(d4rl_file(), extras=["cost"]).save("logs")
    return "logs"


@pytest.mark.parametrize(
    "dataset", [with_costs, d4rl_file, our_folder, lambda: ReplayBuffer.load(our_folder())]
)
def test_a_data_sets_column_is_carried_and_a_missing_one_is_named(dataset):
    source = dataset()
    for batch in batches(ReplayDataModule(source, extras=["cost"])):
        torch.testing.assert_close(batch.extras["cost"], 2 * batch.reward)
    assert batches(ReplayDataModule(source))[0].extras == {}
    with pytest.raises(UsageError, match="price"):
        ReplayDataModule(source, extras=["price"]).setup("fit")


def test_extras_that_are_missing_broken_or_dropped_are_named(tmp_path):
    class Infinite(Costly):
        def step(self, action):
            return *super().step(action)[:4], {"cost": np.inf}

    with pytest.raises(UsageError, match=r"info\['cost'\], which the environment did not give"):
        batches(ReplayDataModule(env=Counter, extras=["cost"]))
    with pytest.raises(TrainingError, match=r"infinity in info\['cost'\] at step 1"):
        batches(ReplayDataModule(env=Infinite, extras=["cost"]))
    path = last(fit(tiny(), ReplayDataModule(env=Costly, random_steps=5), tmp_path, steps=1))
    with pytest.raises(UsageError, match=r"replay so far has the extras \[\]"):
        batches(ReplayDataModule(env=Costly, extras=["cost"]), SAC(), ckpt_path=path)
    with pytest.warns(UserWarning, match="Only the format replay keeps the extras cost"):
        ReplayBuffer.load(our_folder()).save("again.h5")


class NoisyReward(BatchTransform):
    def __init__(self, offset):
        self.offset = offset

    def __call__(self, batch, generator):
        return batch._replace(reward=self.offset + torch.rand(len(batch.reward), generator=generator))


def test_transforms_run_in_order_and_resume_exactly(tmp_path):
    data = partial(ReplayDataModule, logs(), transforms=[NoisyReward(0), NoisyReward(offset=7)])
    assert {batch.reward.floor().unique().item() for batch in batches(data())} == {7}
    assert data().hparams.transforms[0] == {
        "class_path": f"{__name__}.NoisyReward",
        "init_args": {"offset": 0},
    }
    whole, half = seeded_fit(tiny, data(), steps=9), seeded_fit(tiny, data(), steps=4, root=tmp_path)
    resumed = seeded_fit(SAC, data(), steps=9, ckpt_path=last(half.trainer))
    assert not differing(weights(whole), weights(resumed))
    with pytest.raises(UsageError, match="move images, and the observation has none"):
        batches(ReplayDataModule(logs(), transforms=[RandomShift]))


@pytest.mark.parametrize(
    "changes",
    [{"collector": type("Same", (Collector,), {})}, {"collector": type("Same", (BatchedCollector,), {})}],
)
def test_an_empty_collector_changes_nothing_in_a_simulator(changes):
    def trained(**options):
        data = ReplayDataModule(env=partial(BatchedPendulum, 4), random_steps=8, history=2, **options)
        return weights(seeded_fit(partial(tiny, backend="eager"), data, steps=9))

    assert not differing(trained(**changes), trained())


@pytest.mark.parametrize("task", [{"env": Costly, "random_steps": 9}, {"dataset": with_costs()}])
def test_carrying_extras_changes_no_weight(task):
    runs = [seeded_fit(tiny, ReplayDataModule(**task, extras=extras), steps=3) for extras in ([], ["cost"])]
    assert not differing(*map(weights, runs))


def test_an_own_collector_chooses_the_actions():
    class Scripted(Collector):
        def __init__(self, *arguments, value):
            super().__init__(*arguments)
            self.value = value

        def choose_actions(self, observation, act):
            return np.full((self.envs.count, 1), self.value) if act is None else act(observation)

    collector = {"class_path": Scripted, "init_args": {"value": 0.25}}
    fit(tiny(), data := ReplayDataModule(env=Counter, collector=collector, random_steps=5), steps=3)
    assert (data.replay.recording().actions[:, 0] == 0.25).tolist() == [True] * 6 + [False] * 2
