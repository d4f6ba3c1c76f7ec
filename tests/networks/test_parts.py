import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lightning_sac import UsageError
from lightning_sac.core.batch import RewardSummary
from lightning_sac.core.distributed import DistributedContext
from lightning_sac.core.spec import DataSpec, Feature, is_image
from lightning_sac.networks.actor import Actor
from lightning_sac.networks.encoders.joint import build_encoder
from lightning_sac.networks.ensemble import EnsembleLinear
from lightning_sac.networks.init import activation_init, orthogonal_init, output_init, reset_weights
from lightning_sac.networks.mlp import MLP
from lightning_sac.networks.modes import evaluating
from lightning_sac.networks.normalizers import (
    ActionScaler,
    ObservationNormalizer,
    RewardScale,
    RunningNormalizer,
)
from lightning_sac.settings import (
    ActorSettings,
    CameraSettings,
    EncoderSettings,
    NetworkSettings,
    NormalizationSettings,
)

T = torch.tensor


def actor_with(outputs, **settings):
    actor = Actor(1, 2, ActorSettings(hidden=(), norm="none", **settings))
    actor.mlp.output.weight.data.zero_()
    actor.mlp.output.bias.data.copy_(T(outputs))
    return actor


def test_a_saturated_squash_has_a_finite_log_probability_and_gradient():
    actor = actor_with([50.0, -50, 0, 0])
    action, log_prob = actor.sample(torch.ones(1, 1), torch.zeros(1, 2))
    log_prob.sum().backward()
    assert action.tolist() == [[1, -1]]
    assert log_prob.item() == pytest.approx(2 * (1.5 - 0.5 * math.log(2 * math.pi) + 100 - math.log(4)))
    assert actor.mlp.output.bias.grad.isfinite().all()


def test_without_the_squash_the_policy_is_a_plain_gaussian_with_clamped_log_std():
    actor, noise = actor_with([3.0, -1, 9, -0.5], squash=False), T([[0.3, -2.0]])
    action, log_prob = actor.sample(torch.ones(1, 1), noise)
    normal = torch.distributions.Normal(T([3.0, -1]), T([2.0, -0.5]).exp())
    torch.testing.assert_close(action, normal.mean + normal.stddev * noise)
    torch.testing.assert_close(log_prob, normal.log_prob(action).sum(1))
    assert actor(torch.ones(1, 1)).tolist() == [[3, -1]]


def test_a_fixed_std_is_used_as_given():
    action = actor_with([0.0, 1], std=0.25)(torch.ones(1, 1), torch.ones(1, 2))
    torch.testing.assert_close(action, T([[0.25, 1.25]]).tanh())


@pytest.mark.parametrize("norm", ["batch", "layer", "none"])
def test_ensemble_members_are_independent(norm):
    mlp, x = MLP(3, 2, NetworkSettings(hidden=(5, 4), norm=norm), members=3), torch.randn(6, 3)
    mlp(x)[1].square().sum().backward()
    assert all(not p.grad[[0, 2]].any() and p.grad[1].any() for p in mlp.parameters())
    assert not torch.equal(mlp(x)[0], mlp(x)[1])


def test_dropout_acts_in_training_only_and_the_final_activation_can_differ():
    settings = NetworkSettings(hidden=(32, 32), norm="none", dropout=0.5, final_activation="identity")
    mlp, x = MLP(3, 2, settings), torch.randn(6, 3)
    assert not torch.equal(mlp(x), mlp(x))
    mlp.output.eval()
    with evaluating(mlp):
        assert torch.equal(mlp(x), mlp(x))
        hidden = mlp.layers[0](x[None])
        assert hidden.min() == 0 > mlp.layers[1](hidden).min()
    assert (mlp.training, mlp.output.training) == (True, False)


def test_initialisations():
    ensemble = EnsembleLinear(2, 6, 4)
    orthogonal_init(ensemble, gain=2)
    torch.testing.assert_close(ensemble.weight @ ensemble.weight.mT, 4 * torch.eye(4).expand(2, 4, 4))
    layer = nn.Linear(400, 100)
    for activation in ("relu", "leaky_relu", "silu", "gelu", "tanh", "sigmoid"):
        activation_init(layer, activation)
        variance = 2 / 500 if activation in ("tanh", "sigmoid") else 2 / 400
        assert layer.weight.var().item() == pytest.approx(variance, rel=0.03)
        assert not layer.bias.any()
    output_init(layer)
    assert 2.9e-3 < layer.weight.abs().max() <= 3e-3


def test_resetting_draws_new_weights_by_the_same_scheme():
    mlp = MLP(3, 2, NetworkSettings(hidden=(5,)))
    mlp(torch.randn(8, 3))
    first = mlp.layers[0].linear.weight.clone()
    mlp.output.weight.data.fill_(1)
    reset_weights(mlp)
    assert not torch.equal(first, mlp.layers[0].linear.weight)
    torch.testing.assert_close(mlp.layers[0].linear.weight.norm(dim=-1), torch.ones(1, 5))
    assert mlp.output.weight.abs().max() <= 3e-3
    assert not mlp.input_norm.running_mean.any()


def spec_of(low=(-1.0,), high=(1.0,), mode="offline", **features):
    return DataSpec(features, (len(low),), list(low), list(high), mode=mode)


def test_asymmetric_and_equal_action_bounds():
    scaler = ActionScaler(spec_of([0.0, -3, 2], [5.0, 1, 2]))
    actions = scaler.to_environment(T([[-1.0], [0], [1]]).expand(3, 3))
    assert actions.tolist() == [[0, -3, 2], [2.5, -1, 2], [5, 1, 2]]
    assert scaler.to_unit(actions).tolist() == [[-1, -1, 0], [0, 0, 0], [1, 1, 0]]


