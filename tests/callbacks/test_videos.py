import io
import os
import subprocess
import sys
from ctypes.util import find_library
from pathlib import Path

import av
import gymnasium as gym
import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_sac import ReplayDataModule, UsageError
from lightning_sac.callbacks import Videos
from lightning_sac.utils.remote import names_in
from tests.toys import Counter, Drawn, differing, fit, logs, tiny, weights

SMALL = {"random_steps": 4, "batch_size": 4, "eval_episodes": 1, "updates_per_epoch": 2}


def brightness(file):
    return [np.asarray(frame.convert("L")).max() for frame in ImageSequence.Iterator(Image.open(file))]


@pytest.mark.parametrize("options", [{}, {"pixels": True, "action_repeat": 2}])
def test_every_step_of_an_episode_goes_to_tensorboard_and_to_a_file(tmp_path, options):
    data, options = (
        ReplayDataModule(env=Drawn, gym=options, **SMALL),
        {"logger": True, "log_every_n_steps": 1},
    )
    run = fit(model := tiny(), data, tmp_path, steps=8, callbacks=[Videos(every=2)], **options)
    run.test(model, data, verbose=False)
    files = sorted(Path(run.log_dir, "videos").iterdir())
    assert [file.name for file in files] == ["test-00000008.gif", "val-00000004.gif", "val-00000008.gif"]
    events = EventAccumulator(run.log_dir).Reload()
    assert [event.step for event in events.Images("val/video")] == [4, 8]
    logged = io.BytesIO(events.Images("test/video")[0].encoded_image_string)
    assert brightness(logged) == brightness(files[0]) == [0, 40, 80, 120, 160, 200]


def test_filming_as_mp4_changes_no_weight():
    results = []
    for callbacks in ([], [Videos(format="mp4", dirpath="films")]):
        torch.manual_seed(0)
        fit(model := tiny(), ReplayDataModule(env=Drawn, **SMALL), steps=4, callbacks=callbacks)
        results.append(weights(model))
    assert not differing(*results)
    with av.open("films/val-00000004.mp4") as film:
        assert len(list(film.decode(video=0))) == 6


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (None, "give eval_env"),
        (Counter, "render_mode"),
        (lambda: gym.make_vec("Pendulum-v1"), "a vector one"),
    ],
)
def test_with_nothing_to_film_the_run_does_not_start(env, message):
    with pytest.raises(UsageError, match=message):
        fit(tiny(), ReplayDataModule(None if env else logs(), env), callbacks=[Videos()])


@pytest.mark.skipif(not find_library("OSMesa"), reason="needs libosmesa6")
def test_mujoco_is_filmed_without_a_display():
    env = {name: value for name, value in os.environ.items() if "DISPLAY" not in name and "_GL" not in name}
    film = "--trainer.callbacks+={class_path: lightning_sac.callbacks.Videos, init_args: {max_steps: 1}}"
    options = [f"--data.{name}={value}" for name, value in SMALL.items()]
    call = [
        sys.executable,
        "-m",
        "lightning_sac",
        "fit",
        "--data.env=InvertedPendulum-v5",
        "--trainer.max_steps=2",
    ]
    subprocess.run([*call, *options, "--model.backend=eager", film], env=env, check=True, timeout=300)
    (path,) = Path().rglob("*.gif")
    assert np.asarray(Image.open(path).convert("L")).std() > 5


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_an_environment_with_a_renderer_of_its_own_is_told_how_to_go_without_a_display():
    env = {name: value for name, value in os.environ.items() if "DISPLAY" not in name and "_GL" not in name}
    program = """
import mujoco
from lightning_sac.envs.make import GymSettings, make_one
make_one(lambda: mujoco.Renderer(mujoco.MjModel.from_xml_string("<mujoco/>")), GymSettings())
"""
    run = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True, timeout=60)
    assert "UsageError: The environment renders with MuJoCo, which found no display" in run.stderr


@pytest.mark.parametrize("root", ["runs", "memory://films"])
def test_two_runs_in_one_place_keep_their_own_videos(root):
    for _ in range(2):
        fit(tiny(), ReplayDataModule(env=Drawn, **SMALL), root, steps=4, callbacks=[Videos(every=2)])
    assert [names_in(f"{root}/{name}") for name in ("videos", "videos-v1")] == [["val-00000004.gif"]] * 2
