"""Rows with pictures, as people save them."""

import io
import struct
import zlib

import datasets
import numpy as np
import PIL.Image
import pytest

from rlexp.datasets.picture_marks import readable
from rlexp.errors import RunError, UsageError
from rlexp.files import pictures
from rlexp.files.pictures import Picture
from rlexp.plan.compose import compose_config
from rlexp.plan.rows import read_training_rows
from tests.commands import write_lines
from tests.fixtures.viewers import data_url, file_of, image
from tests.rewards.judge_server import serving

A, B = image(0), image(1, (10, 30))
PART, ASKED = {"type": "image"}, {"type": "text", "text": "What?"}


def user(*content):
    return [{"role": "user", "content": list(content)}]


def items(file, *overrides):
    settings = "dataset=file", f"dataset.path={file}", "eval.every=0"
    return read_training_rows(compose_config([*settings, *overrides])).train


@pytest.fixture
def read(tmp_path):
    """Reads rows from a file that has a.png and b.png beside it."""
    A.save(tmp_path / "a.png")
    B.save(tmp_path / "b.png")

    def read(*rows, overrides=()):
        file = write_lines(tmp_path / "rows.jsonl", [{"answer": "1"} | row for row in rows])
        return items(file, *overrides)

    return read


def seen(item):
    return readable(item.prompt.transcript), [each.decode() for each in item.prompt.pictures]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "What?", "image": "a.png"},
        {"prompt": "<image>What?", "images": ["a.png"]},
        {"prompt": user(PART, ASKED), "image": "a.png"},
        {"prompt": user(PART | {"image": "a.png"}, ASKED)},
        {"prompt": user({"type": "image_url", "image_url": {"url": data_url(A)}}, ASKED)},
        {"prompt": [{"from": "human", "value": [PART | {"image": "a.png"}, ASKED]}]},
        {"prompt": "What?", "Images": [{"path": "a.png", "bytes": None}]},
        {"prompt": "What?", "image": data_url(A), "images": []},
    ],
)
def test_every_way_to_write_a_picture_gives_the_same_prompt(read, row):
    assert seen(*read(row)) == ("<image>What?", [A])


def test_several_pictures_keep_their_places_and_text_rows_stand_among_them(read):
    two = {"prompt": "Is <image> as <image>?", "images": ["b.png", "a.png"]}
    found = read(two, {"prompt": "Hello", "images": []}, {"prompt": "Hi", "images": None})
    assert list(map(seen, found)) == [("Is <image> as <image>?", [B, A]), ("Hello", []), ("Hi", [])]


def test_another_column_can_be_named(read):
    row = {"prompt": "What?", "photo": "a.png"}
    found = read(row, {"prompt": "Hi"}, overrides=["dataset.image_key=photo"])
    assert list(map(seen, found)) == [("<image>What?", [A]), ("Hi", [])]
    off = read({"prompt": "What?", "image": "gone.png"}, overrides=["dataset.image_key=false"])
    assert seen(*off) == ("What?", [])


def test_hugging_faces_folder_of_pictures_is_read(tmp_path):
    (folder := tmp_path / "train").mkdir()
    A.save(folder / "a.png")
    write_lines(folder / "metadata.jsonl", [{"file_name": "a.png", "prompt": "What?", "answer": 1}])
    assert seen(*items(tmp_path)) == ("<image>What?", [A])


def test_a_template_cannot_drop_a_picture(read):
    row = {"prompt": user(PART | {"image": "a.png"}, ASKED), "topic": "Cats"}
    with pytest.raises(UsageError, match="line 1: it has a picture in messages that the model"):
        read(row, overrides=["dataset.template='On {topic}'"])


def test_parquets_pictures_are_read_and_not_kept_in_memory(tmp_path):
    rows = [{"prompt": "<image>What?", "images": [each], "answer": "1"} for each in (A, B)]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "rows.parquet")
    found = items(tmp_path / "rows.parquet")
    assert list(map(seen, found)) == [("<image>What?", [A]), ("<image>What?", [B])]
    held = [each for item in found for each in (*item.prompt.pictures, *item.row.columns["images"])]
    assert not any(isinstance(each.source, bytes) for each in held)


def test_a_table_names_pictures_beside_it(read, tmp_path):
    (file := tmp_path / "rows.csv").write_text(
        'prompt,images,answer\nWhat?,"[""a.png""]",1\nHi,,2\n'
    )
    assert list(map(seen, items(file))) == [("<image>What?", [A]), ("Hi", [])]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_as_its_camera_says(kind):
    upright = PIL.Image.new("RGB", (32, 64), "blue")
    upright.paste("red", (0, 0, 32, 32))
    (exif := PIL.Image.Exif())[0x0112] = 6  # The sensor lay on its side.
    stored = upright.transpose(PIL.Image.Transpose.ROTATE_90)
    picture = Picture.of_bytes(file_of(stored, kind, exif=exif))
    assert picture.size == picture.decode().size == (32, 64)
    assert np.abs(np.asarray(picture.decode(), float) - np.asarray(upright)).mean() < 12


