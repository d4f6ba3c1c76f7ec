import av
import gymnasium as gym
import numpy as np
import pytest
from PIL import Image

from lightning_sac import ReplayDataModule, UsageError, plots
from tests.toys import Spot, fit, logs, tiny, write_indices


def test_clients_show_their_sizes_and_returns(tmp_path):
    write_indices(tmp_path, train={0: range(20), "arm": range(20, 30)}, test={"arm": range(30, 35)})
    sizes, scores = plots.clients(logs(), tmp_path).axes
    assert [bar.get_height() for bar in sizes.patches] == [20, 10, 0, 5]
    assert [label.get_text() for label in sizes.get_xticklabels()] == ["0", "arm"]
    assert scores.lines[-1].get_ydata() == pytest.approx([0.95, 2.95])


def test_the_map_shows_the_models_own_answers():
    model = tiny(backend="eager", actor={"output_init": 0.5}, critic={"output_init": 0.5})
    fit(model, ReplayDataModule(env="Pendulum-v1", random_steps=20), steps=2)
    figure = plots.value_map(model, (2, 0), base=[0, 0.5, 0], resolution=3)
    value, action = (axes.collections[0].get_array() for axes in figure.axes[:2])
    corner = [-1, 0.5, 8]  # The bottom right.
    assert action[0, 2] == pytest.approx(model(corner).item(), abs=1e-5)
    assert value[0, 2] == pytest.approx(model.q_values(corner, model(corner)).min().item(), abs=1e-3)
    assert figure._repr_png_().startswith(b"\x89PNG")
    for arguments, message in [((model, (0, 3)), "from 0 to 2"), ((model.to_policy(),), "needs the critics")]:
        with pytest.raises(UsageError, match=message):
            plots.value_map(*arguments)


def test_a_map_of_images_needs_observe():
    model = tiny(backend="eager")
    fit(model, ReplayDataModule(env=Spot, random_steps=9, batch_size=4), steps=1)
    with pytest.raises(UsageError, match="Give observe"):
        plots.value_map(model)


def test_a_cloud_has_its_nearest_neighbours_as_edges():
    edges = plots.point_cloud([[0, 0], [1, 0], [9, 9]], k=1, max_radius=2).axes[0].collections[0]
    assert np.array(edges.get_segments()).tolist() == [[[0, 0], [1, 0]], [[1, 0], [0, 0]]]


def test_a_video_has_every_frame_and_the_return():
    video = plots.rollout_video(lambda _: np.float32([2]), "Pendulum-v1", seed=3, max_steps=6, size=64)
    env = gym.make("Pendulum-v1")
    env.reset(seed=3)
    assert video.episode_return == pytest.approx(sum(env.step([2])[1] for _ in range(6)))
    assert video.frames.shape == (7, 64, 64, 3)
    assert "data:image/gif;base64,R0lG" in video._repr_html_()
    video.save("a.gif")
    video.save("a.mp4")
    with Image.open("a.gif") as gif, av.open("a.mp4") as mp4:
        assert (gif.n_frames, len(list(mp4.decode()))) == (4, 7)
    with pytest.raises(UsageError, match="rgb_array"):
        plots.rollout_video(lambda _: [0], env)
