"""One model with a policy for each client."""

from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_sac import Policy, ReplayBuffer, ReplayDataModule, UsageError, rank
from lightning_sac.cli import main
from lightning_sac.core.spec import CLIENT_KEY
from lightning_sac.envs.drone import Drone
from tests.extensions.bases.support import BOUNDS, STATES, pushes
from tests.tasks.support import onnx_outputs
from tests.toys import Batches, fit, last, logs, tiny, write_indices


@pytest.mark.parametrize("devices", [1, 2])
def test_clients_that_act_differently_in_the_same_states_each_keep_their_way(tmp_path, devices):
    pushes(lambda *_: -0.5).save("logs/left.h5")
    pushes(lambda *_: 0.5).save("logs/right.h5")
    model, strategy = tiny(), "ddp_notebook" if devices > 1 else "auto"
    data = ReplayDataModule("logs", personal=True, batch_size=32, **BOUNDS)
    fit(model, data, steps=100, devices=devices, strategy=strategy)
    left, right = map(model.to_policy().for_client, ("left", "right"))
    assert left(STATES) == pytest.approx(-0.5, abs=0.1)
    assert right(STATES) == pytest.approx(0.5, abs=0.1)
    if devices == 1:
        exported = onnx_outputs(right, {"observation": STATES}, tmp_path)["action"]
        assert exported == pytest.approx(right(STATES), abs=1e-5)
        assert np.isfinite(rank([model.to_policy()], "logs", updates=2)[0].value)


def test_a_row_and_its_next_observation_have_their_clients_number_whichever_clients_are_chosen(tmp_path):
    train = {0: range(5), 7: range(20, 25), "b": range(40, 50)}
    splits, seen = write_indices(tmp_path / "splits", range(100, 120), train=train), Batches()
    data = ReplayDataModule(logs(), index_dir=splits, clients=[7, "b"], personal=True, history=2)
    fit(tiny(), data, steps=2, callbacks=[seen])
    rows = seen.column(lambda batch: batch.observation["observation"][:, -1, 0])
    expected = torch.where(rows >= 100, -1, torch.where(rows >= 40, 2, 1))
    assert torch.equal(seen.column(lambda batch: batch.observation[CLIENT_KEY][:, 0]), expected)
    assert torch.equal(seen.column(lambda batch: batch.next_observation[CLIENT_KEY][:, 0]), expected)


def test_the_commands_train_resume_test_predict_and_export_each_client(tmp_path, capsys):
    logs().save("logs.h5")
    write_indices(tmp_path / "splits", train={0: range(40), "b": range(40, 99)}, test={"b": range(100, 120)})
    data = ["--data.dataset=logs.h5", "--data.index_dir=splits", "--data.personal=true"]
    main(["fit", *data, "--trainer.accelerator=cpu", "--trainer.max_steps=2"])
    main(["fit", "--ckpt_path=last", "--trainer.max_steps=4"])
    main(["test", "--ckpt_path=last"])
    main(["predict", "--ckpt_path=last"])
    main(["export", "last", "own"])
    main(["export", "last", "b.pt2", "--client=b"])
    assert sorted(path.name for path in Path("own").iterdir()) == ["0", "b"]
    first, second = (Policy.load(f"own/{client}")([1, 0, 0]) for client in "0b")
    assert (first != second).all()
    program = torch.export.load("b.pt2").module()
    assert program(torch.tensor([[1.0, 0, 0]]))[0].numpy() == pytest.approx(second, abs=1e-5)
    with pytest.raises(SystemExit):
        main(["export", "last", "all.onnx"])
    assert "--client" in capsys.readouterr().err


def test_collect_plays_one_clients_policy(tmp_path):
    for seed in "01":
        main(["collect", f"logs/{seed}.h5", "--env=Pendulum-v1", "--steps=20", f"--seed={seed}"])
    path = last(fit(tiny(), ReplayDataModule("logs", personal=True), tmp_path, 2))
    command = ["collect", "own.h5", "--env=Pendulum-v1", "--steps=3", "--deterministic"]
    main([*command, f"--ckpt_path={path}", "--client=1"])
    row = ReplayBuffer.load("own.h5")[0]
    assert row["action"] == pytest.approx(Policy.load(path).for_client(1)(row["observation"]), abs=1e-5)


def test_each_mistake_is_named():
    fit(model := tiny(), ReplayDataModule({"a": logs(), "b": logs()}, personal=True), steps=1)
    with pytest.raises(UsageError, match="such as a, with for_client"):
        model.to_policy()([1, 0, 0])
    with pytest.raises(UsageError, match="no client c"):
        model.to_policy().for_client("c")
    with pytest.raises(UsageError, match=r"policies for the clients \['a', 'b'\]"):
        fit(model, ReplayDataModule({"a": logs(), "c": logs()}, personal=True))
    with pytest.raises(UsageError, match="and not c"):
        fit(model, ReplayDataModule({"c": logs()}, personal=["a", "b"]))
    with pytest.raises(UsageError, match="personal needs clients"):
        fit(tiny(), ReplayDataModule(logs(), personal=True))
    with pytest.raises(UsageError, match="Leave out env"):
        ReplayDataModule([logs(), logs()], eval_env="Pendulum-v1", personal=True)


@pytest.mark.parametrize("mass", [0.5, 2])
def test_a_drone_hovers_at_the_thrust_that_its_mass_needs(mass):
    env = Drone(mass)
    env.reset(seed=0)
    env._state[:] = 0
    observation, reward, *_ = env.step(np.array([0.4 * mass, 0]))
    assert observation == pytest.approx(0, abs=1e-6)
    assert reward == pytest.approx(1)
    assert env.step(np.zeros(2))[0][4] == pytest.approx(-9.81 * 0.05)
