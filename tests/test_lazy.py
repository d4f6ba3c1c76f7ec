import gc
import sys
from pathlib import Path

import pytest

from lightning_sac.core.lazy import import_quickly
from tests.forkserver import call


@pytest.mark.parametrize("collects", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_an_import_pauses_the_collector_and_leaves_it_as_it_was(tmp_path, collects, frozen):
    Path("telling.py").write_text("import gc\nraise LookupError(gc.isenabled())")

    def after_an_import():
        sys.path.append(str(tmp_path))
        gc.unfreeze()
        if not collects:
            gc.disable()
        if frozen:
            gc.freeze()
        with pytest.raises(LookupError, match="False"):
            import_quickly("telling")
        return gc.isenabled(), gc.get_freeze_count() > 0

    assert call(after_an_import) == (collects, frozen)
