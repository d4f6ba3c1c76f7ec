"""Measure a policy's size, the latency of one action, and its throughput."""

import json

import torch

from lightning_sac.cli.model_arguments import add_model_arguments, load_policy
from lightning_sac.cli.parser import CommandParser
from lightning_sac.errors import UsageError


def main(argv: list[str]) -> None:
    parser = CommandParser("profile", __doc__)
    add_model_arguments(parser)
    parser.add_argument("--device", default="cpu", help="such as cuda (default: cpu)")
    parser.add_argument("--batch_size", type=int, default=256, help="for the throughput (default: 256)")
    parser.add_argument("--seconds", type=float, default=1.0, help="how long each is timed (default: 1)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args(argv)
    try:
        torch.zeros(1, device=options.device)
    except (RuntimeError, AssertionError) as error:
        raise UsageError(f"Cannot use the device {options.device}: {str(error).splitlines()[0]}") from None
    policy = load_policy(options, options.device)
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
