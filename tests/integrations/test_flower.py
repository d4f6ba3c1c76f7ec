"""Most tests call the sites in this process. The last one runs Flower's own programs."""

import json
import re
import shutil
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

pytest.importorskip("flwr")

from lightning_sac import SAC, Policy, ReplayBuffer, ReplayDataModule, UsageError
from lightning_sac.cli import main
from lightning_sac.data.clients.pooling import pool_specs
from lightning_sac.export.checkpoint import Header
from lightning_sac.integrations.flower import components, messages
from lightning_sac.integrations.flower.averaging import average
from lightning_sac.integrations.flower.local import LocalFederation, write_app
from lightning_sac.integrations.flower.server import Server, _checked
from lightning_sac.integrations.flower.settings import RunSettings
from lightning_sac.integrations.flower.site import Site
from tests.extensions.bases.support import SPEC
from tests.toys import differing, fit, logs, tiny_settings, weights

SETTINGS = tiny_settings(
    actor={"norm": "layer"}, critic={"norm": "layer"}, base={"width": 8}, backend="eager"
)
MODEL = partial(SAC, **SETTINGS)
STORED = Path(__file__).parents[1] / "released" / "version_3" / "flower"


def message(kind, content):
    metadata = SimpleNamespace(message_type=kind, src_node_id=1)
    return SimpleNamespace(metadata=metadata, content=content, has_error=lambda: False)


class DirectServer(Server):
    """It sends the real messages, without a network. The sites were `given` these, and `sent` those."""

    def __init__(self, sites, model=MODEL, **settings):
        super().__init__(None, RunSettings(**{"rounds": 2, "updates": 3} | settings), model)
        self.sites, self.sent = [Site.of({"dataset": path}, model, ReplayDataModule) for path in sites], []
        self.given = []

    def _wait_for(self, *_):
        return []

    def _ask(self, kind, order, checkpoint=None, strict=False):
        replies = {}
        self.given.append((order, checkpoint))
        for site in self.sites:
            values, update = components._work(site, message(kind, messages.pack(order, checkpoint)))
            answer = message(kind, messages.pack(values | {"name": site.name}, update))
            replies[site.name] = _checked(answer, checkpoint)[1]
        self.sent += replies.values()
        return replies


@pytest.fixture
def sites():
    logs(3, seed=0).save("small.h5")
    logs(9, seed=1).save("large.h5")
    return ["small.h5", "large.h5"]


def test_the_average_is_by_weight_and_keeps_constants():
    first = {"w": [torch.tensor([1.0, torch.inf, 0.1])], "step": 3}
    second = {"w": [torch.tensor([5.0, torch.inf, 0.1])], "step": 3}
    mean = average([first, second], [1, 3])
    assert torch.equal(mean["w"][0], torch.tensor([4.0, torch.inf, 0.1]))
    assert mean["step"] == 3


def test_the_statistics_are_those_of_the_pooled_rows_and_the_weights_a_mean_by_rows(sites):
    (server := DirectServer(sites)).run()
    shared, pooled = weights("federated/last.ckpt"), MODEL()
    fit(pooled, ReplayDataModule(sites), steps=1)
    for name, value in weights(pooled).items():
        if "normalizer" in name or "action_scaler" in name:
            torch.testing.assert_close(shared[name], value, msg=name)
    small, large = (reply.checkpoint["state_dict"] for reply in server.sent[-2:])
    name = "agent.critic.mlp.layers.0.linear.weight"
    assert not torch.equal(small[name], large[name])
    torch.testing.assert_close(shared[name], 0.25 * small[name] + 0.75 * large[name])
    assert torch.equal(small["agent.reward_scale.value"], large["agent.reward_scale.value"])


def test_nothing_that_a_site_sends_names_its_file_or_grows_with_its_rows(sites):
    (server := DirectServer(sites)).run()

    def sizes(value):
        if isinstance(value, dict | list | tuple):
            return [sizes(item) for item in (value.values() if isinstance(value, dict) else value)]
        return value.numel() if torch.is_tensor(value) else None

    assert ".h5" not in repr(server.sent)
    for small, large in zip(server.sent[::2], server.sent[1::2], strict=True):
        assert sizes(small) == sizes(large)


@pytest.mark.parametrize("personal", [False, True])
def test_a_run_resumes_exactly_and_its_checkpoint_is_an_ordinary_one(sites, personal):
    DirectServer(sites, output="whole", personal=personal).run()
    DirectServer(sites, rounds=1, personal=personal).run()
    (server := DirectServer(sites, personal=personal)).run()
    ((_, given),) = server.given
    assert not re.search("small|large", f"{server.given} {Header.of(given['state_dict'])}")
    assert not differing(weights("whole/last.ckpt"), weights("federated/last.ckpt"))
    assert Policy.load("federated/last.ckpt").spec.clients == (["large", "small"] if personal else [])
    data = ReplayDataModule(sites, personal=personal)
    assert fit(SAC(), data, steps=8, ckpt_path="federated/last.ckpt").global_step == 8


def test_a_stored_run_of_version_1_resumes(sites):
    shutil.copytree(STORED, "federated")
    DirectServer(sites).run()
    assert [
        json.loads(line)["updates"] for line in Path("federated/rounds.jsonl").read_text().splitlines()
    ] == [3, 6]


