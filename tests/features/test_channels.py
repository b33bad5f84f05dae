"""Images of many channels, in which only the fifth tells the classes apart."""

import cv2
import numpy as np
import pytest
import tifffile

import sightword
from sightword import Example
from sightword.cli import main
from sightword.images import Picture
from sightword.methods import create_method
from sightword.methods.channel_groups import ChannelGroupEncoder, adapt_to_channels
from sightword.methods.interface import Encoder
from sightword.runtime.errors import ImageError, UsageError

CHANNEL_NAMES = ["DAPI", "GFP", "RFP", "Cy5", "Cy7"]
SIDE = 112
MIN_CONTRAST = 75  # 100 levels of 255, in the three quarters of them below the shoulder
CENTERS = [(x, y) for x in (28, 84) for y in (28, 84)]


def make_noise(seed, side=SIDE, channels=5):
    """Return noise whose last channel is a hundred times fainter than the others."""
    bands = np.random.default_rng(seed).normal(0, 1, (channels, side, side))
    bands = np.array([cv2.GaussianBlur(band, (0, 0), 1) for band in bands])
    bands[:-1], bands[-1] = 30000 + 8000 * bands[:-1], 100 + 20 * bands[-1]
    return bands.astype(np.uint16)


def add_stripes(bands, mask, is_vertical=True):
    stripes = np.indices(mask.shape)[int(is_vertical)] // 3 % 2
    bands[-1] += (mask * (100 + 150 * stripes)).astype(np.uint16)
    return bands


def make_scene(seed):
    """Draw striped discs in the last channel, and two distractors in the first."""
    rng, bands = np.random.default_rng(seed), make_noise(seed)
    instance_ids, distractors = np.zeros((2, SIDE, SIDE), np.uint16)
    for index, center in enumerate(rng.permutation(CENTERS) + rng.integers(-9, 10, (4, 2))):
        cv2.circle(instance_ids if index < 2 else distractors, center.tolist(), 13, index + 1, -1)
    bands[0] += (distractors > 0) * np.uint16(15000)
    return add_stripes(bands, instance_ids > 0), instance_ids


def save_tiff(path, bands, names=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"axes": "CYX"} | ({"Channel": {"Name": names}} if names else {})
    tifffile.imwrite(path, bands, ome=True, photometric="minisblack", metadata=metadata)
    return path


def make_plane(bands):
    return sightword.open_planes(bands, "CYX")[0]


def make_crop(seed, is_vertical):
    return add_stripes(make_noise(seed, 48), np.ones((48, 48), bool), is_vertical)


@pytest.fixture(scope="module")
def crop_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("crops")
    for seed in range(8):
        save_tiff(
            directory / ("horizontal", "vertical")[seed % 2] / f"{seed}.tif",
            make_crop(seed, seed % 2),
            CHANNEL_NAMES,
        )
    return directory


def test_name_by_fifth_channel_is_correct_after_reload(crop_directory, method, tmp_path):
    sightword.train(crop_directory, method).save(tmp_path / "model")
    model = sightword.load(tmp_path / "model")
    assert [item["name"] for item in model.info()["channels"]] == CHANNEL_NAMES
    answers = [model.name(make_plane(make_crop(seed, seed % 2))).label for seed in range(20, 26)]
    assert answers == ["horizontal", "vertical"] * 3


@pytest.mark.slow
def test_detect_and_segment_by_fifth_channel_find_objects(method, tmp_path):
    for seed in range(6):
        bands, instance_ids = make_scene(seed)
        save_tiff(tmp_path / f"{seed}.tif", bands)
        tifffile.imwrite(tmp_path / f"{seed}_instances.tif", instance_ids)
    model = sightword.train(tmp_path, method)
    bands, instance_ids = make_scene(50)
    detections = model.detect(make_plane(bands))
    centers = [np.round(item.centroid).astype(int) for item in detections]
    assert sorted(instance_ids[y, x] for x, y in centers) == [1, 2]
    segmentation = model.segment(make_plane(bands))
    predicted = segmentation.labels == segmentation.classes.index("object")
    assert (predicted & (instance_ids > 0)).sum() > 0.7 * (predicted | (instance_ids > 0)).sum()


@pytest.mark.slow
def test_inspect_by_fifth_channel_locates_anomaly(method):
    model = sightword.train({"good": [make_plane(make_noise(seed)) for seed in range(3)]}, method)
    anomaly = cv2.circle(np.zeros((SIDE, SIDE), np.uint8), (70, 40), 8, 1, -1) > 0
    bands = make_noise(50)
    bands[-1, anomaly] = 300  # flat, as `phase` ignores contrast and noise has every phase
    result = model.inspect(make_plane(bands))
    assert result.flawed and result.score > model.inspect(make_plane(make_noise(50))).score
    y, x = np.unravel_index(result.heatmap.argmax(), result.heatmap.shape)
    assert np.hypot(x - 70, y - 40) < 16


@pytest.mark.parametrize("channel_spec", ["cy7,GFP", [5, 2], "5, 2"])
def test_selected_channels_in_other_order_are_matched_by_name(
    crop_directory, tmp_path, channel_spec
):
    model = sightword.train(crop_directory, "phase", channels=channel_spec)
    assert [item["number"] for item in model.info()["channels"]] == [5, 2]
    bands = make_crop(30, True)
    reversed_path = save_tiff(tmp_path / "turned.tif", bands[::-1], CHANNEL_NAMES[::-1])
    assert np.array_equal(
        model.open_image(reversed_path).read_all_channels(),
        model.open_image(make_plane(bands)).read_all_channels(),
    )
    assert (
        np.ptp(model.open_image(reversed_path).read_all_channels()[..., 0]) > MIN_CONTRAST
    )  # faint, but at full depth
    with pytest.raises(UsageError, match="needs the images"):
        model.with_settings(channels="1")


