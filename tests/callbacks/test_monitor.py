from pathlib import Path

import pytest
import yaml
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_sac import SAC
from tests.toys import fit, online, tiny


class OneByOne(TensorBoardLogger):
    def log_metrics(self, metrics, step=None):
        super().log_metrics(metrics | {"own": 1.0}, step)


def scalars(logger):
    events = EventAccumulator(logger.log_dir).Reload()
    return {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


@pytest.mark.parametrize("prefix", ["", "run"])
def test_tensorboard_reads_from_one_event_what_its_logger_would_write(tmp_path, prefix):
    loggers = [cls(tmp_path, cls.__name__, prefix=prefix) for cls in (TensorBoardLogger, OneByOne)]
    fit(tiny(backend="eager"), online(), steps=6, logger=loggers, log_every_n_steps=2, limit_val_batches=0)
    joined, expected = map(scalars, loggers)
    assert [step for step, _ in expected.pop("run-own" if prefix else "own")] == [0, 1, 2, 4, 6]
    assert len(expected) > 8
    assert joined == expected


def test_a_subclass_stores_each_setting_once_and_as_it_was_resolved(tmp_path):
    class Saving(SAC):
        def __init__(self, penalty=0.5, **kwargs):
            super().__init__(**kwargs)
            self.save_hyperparameters()

    logger = CSVLogger(tmp_path)
    fit(Saving(n_step=None, backend="eager"), online(), steps=1, logger=logger, limit_val_batches=0)
    stored = yaml.safe_load(Path(logger.log_dir, "hparams.yaml").read_text())
    named = {name: value for name, value in stored.items() if name.endswith(("n_step", "penalty"))}
    assert named == {"model.n_step": 3, "model.penalty": 0.5}