def test_sites_that_disagree_are_both_named(sites):
    other = ReplayBuffer()
    other.add(np.zeros(4), [0.0, 1.0], 1.0, np.ones(4), False, False)
    other.add(np.ones(4), [1.0, 0.0], 1.0, np.ones(4), True, False)
    other.save("other.h5")
    with pytest.raises(UsageError, match=r"small.*other"):
        DirectServer(["small.h5", "other.h5"]).run()


def test_columns_in_another_order_are_refused_also_from_a_site_that_comes_late():
    for name, header in (
        ("a", "cmd_left,cmd_right"),
        ("b", "cmd_left,cmd_right"),
        ("c", "cmd_right,cmd_left"),
    ):
        Path(f"{name}.csv").write_text(f"obs_0,{header},reward,terminated\n0.5,0,1,1,0\n1.5,1,0,2,1\n")

    def run(names, **settings):
        server = DirectServer([f"{name}.csv" for name in names], **settings)
        server.sites = [
            replace(s, arguments=s.arguments | {"read": {"action": "cmd_*"}}) for s in server.sites
        ]
        server.run()

    with pytest.raises(UsageError, match=r"order of the columns.*a has.*c has"):
        run("ac")
    run("ab", rounds=1)
    with pytest.raises(UsageError, match="order of the columns"):
        run("c")


def test_actions_outside_the_bounds_that_another_site_declares_are_refused():
    declared = replace(SPEC, bounds_from="metadata")
    narrow, wide = (replace(SPEC, bounds_from="data", action_high=[high]) for high in (0.5, 2.0))
    pooled = pool_specs({"a": narrow, "b": declared})
    assert (pooled.action_high, pooled.bounds_from) == ([1], "metadata")
    with pytest.raises(UsageError, match=r"b has actions.*that a declares"):
        pool_specs({"a": declared, "b": wide})


def test_an_update_that_is_not_finite_is_left_out(sites):
    (server := DirectServer(sites, rounds=1)).run()
    sent = torch.load("federated/last.ckpt")
    values, update = server.sent[-1]
    update["state_dict"]["agent.critic.mlp.layers.0.linear.weight"].fill_(torch.nan)
    with pytest.raises(UsageError, match=r"large is left out.*not finite"):
        _checked(message(messages.TRAIN, messages.pack(values, update)), sent)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["small.h5"], "is one data set"),
        (["small.h5", "large.h5", "--sites=3"], "only 2 data sets"),
        (["small.h5", "large.h5", "--rounds=0"], "rounds must be at least 1"),
        (["small.h5", "--write_app=app"], "each SuperNode names its own"),
        (["small.h5", "large.h5", "--config={trainer: {max_steps: 3}}"], "has trainer too"),
    ],
)
def test_a_mistake_is_reported_before_any_process_starts(sites, arguments, cause, capsys):
    with pytest.raises(SystemExit):
        main(["federate", *arguments])
    assert cause in capsys.readouterr().err


def test_the_app_for_real_sites_holds_no_secret_and_no_path(tmp_path):
    data = {"gym": {"kwargs": {"password": "hunter2"}}, "read": {"cache_dir": str(tmp_path / "cache")}}
    main(
        ["federate", "--write_app=app", f"--output={tmp_path}/out", f"--config={json.dumps({'data': data})}"]
    )
    written = "".join(path.read_text() for path in Path("app").iterdir())
    assert "cache_dir" in written
    assert not re.search(f"hunter2|{tmp_path}", written)


def test_supernodes_train_and_one_is_killed_and_returns(sites, tmp_path):
    folder = tmp_path / "run"
    write_app(folder / "app", SETTINGS, {}, RunSettings(rounds=100, updates=3, patience=20))

    def rounds():
        lines = (path.read_text() if (path := folder / "rounds.jsonl").exists() else "").split("\n")[:-1]
        return [list(json.loads(line)["sites"]) for line in lines]

    def wait_until(condition):
        deadline = time.monotonic() + 300
        while not condition():
            running = federation.processes["server"].poll() is None and time.monotonic() < deadline
            assert running, federation.log_of("server").read_text()
            time.sleep(0.2)

    with LocalFederation(folder) as federation:
        federation.start_link()
        for path in sites:
            federation.start_site(Path(path).stem, {"dataset": str(tmp_path / path)})
        federation.start_run(folder / "app")
        wait_until(rounds)
        links = [psutil.Process(own.pid) for name, own in federation.processes.items() if name != "server"]
        sockets = [socket for own in links for socket in own.net_connections() if socket.status == "LISTEN"]
        assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
        assert {own.environ()["FLWR_TELEMETRY_ENABLED"] for own in links} == {"0"}
        federation.kill("site-small")
        federation.start_site("small", {"dataset": str(tmp_path / "small.h5")})
        wait_until(lambda: len(rounds()) > 2 and "small" in rounds()[-1])
    kept = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".log"]
    assert not [path for path in kept if str(tmp_path).encode() in path.read_bytes()]
    assert rounds()[:2] == [["large", "small"], ["large"]]
    assert np.isfinite(Policy.load(folder / "last.ckpt")([1, 0, 0])).all()
