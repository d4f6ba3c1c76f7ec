"""Where the presets are."""

from pathlib import Path

from lightning_sac.core.options import suggestion
from lightning_sac.errors import require

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the presets inside the package, and a checkout beside it.
PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def preset_names() -> list[str]:
    """The names of all presets."""
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def preset_file(name: str) -> Path:
    stem, known = name.removeprefix("configs/").removesuffix(".yaml"), preset_names()
    require(
        stem in known,
        f"The config {name} is neither a file nor a preset ({', '.join(known)}).{suggestion(stem, known)}",
    )
    return PRESETS / f"{stem}.yaml"
