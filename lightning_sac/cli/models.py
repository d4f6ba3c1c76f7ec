"""The commands on trained models."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import lightning_sac
from lightning_sac.cli.parser import CommandParser
from lightning_sac.core.config_text import read_options, untyped
from lightning_sac.errors import UsageError, require
from lightning_sac.export.checkpoint import find_checkpoint
from lightning_sac.policy import FORMATS, Policy
from lightning_sac.utils.display import print_table


def export(argv: list[str]) -> None:
    """Write a policy that takes raw observations and gives actions in the environment's units.

    Of a personal model, it writes a folder with the policy of each client, unless --client names one.
    """
    parser = CommandParser("export", export.__doc__)
    _add_model(parser)
    parser.add("output", "the file (onnx, pt2, c) or folder (safetensors) to write")
    parser.add("--format", "default: by the suffix; safetensors without one", choices=FORMATS)
    parser.switch("--overwrite", "replace an export that is there")
    options = parser.parse_args(argv)

    loaded = _load_policy(options)
    outputs, format = {options.output: loaded}, options.format
    if loaded.spec.clients:
        format = format or "safetensors"
        outputs = _of_each_client(loaded, Path(options.output), format)
    for path, policy in outputs.items():
        policy.export(path, format, options.overwrite)
        print(f"Wrote {policy} to {path}")


def profile(argv: list[str]) -> None:
    """Measure a policy's size, the latency of one action, and its throughput."""
    parser = CommandParser("profile", profile.__doc__)
    _add_model(parser)
    parser.add("--device", "such as cuda", "cpu")
    parser.add("--batch_size", "for the throughput", 256)
    parser.add("--seconds", "how long each is timed", 1.0)
    parser.switch("--json", "print one JSON object")
    options = parser.parse_args(argv)

    try:
        torch.zeros(1, device=options.device)
    except (RuntimeError, AssertionError) as error:
        raise UsageError(f"Cannot use the device {options.device}: {str(error).splitlines()[0]}") from None
    policy = _load_policy(options, options.device)
    metrics = policy.profile(options.batch_size, options.seconds)
    if options.json:
        print(json.dumps(metrics, indent=2))
        return
    print(
        f"{policy} on {options.device}\n"
        f"Parameters  {metrics['parameters']:,} ({metrics['size_mb']:.3g} MB)\n"
        f"One action  {metrics['latency_median_ms']:.3g} ms (median), "
        f"{metrics['latency_p99_ms']:.3g} ms (99th percentile)\n"
        f"Throughput  {metrics['actions_per_second']:,.0f} a second, in batches of {options.batch_size}"
    )


def rank(argv: list[str]) -> None:
    """Order models by trials in an environment, or by fitted Q evaluation on logs with rewards."""
    parser = CommandParser("rank", rank.__doc__)
    parser.add("models", "checkpoints, last, best, safetensors folders or Hub ids", nargs="+")
    parser.add(
        "--episodes", "with --env, the most in all (default: 30); with --dataset, those to read", nargs="+"
    )
    parser.add("--controller", "the present one, for the winner to meet: module:name, or a model")
    parser.add("--realtime", "an actor plays, as with --data.realtime: '{rate: 10}' or '{listen: 7400}'")
    parser.add("--discount", "default: that of the first model", type=float)
    parser.add("--updates", "of the Q-functions", 2000)
    parser.add("--seed", "for their first weights and their batches, or for the episodes", 0)
    parser.switch("--json", "print one JSON list")
    options, arguments = _parse_to_judge(parser, argv)

    models = [_find_model(name, options.root) for name in options.models]
    arguments |= {name: getattr(options, name) for name in ("discount", "updates", "seed")}
    controller = arguments["controller"] = options.controller and _find_model(
        options.controller, options.root
    )
    arguments["realtime"] = options.realtime and untyped(read_options(options.realtime, "--realtime"))
    with redirect_stdout(sys.stderr):  # Only the result goes to a pipe.
        found = lightning_sac.rank(models, **arguments)
    given = dict(zip([controller, *models], [options.controller, *options.models], strict=True))
    # "last" stays so, and shows no folder.
    found = [row._replace(model=given.get(row.model, row.model)) for row in found]
    if options.json:
        print(json.dumps([row._asdict() for row in found], indent=2))
    elif not options.dataset:
        _print_trials(found)
    else:
        rows = [
            (e.model, f"{e.value:.4g}", f"{e.low:.4g} to {e.high:.4g}", f"{e.covered:.0%}") for e in found
        ]
        print_table(("Model", "Value", "90% interval", "Actions covered"), rows)


