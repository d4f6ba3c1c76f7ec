"""Order models without a simulator, by fitted Q evaluation on logs with rewards."""

import json
import sys
from contextlib import redirect_stdout

import lightning_sac
from lightning_sac.cli.model_arguments import add_loading_arguments, find_model
from lightning_sac.cli.parser import CommandParser
from lightning_sac.data.formats.arguments import add_read_arguments, read_options
from lightning_sac.utils.display import print_table


def main(argv: list[str]) -> None:
    parser = CommandParser("rank", __doc__)
    parser.add_argument("models", nargs="+", help="checkpoints, last, best, safetensors folders or Hub ids")
    parser.add_argument("--dataset", required=True, help="a path, a Minari id or a Hugging Face data set id")
    parser.add_argument(
        "--index_dir", "--index-dir", help="hold out its validation rows, not every fifth episode"
    )
    parser.add_argument("--discount", type=float, help="default: that of the first model")
    parser.add_argument("--updates", type=int, default=2000, help="of the Q-functions (default: 2000)")
    parser.add_argument("--seed", type=int, default=0)
    add_loading_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON list")
    add_read_arguments(parser)
    options = parser.parse_args(argv)
    models = [find_model(name, options.root) for name in options.models]
    named = {name: getattr(options, name) for name in ("index_dir", "discount", "updates", "seed", "trust")}
    with redirect_stdout(sys.stderr):  # Only the result goes to a pipe.
        estimates = lightning_sac.rank(models, options.dataset, read=read_options(options), **named)
    given = dict(zip(map(str, models), options.models, strict=True))  # "last" stays so, and shows no folder.
    estimates = [estimate._replace(model=given[estimate.model]) for estimate in estimates]
    if options.json:
        print(json.dumps([estimate._asdict() for estimate in estimates], indent=2))
        return
    rows = (
        [e.model, f"{e.value:.4g}", f"{e.low:.4g} to {e.high:.4g}", f"{e.covered:.0%}"] for e in estimates
    )
    print_table(("Model", "Value", "90% interval", "Actions covered"), rows)
