from importlib import import_module

import pytest

PACKAGES = [
    "",
    ".callbacks",
    ".data",
    ".envs",
    ".export",
    ".networks",
    ".networks.encoders",
    ".plots",
    ".utils",
]


@pytest.mark.parametrize("name", PACKAGES)
def test_a_package_lists_and_gives_its_lazy_exports_and_no_other_name(name):
    package = import_module(f"lightning_sac{name}")
    assert package.__all__
    assert set(package.__all__) <= set(dir(package))
    assert [
        getattr(package, export).__name__.rpartition(".")[2] for export in package.__all__
    ] == package.__all__
    with pytest.raises(AttributeError, match="has no attribute 'absent'"):
        _ = package.absent
