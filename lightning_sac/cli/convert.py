"""Convert a data set to another format."""

from lightning_sac.cli.parser import CommandParser
from lightning_sac.data import formats
from lightning_sac.data.clients import fleet
from lightning_sac.data.formats.arguments import add_read_arguments, read_options


def main(argv: list[str]) -> None:
    parser = CommandParser("convert", __doc__)
    parser.add_argument("source", help="a path, a Minari id or a Hugging Face data set id")
    parser.add_argument("target", help="the file (hdf5) or folder to write")
    parser.add_argument(
        "--format", choices=list(formats.WRITERS), help="default: hdf5 for a .h5 or .hdf5 target, else replay"
    )
    parser.add_argument(
        "--video", action="store_true", help="store LeRobot images as video: smaller, and lossy"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace a data set that is at the target")
    add_read_arguments(parser)
    arguments = parser.parse_args(argv)

    # Asked first, since reading may take minutes.
    format = formats.check_target(arguments.target, arguments.format, arguments.video, arguments.overwrite)
    recording = fleet.read(arguments.source, options := read_options(arguments))
    fleet.announce_columns(recording, options)
    formats.write(recording, arguments.target, format, arguments.video, arguments.overwrite)
    episodes, transitions = len(recording.episode_bounds()) - 1, int(recording.usable.sum())
    print(f"Wrote {transitions:,} transitions of {episodes:,} episodes to {arguments.target} as {format}.")
