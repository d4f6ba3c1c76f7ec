"""A keyword in metadata is read in any letter case, and one that means nothing is named."""

import pytest

from lightning_sac.data import formats
from lightning_sac.errors import UsageError
from tests.data.formats.builders import CAMERA, edit_json, lerobot
from tests.data.formats.test_minari import written_by_minari

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("camera", ["image", "video"])
@pytest.mark.parametrize("spell", [str.upper, str.title, " {} ".format])
def test_lerobots_keywords_in_other_spellings(tmp_path, camera, spell):
    def respell(info):
        info["codebase_version"] = spell(info["codebase_version"])
        info["features"][CAMERA]["dtype"] = spell(camera)

    edit_json(lerobot(tmp_path, camera=camera) / "meta/info.json", respell)
    assert formats.read(tmp_path).observations[CAMERA].shape == (12, 16, 32, 3)


@pytest.mark.parametrize(
    ("camera", "dtype", "cause"),
    [
        ("image", "picture", "its dtype 'picture'"),
        ("image", "uint8", "declared as uint8, and its column holds struct"),
        ("image", None, "info.json does not declare it"),
        ("video", "mp4", "its dtype 'mp4'"),
        ("video", "image", "has no column"),
    ],
)
def test_a_camera_that_cannot_be_read_is_named_with_the_cause(tmp_path, camera, dtype, cause):
    def declare(info):
        del info["features"][CAMERA]
        info["features"] |= {CAMERA: {"dtype": dtype}} if dtype else {}

    edit_json(lerobot(tmp_path, camera=camera) / "meta/info.json", declare)
    with pytest.raises(UsageError, match=f"`{CAMERA}` cannot be read, because .*{cause}"):
        formats.read(tmp_path)


def test_minaris_keywords_in_capitals_and_spaces_that_say_nothing(tmp_path):
    path = written_by_minari(tmp_path / "set", "arrow") / "data/metadata.json"
    path.write_text(
        path.read_text().replace("Box", "BOX").replace("Dict", "dict").replace('"arrow"', '"Arrow"')
    )
    read = formats.read(tmp_path / "set")
    assert (read.observations["arm.0"].shape[1:], read.metadata.action_high) == ((2, 3), [2, 2])
    edit_json(path, lambda record: record.pop("observation_space"))
    with pytest.raises(UserWarning, match="`observations` is not declared"):
        formats.read(tmp_path / "set")
    path.write_text("")
    with pytest.raises(UsageError, match=r"metadata\.json is empty"):
        formats.read(tmp_path / "set")
