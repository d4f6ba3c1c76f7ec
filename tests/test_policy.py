from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.loggers import CSVLogger

from lightning_sac import SAC, Policy, ReplayBuffer, ReplayDataModule, UsageError
from lightning_sac.callbacks import Profile
from lightning_sac.core.options import as_group, to_plain
from lightning_sac.core.spec import DataSpec, Feature
from lightning_sac.export.checkpoint import Header
from lightning_sac.export.folder import SavedModel
from lightning_sac.networks.agent import PolicyNetwork
from lightning_sac.settings import Settings
from tests.toys import Counter, Spot, differing, fit, logs, tiny, unit_box, weights

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ACTORS = st.fixed_dictionaries(
    {
        "hidden": st.lists(st.integers(1, 6), max_size=3),
        "norm": st.sampled_from(["batch", "none", "layer"]),
        "activation": st.sampled_from(["relu", "relu", "tanh"]),
        "squash": st.booleans(),
        "std": st.sampled_from([None, 0.3]),
    }
)


@settings(max_examples=60)
@given(ACTORS, st.sampled_from(["running", "none", "min_max"]), st.sampled_from([(), (1,), (2, 3)]))
def test_the_policy_acts_as_its_networks_do(actor, normalization, leading):
    features = {"a": Feature((2, 2), low=[-1.0] * 4, high=[3.0] * 4), "b": Feature((), low=[0.0], high=[1.0])}
    spec = DataSpec(features, (1, 2), [0.0, -3.0], [5.0, 1.0])
    chosen = as_group(Settings, {"actor": actor, "normalization": {"default": normalization}}, "model")
    torch.manual_seed(0)
    networks = PolicyNetwork(spec, chosen)
    for name, value in networks.state_dict().items():
        if value.is_floating_point() and "action_scaler" not in name:
            value.uniform_(*(0.5, 2) if name.endswith(("var", "spread")) else (-0.5, 0.5))
    state = {f"agent.{name}": value for name, value in networks.state_dict().items()}
    policy, rng = Policy(SavedModel(Header(spec, to_plain(chosen)), state)), np.random.default_rng(0)
    raw = {key: rng.normal(0, 9, (*leading, *feature.shape)) for key, feature in features.items()}
    expected = networks.act({key: raw[key].reshape(-1, *f.shape) for key, f in features.items()})
    action = policy.select_action(raw)
    assert (action.shape, action.dtype) == ((*leading, 1, 2), np.float32)
    assert action.ravel() == pytest.approx(expected.ravel(), abs=1e-4)


def test_a_policy_is_a_copy_and_says_what_it_expected():
    model, data = tiny(), ReplayDataModule(env=Counter, random_steps=9)
    fit(model, data, steps=1)
    policy = model.to_policy()
    before = policy([1, 2]), policy([1, 2], deterministic=False)
    fit(model, data, steps=3)
    assert model.to_policy()([1, 2]) != before[0] == policy([1, 2]) != before[1]
    with pytest.raises(UsageError, match=r"shape \(3,\); expected \(2,\)"):
        policy.select_action([1, 2, 3])
    with pytest.raises(UsageError, match=r"It has arm; expected observation \(2,\)"):
        policy.select_action({"arm": [1, 2]})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_profiling_leaves_the_episode_and_the_folder_as_they_were(device):
    model = tiny(actor={"output_init": 0.5})
    fit(model, ReplayDataModule(env=Spot, frame_stack=2, random_steps=9, batch_size=4), steps=1)
    policy, untouched = model.to_policy(device), model.to_policy(device)
    first, second = np.random.default_rng(0).integers(256, size=(2, 16, 16, 3), dtype=np.uint8)
    assert policy(first) == untouched(first)
    figures = policy.profile(batch_size=3, seconds=0.01)
    assert policy(second) == untouched(second)
    assert 0 < figures["latency_median_ms"] <= figures["latency_p99_ms"]
    assert not list(Path().iterdir())


def test_the_profile_callback_logs_and_changes_no_weight():
    def run(*callbacks):
        torch.manual_seed(0)
        model = tiny(actor={"norm": "none"}, base={"kind": "none"})
        fit(model, ReplayDataModule(logs()), steps=3, callbacks=list(callbacks), logger=CSVLogger("."))
        return weights(model)

    assert not differing(run(profile := Profile(seconds=0.01)), run())
    assert profile.results["parameters"] == (3 + 1) * 8 + (8 + 1) * 8 + (8 + 1) * 4
    assert "profile/latency_p99_ms" in Path("lightning_logs/version_0/metrics.csv").read_text()


def test_notebooks_show_tables():
    model, buffer = tiny(), logs()
    fit(model, ReplayDataModule(buffer), steps=1)
    buffer.save("<logs>")
    assert "observation: vector (3,)" in model.to_policy()._repr_html_()
    assert "120 of at most 120" in buffer._repr_html_()
    assert "0 of at most 5" in ReplayBuffer(5)._repr_html_()
    loaded = ReplayBuffer.load("<logs>")._repr_html_()
    assert "12 (12 truncated)" in loaded
    assert "&lt;logs&gt;" in loaded


@pytest.mark.parametrize("squash", [False, True])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int64])
def test_one_array_gets_the_action_of_a_list_and_is_left_as_it_was(squash, dtype):
    spec = DataSpec.from_spaces(unit_box(3), gym.spaces.Box(-0.3, 0.7, (2,)))
    policy = SAC(spec=spec, actor={"squash": squash, "output_init": 3.0}).to_policy()
    for state in np.random.default_rng(0).normal(0, 20, (20, 3)).astype(dtype):
        listed = state.tolist()
        action, expected = policy(state), policy(listed)
        assert (action.dtype, action.shape, state.tolist()) == (expected.dtype, expected.shape, listed)
        assert action == pytest.approx(expected, abs=1e-4)
        assert ((action >= np.float32(-0.3)) & (action <= np.float32(0.7))).all()
    for bad in (np.nan, np.inf, 1e39):
        with pytest.raises(UsageError, match="gives no action"):
            policy(np.array([0, bad, 0]))
