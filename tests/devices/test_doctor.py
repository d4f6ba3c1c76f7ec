"""The checks of `doctor` on the accelerator."""

from lightning_sac import diagnosis
from lightning_sac.cli.doctor import Check, verdict


def test_the_device_gives_the_answers_of_the_cpu(device, on, with_graphs, monkeypatch):
    monkeypatch.setattr(diagnosis, "TIMED_SECONDS", 0)
    monkeypatch.setattr(diagnosis, "CLOUDS", (2, 200, 5))
    name, on_cpu = str(device), diagnosis.update("cpu", "eager")
    findings = diagnosis.update(name, "cuda_graph", on()), diagnosis.neighbours(name)
    for finding in (*findings, diagnosis.save_and_load(name, on())):
        assert verdict(Check("update", name), finding, on_cpu).startswith("ok, within")
