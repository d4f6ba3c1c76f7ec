from lightning_sac import SAC, ReplayDataModule
from tests.toys import Delayed, Spot, fit

SMALL = {
    "actor": {"hidden": [32], "lr": 3e-3, "delay": 1},
    "critic": {"hidden": [32, 32], "lr": 3e-3, "tau": 0.1},
}


def score(model, data, steps):
    run = fit(model, data, steps=steps)
    return run.test(model, datamodule=data, verbose=False)[0]["test/return"]


def test_it_learns_from_a_delayed_reward():
    data = ReplayDataModule(env=Delayed, random_steps=300, batch_size=64, eval_episodes=20)
    assert score(SAC(**SMALL), data, 500) > 0.85  # No constant action gets above 0.4 on average.


def test_it_learns_from_a_camera():
    data = ReplayDataModule(env=Spot, random_steps=100, batch_size=16, eval_episodes=20)
    assert score(SAC(**SMALL, encoder={"channels": 8, "latent": 8}), data, 400) > 0.7
