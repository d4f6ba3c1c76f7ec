"""A config means what it says, whether it is a file, a sub-config, a preset or a flag."""

import json
from pathlib import Path

import pytest
import torch
import yaml
from gymnasium.envs.classic_control import PendulumEnv
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.cli import LightningArgumentParser

from lightning_sac import SAC, ReplayBuffer, UsageError, presets
from lightning_sac.cli import main
from lightning_sac.cli.run_options import RunOptions
from lightning_sac.core.config_text import read_yaml, untyped, whole_number
from lightning_sac.core.configs import preset_file
from lightning_sac.core.options import dotted, nested

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

# Each option with a value as it is written, and what that means there.
MEANINGS = {
    "trainer.max_steps": ("1e6", 1_000_000),
    "trainer.min_steps": ("2.5E+3", 2500),
    "trainer.max_epochs": ("010", 10),
    "trainer.log_every_n_steps": ("09", 9),
    "trainer.val_check_interval": ("1e3", 1000),
    "trainer.limit_val_batches": ("1.0", 1.0),
    "trainer.limit_test_batches": ("5e-1", 0.5),
    "trainer.max_time": ("1:02:03:04", "1:02:03:04"),
    "trainer.default_root_dir": ("007", "007"),
    "trainer.enable_checkpointing": ("no", False),
    "trainer.devices": ("1", 1),
    "seed_everything": ("0123", 123),
    "model.critic.hidden": ("[1e2, 064, 1_000]", (100, 64, 1000)),
    "model.critic.lr": ("1e-3", 0.001),
    "model.critic.support": ("010", 10.0),
    "model.critic.bins": ("null", None),
    "model.actor.squash": ("Off", False),
    "model.normalization.per_key": (
        "{0: none, no: none, a.b: none}",
        dict.fromkeys(["0", "no", "a.b"], "none"),
    ),
    "data.dataset": ("1e3", "1e3"),
    "data.env": ("no", "no"),
    "data.index_dir": ("2024-01-02", "2024-01-02"),
    "data.clients": (
        "[7, 010, no, 1:30, 1e3, 0x1F, 1_0, 1.10, '3', true]",
        [7, "010", "no", "1:30", "1e3", "0x1F", "1_0", "1.10", "3", "true"],
    ),
    "data.buffer.capacity": ("1.0e+6", 1_000_000),
    "data.read.keys": ("[0, on, 1.50]", ["0", "on", "1.50"]),
    "data.read.episodes": ("[008, 010]", [8, 10]),
    "data.gym.kwargs": (
        "{g: 1e1, port: 010, wind: no, id: '010', word: 'no', time: 1:30, deep: {a: ['1e3', 1e3]}}",
        {"g": 10.0, "port": 10, "wind": False, "id": "010", "word": "no", "time": "1:30"}
        | {"deep": {"a": ["1e3", 1000.0]}},
    ),
}


def parse(*arguments):
    """The options of `fit`, and what --print_config or a run's config.yaml would hold."""
    options = RunOptions("fit", list(arguments))
    config = options.parse()
    return config, options.parser.dump(config, skip_unset=False)


def block(values, depth=0):
    return "".join(
        f"{'  ' * depth}{key}:"
        + (f"\n{block(value, depth + 1)}" if isinstance(value, dict) else f" {value}\n")
        for key, value in values.items()
    )


@pytest.mark.parametrize("form", ["flags", "repeated blocks", "dotted keys", "sub-configs"])
def test_the_option_decides_what_a_value_means(form):
    written = {name: text for name, (text, _) in MEANINGS.items()}
    arguments = ["--config", "run.yaml"]
    if form == "flags":
        arguments = [f"--{name}={text}" for name, text in written.items()]
    elif form == "repeated blocks":
        Path("run.yaml").write_text("".join(block(nested(*item)) for item in written.items()))
    elif form == "dotted keys":
        Path("run.yaml").write_text(block(written) + "model:\n  critic: {tau: 0.5}\ntrainer: {}")
    else:
        for group in ("trainer", "model", "data"):
            inner = {n.partition(".")[2]: text for n, text in written.items() if n.startswith(f"{group}.")}
            Path(f"{group}.yaml").write_text(block(inner))
        Path("run.yaml").write_text("seed_everything: 0123\nmodel: model.yaml\ndata: data.yaml")
        arguments += ["--trainer", "trainer.yaml"]
    config, saved = parse(*arguments)
    expected = {name: repr(value) for name, (_, value) in MEANINGS.items()}
    assert {name: repr(config[name]) for name in MEANINGS} == expected
    if form == "flags":
        Path("saved.yaml").write_text(saved)
        config, _ = parse("--config=saved.yaml")
        assert {name: repr(config[name]) for name in MEANINGS} == expected