@pytest.mark.parametrize(
    ("method", "expected"), [("auto", 1.5), ("mean_std", 1.5), ("min_max", -0.2), ("none", 4)]
)
def test_each_normalisation_and_a_constant_dimension(method, expected):
    spec = spec_of(x=Feature((2,), low=[0.0, 7.0], high=[10.0, 7.0], mean=[1.0, 7.0], std=[2.0, 0.0]))
    out = ObservationNormalizer(spec, NormalizationSettings(per_key={"x": method}))({"x": T([[4.0, 8.0]])})[
        "x"
    ]
    assert out[0].tolist() == pytest.approx([expected, 8 if method == "none" else 1])


def test_images_and_discrete_keys_are_normalised_whatever_the_default():
    spec = spec_of(
        camera=Feature((8, 8), "image", [0.0], [255.0]), gear=Feature((2,), "discrete", [1, 0], [3, 1])
    )
    normalizer = ObservationNormalizer(spec, NormalizationSettings("none"))
    out = normalizer({"camera": torch.full((1, 8, 8), 255, dtype=torch.uint8), "gear": T([[3, 0]])})
    assert out["camera"].unique().tolist() == [1]
    assert out["gear"].tolist() == [[0, 0, 1, 1, 0]]


def test_a_normalisation_without_statistics_or_key_is_refused():
    with pytest.raises(UsageError, match="mean_std normalisation of x needs a data set"):
        ObservationNormalizer(spec_of(x=Feature((2,))), NormalizationSettings("mean_std"))
    with pytest.raises(UsageError, match=r"no observation stat\. Did you mean state"):
        ObservationNormalizer(spec_of(state=Feature((2,))), NormalizationSettings(per_key={"stat": "none"}))


@given(st.integers(0, 100), st.integers(1, 6), st.floats(-1e3, 1e3))
def test_running_moments_are_those_of_all_batches(seed, batches, offset):
    values = np.random.default_rng(seed).normal(
        offset + np.arange(batches)[:, None, None], 2, (batches, 9, 3)
    )
    running = RunningNormalizer((3,))
    for batch in values:
        running.update(T(batch), DistributedContext())
    np.testing.assert_allclose(running.center, values.mean((0, 1)), atol=1e-3)
    np.testing.assert_allclose(running.spread, values.std((0, 1)), atol=1e-3)


def test_the_reward_scale_grows_while_values_press_and_rewards_allow_more():
    scale, seen = RewardScale(support=5, discount=0.9), RewardSummary(0.5, 5.0, 0.0, 2.0)
    scale.update(seen, rewards := T([0.0, 2.0]), T([0.0]), DistributedContext())
    assert scale.value == 1
    # No reward is negative, so this is not because the support is too narrow.
    scale.update(seen, rewards, T([-5.0]), DistributedContext())
    assert scale.value == 1
    for _ in range(300):
        scale.update(seen, rewards, 5 * scale.value[None], DistributedContext())
    assert 20 < 5 * scale.value < 23  # No return can exceed 2 / (1 - 0.9).


@pytest.mark.parametrize(
    "shape", [(84, 84, 3), (3, 20, 31), (9, 9), (2, 16, 12, 1), (4, 3, 16, 16), (9, 40, 40)]
)
def test_cameras_of_any_size_and_layout_join_a_state(shape):
    assert is_image(shape, np.dtype(np.uint8))
    encoder = build_encoder(
        {"a.camera": Feature(shape, "image"), "state": Feature((3,))}, EncoderSettings(7, 4), CameraSettings()
    )
    convolutions = [layer for layer in encoder.modules() if isinstance(layer, nn.Conv2d)]
    assert [(c.kernel_size[0], c.stride[0]) for c in convolutions] == [(7, 2), (5, 2), (3, 2), (3, 2)]
    assert convolutions[0].in_channels in (1, 2, 3, 9, 12)
    features = encoder({"a.camera": torch.randn(5, *shape), "state": torch.randn(5, 3)})
    assert features.shape == (5, 7)
    assert features.abs().max() < 1


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("no.such.Class", "Cannot import"),
        ("os.system", "not a subclass of Module"),
        ("torch.nn.Linear", "Cannot build"),
    ],
)
def test_a_bad_class_path_is_named(path, message):
    with pytest.raises(UsageError, match=message):
        build_encoder({"state": Feature((3,))}, EncoderSettings(class_path=path), CameraSettings())


def test_residual_blocks_add_to_their_input_and_end_in_an_rms_norm():
    settings = NetworkSettings(hidden=(3,), blocks=2, expansion=2, norm="none", output_init=None)
    mlp, x = MLP(4, 2, settings, members=2), torch.randn(5, 4)
    for parameter in mlp.parameters():
        parameter.data.normal_()
    for member in range(2):
        state = {name: value[member] for name, value in mlp.state_dict().items()}

        def linear(name, h, state=state):
            return h @ state[f"{name}.weight"].T + state[f"{name}.bias"]

        h = linear("layers.0.linear", x).relu()
        for block in ("layers.1", "layers.2"):
            h = h + linear(f"{block}.contract.linear", linear(f"{block}.expand.linear", h).relu()).relu()
        h = h / (h.square().mean(1, keepdim=True) + 1e-6).sqrt() * state["layers.3.weight"]
        torch.testing.assert_close(mlp(x)[member], linear("output", h))
    assert [tuple(weight.shape[1:]) for weight in mlp.unit_norm_weights()] == [(3, 4), *[(6, 3), (3, 6)] * 2]
