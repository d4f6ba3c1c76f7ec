"""Train a classifier of success on a data set's frames, for the wrapper SuccessReward."""

from lightning_sac.cli.parser import CommandParser
from lightning_sac.core.options import fields_of
from lightning_sac.data.formats import ReadOptions
from lightning_sac.data.formats.arguments import add_read_arguments, read_options
from lightning_sac.envs.success import SuccessClassifier
from lightning_sac.utils.files import refuse_existing


def main(argv: list[str]) -> None:
    parser = CommandParser("classifier", __doc__)
    parser.add_argument("dataset", help="a path, a Minari id or a Hugging Face data set id")
    parser.add_argument("output", help="the safetensors file to write")
    parser.add_argument("--label", help="the column that is above 0 after a success (default: the reward)")
    parser.add_argument("--updates", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--overwrite", action="store_true", help="replace a file that is there")
    add_read_arguments(parser)
    options = parser.parse_args(argv)
    refuse_existing(options.output, options.overwrite)
    given = (fields_of(read_options(options)) or {}).items()
    read = {name: value for name, value in given if value != getattr(ReadOptions(), name)}
    classifier = SuccessClassifier.fit(
        options.dataset, options.label, updates=options.updates, seed=options.seed, **read
    )
    classifier.save(options.output, options.overwrite)
    scores = ", ".join(f"{name} {value:.0%}" for name, value in classifier.scores.items())
    print(f"Wrote {options.output}. On held-out episodes: {scores or 'no score, as they hold no success'}.")
