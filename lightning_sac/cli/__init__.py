"""The `lightning-sac` command. Each subcommand's module is imported only when it runs."""

import errno
import logging
import os
import sys
import warnings

from lightning_sac import __version__
from lightning_sac.cli.overview import TOPICS, overview
from lightning_sac.core.lazy import import_quickly
from lightning_sac.core.options import suggestion
from lightning_sac.errors import TrainingError, UsageError

TRAINER_COMMANDS = {
    "fit": "Train on a data set, in an environment or both. With no options it learns Pendulum-v1.",
    "validate": "Score a checkpoint on rollouts and on the val indices.",
    "test": "Score a checkpoint on rollouts and on the test indices.",
    "predict": "Write the action and Q-values of each data set row to a Parquet file.",
}
OTHER_COMMANDS = {
    "collect": "Roll out a checkpoint, or random actions, into a data set.",
    "act": "Step a robot at a fixed rate for a learner on another machine.",
    "partition": "Split a data set among clients and write the index pickles.",
    "inspect": "Describe a data set.",
    "convert": "Write a data set in another format.",
    "federate": "Train on several sites' logs with Flower, without moving the logs.",
    "classifier": "Train a classifier of success on a data set's frames, as a robot's reward.",
    "rank": "Order checkpoints by logs alone, without a simulator.",
    "export": "Write a policy as ONNX, as a torch.export program or as a safetensors folder.",
    "profile": "Measure a policy's size, latency and throughput.",
    "plot": "Draw the learning curves of runs.",
    "doctor": "Check this machine's devices and backends against the CPU's answers, and time them.",
}
MODULES = dict.fromkeys(["inspect", "convert", "classifier"], "datasets")
MODULES |= dict.fromkeys(["export", "profile", "rank"], "models")
"""Each of the other commands is a function of its name. Its module has that name too, or is given here."""
FILE_ERRORS = (
    *(errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EFBIG),
    *(errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG),
)
"""What the state of a disk or a folder causes. A traceback would add nothing."""


def main(argv: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if argv is None else argv
    command = arguments[0] if arguments else "--help"
    _show_messages()
    # As `python -m` does, so that "module:id" and `class_path` find the user's files. Installed packages win.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        if command in ("-h", "--help"):
            print(_usage())
        elif command == "--version":
            print(f"lightning-sac {__version__}")
        elif command in TRAINER_COMMANDS and {"-h", "--help"} & {*arguments} and arguments[-1] not in TOPICS:
            print(overview(command, TRAINER_COMMANDS[command]))
        elif command in TRAINER_COMMANDS:
            import_quickly("lightning_sac.cli.trainer").main(command, arguments[1:])
        elif command in OTHER_COMMANDS:
            module = import_quickly(f"lightning_sac.cli.{MODULES.get(command, command)}")
            getattr(module, command)(arguments[1:])
        else:
            known = TRAINER_COMMANDS | OTHER_COMMANDS
            raise UsageError(f"There is no command {command}.{suggestion(command, known)}\n\n{_usage()}")
    except Exception as error:
        message = _message(error)
        if message is None or os.environ.get("LIGHTNING_SAC_TRACEBACK"):
            raise
        print(f"error: {message}", file=sys.stderr)
        raise SystemExit(1) from None


def _message(error: BaseException) -> str | None:
    """The text of an error that the user can mend, even if jsonargparse or a spawned process wrapped it."""
    if isinstance(error, UsageError | TrainingError):
        return str(error)
    if isinstance(error, OSError) and error.errno in FILE_ERRORS:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    if type(error).__name__ == "MisconfigurationException":
        return str(error)
    if type(error).__name__ == "ProcessRaisedException":
        _, ours, rest = str(error).rpartition(f"\n{UsageError.__module__}.")
        return rest.partition(": ")[2].strip() if ours else None
    return _message(error.__cause__) if isinstance(error, ValueError) and error.__cause__ else None


def _usage() -> str:
    commands = "\n".join(f"  {name:<11} {text}" for name, text in (TRAINER_COMMANDS | OTHER_COMMANDS).items())
    return f"usage: lightning-sac COMMAND [options]\n\n{commands}\n\nCOMMAND --help lists its options."


class _Print(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), flush=True)


def _show_messages() -> None:
    logger = logging.getLogger("lightning_sac")
    if not logger.handlers:
        logger.addHandler(_Print())
        logger.setLevel(logging.INFO)
        logger.propagate = False
    warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
