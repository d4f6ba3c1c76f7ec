"""The first page of help for the Trainer's commands, whose options would fill twenty screens."""

from lightning_sac.core.configs import preset_names

TOPICS = ("model", "data", "trainer", "all")

_CHECKPOINT = {"--ckpt_path PATH": "A file, last or best. It brings the settings of its run."}
_ROOT = {"--trainer.default_root_dir DIR": "Where runs are written, and where last and best are looked for."}
_EVALUATION = {
    "--data.eval_env ID": "The environment that scores the policy. By default, --data.env.",
    "--data.eval_episodes N": "Episodes in one evaluation.",
}
_DATASET = {
    "--data.dataset PATH": "Logs: LeRobotDataset, Minari, D4RL, robomimic or a Hub id.",
    "--data.index_dir DIR": "The clients' index pickles.",
}
_FIT = {
    "--data.env ID": "A Gymnasium id, module:id or module:Class.",
    **_DATASET,
    **_EVALUATION,
    "--config NAME": "A YAML file or a preset. It may be repeated, and later options win.",
    "--trainer.max_steps N": "Stop after so many updates.",
    "--data.max_env_steps N": "Stop after so many environment steps.",
    "--trainer.devices N": "Train on so many GPUs or processes.",
    "--seed_everything N": "The seed.",
    "--ckpt_path PATH": "Resume from a file, last or best.",
    "--init_from MODEL": "Start a new run from the weights of a checkpoint, a folder or a Hub id.",
    "--model CLASS": "Train a subclass of SAC, such as my_package.MySAC.",
}
_PREDICT = _CHECKPOINT | {"--data.dataset PATH": "The rows.", "--output FILE": "The Parquet file to write."}


def _common_options(command: str) -> dict[str, str]:
    return {"fit": _FIT, "predict": _PREDICT}.get(command, _CHECKPOINT | _EVALUATION | _DATASET) | _ROOT


def overview(command: str, description: str) -> str:
    options = "\n".join(f"  {flag:<31} {text}" for flag, text in _common_options(command).items())
    presets = f"Presets: {', '.join(preset_names())}.\n\n"
    return (
        f"usage: lightning-sac {command} [options]\n\n{description}\n\n{options}\n\n"
        f"{presets if command == 'fit' else ''}"
        f"For the other options, use --help with one of: {', '.join(TOPICS)}.\n"
        "--print_config writes them all as YAML."
    )
