"""`--config`: shipped presets by name, and files however an editor has encoded them."""

import codecs
from pathlib import Path

from lightning_sac.core.options import suggestion
from lightning_sac.errors import UsageError

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the presets inside the package, and a checkout beside it.
PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def resolve_configs(arguments: list[str]) -> list[str]:
    """The arguments with each config's name replaced by something that jsonargparse can read."""
    resolved = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        if argument.startswith("--config="):
            argument = f"--config={_resolve(argument.removeprefix('--config='))}"
        elif previous in ("--config", "-c"):
            argument = _resolve(argument)
        resolved.append(argument)
    return resolved


def _resolve(name: str) -> str:
    if name.lstrip().startswith("{"):
        return name
    path = Path(name).expanduser()
    if path.is_file():
        data = path.read_bytes()
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return data.decode("utf-16")
        try:
            return str(path) if data.isascii() else data.decode("utf-8-sig")
        except UnicodeDecodeError:
            return data.decode("cp1252", errors="replace")
    if path.exists() and not path.is_dir():
        return name  # A pipe, which can be read only once.
    presets = {preset.stem: preset for preset in sorted(PRESETS.glob("*.yaml"))}
    stem = name.removeprefix("configs/").removesuffix(".yaml")
    if stem not in presets:
        raise UsageError(
            f"The config {name} is neither a file nor a preset "
            f"({', '.join(presets)}).{suggestion(stem, presets)}"
        )
    return str(presets[stem])