@pytest.mark.parametrize(
    ("stored", "options", "colour"),
    [
        (PIL.Image.new("L", (4, 4), 100), {}, (100, 100, 100)),
        (PIL.Image.new("I;16", (4, 4), 100 * 257), {}, (100, 100, 100)),
        (PIL.Image.new("1", (4, 4), 1), {}, (255, 255, 255)),
        (PIL.Image.new("P", (4, 4), (10, 20, 30)), {}, (10, 20, 30)),
        (PIL.Image.new("P", (4, 4), (10, 20, 30)), {"transparency": 0}, (255, 255, 255)),
        (PIL.Image.new("RGBA", (4, 4), (0, 0, 0, 0)), {}, (255, 255, 255)),
        (PIL.Image.new("LA", (4, 4), (0, 128)), {}, (127, 127, 127)),
        (PIL.Image.new("CMYK", (4, 4), (255, 0, 0, 0)), {"kind": "TIFF"}, (0, 255, 255)),
    ],
)
def test_any_kind_of_colour_becomes_what_a_viewer_shows(stored, options, colour):
    content = file_of(stored, **options)
    for picture in (
        Picture.of_bytes(content),
        Picture.of_image(PIL.Image.open(io.BytesIO(content))),
    ):
        assert picture.decode().getcolors() == [(16, colour)]


def header_of(width, height):
    """Returns a small PNG file that claims any size."""
    content, head = file_of(A), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return content[:12] + head + struct.pack(">I", zlib.crc32(head)) + content[33:]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"image": "gone.png"}, "column 'image' is missing: there is no file .*gone.png"),
        ({"images": ["a.png", "page.png"]}, "picture 2 in the column 'images' is not a whole file"),
        ({"image": "wide.png"}, "has 9,000 x 8,000 pixels, and the limit is 64,000,000"),
        ({"image": "vast.png"}, "has more than 64,000,000 pixels"),
        ({"image": "long.png"}, "bytes, and the limit is 67,108,864"),
        ({"image": 7}, "is a int, and not PIL's picture"),
        ({"prompt": "<image><image>", "image": "a.png"}, "placeholders .* is 2, and that of .* 1"),
        ({"prompt": "<image>", "images": ["a.png", "b.png"]}, "is 1, and that of pictures .* is 2"),
        ({"prompt": user(PART, ASKED)}, "image parts in its messages is 1, and .* is 0"),
        ({"image": "a.png", "images": ["b.png"]}, "each of the columns"),
    ],
)
def test_a_bad_picture_gets_its_row_and_its_cause(read, tmp_path, row, cause):
    (tmp_path / "page.png").write_text("<html>Not found</html>")
    (tmp_path / "wide.png").write_bytes(header_of(9000, 8000))
    (tmp_path / "vast.png").write_bytes(header_of(10**5, 10**5))
    with (tmp_path / "long.png").open("wb") as file:
        file.truncate(pictures.MAX_BYTES + 1)
    with pytest.raises(UsageError, match=f"rows.jsonl, line 2: .*{cause}"):
        read({"prompt": "Fine", "image": "a.png"}, {"prompt": "What?"} | row)


def test_no_address_is_fetched(read):
    with serving(lambda *_: "") as served:
        part = {"type": "image_url", "image_url": {"url": served.url}}
        for row in ({"prompt": "What?", "image": served.url}, {"prompt": user(part, ASKED)}):
            with pytest.raises(
                UsageError, match="line 1: .* is an address, and rlexp fetches none"
            ):
                read(row)


def test_a_pil_picture_is_known_by_its_pixels_however_they_are_compressed(monkeypatch):
    before, save = Picture.of_image(A), PIL.Image.Image.save
    monkeypatch.setattr(PIL.Image.Image, "save", lambda *a, **_: save(*a, compress_level=0))
    after = Picture.of_image(A)
    assert before == after != Picture.of_image(B) and before.content() != after.content()
    assert before.on_disk().decode() == after.on_disk().decode() == A


def test_a_file_that_changes_during_a_run_is_not_trained_on(read, tmp_path):
    (item,) = read({"prompt": "What?", "image": "a.png"})
    image(5).save(tmp_path / "a.png")
    with pytest.raises(RunError, match=r"a\.png has changed"):
        item.prompt.pictures[0].decode()
