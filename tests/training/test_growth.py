"""The defaults that follow from a run's limits, and from whether its episodes terminate."""

from functools import partial

import lightning
import pytest

from lightning_sac import SAC, Policy, ReplayDataModule
from lightning_sac.networks.mlp import MLP
from tests.toys import Counter, differing, fit, last, tiny, trainer, weights


class StopAt(lightning.Callback):
    def __init__(self, updates):
        self.updates = updates

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step >= self.updates


def counter(**options):
    return ReplayDataModule(env=Counter, random_steps=8, batch_size=4, **options)


def widths(model):
    (mlp,) = (module for module in model.agent.critic.modules() if isinstance(module, MLP))
    return [layer.linear.weight.shape[1] for layer in mlp.layers]


@pytest.mark.parametrize(
    ("limits", "data", "width"),
    [
        ({}, {}, 128),
        ({"steps": 49_000}, {}, 128),
        ({"steps": 50_000}, {}, 256),
        ({"max_epochs": 500}, {}, 512),
        ({"max_epochs": 500}, {"updates_per_epoch": 10}, 128),
        ({"max_time": {"minutes": 3}}, {}, 128),
        ({"max_time": {"minutes": 10}}, {"max_env_steps": 10**5}, 256),
        ({"max_time": {"hours": 1}}, {}, 256),
        ({"max_time": {"minutes": 3}}, {"max_env_steps": 10**6}, 128),
        ({}, {"max_env_steps": 10**5}, 256),
    ],
)
def test_the_nearest_limit_decides_the_widths(limits, data, width):
    run = trainer(**{"steps": -1} | limits, callbacks=[StopAt(1)], limit_val_batches=0)
    run.fit(model := SAC(backend="eager"), datamodule=counter(**data))
    assert widths(model) == [width, width]


@pytest.mark.parametrize(("first", "second", "width"), [(2, 10**6, 128), (10**5, 4, 256)])
def test_a_resume_with_another_budget_keeps_the_networks(tmp_path, first, second, width):
    options = {"limit_val_batches": 0, "root": tmp_path}
    path = last(fit(SAC(backend="eager"), counter(), steps=first, callbacks=[StopAt(2)], **options))
    assert Policy.load(path)([0.0, 1.0]).shape == (1,)
    run = fit(model := SAC(), counter(), steps=second, callbacks=[StopAt(4)], ckpt_path=path, **options)
    assert (widths(model), run.global_step) == ([width, width], 4)


@pytest.mark.parametrize("backend", ["eager", "auto"])
@pytest.mark.parametrize("terminates", [False, True])
def test_the_target_takes_the_minimum_once_an_episode_has_terminated(terminates, backend):
    def trained(**critic):
        lightning.seed_everything(0)
        data = ReplayDataModule(env=partial(Counter, terminates=terminates), random_steps=8, batch_size=4)
        fit(model := tiny(critic=critic, backend=backend), data, limit_val_batches=0)
        return weights(model)

    same, other = (None, 1) if terminates else (1, None)
    default = trained()
    assert differing(default, trained(target_subset=other))
    assert not differing(default, trained(target_subset=same))


def test_a_validation_before_the_fit_builds_the_same_networks():
    run, model = trainer(steps=10**5, callbacks=[StopAt(1)]), SAC(backend="eager")
    run.validate(model, datamodule=counter(), verbose=False)
    assert widths(model) == [256, 256]


@pytest.mark.parametrize(("grow", "width", "warm_up"), [(True, 256, 5000), (False, 128, 1000)])
def test_one_setting_turns_it_off(grow, width, warm_up):
    model, data = SAC(grow=grow, backend="eager"), ReplayDataModule(env=Counter, batch_size=4)
    fit(model, data, steps=10**5, callbacks=[StopAt(1)], limit_val_batches=0)
    assert (widths(model), len(data.replay)) == ([width, width], warm_up + 1)


def test_a_checkpoint_resumes_under_a_preset_that_turns_it_off(tmp_path):
    path = last(fit(tiny(), counter(), tmp_path, steps=2, limit_val_batches=0))
    assert fit(tiny(grow=False), counter(), steps=3, ckpt_path=path, limit_val_batches=0).global_step == 3
