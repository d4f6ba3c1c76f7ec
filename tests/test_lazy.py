import gc

import pytest

from lightning_sac.core.lazy import import_quickly


@pytest.mark.parametrize("collects", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_an_import_pauses_the_collector_and_leaves_it_as_it_was(tmp_path, monkeypatch, collects, frozen):
    (tmp_path / "telling.py").write_text("import gc\nraise LookupError(gc.isenabled())")
    monkeypatch.syspath_prepend(tmp_path)
    gc.unfreeze()  # A command that ran earlier in this process has frozen its objects.
    try:
        if not collects:
            gc.disable()
        if frozen:
            gc.freeze()
        with pytest.raises(LookupError, match="False"):
            import_quickly("telling")
        assert (gc.isenabled(), gc.get_freeze_count() > 0) == (collects, frozen)
    finally:
        gc.enable()
        gc.unfreeze()