def report(argv: list[str]) -> None:
    """Write an HTML page on a policy, beside the controller that made the logs."""
    parser = CommandParser("report", report.__doc__)
    parser.add("model", "a checkpoint, last, best, a safetensors folder or a Hub id")
    parser.add("--output", "the file to write", "report.html")
    parser.add("--episodes", "with --env, those to play (default: 10); else those to read", nargs="+")
    parser.switch("--overwrite", "replace a file that is there")
    options, arguments = _parse_to_judge(parser, argv)

    require(options.dataset, "A report needs the logs. Give --dataset.")
    model = _find_model(options.model, options.root)
    lightning_sac.report(model, output=options.output, overwrite=options.overwrite, **arguments)
    print(f"Wrote {options.output}")


def _parse_to_judge(parser: CommandParser, argv: list[str]) -> tuple[argparse.Namespace, dict[str, Any]]:
    """The options, and the arguments that say where a model is judged."""
    from lightning_sac.cli.datasets import DATASET, parse_with_read_flags  # The others here read no data set.

    parser.add("--dataset", DATASET)
    parser.add("--index_dir", "the clients' index pickles", alias="--index-dir")
    parser.add("--env", 'a Gymnasium id, "module:Class" or "module:function"')
    parser.add("--gym", "as --data.gym, such as '{max_episode_steps: 50}'", "{}")
    _add_loading_flags(parser)
    options = parse_with_read_flags(parser, argv, declared=["episodes"])
    arguments = {name: getattr(options, name) for name in ("dataset", "env", "trust")}
    arguments["gym"], read = untyped(read_options(options.gym, "--gym")), options.read
    if (options.env or not options.dataset) and read.episodes is not None:
        require(
            isinstance(read.episodes, list) and len(read.episodes) == 1, "With --env, --episodes is a number."
        )
        arguments["episodes"], read = read.episodes[0], replace(read, episodes=None)
    data = {"read": read if read != type(read)() else None, "index_dir": options.index_dir}
    return options, arguments | {name: value for name, value in data.items() if value is not None}


def _print_trials(trials: list[Any]) -> None:
    rows = [
        (t.model, f"{t.value:.5g}", str(t.episodes), f"{t.lead:.3g}", "yes" if t.clear else "no")
        for t in trials
    ]
    print_table(("Model", "Mean return", "Episodes", "The best model's lead", "Beyond noise"), rows)
    winner, *others = [trial for trial in trials if not trial.present]
    for rival in [trial for trial in trials if trial.present] or others[:1]:
        verdict = "is within noise of" if not rival.clear else "beats" if rival.lead > 0 else "loses to"
        print(f"{winner.model} {verdict} {rival.model}.")


def _add_model(parser: CommandParser) -> None:
    parser.add("model", "a checkpoint, last, best, a safetensors folder or a Hub id")
    parser.add("--client", "of a personal model: whose policy to take")
    _add_loading_flags(parser)


def _add_loading_flags(parser: CommandParser) -> None:
    parser.add("--root", "where last and best are looked for (default: lightning_logs)")
    parser.switch("--trust", "import the classes and functions that the model names")


def _find_model(name: str, root: str | None) -> str:
    return find_checkpoint(name, root) if name in ("last", "best") else name


def _load_policy(options: argparse.Namespace, device: str = "cpu") -> Policy:
    policy = Policy.load(_find_model(options.model, options.root), device=device, trust=options.trust)
    return policy if options.client is None else policy.for_client(options.client)


def _of_each_client(policy: Policy, folder: Path, format: str) -> dict[Path, Policy]:
    remedy = "Name a folder and --format, or --client."
    require(not folder.suffix, f"The model has a policy for each client. {remedy}")
    for client in policy.spec.clients:  # The names are from a stored file.
        is_file_name = client not in ("", "..") and Path(client).name == client
        require(is_file_name, f"No file can be called {client!r}. Use --client.")
    suffix = "" if format == "safetensors" else f".{format}"
    return {folder / f"{client}{suffix}": policy.for_client(client) for client in policy.spec.clients}