@pytest.mark.parametrize(
    ("names", "channel_spec"),
    [(["405", "488"], ""), (["405", "488"], "405,488"), (["a", "b"], "1,2"), (["DAPI", ""], "")],
)
def test_train_on_files_with_swapped_channels_matches_by_name(tmp_path, names, channel_spec):
    bands = make_crop(0, True)[-2:]
    paths = [
        save_tiff(tmp_path / "straight.tif", bands, names),
        save_tiff(tmp_path / "swapped.tif", bands[::-1], names[::-1]),
    ]
    model = sightword.train([(path, path.stem) for path in paths], "phase", channels=channel_spec)
    assert np.array_equal(*(model.open_image(path).read_all_channels() for path in paths))


def test_model_with_other_channels_raises_image_error(crop_directory, tmp_path):
    model, bands = sightword.train(crop_directory, "phase"), make_crop(30, True)
    for image, message in [
        (save_tiff(tmp_path / "fewer.tif", bands[:4]), "4 channels"),
        (save_tiff(tmp_path / "other.tif", bands, [*CHANNEL_NAMES[:4], "YFP"]), "YFP"),
        (np.zeros((48, 48, 3), np.uint8), "red, green, blue"),
    ]:
        with pytest.raises(ImageError, match=rf"{message}.*trained on 5 channels \(DAPI"):
            model.name(image)
        with pytest.raises(ImageError, match=message):
            model.teach([(image, "new")])
    gray = sightword.train([(make_crop(n, n)[-1], str(n)) for n in (0, 1)], "phase")
    for count in 3, 5:
        with pytest.raises(ImageError, match=f"{count} channels.*gray images"):
            gray.name(make_plane(bands[:count]))


def test_cli_channels_option_selects_channels(crop_directory, tmp_path, capsys):
    arguments = [
        "train",
        str(crop_directory),
        "-o",
        str(tmp_path / "model"),
        "--method",
        "phase",
        "--channels",
    ]
    assert main([*arguments, "6"]) == 2 and "no channel '6'" in capsys.readouterr().err
    assert main([*arguments, "4-5"]) == 0
    assert [
        c["name"] for c in sightword.load(tmp_path / "model").info()["channels"]
    ] == CHANNEL_NAMES[3:]


def test_value_range_with_hot_pixel_keeps_faint_channel_after_teach():
    images = [make_crop(seed, seed) for seed in (0, 1)]
    images[0][-1, 5, 5] = 65535
    model = sightword.train([(make_plane(item), str(n)) for n, item in enumerate(images)], "phase")
    before = model.open_image(make_plane(images[1])).read_all_channels()
    assert np.ptp(before[..., 4]) > MIN_CONTRAST
    bright = make_crop(2, True)
    bright[-1] *= 20
    extended = model.teach([Example(make_plane(bright), "bright")])
    assert extended.open_image(make_plane(bright)).read_all_channels()[..., 4].max() < 255
    assert np.array_equal(extended.open_image(make_plane(images[1])).read_all_channels(), before)


@pytest.mark.parametrize("is_alpha", [False, True])
def test_tiff_alpha_band_with_image_content_is_a_channel(tmp_path, is_alpha):
    for seed in 0, 1:
        bands = np.moveaxis(make_noise(seed, 48, 4) // 200 + 9, 0, 2).astype(np.uint8)
        bands[..., 3] = 255 if is_alpha else make_crop(seed, seed)[-1] // 2
        tifffile.imwrite(tmp_path / f"{seed}.tif", bands, extrasamples=["unassalpha"])
    model = sightword.train([(tmp_path / f"{seed}.tif", str(seed)) for seed in (0, 1)], "phase")
    assert len(model.info().get("channels", ())) == (0 if is_alpha else 4)


def test_composite_of_any_channel_count_shows_every_channel():
    for count in range(1, 9):
        bands = np.eye(count, dtype=np.uint8)[:, None].repeat(4, 1).repeat(4, 2) * 255
        assert make_plane(bands).pixels().max(axis=2).all()


def test_from_channels_round_trip_is_lossless():
    levels = np.random.default_rng(0).integers(0, 256, (8, 9, 6), np.uint8)
    assert np.array_equal(Picture.from_channels(levels).read_all_channels(), levels)


def test_channel_group_encoder_with_many_groups_has_bounded_width():
    encoder = adapt_to_channels(create_method("words", {}, 0), 18).encoder
    pixels = np.random.default_rng(0).integers(0, 256, (64, 64, 18), np.uint8)
    encoder.prepare([pixels], False)
    changed = pixels.copy()
    changed[:32, :, -1] = 0
    feature_map, other = (
        encoder.compute_feature_map(encoder.encode(item)) for item in (pixels, changed)
    )
    assert feature_map.shape[2] < 6 * 768 and not np.allclose(feature_map, other)


def test_channel_group_encoder_overrides_whole_interface():
    public = {name for name in vars(Encoder) if not name.startswith("_")}
    assert public - set(Encoder.__annotations__) - set(vars(ChannelGroupEncoder)) == {
        "create_group_encoder"
    }


def test_incremental_trainer_with_changed_framing_and_channels_refits(backbone):
    trainer = sightword.IncrementalTrainer(create_method("deep", {}, 0))
    for count in 3, 5:
        images = [make_plane(make_crop(seed, seed)[-count:]) for seed in (0, 1)]
        for box in None, (4, 4, 44, 44):
            model = trainer.fit([Example(item, str(n), box=box) for n, item in enumerate(images)])
            assert [model.name(item, box).label for item in images] == ["0", "1"]
