import os
import subprocess
import sys
from functools import partial

import lightning
import pytest
import torch
from gymnasium import spaces
from torch.utils.data import DataLoader

from lightning_sac import SAC, DataSpec
from lightning_sac.callbacks import threads
from lightning_sac.networks import mlp
from tests.toys import At, Counter, Sampled, Spot, fit, logs, online, tiny, trainer, unit_box

CORES = 4


@pytest.fixture(autouse=True)
def count(monkeypatch):
    """A machine of four cores and eight CPUs on which nobody has chosen a count. torch's real one stays."""
    counts = [CORES]
    for name in threads.VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(threads, "SET_AT_IMPORT", False)
    monkeypatch.setattr(threads, "default_threads", lambda: CORES)
    monkeypatch.setattr(threads, "usable_cpus", lambda: 2 * CORES)
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    # The orthogonal one sets the count and puts it back, which is not the callback's doing.
    monkeypatch.setattr(mlp, "orthogonal_init", lambda layer: mlp.activation_init(layer, "relu"))
    return counts


def at_first_update(model, data):
    seen = []
    watch = At(0, lambda: seen.append(torch.get_num_threads()))
    fit(model, data, steps=1, limit_val_batches=0, callbacks=[watch])
    return seen[0]


def sized(width):
    return SAC(actor={"hidden": [width] * 2}, critic={"hidden": [width] * 2}, backend="eager")


@pytest.mark.parametrize(
    ("width", "rows", "env", "expected"),
    [
        (256, 256, Counter, 1),
        (512, 256, Counter, 2),
        (512, 16, Counter, 1),
        (1024, 256, Counter, CORES),
        (8, 4, Spot, CORES),
        (8, 4, partial(Sampled, spaces.Sequence(unit_box(3), stack=True)), CORES),
    ],
)
def test_the_count_follows_the_work_and_comes_back(width, rows, env, expected):
    assert at_first_update(sized(width), online(env, batch_size=rows)) == expected
    assert torch.get_num_threads() == CORES


@pytest.mark.parametrize(("cpus", "expected"), [(1, 1), (2, 1), (CORES, CORES - 1)])
def test_one_cpu_stays_free(monkeypatch, cpus, expected):
    monkeypatch.setattr(threads, "usable_cpus", lambda: cpus)
    assert at_first_update(sized(8), online(Spot)) == expected


def test_a_loader_of_the_users_tells_its_batch_size(count, monkeypatch):
    model = tiny(spec=DataSpec.from_spaces(unit_box(3), unit_box(2)), backend="eager")
    weights = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    monkeypatch.setattr(threads, "WORK_PER_THREAD", 10 * weights)
    trainer(steps=1).fit(model, DataLoader(logs(), batch_size=30))
    assert count == [CORES, 3, CORES]


@pytest.mark.parametrize("name", threads.VARIABLES)
def test_a_variable_is_respected(monkeypatch, name):
    monkeypatch.setenv(name, str(CORES))
    assert at_first_update(sized(8), online()) == CORES


def test_a_count_that_was_set_before_or_during_the_run_stays(count):
    fit(sized(8), online(), steps=2, callbacks=[At(1, partial(torch.set_num_threads, 3))])
    assert at_first_update(sized(8), online()) == 3
    assert count == [CORES, 1, 3]


def test_the_count_comes_back_after_an_exception(count):
    with pytest.raises(ZeroDivisionError):
        fit(sized(8), online(), callbacks=[At(1, lambda: 1 / 0)])
    assert count == [CORES, 1, CORES]


@pytest.mark.parametrize("by_user", [False, True])
def test_lightnings_share_for_each_rank_is_no_choice_of_the_users(monkeypatch, tmp_path, by_user):
    class Note(lightning.Callback):
        def on_train_start(self, trainer, pl_module):
            (tmp_path / f"{trainer.global_rank}.threads").write_text(str(torch.get_num_threads()))

    monkeypatch.setattr(threads, "SET_AT_IMPORT", by_user)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    torch.set_num_threads(2)
    fit(sized(8), online(), steps=1, devices=2, strategy="ddp_notebook", callbacks=[Note()])
    assert [path.read_text() for path in tmp_path.glob("*.threads")] == ["2" if by_user else "1"] * 2


def test_the_default_is_what_a_fresh_torch_has(monkeypatch):
    monkeypatch.undo()
    unset = {name: value for name, value in os.environ.items() if name not in threads.VARIABLES}
    command = [sys.executable, "-c", "import torch; print(torch.get_num_threads())"]
    assert int(subprocess.check_output(command, env=unset)) == threads.default_threads()
