"""Write a policy that takes raw observations and gives actions in the environment's units.

Of a personal model, it writes a folder with the policy of each client, unless --client names one.
"""

from pathlib import Path

from lightning_sac.cli.model_arguments import add_model_arguments, load_policy
from lightning_sac.cli.parser import CommandParser
from lightning_sac.errors import require
from lightning_sac.policy import FORMATS, Policy


def main(argv: list[str]) -> None:
    parser = CommandParser("export", __doc__)
    add_model_arguments(parser)
    parser.add_argument("output", help="the file (onnx, pt2) or folder (safetensors) to write")
    parser.add_argument("--format", choices=FORMATS, help="default: by the suffix; safetensors without one")
    parser.add_argument("--overwrite", action="store_true", help="replace an export that is there")
    options = parser.parse_args(argv)
    policy = load_policy(options)
    outputs, format = {options.output: policy}, options.format
    if policy.spec.clients:
        format = format or "safetensors"
        outputs = _of_each_client(policy, Path(options.output), format)
    for path, own in outputs.items():
        own.export(path, format, options.overwrite)
        print(f"Wrote {own} to {path}")


def _of_each_client(policy: Policy, folder: Path, format: str) -> dict[Path, Policy]:
    require(
        not folder.suffix, "The model has a policy for each client. Name a folder and --format, or --client."
    )
    suffix, clients = "" if format == "safetensors" else f".{format}", policy.spec.clients
    for client in clients:  # The names are from a stored file.
        require(
            client not in ("", "..") and Path(client).name == client,
            f"No file can be called {client!r}. Use --client.",
        )
    return {folder / f"{client}{suffix}": policy.for_client(client) for client in clients}
