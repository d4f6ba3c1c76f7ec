"""A person takes over for some steps."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from lightning_sac import SAC, ReplayBuffer, ReplayDataModule
from lightning_sac.cli import main
from lightning_sac.errors import EnvironmentFailure
from tests.toys import Batches, Counter, fit, last, tiny

TAKEN = 0.25


class Helped(Counter):
    """As in gym-hil, every step reports an action. A person acts on steps 2, 3 and 5 of 5."""

    def __init__(self, key="teleop_action", taken=(TAKEN,)):
        super().__init__()
        self.key, self.taken = key, np.array(taken)

    def step(self, action):
        *step, info = super().step(action)
        helped = self.t in (2, 3, 5)
        return *step, info | {"is_intervention": helped, self.key: self.taken if helped else action}


def helped_steps(data):
    recording = data.replay.recording()
    return recording.rewards[recording.actions[:, 0] == TAKEN].tolist()


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize("key", ["teleop_action", "action_intervention"])
def test_the_action_taken_is_stored_and_becomes_a_demonstration(mode, key):
    one = partial(Helped, key)
    env = one if mode is None else lambda: SyncVectorEnv([one], autoreset_mode=mode)
    data = ReplayDataModule(env=env, random_steps=9, batch_size=4)
    fit(tiny(), data, steps=1, limit_val_batches=0)
    assert helped_steps(data) == [2, 3, 5] * 2
    kept = data._online.replay.interventions.ring.recording()
    assert kept.rewards.tolist() == [2, 3, 5] * 2
    assert (kept.actions == TAKEN).all()
    assert kept.observations["observation"][kept.successor, 1].tolist() == [2, 3, 5] * 2


def test_they_fill_the_demonstrations_share_and_no_window_leaves_a_run():
    seen, data = Batches(), ReplayDataModule(env=Helped, random_steps=40, batch_size=16)
    fit(tiny(discount=1.0, updates_per_step=100), data, steps=20, callbacks=[seen], limit_val_batches=0)
    assert (seen.column(lambda batch: batch.action[8:]) == TAKEN).all()
    assert set(seen.column(lambda batch: batch.reward[8:]).tolist()) == {3, 5}  # 2 + 3, or one step.
    assert (seen.column(lambda batch: batch.action[:8]) != TAKEN).any()


@pytest.mark.usefixtures("brief_guide")
def test_beside_a_data_set_they_count_as_its_rows():
    dataset, zeros = ReplayBuffer(), np.zeros(2, np.float32)
    for _ in range(300):
        dataset.add(zeros, np.float32([-1]), -1.0, zeros, True, False)
    seen, data = Batches(), ReplayDataModule(dataset, Helped, random_steps=500, batch_size=200)
    fit(tiny(), data, steps=5, callbacks=[seen], limit_val_batches=0)
    actions = seen.column(lambda batch: batch.action[100:])
    assert set(actions.flatten().tolist()) == {-1, TAKEN}
    assert (actions == TAKEN).float().mean() == pytest.approx(0.5, abs=0.08)


def test_they_outlive_the_buffer_and_a_resume(tmp_path):
    def data():
        return ReplayDataModule(env=Helped, random_steps=19, batch_size=4, buffer={"capacity": 5})

    path = last(fit(tiny(), data(), tmp_path, steps=1, limit_val_batches=0))
    path = last(fit(SAC(), data(), tmp_path, steps=6, ckpt_path=path, limit_val_batches=0))
    fit(SAC(), resumed := data(), tmp_path, steps=11, ckpt_path=path, limit_val_batches=0)
    assert resumed._online.replay.interventions.ring.recording().rewards.tolist() == [2, 3, 5] * 6


def test_a_demonstration_has_the_frames_from_before_the_person_took_over():
    def filmed():
        space = gym.spaces.Box(0, 255, (8, 8), np.uint8)
        return gym.wrappers.TransformObservation(Helped(), lambda o: np.full((8, 8), o[1], np.uint8), space)

    seen, data = Batches(), ReplayDataModule(env=filmed, random_steps=20, batch_size=16, frame_stack=3)
    fit(tiny(n_step=1), data, steps=5, callbacks=[seen], limit_val_batches=0)
    before = seen.column(lambda batch: batch.observation["observation"][8:, :, 0, 0]).tolist()
    after = seen.column(lambda batch: batch.next_observation["observation"][8:, :, 0, 0]).tolist()
    assert {(*a, *b) for a, b in zip(before, after, strict=True)} == {
        (0, 0, 1, 0, 1, 2),
        (0, 1, 2, 1, 2, 3),
        (2, 3, 4, 3, 4, 5),
    }


def test_an_intervention_early_in_a_held_action_counts():
    data = ReplayDataModule(env=Helped, gym={"action_repeat": 4}, random_steps=1, batch_size=4)
    fit(tiny(), data, steps=1, limit_val_batches=0)
    assert helped_steps(data) == [1 + 2 + 3 + 4, 5]


def test_collect_records_what_the_person_did():
    main(["collect", "logs", "--env=tests.envs.test_interventions:Helped", "--episodes=1"])
    actions = ReplayBuffer.load("logs").recording().actions[:, 0]
    assert (actions == TAKEN).tolist() == [False, True, True, False, True]


@pytest.mark.parametrize("options", [{"key": "other"}, {"taken": [np.nan]}])
def test_an_intervention_without_a_usable_action_is_an_error(options):
    with pytest.raises(EnvironmentFailure, match=r"teleop_action.*must hold the action that was taken"):
        fit(tiny(), ReplayDataModule(env=partial(Helped, **options)), limit_val_batches=0)
