"""Most tests call the sites in this process. The last one runs Flower's own programs."""

import copy
import json
import os
import re
import shutil
import sys
import sysconfig
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from uuid import uuid4

import numpy as np
import psutil
import pytest
import torch

pytest.importorskip("flwr")

from flwr.app import Message
from flwr.supercore.task_identity import TaskIdentity

from lightning_sac import SAC, Policy, ReplayBuffer, ReplayDataModule, TrainingError, UsageError
from lightning_sac.cli import main
from lightning_sac.data.clients.pooling import pool_specs
from lightning_sac.export.checkpoint import Header
from lightning_sac.integrations.flower import apps, messages, server
from lightning_sac.integrations.flower.local import LocalFederation, write_app
from lightning_sac.integrations.flower.shared import RunSettings
from tests.extensions.bases.support import SPEC
from tests.forkserver import PYTHON
from tests.toys import differing, fit, logs, tiny_settings, weights

NORMED = {"norm": "layer"}
SETTINGS = tiny_settings(actor=NORMED, critic=NORMED, base={"width": 8, "updates": 5}, backend="eager")
MODEL = partial(SAC, **SETTINGS)
STORED = Path(__file__).parents[1] / "released" / "version_3" / "flower"
WEIGHT = "agent.critic.mlp.layers.0.linear.weight"


class Fleet:
    """Stands for Flower's grid, and calls each site's app at once. They were `given` these, and `sent` those.

    A node that has no data set is offline: it gets its message, and never answers.
    """

    def __init__(self, datasets, model=MODEL, **data):
        self.datasets, self.apps = (
            dict(enumerate(datasets, 1)),
            apps(model, partial(ReplayDataModule, **data)),
        )
        self.given, self.sent, self._replies = [], [], {}

    def run(self, **config):
        with pytest.MonkeyPatch.context() as patch:
            for name in ("_task_id", "_run_id", "_node_id"):
                patch.setattr(TaskIdentity, name, 1)
            patch.setattr(server, "POLL_SECONDS", 0)
            usual = {"sites": len(self.datasets), "rounds": 2, "updates": 3, "patience": 0}
            self.apps.server(self, SimpleNamespace(run_config=usual | config))
        return self

    def get_node_ids(self):
        return list(self.datasets)

    def push_messages(self, orders):
        self.given.append(messages.unpack(orders[0]))
        for order in orders:
            vars(order.metadata)["_message_id"] = uuid4().hex
            if dataset := self.datasets[order.metadata.dst_node_id]:
                self._replies[order.metadata.message_id] = reply = self.answer(order, str(dataset))
                self.sent += [] if reply.has_error() else [server.Reply(*messages.unpack(reply))]
        return [order.metadata.message_id for order in orders]

    def pull_messages(self, ids):
        return [self._replies.pop(name) for name in ids if name in self._replies]

    def answer(self, order, dataset):
        return self.apps.client(order, SimpleNamespace(node_config={"dataset": dataset}))


