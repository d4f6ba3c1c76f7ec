"""The model's defaults, as a table on `resolve`."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_sac import DataSpec, presets
from lightning_sac.core.options import dotted, to_plain
from lightning_sac.core.spec import Feature
from lightning_sac.defaults import Task, resolve

ONLINE = DataSpec({"observation": Feature((3,))}, (1,), [-1], [1])
LOGS = replace(ONLINE, mode="offline", logged_rows=5000)
GOALS = replace(ONLINE, goals=True)
CHOICES = replace(ONLINE, discrete_actions=[0])
CONTROLLER = {"base": {"policy": "module:function"}}

TABLE = [
    ({}, Task(ONLINE), {"discount": 0.99, "n_step": 3, "base.kind": "none", "schedule.updates": "auto"}),
    ({}, Task(ONLINE), {"offline.cloning": 0, "actor.q_reduction": "min", "updates_per_step": 1}),
    *(({}, Task(ONLINE, limit), {"discount": 0.99, "n_step": 1}) for limit in (10, 100)),
    *(({}, Task(ONLINE, limit), {"discount": 0.99, "n_step": 3}) for limit in (101, 10**6)),
    *(
        ({}, Task(GOALS, limit), {"discount": d})
        for limit, d in [(None, 0.95), (50, 0.95), (250, 0.98), (5000, 0.99)]
    ),
    ({}, Task(GOALS, 50), {"n_step": 3, "actor.noise_hold": 8, "critic.entropy_backup": False}),
    *(({"discount": discount}, Task(GOALS, 50), {"discount": discount}) for discount in (0, 0.9, 0.99)),
    *(
        (CONTROLLER, Task(ONLINE, limit), {"discount": d})
        for limit, d in [(200, 0.99), (600, 0.995), (1000, 0.997), (5000, 0.997)]
    ),
    (
        CONTROLLER,
        Task(ONLINE),
        {"n_step": 8, "base.scale": 0.2, "offline.cloning": 0.5, "offline.fade_steps": None},
    ),
    ({}, Task(CHOICES), {"actor.q_reduction": "mean", "critic.target_subset": 1}),
    ({}, Task(ONLINE, 200, num_envs=1024, batched=True), {"updates_per_step": 8 / 1024}),
    ({}, Task(ONLINE, 200, num_envs=1024), {"updates_per_step": 1}),
    ({}, Task(replace(ONLINE, mode="mixed")), {"n_step": 1, "base.kind": "none", "schedule.updates": None}),
    ({}, Task(LOGS), {"discount": 0.99, "n_step": 1, "schedule.updates": None}),
    ({}, Task(LOGS), {"base.kind": "gaussian", "base.deviations": 2, "base.updates": 5000, "base.played": 1}),
    ({}, Task(replace(LOGS, smooth=True)), {"base.kind": "flow", "base.noise": 1, "base.scale": 0.04}),
    ({}, Task(replace(LOGS, forks=True)), {"base.kind": "flow", "base.noise": 0, "base.deviations": 0.1}),
    ({}, Task(replace(LOGS, smooth=True, remembers=True)), {"base.kind": "gaussian", "base.deviations": 0.1}),
    ({}, Task(replace(LOGS, rewarded=False)), {"base.kind": "flow", "base.deviations": 0}),
    ({"base": {"chunk": 16}}, Task(LOGS), {"base.played": 8, "n_step": 8, "updates_per_step": 0.2}),
    ({"base": {"kind": "flow", "played": 2}}, Task(LOGS), {"base.chunk": 4, "updates_per_step": 0.8}),
    ({"base": {"kind": "none"}}, Task(LOGS), {"offline.adaptive": True, "offline.cloning": 0.07}),
    ({"actor": {"squash": False}}, Task(LOGS), {"base.kind": "none", "offline.adaptive": True}),
    *(
        ({"offline": o}, Task(LOGS), {"base.kind": "none"})
        for o in ({"cloning": 0}, {"adaptive": True}, {"cql": 1})
    ),
    (
        {"losses": [{"class_path": "my.Term"}], "actor": {"head": "my.Head"}},
        Task(LOGS),
        {"base.kind": "gaussian"},
    ),
    ({"actor": {"lr": 1e-3}, "critic": {"optimizer": "my.Adam"}}, Task(ONLINE), {"schedule.updates": "auto"}),
]


@pytest.mark.parametrize(("chosen", "task", "expected"), TABLE)
def test_the_task_decides_what_was_left_open(chosen, task, expected):
    values = dotted(to_plain(resolve(chosen, task)))
    assert {name: values[name] for name in expected} == expected


@given(st.sampled_from(TABLE), st.sampled_from(TABLE))
def test_resolved_settings_stay_as_they_are_whatever_the_environments(first, second):
    (chosen, task, _), other = first, second[1]
    resolved = to_plain(resolve(chosen, task))
    assert to_plain(resolve(resolved, other._replace(spec=task.spec))) == resolved


@pytest.mark.parametrize("name", ["sac", "redq", "droq", "crossq", "lerobot", "flashsac", "xqc", "ensemble"])
def test_a_papers_preset_has_the_papers_discount_and_schedule(name):
    settings = resolve(presets.load(name)[0]._builder.chosen, Task(GOALS, 50))
    assert settings.discount == 0.99
    assert settings.schedule.updates != "auto"
