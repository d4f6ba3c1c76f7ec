"""Corrections to the user's controller or to a saved policy."""

from itertools import count
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader, IterableDataset

from lightning_sac import SAC, Policy, UsageError, cli
from tests.extensions.bases.support import SPEC, STATES, Push, half_of_first, learned, pushes
from tests.tasks.support import onnx_outputs
from tests.toys import fit, last, logs, online, tiny, trainer


def corrected(policy, root=None, steps=2, env=Push, **base):
    model = tiny(base={"policy": policy, **base}, actor={"lr": 1e-2}, critic={"lr": 1e-2})
    fit(model, online(env, batch_size=32), root, steps, limit_val_batches=0)
    return model


@pytest.mark.parametrize("batched", [False, True])
def test_every_action_stays_within_the_scale_and_the_correction_uses_it(batched):
    env = Push()
    model = corrected(half_of_first, steps=500, env=lambda: env, scale=0.3, ramp_steps=100, batched=batched)
    states, actions = map(np.stack, zip(*env.played, strict=True))
    offsets = np.abs(actions - half_of_first(states))
    assert offsets.max() <= 0.3 + 1e-6
    assert offsets[:11].max() <= 0.3 / 4 + 1e-6  # Not even the warm-up is random.
    assert (model(STATES).numpy() - half_of_first(STATES)).mean() > 0.2


def test_the_bound_also_grows_on_a_stream_of_your_own():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(pushes(lambda state, _: half_of_first(state), rows=40))

    model = tiny(base={"policy": half_of_first, "ramp_steps": 5}, spec=SPEC)
    trainer(steps=5).fit(model, DataLoader(Stream(), batch_size=4))
    assert model.agent.base.least_room.item() == pytest.approx(0.2)


def test_before_training_it_acts_as_its_base():
    model = SAC(base={"policy": half_of_first}, spec=SPEC)
    assert model(STATES).numpy() == pytest.approx(half_of_first(STATES), abs=0.005)


def test_a_named_function_is_imported_only_with_trust(tmp_path):
    model = corrected(half_of_first, tmp_path)
    for load in (Policy.load, SAC.load_from_checkpoint):
        with pytest.raises(UsageError, match=r"tests\.extensions\.bases\.support.half_of_first"):
            load(last(model.trainer))
    for options in ({"trust": True}, {"base": half_of_first}):
        assert Policy.load(last(model.trainer), **options)(STATES) == pytest.approx(model(STATES).numpy())


def test_a_lambda_must_be_given_again(tmp_path):
    model = corrected(lambda _: [0.25], tmp_path)
    path = last(model.trainer)
    with pytest.raises(UsageError, match="Give it again"):
        Policy.load(path)
    with pytest.raises(UsageError, match="Give it again"):
        fit(SAC(), online(Push), steps=4, ckpt_path=path)
    assert Policy.load(path, base=lambda _: [0.25])(STATES) == pytest.approx(model(STATES).numpy())
    assert fit(SAC(base={"policy": lambda _: [0.25]}), online(Push), steps=4, ckpt_path=path).global_step == 4
    with pytest.raises(UsageError, match="calls your controller"):
        model.to_policy().export("policy.onnx")


@pytest.mark.parametrize("given", [str, Path, Policy.load], ids=["text", "path", "object"])
def test_a_saved_policy_is_frozen_and_travels_inside_the_model(tmp_path, given):
    first = learned(pushes(lambda state, _: half_of_first(state)), steps=5, root=tmp_path / "first")
    model = corrected(given(last(first.trainer)), tmp_path / "second", steps=6, scale=0.0)
    Path(last(first.trainer)).unlink()
    policy = Policy.load(last(model.trainer))
    assert policy(STATES) == pytest.approx(first(STATES).numpy(), abs=1e-6)
    assert fit(SAC(), online(Push), steps=8, ckpt_path=last(model.trainer)).global_step == 8
    if given is str:  # All three have stored the same networks.
        exported = onnx_outputs(policy, {"observation": STATES}, tmp_path)["action"]
        assert exported == pytest.approx(policy(STATES), abs=1e-5)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda _: [0, 0], r"must return actions of shape \(1,\)"),
        (lambda _: None, "base.policy"),
        (lambda _: [np.nan], "NaN or infinite"),
        (lambda _, calls=count(): [np.sin(next(calls))], "has a memory or is random"),  # noqa: B008
        ("missing.ckpt", "base.policy: .*missing.ckpt"),
        ("no_such_module:act", "no_such_module"),
    ],
)
def test_a_base_that_cannot_work_is_refused_with_the_cause(policy, message):
    with pytest.raises(UsageError, match=message):
        corrected(policy)


def test_a_saved_policy_of_another_task_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"base\.policy does not fit the task"):
        corrected(last(learned(logs(), steps=1, root=tmp_path).trainer))


def test_the_command_takes_a_function():
    base = "--model.base.policy=tests.extensions.bases.support:half_of_first"
    quick = (
        "--data.random_steps=4 --data.batch_size=4 --trainer.max_steps=2 --trainer.enable_progress_bar=false"
    )
    cli.main(["fit", "--data.env=tests.extensions.bases.support:Push", base, *quick.split()])
    stored = SAC.load_from_checkpoint(next(Path().rglob("last.ckpt")), trust=True).settings
    assert (stored.offline.fade_steps, stored.n_step) == (None, 8)
    cli.main(["test", "--ckpt_path=last", "--trust=true"])
    cli.main(["export", "last", "folder", "--trust"])
    assert Policy.load("folder", trust=True)(STATES) == pytest.approx(half_of_first(STATES), abs=0.051)