def rounds(folder="federated"):
    return [json.loads(line) for line in Path(folder, "rounds.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def stored_logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    logs(3, seed=0).save(folder / "small.h5")
    logs(9, seed=1).save(folder / "large.h5")
    return [folder / "small.h5", folder / "large.h5"]


@pytest.fixture
def sites(stored_logs):
    return [Path(shutil.copy(path, ".")).name for path in stored_logs]


@pytest.fixture(scope="module")
def whole(stored_logs, tmp_path_factory):
    """A run of two rounds: what was `sent`, its `last` checkpoint, and its folder after the `first` round."""
    return two_rounds(stored_logs, tmp_path_factory.mktemp("whole"))


def two_rounds(datasets, folder, **config):
    class Copying(Fleet):
        def push_messages(self, orders):
            if len(self.given) == 2:
                shutil.copytree(folder / "run", folder / "first")
            return super().push_messages(orders)

    fleet = Copying(datasets).run(output=str(folder / "run"), **config)
    return SimpleNamespace(sent=fleet.sent, last=folder / "run" / "last.ckpt", first=folder / "first")


def test_the_average_is_by_weight_and_keeps_constants():
    first = {"w": [torch.tensor([1.0, torch.inf, 0.1])], "step": 3}
    second = {"w": [torch.tensor([5.0, torch.inf, 0.1])], "step": 3}
    mean = server.average([(first, 1), (second, 3)])
    assert torch.equal(mean["w"][0], torch.tensor([4.0, torch.inf, 0.1]))
    assert mean["step"] == 3


def test_the_statistics_are_those_of_the_pooled_rows_and_the_weights_a_mean_by_rows(sites, whole):
    shared, pooled = weights(whole.last), MODEL()
    fit(pooled, ReplayDataModule(sites), steps=1)
    for name, value in weights(pooled).items():
        if "normalizer" in name or "action_scaler" in name:
            torch.testing.assert_close(shared[name], value, msg=name)
    small, large = (reply.checkpoint["state_dict"] for reply in whole.sent[-2:])
    assert not torch.equal(small[WEIGHT], large[WEIGHT])
    torch.testing.assert_close(shared[WEIGHT], 0.25 * small[WEIGHT] + 0.75 * large[WEIGHT])
    assert torch.equal(small["agent.reward_scale.value"], large["agent.reward_scale.value"])


def test_nothing_that_a_site_sends_names_its_file_or_grows_with_its_rows(whole):
    def sizes(value):
        if isinstance(value, dict | list | tuple):
            return [sizes(item) for item in (value.values() if isinstance(value, dict) else value)]
        return value.numel() if torch.is_tensor(value) else None

    assert ".h5" not in repr(whole.sent)
    for small, large in zip(whole.sent[::2], whole.sent[1::2], strict=True):
        assert sizes(small) == sizes(large)


@pytest.mark.parametrize("personal", [False, True])
def test_a_run_resumes_exactly_and_its_checkpoint_is_an_ordinary_one(sites, whole, personal, tmp_path):
    whole = two_rounds(sites, tmp_path, personal=True) if personal else whole
    shutil.copytree(whole.first, "federated")
    fleet = Fleet(sites).run(personal=personal)
    ((_, given),) = fleet.given
    assert not re.search("small|large", f"{fleet.given} {Header.of(given['state_dict'])}")
    assert not differing(weights(whole.last), weights("federated/last.ckpt"))
    assert Policy.load("federated/last.ckpt").spec.clients == (["large", "small"] if personal else [])
    data = ReplayDataModule(sites, personal=personal)
    assert fit(SAC(), data, steps=8, ckpt_path="federated/last.ckpt").global_step == 8


def test_a_stored_run_of_version_1_resumes(sites):
    shutil.copytree(STORED, "federated")
    Fleet(sites, partial(MODEL, base={"width": 8})).run()
    assert [record["updates"] for record in rounds()] == [3, 6]


def test_a_site_that_is_killed_misses_a_round_and_returns_as_a_new_node(sites, whole):
    class Flaky(Fleet):
        def push_messages(self, orders):
            ids = super().push_messages(orders)
            self.datasets[3] = "small.h5"
            return ids

    shutil.copytree(whole.first, "federated")
    Flaky([None, "large.h5"]).run(rounds=3)
    assert [list(record["sites"]) for record in rounds()] == [
        ["large", "small"],
        ["large"],
        ["large", "small"],
    ]


def test_sites_that_disagree_are_both_named(sites):
    other = ReplayBuffer()
    other.add(np.zeros(4), [0.0, 1.0], 1.0, np.ones(4), False, False)
    other.add(np.ones(4), [1.0, 0.0], 1.0, np.ones(4), True, False)
    other.save("other.h5")
    with pytest.raises(UsageError, match=r"other.*small"):
        Fleet(["small.h5", "other.h5"]).run()


def test_columns_in_another_order_are_refused_also_from_a_site_that_comes_late(capsys):
    for name, header in (
        ("a", "cmd_left,cmd_right"),
        ("b", "cmd_left,cmd_right"),
        ("c", "cmd_right,cmd_left"),
    ):
        Path(f"{name}.csv").write_text(f"obs_0,{header},reward,terminated\n0.5,0,1,1,0\n1.5,1,0,2,1\n")

    def run(names, **settings):
        Fleet([f"{name}.csv" for name in names], read={"action": "cmd_*"}).run(**settings)

    with pytest.raises(UsageError, match=r"order of the columns.*a has.*c has"):
        run("ac")
    run("ab", rounds=1)
    with pytest.raises(
        TrainingError, match=r"failed: c raised a UsageError. Its own output has the message.$"
    ):
        run("c")
    assert "order of the columns" in capsys.readouterr().err


def test_actions_outside_the_bounds_that_another_site_declares_are_refused():
    declared = replace(SPEC, bounds_from="metadata")
    narrow, wide = (replace(SPEC, bounds_from="data", action_high=[high]) for high in (0.5, 2.0))
    pooled = pool_specs({"a": narrow, "b": declared})
    assert (pooled.action_high, pooled.bounds_from) == ([1], "metadata")
    with pytest.raises(UsageError, match=r"b has actions.*that a declares"):
        pool_specs({"a": declared, "b": wide})


def test_an_update_that_is_not_finite_is_left_out(whole):
    class Diverged(Fleet):
        def answer(self, order, dataset):
            values, update = copy.deepcopy(whole.sent[-1])
            update["state_dict"][WEIGHT].fill_(torch.nan)
            return Message(messages.pack(values, update), reply_to=order)

    shutil.copytree(whole.first, "federated")
    with pytest.raises(TrainingError, match=r"large is left out.*not finite"):
        Diverged(["large.h5"]).run()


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


@pytest.fixture
def forked_apps(tmp_path_factory, monkeypatch):
    """Flower starts a program for each message. These ones need not import Lightning anew."""
    folder, programs = tmp_path_factory.mktemp("bin"), sysconfig.get_path("scripts")
    for name in ("flwr-serverapp", "flwr-clientapp"):
        (folder / name).write_text(f'#!/bin/sh\nexec "{PYTHON}" "{programs}/{name}" "$@"\n')
        (folder / name).chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(folder / "python"))  # Its folder is searched first.
    monkeypatch.setenv("PATH", programs, prepend=os.pathsep)


@pytest.mark.usefixtures("forked_apps")
def test_a_supernode_trains_on_flowers_own_runtime(sites, tmp_path):
    folder = tmp_path / "run"
    write_app(folder / "app", SETTINGS, {}, RunSettings(sites=1, rounds=1, updates=3))
    with LocalFederation(folder) as federation:
        federation.start_link()
        federation.start_site("small", {"dataset": str(tmp_path / "small.h5")})
        federation.start_run(folder / "app")
        federation.wait()
        links = [psutil.Process(federation.processes[name].pid) for name in ("superlink", "site-small")]
        sockets = [socket for link in links for socket in link.net_connections() if socket.status == "LISTEN"]
        assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
        assert {link.environ()["FLWR_TELEMETRY_ENABLED"] for link in links} == {"0"}
    assert not any(link.is_running() for link in links)
    kept = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".log"]
    assert not [path for path in kept if str(tmp_path).encode() in path.read_bytes()]
    assert [list(record["sites"]) for record in rounds(folder)] == [["small"]]
    assert np.isfinite(Policy.load(folder / "last.ckpt")([1, 0, 0])).all()
