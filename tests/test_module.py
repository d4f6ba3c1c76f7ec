"""Using a model: spaces, inference and checkpoints."""

import copy
import subprocess
import sys
import warnings
from functools import partial

import lightning
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_sac import SAC, Policy, ReplayDataModule, UsageError
from lightning_sac.settings import CriticSettings
from tests.toys import Counter, Sampled, differing, fit, last, logs, tiny, trainer, unit_box, weights


def online(env, **options):
    return ReplayDataModule(env=env, **{"random_steps": 12, "batch_size": 8, "eval_episodes": 2} | options)


def nested_space():
    cameras = {
        "wrist": spaces.Box(0, 255, (12, 20, 3), np.uint8),
        "top": spaces.Box(0, 255, (1, 16, 16), np.uint8),
    }
    arm = spaces.Tuple([unit_box(2, 3, dtype=np.float64), spaces.Discrete(3, start=1)])
    rest = {"gear": spaces.MultiDiscrete([2, 4]), "lights": spaces.MultiBinary(2), "speed": unit_box()}
    return spaces.Dict({"cameras": spaces.Dict(cameras), "robot.arm": arm} | rest)


def test_a_plain_trainer_is_enough_and_warns_of_nothing(tmp_path):
    model, data = (
        SAC(),
        ReplayDataModule(env="Pendulum-v1", random_steps=190, updates_per_epoch=50, eval_episodes=2),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run = lightning.Trainer(max_steps=50, accelerator="cpu")
        run.fit(model, datamodule=data)
        result = run.test(model, datamodule=data)[0]
    assert -2000 < result["test/return"] < 0
    assert result["test/episode_length"] == 200
    assert "val/return" in run.progress_bar_metrics or "test/return" in run.progress_bar_metrics
    folder = tmp_path / "lightning_logs/version_0"
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == [
        "best.ckpt",
        "last.ckpt",
        "replay",
        "run.json",
    ]
    tags = set(EventAccumulator(str(folder)).Reload().Tags()["scalars"])
    names = """critic_loss actor_loss temperature_loss q temperature entropy critic_grad_norm actor_grad_norm
        return env_steps updates_per_second env_steps_per_second updates_per_env_step"""
    assert {f"train/{name}" for name in names.split()} | {"val/return", "test/return"} <= tags


def test_nested_observations_train_and_the_policy_agrees_with_the_model(tmp_path):
    model, space = tiny(encoder={"channels": 4, "latent": 6}), nested_space()
    run = fit(model, online(lambda: Sampled(nested_space())), tmp_path, steps=3)
    policy, observation = Policy.load(last(run)), space.sample()
    action = policy(observation)
    assert (action.shape, action.dtype) == ((2,), np.float32)
    np.testing.assert_allclose(action, model(observation), atol=1e-6)
    np.testing.assert_array_equal(action, policy(dict(reversed(observation.items()))))
    assert not np.array_equal(action, policy(observation | {"gear": 1 - observation["gear"] % 2}))
    assert not np.array_equal(action, policy(observation, deterministic=False))

    def tiled(value):
        if isinstance(value, dict):
            return {key: tiled(item) for key, item in value.items()}
        return (
            tuple(map(tiled, value))
            if isinstance(value, tuple)
            else np.broadcast_to(value, (4, 5, *np.shape(value)))
        )

    np.testing.assert_allclose(policy(tiled(observation)), tiled(action), atol=1e-6)
    assert model.encode(tiled(observation)).shape == (4, 5, 6)
    assert model.q_values(tiled(observation), tiled(action), target=True).shape == (2, 4, 5)
    with pytest.raises(UsageError, match=r"has no gear.*expected .*gear \(2,\)"):
        policy({key: value for key, value in observation.items() if key != "gear"})
    with pytest.raises(UsageError, match=r"lights has the shape \(3,\); expected \(2,\)"):
        policy(observation | {"lights": np.zeros(3)})


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_matrix_actions_reach_the_environment_in_its_shape_dtype_and_bounds(dtype):
    low = np.array([[0, -3, 2], [-1, 0.1, 5]], dtype)
    box = spaces.Box(low, low + np.array([[5, 4, 0], [2, 0.2, 1]], dtype), dtype=dtype)
    made = []
    model = tiny()
    fit(model, online(lambda: made.append(Counter(action_space=box)) or made[-1], num_envs=2))
    assert len(made[0].actions) == 11
    assert all(action in box and action.dtype == dtype for action in made[0].actions)
    assert model.agent.temperature.target_entropy == -3
    assert all(value.isfinite().all() for value in weights(model).values())


def test_an_explicit_target_entropy_of_zero_is_kept():
    fit(model := tiny(temperature={"target_entropy": 0}), online(Counter), steps=1)
    assert model.agent.temperature.target_entropy == 0


@pytest.mark.parametrize(("precision", "dtype"), [("32-true", torch.float32), ("64-true", torch.float64)])
def test_float64_spaces_train_in_the_trainers_precision(tmp_path, precision, dtype):
    data = online(partial(Sampled, unit_box(3, dtype=np.float64), unit_box(2, dtype=np.float64)))
    run = fit(model := tiny(), data, tmp_path, precision=precision)
    assert run.test(model, datamodule=data, verbose=False)[0]["test/episode_length"] == 4
    assert data.replay.sample(1).observation["observation"].dtype == dtype
    assert SAC.load_from_checkpoint(last(run)).q_values(np.zeros((1, 3)), np.zeros((1, 2))).dtype == dtype


def test_the_checkpoint_alone_gives_the_same_actions_in_a_process_without_lightning(tmp_path):
    model = tiny()
    run = fit(model, online(Counter, action_low=2, action_high=7), tmp_path, steps=20)
    code = (
        f"import sys; from lightning_sac import Policy; print(Policy.load({last(run)!r})([1.0, 3.0])[0]);"
        "assert not {'lightning', 'gymnasium'} & set(sys.modules)"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert 2 < float(printed) < 7
    assert float(printed) == pytest.approx(model([1.0, 3.0]).item(), abs=1e-6)


def test_loading_restores_everything_and_evaluating_changes_nothing(tmp_path):
    model, data = tiny(temperature={"learn": False, "initial": 0.3}, discount=0.9), online(Counter)
    run = fit(model, data, tmp_path)
    before = weights(model)
    run.test(model, datamodule=data, verbose=False)
    model.q_values(np.ones((5, 2)), np.zeros((5, 1)))
    fresh = SAC()
    fresh.load_state_dict(model.state_dict(), strict=False)
    for other in (model, fresh, copy.deepcopy(model), SAC.load_from_checkpoint(last(run))):
        assert not differing(before, weights(other))
        assert other.settings.discount == 0.9
        assert other.agent.temperature().item() == pytest.approx(0.3)
    results = trainer().test(SAC(), datamodule=data, ckpt_path=last(run), verbose=False)
    assert results[0]["test/return"] == 15


def test_q_values_are_in_the_units_of_the_rewards():
    model = tiny(critic={"hidden": [32], "lr": 1e-2, "tau": 0.2, "entropy_backup": False}, discount=0.5)
    fit(
        model, online(partial(Counter, length=2, terminates=True), random_steps=400, batch_size=32), steps=300
    )
    q = model.q_values([[100.0, 0], [100, 1]], [[0.0], [0.0]])
    torch.testing.assert_close(q, torch.full((2, 2), 2.0), atol=0.2, rtol=0)  # 1 + 0.5 * 2, and 2.


def test_a_stored_class_is_imported_only_if_trusted(tmp_path):
    encoder = {"class_path": "tests.toys.OwnEncoder", "init_args": {"width": 7}}
    path = last(fit(tiny(encoder=encoder), ReplayDataModule(logs()), tmp_path, steps=1))
    resume = partial(fit, SAC(), ReplayDataModule(logs()), tmp_path, 2)
    for load in (SAC.load_from_checkpoint, Policy.load, resume):
        with pytest.raises(UsageError, match=r"tests\.toys\.OwnEncoder.*trust"):
            load(path)
    assert SAC.load_from_checkpoint(path, trust=True).encode(np.zeros(3)).shape == (7,)
    assert SAC.load_from_checkpoint(path, encoder=encoder).encode(np.zeros(3)).shape == (7,)
    assert Policy.load(path, trust=True)(np.zeros(3)).shape == (2,)


class Payload:
    def __reduce__(self):
        return open, ("ran", "w")


def test_files_that_are_no_checkpoints_are_named_and_run_nothing(tmp_path):
    good = last(fit(tiny(), ReplayDataModule(logs()), tmp_path, steps=1))
    torch.save(torch.load(good) | {"extra": Payload()}, "code.ckpt")
    torch.save({"state_dict": {"weight": torch.ones(1)}}, "other.ckpt")
    (tmp_path / "cut.ckpt").write_bytes((tmp_path / good).read_bytes()[:2000])
    (tmp_path / "empty.ckpt").touch()
    for name in ("code", "other", "cut", "empty", "missing"):
        with pytest.raises(UsageError, match=f"{name}.ckpt"):
            Policy.load(f"{name}.ckpt")
    assert not (tmp_path / "ran").exists()

    future = torch.load(good)
    header = future["state_dict"]["_extra_state"].numpy().tobytes().replace(b'"version": 4', b'"version": 9')
    future["state_dict"]["_extra_state"] = torch.tensor(list(header), dtype=torch.uint8)
    torch.save(future, "future.ckpt")
    with pytest.raises(UsageError, match=r"version 9.*Upgrade"):
        SAC.load_from_checkpoint("future.ckpt")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"critic": {"num_critic": 3}}, "no setting num_critic. Did you mean num_critics"),
        ({"critic": {"target_subset": 3}}, "model.critic: target_subset"),
        ({"actor": {"activation": "relu7"}}, "actor.activation is 'relu7'. Choose from relu"),
        ({"actor": {"hidden": 64}}, "hidden must be a list"),
        ({"discount": 1.5}, "discount must be in"),
        ({"federation": {"proximal": 0.1}}, "set every"),
        ({"encoder": {"init_args": {"act": print}}}, "numbers, strings"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(UsageError, match=message):
        SAC(**settings)


def test_settings_may_be_dataclasses_or_dicts():
    assert SAC(critic=CriticSettings(tau=0.5)).hparams == SAC(critic={"tau": np.float64(0.5)}).hparams


def test_a_model_refuses_data_of_another_task():
    fit(model := tiny(), ReplayDataModule(logs()), steps=1)
    with pytest.raises(UsageError, match=r"trained on observation \(3,\).*has observation \(2,\)"):
        fit(model, online(Counter))
    with pytest.raises(UsageError, match="no networks yet"):
        SAC().encode(np.zeros(3))
