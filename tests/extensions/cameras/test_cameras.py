"""Shifts, resizing, held actions, pixels from `render()`, and how often an image is encoded."""

from collections import Counter as Tally

import gymnasium as gym
import lightning
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lightning_sac import SAC, Policy, ReplayBuffer, ReplayDataModule, UsageError
from lightning_sac.cli import main
from lightning_sac.core.observations import resize_images
from lightning_sac.core.spec import Feature
from lightning_sac.data.replay.transforms import shifted
from tests.toys import Counter, Drawn, Spot, TwoCameras, differing, fit, last, tiny, trainer, weights

SMALL = {"random_steps": 8, "batch_size": 4, "eval_episodes": 1}
LAYOUTS = {"hw": (9, 12), "hwc": (9, 12, 3), "chw": (3, 9, 12), "fhwc": (2, 9, 12, 1), "fchw": (2, 3, 9, 12)}


@given(st.sampled_from(list(LAYOUTS)), st.integers(1, 10), st.integers(0, 1000))
def test_a_shift_is_a_crop_of_the_image_with_its_edges_repeated(layout, reach, seed):
    rng = np.random.default_rng(seed)
    images, offsets = (
        rng.integers(256, size=(3, *LAYOUTS[layout]), dtype=np.uint8),
        rng.integers(2 * reach + 1, size=(2, 3)),
    )
    result = shifted(torch.from_numpy(images), torch.from_numpy(offsets), reach).numpy()
    for image, ours, (down, right) in zip(images, result, offsets.T, strict=True):
        padded = np.pad(image, [(reach * (axis in "hw"),) * 2 for axis in layout], "edge")
        crop = {"h": slice(down, down + 9), "w": slice(right, right + 12)}
        np.testing.assert_array_equal(
            ours, padded[tuple(crop.get(axis, slice(None)) for axis in layout)], strict=True
        )


def test_each_training_image_gets_its_own_shift_and_states_and_the_replay_get_none():
    class Seen(SAC):
        def update_networks(self, batch, *rest):
            self.batch = batch
            return super().update_networks(batch, *rest)

    data = ReplayDataModule(env=TwoCameras, **SMALL | {"batch_size": 200})
    fit(model := Seen(camera={"shift": 1}, encoder={"channels": 2}), data, steps=1)
    places = [
        observation[key][..., 0].flatten(1).argmax(1)
        for observation in (model.batch.observation, model.batch.next_observation)
        for key in ("pixels.front", "pixels.wrist")
    ]
    assert all(set(own.tolist()) == {r * 32 + c for r in (4, 5, 6) for c in (6, 7, 8)} for own in places)
    assert len({tuple(own.tolist()) for own in places}) == 4
    assert (model.batch.observation["agent_pos"][:, 1] == 1).all()
    assert (data.replay.recording().observations["pixels.front"][:, 5, 7] == 255).all()


def test_with_shifts_a_resumed_run_equals_an_unbroken_one(tmp_path):
    main(["collect", "logs", "--env=tests.toys:Spot", "--steps=20"])

    def run(steps, root=None, ckpt_path=None):
        torch.manual_seed(0)
        model = tiny(camera={"shift": 2}, encoder={"channels": 2})
        return fit(model, ReplayDataModule("logs", batch_size=4), root, steps, ckpt_path)

    resumed = run(5, ckpt_path=last(run(3, tmp_path)))
    assert not differing(weights(resumed.lightning_module), weights(run(5).lightning_module))


@pytest.mark.parametrize("norm", ["batch", "layer"])
@pytest.mark.parametrize("shared", [True, False])
def test_each_image_passes_each_encoder_once_an_update(norm, shared):
    class Counting(lightning.Callback):
        def on_train_batch_start(self, trainer, pl_module, *_):
            if trainer.global_step == 0:
                return  # Every 16th update first checks the reward scale against a batch's values.
            self.images = Tally()
            for name, module in pl_module.named_modules():
                if type(module).__name__ == "CameraEncoder":
                    module.register_forward_hook(
                        lambda m, x, y, name=name: self.images.update({name: len(y)})
                    )

    model, seen = (
        tiny(critic={"norm": norm}, actor={"delay": 1}, encoder={"shared": shared, "channels": 2}),
        Counting(),
    )
    fit(model, ReplayDataModule(env=TwoCameras, **SMALL), steps=2, callbacks=[seen], limit_val_batches=0)
    assert list(seen.images.values()) == [2 * 4] * (2 if shared else 4)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("first", [False, True])