def test_a_data_set_that_is_named_like_a_number_is_not_read_as_a_config():
    Path("007").write_text("state,action\n1,2\n")
    assert parse("--data.dataset", "007")[0].data.dataset == "007"


class Numbered(PendulumEnv):
    def __init__(self, serial, g):
        assert (type(serial), serial, g) == (str, "010", 9.5)
        super().__init__(g=g)


def test_values_reach_objects_and_the_checkpoint_as_plain_python_and_resume_unchanged():
    Path("run.yaml").write_text(
        """
        trainer:
          accelerator: cpu
          max_steps: 2e0
          logger: {class_path: CSVLogger, init_args: {save_dir: 1e3, name: no, version: 010}}
          callbacks:
            - {class_path: ModelCheckpoint, init_args: {every_n_train_steps: 1e0, filename: "{step}"}}
        model: {backend: eager}
        data: {random_steps: 1e1, batch_size: 08, gym: {max_episode_steps: 5, kwargs: {serial: "010"}}}
        """
    )
    main(["fit", "--config=run.yaml", "--data.gym.kwargs.g=9.5", f"--data.env={__name__}:Numbered"])
    path = Path("1e3/no/010/checkpoints/step=2.ckpt")
    assert torch.load(path, weights_only=True)["datamodule_hyper_parameters"]["batch_size"] == 8
    assert parse("--config=1e3/no/010/config.yaml")[0].trainer.logger.init_args.version == "010"
    main(["fit", f"--ckpt_path={path}", "--trust=yes", "--trainer.max_steps=3", "--trainer.accelerator=cpu"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data:\n  eval_episodes:\n", "data.eval_episodes is empty.*10"),
        ("model: {critic: {lr: ~}}", "model.critic.lr is empty"),
        ("model: {actor: {squash: ''}}", r"(?s)model\.actor\.squash.*empty"),
        ("model: {fast: false}", "does not accept option 'fast'"),
        (
            "trainer: {callbacks: {class_path: ModelCheckpoint, init_args: {save_top_k: }}}",
            "save_top_k is empty",
        ),
        ("data: {batch_size: 1:30}", "(?s)batch_size.*a whole number, not '1:30'"),
        ("data: {batch_size: 1.25e1}", "(?s)batch_size.*12.5"),
        ("model:\n  discount: 0,9", "(?s)discount.*a number, not '0,9'"),
        ("model:\n\tdiscount: 0.9", "run.yaml is not valid YAML in line 2"),
        ("model: {}\n---\ndata: {}", "run.yaml.*line 1 to 2.*single document"),
        ("model:\n  discount:\xa00.9\n  n_step: 2", "line 2: a no-break space"),
        ("# nothing yet", "run.yaml holds no options"),
        ("- model: {}", "run.yaml holds a list"),
        ("model: gone.yaml", "no config file at .*gone.yaml"),
        ("config: run.yaml", "run.yaml includes itself"),
        ("m\0o\0", "run.yaml.*Save it as UTF-8"),
    ],
)
def test_a_value_without_a_meaning_is_named(text, message):
    Path("run.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(UsageError, match=message):
        parse("--config=run.yaml")


def test_an_empty_block_changes_nothing_and_an_empty_option_is_none_where_that_is_allowed():
    Path("run.yaml").write_text(
        "trainer:\nmodel:\n  actor:\n  critic:\n    bins:\nmodel:\ndata: {gym: {kwargs: }}"
    )
    config, _ = parse("--model.actor.lr=0.5", "--config=run.yaml")
    assert (config.model.actor.lr, config.data.gym.kwargs, config.model.critic.bins) == (0.5, {}, None)


def test_a_key_with_two_values_is_refused():
    Path("run.yaml").write_text("model:\n  discount: 0.5\n  n_step: 2\nmodel:\n  discount: 0.7\n  n_step: 2")
    with pytest.raises(UsageError, match=r"run\.yaml: model.discount is given in line 2 and again in line 5"):
        parse("--config=run.yaml")


def test_a_flag_with_a_repeated_key_is_refused():
    with pytest.raises(UsageError, match=r"--data\.read\.keys: a is given in line 1 and again"):
        parse("--data.read.keys", "{a: x, a: y}")


def test_a_file_in_another_encoding_is_named():
    Path("run.yaml").write_text("model: other.yaml")
    Path("other.yaml").write_text("# réglages\ndiscount: 0.5", encoding="cp1252")
    with pytest.raises(UsageError, match=r"other\.yaml .*Save it as UTF-8"):
        parse("--config=run.yaml")


def test_a_fraction_in_quotes_is_named_where_no_type_says_that_it_is_a_number():
    with pytest.warns(UserWarning, match=r"'9\.81' is in quotes"):
        config, _ = parse("--data.gym={kwargs: {g: '9.81'}, max_points: '12'}")
    assert (config.data.gym.kwargs, config.data.gym.max_points) == ({"g": "9.81"}, 12)


@pytest.mark.filterwarnings("error")
def test_anchors_are_no_repetition_and_merging_leaves_them_alone():
    text = "a: &base {x: 1, y: 2}\nb: {<<: *base, y: 3}\nc: *base\nc: {z: 4}"
    assert untyped(read_yaml(text, "here")) == {
        "a": {"x": 1, "y": 2},
        "b": {"x": 1, "y": 3},
        "c": {"x": 1, "y": 2, "z": 4},
    }


def test_a_repeated_block_of_another_class_is_refused():
    with pytest.raises(UsageError, match="head is given in line 1 and again in line 2"):
        read_yaml("head: {class_path: A, init_args: {x: 1}}\nhead: {class_path: B}", "here")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_sub_configs_are_found_beside_their_config_and_decoded_like_it(encoding):
    files = {
        "lab/run.yaml": "# été\ndata: parts/data.yaml\ntrainer: {callbacks: [stop.yaml]}",
        "lab/parts/data.yaml": "env: Bräu-v0\nread: read.yaml",
        "lab/parts/read.yaml": "keys: [côté]",
        "lab/stop.yaml": "class_path: EarlyStopping\ninit_args: {monitor: durée}",
        "critic.yaml": "# µ\ntau: 0.5",
    }
    Path("lab/parts").mkdir(parents=True)
    for name, text in files.items():
        Path(name).write_text(text, encoding=encoding)
    config, _ = parse("--config", "lab/run.yaml", "--model.critic", "critic.yaml")
    assert (config.data.env, config.data.read["keys"], config.model.critic.tau) == ("Bräu-v0", ["côté"], 0.5)
    assert config.trainer.callbacks[0].init_args.monitor == "durée"


def test_presets_have_no_value_that_yaml_readers_disagree_on():
    for name in presets.names():
        text = preset_file(name).read_text(encoding="utf-8")
        assert repr(dotted(untyped(read_yaml(text)))) == repr(dotted(yaml.safe_load(text))), name


def test_the_other_commands_and_python_take_the_same_numbers():
    main(["collect", "logs", "--env=Pendulum-v1", "--steps=2e1", "--gym={max_episode_steps: 010}"])
    assert ReplayBuffer.load("logs").recording().truncated.nonzero()[0].tolist() == [9, 19]
    assert repr(SAC(schedule={"updates": 1e4}).settings.schedule.updates) == "10000"
    with pytest.raises(UsageError, match=r"critic\.tau is empty"):
        SAC(critic={"tau": None})


def test_a_parser_of_the_users_own_is_left_as_it_was():
    parser = LightningArgumentParser()
    parser.add_argument("--ids", type=list[int | str])
    assert parser.parse_args(["--ids=[010, 1:30]"]).ids == [8, 90]


@given(st.integers(-(10**9), 10**9), st.integers(0, 25), st.integers(0, 4))
def test_a_whole_number_is_exact_in_any_spelling(digits, exponent, padding):
    assert whole_number(f"{digits}e{exponent}") == digits * 10**exponent
    assert whole_number(f"{'0' * padding}{abs(digits)}") == abs(digits)


@given(
    st.lists(st.text("0123456789.:_-+exob", min_size=1, max_size=6) | st.sampled_from(["no", "On", ".inf"]))
)
def test_quoted_words_stay_text_through_reading_and_writing(words):
    assert untyped(read_yaml(yaml.safe_dump(read_yaml(json.dumps(words))))) == words
