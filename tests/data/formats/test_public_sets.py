"""Data sets that others published. They are not in the repository, so these tests skip without them."""

import numpy as np
import pytest

from lightning_sac import ReplayDataModule
from lightning_sac.data import formats
from lightning_sac.data.formats import ReadOptions
from lightning_sac.data.summary import summarize
from tests.toys import PUBLIC_DATA, fit, tiny

pytestmark = [
    pytest.mark.skipif(
        not PUBLIC_DATA.is_dir(), reason="set LIGHTNING_SAC_TEST_DATA to the folder of public data sets"
    ),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]
SETS = {
    "flat_h5_pendulum/pendulum_random_v1.1.0.h5": (500, 99_500, -1223.62),
    "flat_h5_pendulum/pendulum_v1.1.0.h5": (500, 99_500, -180.48),
    "minari_door_human": (25, 6_729, 802.81),
    "npz_sb_pendulum/expert_pendulum.npz": (100, 20_000, -149.87),
    "lerobot_v20_gr00t_picknplace": (5, 2_096, 1.0),
    "lerobot_v30_pendulum_video": (3, 125, -223.00),
    "lerobot_v30_pendulum_image": (3, 125, -223.00),
    "zarr_pusht": (206, 25_650, None),
    "lerobot_v21_tiny_image": (2, 6, None),
    "lerobot_v30_tiny_video": (2, 6, None),
}


@pytest.mark.parametrize("name", SETS)
def test_episodes_frames_and_return(name):
    summary = summarize(formats.read(PUBLIC_DATA / name, ReadOptions(image_size=32)))
    assert (summary["episodes"], summary["frames"], summary["mean_return"]) == pytest.approx(
        SETS[name], abs=0.005
    )


@pytest.mark.parametrize("name", [name for name, figures in SETS.items() if figures[2] is not None])
def test_those_with_rewards_train(name):
    data = ReplayDataModule(
        dataset=str(PUBLIC_DATA / name), read=ReadOptions(image_size=32, episodes=[0, 1]), batch_size=8
    )
    trainer = fit(model := tiny(backend="eager"), data, steps=2)
    assert trainer.global_step == 2
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_decoded_video_lines_up_with_its_lossless_twin():
    video, lossless = (
        formats.read(PUBLIC_DATA / f"lerobot_v30_pendulum_{kind}")
        .observations["observation.images.front"]
        .astype(np.int16)
        for kind in ("video", "image")
    )
    # The distance to the frame's twin and to the twins of the two frames on either side.
    distances = np.stack(
        [np.abs(video - np.roll(lossless, shift, 0)).mean(axis=(1, 2, 3)) for shift in range(-2, 3)]
    )
    twin, others = distances[2], np.delete(distances, 2, axis=0)
    assert twin.max() < 4
    assert 3 * twin.mean() < others.mean(axis=1).min()
    # Where the pendulum barely moves, the codec repeats the frame before, so a neighbour can tie.
    assert (twin < others.min(axis=0) + 0.5).all()