def test_resizing_matches_pillow_in_either_layout(dtype, first):
    picture = np.random.default_rng(0).integers(256, size=(40, 50, 3), dtype=np.uint8)
    expected = np.asarray(Image.fromarray(picture).resize((12, 10), Image.Resampling.BILINEAR))
    if first:
        picture, expected = picture.transpose(2, 0, 1), expected.transpose(2, 0, 1)
    result = resize_images(picture[None].astype(dtype), Feature(expected.shape, "image", resized=True))
    assert result.dtype == dtype
    np.testing.assert_allclose(result[0].astype(float), expected, atol=1.01)


def test_small_frames_are_stored_and_the_policy_takes_the_cameras_own(tmp_path):
    data = ReplayDataModule(env=TwoCameras, image_size=[12, 16], frame_stack=2, **SMALL)
    policy = Policy.load(last(fit(tiny(encoder={"channels": 2}), data, tmp_path, steps=2)))
    stored = {key: array[0] for key, array in data.replay.recording().observations.items()}
    assert stored["pixels.wrist"].shape == (12, 16, 3)
    action = policy(TwoCameras().reset()[0])
    policy.reset()
    np.testing.assert_array_equal(action, policy(stored))
    policy.export("policy.pt2")
    assert torch.export.load("policy.pt2").example_inputs[0][1].shape[1:] == (2, 12, 16, 3)


@pytest.mark.parametrize("loaded", [False, True])
def test_a_data_set_and_an_environment_of_other_sizes_meet_at_one(loaded):
    main(
        ["collect", "logs", "--env=tests.toys:TwoCameras", "--steps=6", "--image_size=20", "--format=lerobot"]
    )
    data = ReplayDataModule(
        ReplayBuffer.load("logs") if loaded else "logs", TwoCameras, image_size=8, **SMALL
    )
    fit(model := tiny(encoder={"channels": 2}), data, steps=2)
    shapes = [feature.shape for feature in model.agent.spec.observations.values()]
    assert sorted(shapes) == [(2,), (8, 8, 3), (8, 8, 3)]


@pytest.mark.filterwarnings("error::UserWarning:lightning_sac")
@pytest.mark.parametrize(("channels", "dtype"), [(6, np.uint8), (1, np.float32)])
def test_stereo_and_depth_frames_in_a_file_are_resized(channels, dtype):
    buffer, frame = ReplayBuffer(), np.ones((32, 32, channels), dtype)
    for reward in (0.0, 1.0):
        buffer.add(frame, np.float32([reward]), reward, frame, True, False)
    buffer.save("logs")
    (data := ReplayDataModule("logs", image_size=16)).setup()
    assert data.spec.observations["observation"].shape == (16, 16, channels)


def test_a_held_action_sums_rewards_and_stops_with_the_episode():
    env = Counter(length=5)
    data = ReplayDataModule(env=lambda: env, gym={"action_repeat": 2}, random_steps=5, batch_size=4)
    fit(model := tiny(), data, steps=1, limit_val_batches=0)
    assert data.replay.recording().rewards.tolist() == [1 + 2, 3 + 4, 5] * 2
    assert np.ravel(env.actions[:5]).tolist() == data.replay.recording().actions[[0, 0, 1, 1, 2], 0].tolist()
    assert model.to_policy().spec.action_repeat == 2
    with pytest.raises(UsageError, match="hold each action for 2 steps"):
        trainer().test(model, ReplayDataModule(eval_env=Counter), verbose=False)


@pytest.mark.parametrize("keep_state", [False, True])
def test_pixels_come_from_render_once_for_each_held_action(keep_state):
    data = ReplayDataModule(
        env=Drawn, gym={"pixels": True, "keep_state": keep_state, "action_repeat": 2}, **SMALL
    )
    fit(tiny(encoder={"channels": 2}), data, steps=1)
    observations = data.replay.recording().observations
    assert list(observations) == (["pixels", "state"] if keep_state else ["observation"])
    assert next(iter(observations.values()))[:4, 0, 0, 0].tolist() == [0, 80, 160, 0]


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        ({}, {"env": Counter, "gym": {"pixels": True}}, 'made with render_mode="rgb_array"'),
        ({}, {"env": Counter, "image_size": 16}, "image_size needs images"),
        ({}, {"env": Spot, "image_size": [16]}, r"one side or \[height, width\]"),
        ({}, {"env": lambda: gym.make_vec("Pendulum-v1"), "gym": {"action_repeat": 2}}, "vector environment"),
        ({}, {"env": Spot, "gym": {"keep_state": True}}, "with pixels only"),
        ({"camera": {"shift": 2}}, {"env": Counter}, "the observation has none"),
        ({"camera": {"shift": 2, "backbone": "a/b"}}, {"env": Spot}, "cannot be shifted"),
    ],
)
def test_mistakes_are_named(model, data, message):
    with pytest.raises(UsageError, match=message):
        fit(tiny(**model), ReplayDataModule(**data))
