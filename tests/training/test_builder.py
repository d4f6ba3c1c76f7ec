"""A model that is built before it meets its data gets the settings and the networks of that data."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from gymnasium import spaces
from lightning.pytorch.loggers import CSVLogger

from lightning_sac import SAC, DataSpec, ReplayDataModule
from lightning_sac.networks.encoders import Concatenate
from tests.toys import Sampled, differing, fit, last, logs, online, tiny, unit_box, weights

SPEC = DataSpec.from_spaces(spaces.Box(-200, 200, (3,)), unit_box(2))


def data():
    return ReplayDataModule(logs(), batch_size=8, action_low=-1, action_high=1)


def test_the_networks_follow_the_logs_and_not_those_of_the_spec(tmp_path):
    model = tiny(spec=replace(SPEC, mode="offline", forks=True), backend="eager")
    assert model.settings.base.kind == "flow"
    run = fit(model, data(), tmp_path, steps=1)
    assert (model.settings.base.kind, model.agent.base.model.flow) == ("gaussian", None)
    assert not differing(weights(model), weights(SAC.load_from_checkpoint(last(run))))


@pytest.mark.parametrize("offline", [{}, {"adaptive": True}], ids=["base", "adaptive"])
def test_a_federated_model_from_a_spec_resumes_exactly(tmp_path, offline):
    model = partial(tiny, spec=SPEC, offline=offline, federation={"every": 2}, backend="eager")
    torch.manual_seed(0)
    fit(whole := model(), data(), steps=5)
    torch.manual_seed(0)
    path = last(fit(model(), data(), tmp_path, steps=3))
    fit(resumed := SAC(), data(), steps=5, ckpt_path=path)
    assert not differing(weights(whole), weights(resumed))


def test_edits_of_the_settings_count_as_chosen():
    model = tiny(backend="eager")
    model.settings.normalization.per_key["arm.angles"] = "none"
    fit(model, online(partial(Sampled, spaces.Dict({"arm.angles": unit_box(2)}), unit_box(1))), steps=1)
    assert model.settings.normalization.per_key == {"arm.angles": "none"}


def test_the_loggers_get_the_defaults_that_the_task_decided(tmp_path):
    fit(tiny(backend="eager"), online(), steps=1, logger=(logger := CSVLogger(tmp_path)))
    logged = logger.experiment.hparams
    assert (logged["data.sampling.recency"], logged["data.random_steps"]) == (1, 11)
    assert logged["model.actor.noise_hold"] == 8


def test_an_added_encoder_part_keeps_earlier_edits():
    model = tiny(backend="eager")
    model.settings = replace(model.settings, n_step=2)
    model.add_encoder_part({"keys": ["observation"], "class_path": Concatenate}, [])
    fit(model, data(), steps=1)
    assert model.settings.n_step == 2


def test_a_subclass_may_have_a_controller_of_its_own():
    class Holder(SAC):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.controller = abs

    assert Holder().controller is abs
