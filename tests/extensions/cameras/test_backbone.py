"""Pretrained backbones. Tiny ones are made here, and the public ones are used where they can be had."""

import shutil
from functools import partial

import lightning
import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from lightning_sac import SAC, Policy, ReplayBuffer, ReplayDataModule, UsageError
from lightning_sac.cli import main
from lightning_sac.data.replay.ring import Layout, RingBuffer, Transitions
from lightning_sac.data.replay.storage import SampleWindow
from lightning_sac.extensions.cameras.data.features import select_features
from lightning_sac.extensions.cameras.networks import pretrained
from lightning_sac.extensions.cameras.networks.backbone import Backbone, load_pretrained
from lightning_sac.networks.parts import pretrained_parts
from tests.toys import Counter, Spot, TwoCameras, differing, fit, last, tiny, weights

SMALL = {"random_steps": 8, "batch_size": 4, "eval_episodes": 1}
TRANSFORMER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
CONFIGS = {
    "resnet": {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic"},
    "dinov2": TRANSFORMER | {"image_size": 12},
    "vit": TRANSFORMER | {"image_size": 12, "intermediate_size": 8},
}


def saved(kind="resnet"):
    torch.manual_seed(0)
    network = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **CONFIGS[kind]))
    network.save_pretrained("backbone")
    return network


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("kind", CONFIGS)
def test_it_starts_from_the_weights_and_a_checkpoint_needs_them_no_more(tmp_path, kind, frozen):
    before = weights(saved(kind))
    model = tiny(camera={"backbone": "backbone", "frozen": frozen, "lr": 1e-5})
    path = last(fit(model, ReplayDataModule(env=TwoCameras, frame_stack=2, **SMALL), tmp_path, steps=2))
    assert len(pretrained_parts(model)) == (1 if frozen else 2)
    for backbone in pretrained_parts(model):
        after = weights(backbone.network)
        assert bool(differing(before, after)) != frozen
        assert not [name for name in differing(before, after) if "running" in name]
        torch.testing.assert_close(after, before, atol=3e-5, rtol=0)
    shutil.rmtree("backbone")
    observation = TwoCameras().reset()[0]
    np.testing.assert_array_equal(Policy.load(path)(observation), model.to_policy()(observation))
    data = ReplayDataModule(env=TwoCameras, frame_stack=2, **SMALL)
    assert fit(SAC(), data, steps=3, ckpt_path=path).global_step == 3


def test_a_data_sets_frames_pass_a_frozen_backbone_once_and_give_what_raw_images_give():
    class Counting(lightning.Callback):
        frames = 0

        def on_train_start(self, trainer, pl_module):
            pl_module.agent.cameras.backbone.register_forward_hook(self.count)

        def count(self, module, inputs, output):
            self.frames += len(output)

        def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
            self.batch = batch

    saved()
    main(["collect", "logs", "--env=tests.toys:Spot", "--steps=10"])
    model, seen = tiny(camera={"backbone": "backbone"}), Counting()
    fit(model, ReplayDataModule("logs", batch_size=16, frame_stack=2), steps=20, callbacks=[seen])
    assert seen.frames == 20  # Ten episodes of one step, each with its last frame.
    logs = ReplayBuffer.load("logs").recording()
    rows = [logs.rewards.tolist().index(reward) for reward in seen.batch.reward.tolist()]
    raw = logs.observations["observation"][rows, None].repeat(2, 1)
    torch.testing.assert_close(
        model.encode(raw),
        model.agent.eval().encoder(model.agent.prepare(seen.batch.observation)),
        atol=1e-4,
        rtol=0,
    )


@given(st.integers(2, 12), st.lists(st.booleans(), min_size=1, max_size=40))
def test_features_follow_their_frames_as_the_ring_wraps_and_grows(capacity, ends):
    one, rng = np.zeros((1, 1), np.float32), np.random.default_rng(0)
    ring, episode = RingBuffer(capacity, Layout.like({"image": one}, one, one.dtype)), 0
    window = SampleWindow(select=partial(select_features, {"image": torch.neg}))
    for step, end in enumerate(ends):
        now, flag = one + step + 100 * episode, np.array([end])
        made = Transitions({"image": now}, now, now[0], {"image": now + 1}, flag, flag, {})
        ring.append(np.array([episode]), made)
        episode += end
        batch = ring.pool(window).read(rng.integers(ring.count - ring.size, ring.count, 8))
        assert torch.equal(batch.observation["image"], -batch.action)
        assert torch.equal(batch.next_observation["image"], -batch.action - 1)


@pytest.mark.parametrize("kind", ["resnet", "dinov2"])
def test_the_exported_graph_has_the_backbone(kind):
    saved(kind)
    fit(model := tiny(camera={"backbone": "backbone"}), ReplayDataModule(env=Spot, **SMALL), steps=2)
    (policy := model.to_policy()).export("policy.onnx")
    images = np.random.default_rng(0).integers(256, size=(7, 16, 16, 3), dtype=np.uint8)
    actions = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": images})[0]
    np.testing.assert_allclose(actions, policy(images), atol=1e-4)


@pytest.mark.parametrize(("name", "width"), [("timm/resnet18.a1_in1k", 512), ("facebook/dinov2-small", 384)])
def test_public_backbones_load_by_name(name, width):
    try:
        backbone = Backbone(pretrained.architecture_of(name))
    except UsageError as error:
        if "could not be downloaded" not in str(error):
            raise
        pytest.skip(str(error))
    untrained = weights(backbone.network)
    load_pretrained(backbone, name)
    assert len(differing(untrained, weights(backbone.network))) > 0.95 * len(untrained)
    assert backbone(torch.rand(2, 3, 64, 64)).shape == (2, 4 * width)


def test_a_stored_architecture_cannot_ask_for_code():
    asks = {"auto_map": {"AutoModel": "someone/repo--code.Model"}, "attn_implementation": "someone/kernel"}
    network = pretrained.build({"model_type": "dinov2", "num_channels": 3} | CONFIGS["dinov2"] | asks)
    assert type(network) is transformers.Dinov2Model
    assert "someone" not in f"{vars(network.config)}"


@pytest.mark.parametrize(
    ("config", "env", "message"),
    [
        (None, Counter, "there is no camera"),
        ("{", Spot, "config.json is damaged"),
        ('{"model_type": "bert"}', Spot, "takes images alone"),
        ('{"model_type": "swin", "num_channels": 3, "depths": [1, 1], "window_size": 1}', Spot, "each patch"),
        ('{"model_type": "dinov2", "num_channels": 3, "hidden_size": "n/a"}', Spot, "is not valid"),
        ('{"model_type": "mine"}', Spot, "does not know the model type mine"),
        ('{"architecture": "vgg16", "pretrained_cfg": {}}', Spot, "resnet18, .* are supported"),
        ('{"architecture": "resnet18", "pretrained_cfg": {}}', Spot, "weights do not fit"),
    ],
)
def test_mistakes_are_named(tmp_path, config, env, message):
    saved()
    if config:
        (tmp_path / "backbone/config.json").write_text(config)
    with pytest.raises(UsageError, match=message):
        fit(tiny(camera={"backbone": "backbone"}), ReplayDataModule(env=env))


def test_pickled_weights_are_not_opened(tmp_path):
    torch.save(saved().state_dict(), "backbone/pytorch_model.bin")
    (tmp_path / "backbone/model.safetensors").unlink()
    with pytest.raises(UsageError, match="no readable safetensors weights"):
        fit(tiny(camera={"backbone": "backbone"}), ReplayDataModule(env=Spot))
