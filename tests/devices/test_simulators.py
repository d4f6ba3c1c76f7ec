"""Batched simulators whose tensors are on the accelerator."""

from functools import partial

import pytest
import torch

from lightning_sac import ReplayDataModule
from lightning_sac.envs import BatchedPendulum
from tests.devices.test_paths import BetweenLogs
from tests.extensions.simulators.stand_ins import (
    WITH_FINAL,
    IsaacLab,
    ManiSkill,
    MjlabWithoutReset,
    NextStep,
    assert_is_the_tasks_record,
)
from tests.extensions.simulators.test_simulators import simulated
from tests.toys import fit, tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*gives no final observation")


@pytest.mark.parametrize("kind", [NextStep, ManiSkill, IsaacLab, MjlabWithoutReset])
def test_stored_transitions_follow_the_rules_of_the_task(kind, device, on):
    data = simulated(partial(kind, device=device), history=2, updates_per_epoch=12, buffer={"capacity": 40})
    fit(tiny(), data, steps=24, **on())
    assert_is_the_tasks_record(data.replay.recording(), kind in WITH_FINAL)


def test_the_simulator_and_the_learner_may_be_on_different_devices(device, on):
    for where, options in ((device, {}), ("cpu", on())):
        fit(tiny(), data := simulated(partial(ManiSkill, device=where)), steps=8, **options)
        assert_is_the_tasks_record(data.replay.recording(), with_final=True)


def test_observations_and_actions_never_come_to_the_host(device, on, waits, monkeypatch, with_graphs):
    fetched, to_host = set(), torch.Tensor.cpu
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: fetched.add(tensor.shape) or to_host(tensor))
    data, watch = ReplayDataModule(env=partial(BatchedPendulum, 64, device), batch_size=8), BetweenLogs(waits)
    fit(
        tiny(updates_per_step=1 / 64),
        data,
        steps=40,
        log_every_n_steps=20,
        callbacks=[watch],
        limit_val_batches=0,
        **on(),
    )
    assert fetched.isdisjoint({(64, 3), (64, 1)})
    # On each of the simulator's steps: the rewards, the two flags, and whether the observation is finite.
    assert len(watch.found) == 4 * 19
