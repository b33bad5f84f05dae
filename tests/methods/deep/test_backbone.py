"""The backbone: fidelity, engines, threads and caches."""

import os
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest
import scenes
from safetensors.numpy import load_file
from scipy.special import erf, softmax
from skimage import data

import sightword
from sightword.classifiers.scoring import l2_normalize
from sightword.images import Picture
from sightword.methods.deep.backbone import BACKBONE_WEIGHTS, get_shared_backbone
from sightword.runtime.errors import ModelError
from sightword.runtime.parallel import ordered_map
from sightword.runtime.pretrained_weights import MissingWeightsError, find_weights

pytestmark = pytest.mark.usefixtures("backbone")


@pytest.fixture(scope="module")
def weights_file():
    return find_weights(BACKBONE_WEIGHTS["dinov2-small"], "")


def start_python(code, *arguments, prefix=(), **environment):
    command = [*prefix, sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(
        command, env={**os.environ, **environment}, stdout=subprocess.PIPE, text=True
    )


def compute_mean_cosine(tokens, others):
    return (l2_normalize(tokens) * l2_normalize(others)).sum(axis=1).mean()


def make_cubic_matrix(source, target):
    """Return PyTorch's bicubic interpolation along one axis, as a matrix."""
    centers = (np.arange(target) + 0.5) * source / target - 0.5
    taps = np.floor(centers)[:, None] + np.arange(-1, 3)
    x = np.abs(taps - centers[:, None])
    weights = np.where(x <= 1, 1.25 * x**3 - 2.25 * x**2 + 1, -0.75 * (x**3 - 5 * x**2 + 8 * x - 4))
    return np.einsum("tk,tks->ts", weights, np.eye(source)[taps.clip(0, source - 1).astype(int)])


def compute_reference_tokens(w, pixels):
    """Run DINOv2 as its paper defines it, without weight folding or operator fusion."""

    def linear(x, name):
        return x @ w[f"{name}.weight"].reshape(len(w[f"{name}.bias"]), -1).T + w[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    rows, columns = np.array(pixels.shape[:2]) // 14
    image = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    patches = (
        image.reshape(rows, 14, columns, 14, 3).transpose(0, 2, 4, 1, 3).reshape(rows * columns, -1)
    )
    first, *others = w["embeddings.position_embeddings"][0]
    resampling = make_cubic_matrix(37, rows), make_cubic_matrix(37, columns)
    positions = np.einsum(
        "ia,jb,abc->ijc", *resampling, np.reshape(others, (37, 37, -1)), optimize=True
    )
    x = linear(patches, "embeddings.patch_embeddings.projection") + positions.reshape(-1, 384)
    x = np.vstack([w["embeddings.cls_token"][0] + first, x])
    for layer in (f"encoder.layer.{index}" for index in range(12)):
        q, k, v = (
            linear(norm(x, f"{layer}.norm1"), f"{layer}.attention.attention.{role}")
            .reshape(-1, 6, 64)
            .swapaxes(0, 1)
            for role in ("query", "key", "value")
        )
        attended = (softmax(q @ k.swapaxes(1, 2) / 8, axis=-1) @ v).swapaxes(0, 1).reshape(-1, 384)
        x = (
            x
            + linear(attended, f"{layer}.attention.output.dense")
            * w[f"{layer}.layer_scale1.lambda1"]
        )
        hidden = linear(norm(x, f"{layer}.norm2"), f"{layer}.mlp.fc1")
        hidden = hidden * (1 + erf(hidden / 2**0.5)) / 2
        x = x + linear(hidden, f"{layer}.mlp.fc2") * w[f"{layer}.layer_scale2.lambda1"]
    return norm(x, "layernorm")


@pytest.mark.parametrize("size", [(112, 112), (182, 70)])
def test_backbone_any_engine_matches_reference_implementation(backbone, weights_file, size):
    pixels = cv2.resize(data.chelsea(), size, interpolation=cv2.INTER_AREA)
    expected = compute_reference_tokens(load_file(weights_file), pixels)
    exact = get_shared_backbone("dinov2-small", "float32", "").compute_tokens(pixels)
    assert exact == pytest.approx(expected, abs=2e-3)
    for quantized in (backbone, get_shared_backbone("dinov2-small", "int8", "", "graph")):
        assert compute_mean_cosine(quantized.compute_tokens(pixels), expected) > 0.98


@pytest.mark.parametrize(
    "load_image", [data.coffee, data.cell, data.brick, data.immunohistochemistry]
)
def test_backbone_int8_on_color_gray_and_microscopy_is_close_to_float32(backbone, load_image):
    pixels = Picture(load_image()).read((0, 0, 400, 400), (224, 168))
    exact = get_shared_backbone("dinov2-small", "float32", "")
    assert (
        compute_mean_cosine(backbone.compute_tokens(pixels), exact.compute_tokens(pixels)) > 0.985
    )
    for actual, expected in zip(
        backbone.compute_early_tokens(pixels), exact.compute_early_tokens(pixels), strict=True
    ):
        assert compute_mean_cosine(actual, expected) > 0.985


@pytest.mark.parametrize("gray_level", [0, 128, 255])
def test_backbone_int8_on_uniform_background_halves_legacy_error(gray_level):
    pixels = np.full((168, 168, 3), gray_level, np.uint8)
    pixels[42:126, 42:126] = cv2.resize(data.coffee(), (84, 84), interpolation=cv2.INTER_AREA)
    exact = get_shared_backbone("dinov2-small", "float32", "").compute_tokens(pixels)
    errors = {}
    for engine in ("kernels", "graph", "legacy"):
        tokens = get_shared_backbone("dinov2-small", "int8", "", engine).compute_tokens(pixels)
        errors[engine] = 1 - compute_mean_cosine(tokens, exact)
    assert max(errors["kernels"], errors["graph"]) < errors["legacy"] / 2


@pytest.mark.parametrize("size", [(14, 14), (182, 70)])
@pytest.mark.parametrize("thread_count", [3, 8])
def test_backbone_more_threads_than_cores_or_tokens_gives_same_tokens(
    backbone, monkeypatch, size, thread_count
):
    pixels = cv2.resize(data.coffee(), size)
    expected = backbone.compute_tokens(pixels), *backbone.compute_early_tokens(pixels)
    monkeypatch.setattr("sightword.runtime.onnx_session.get_thread_count", lambda: thread_count)
    assert np.array_equal(
        (backbone.compute_tokens(pixels), *backbone.compute_early_tokens(pixels)), expected
    )


def test_backbone_single_threaded_gives_same_tokens(backbone):
    pixels = cv2.resize(data.coffee(), (322, 210))
    for tokens in ordered_map(backbone.compute_tokens, [pixels] * 2, worker_count=2):
        assert (tokens == backbone.compute_tokens(pixels)).all()


TOKEN_SCRIPT = """
import numpy
from sightword.methods.deep.backbone import get_shared_backbone
from sightword.runtime.onnx_session import has_int8_saturation
backbone = get_shared_backbone("dinov2-small", "int8", "")
pixels = numpy.random.default_rng(0).integers(0, 255, (28, 42, 3), "uint8")
print(has_int8_saturation(), *backbone.compute_tokens(pixels).ravel())
"""


def test_backbone_emulated_cpu_without_vnni_gives_similar_tokens(skip_outside_ci):
    if not shutil.which("valgrind"):
        skip_outside_ci("valgrind, which emulates a processor without VNNI, is not installed")
    # The emulated process must fall back to the graph engine.
    graph_script = TOKEN_SCRIPT.replace('"int8", ""', '"int8", "", "graph"')
    processes = (
        start_python(graph_script),
        start_python(TOKEN_SCRIPT, prefix=["valgrind", "--tool=none", "-q"]),
    )
    native, emulated = (
        np.array(process.communicate()[0].split()[1:], float) for process in processes
    )
    assert len(native) == len(emulated) == 7 * 384
    assert l2_normalize(native) @ l2_normalize(emulated) > 0.995


def test_cache_after_killed_and_concurrent_builds_needs_no_weights(weights_file, tmp_path):
    environment = {"SIGHTWORD_CACHE": str(tmp_path), "SIGHTWORD_WEIGHTS": str(weights_file.parent)}
    exit_before_rename = (
        "import os; os.fsync = lambda file: os.fstat(file).st_size > 1e7 and os._exit(9)\n"
    )
    assert start_python(exit_before_rename + TOKEN_SCRIPT, **environment).wait() == 9
    first, second = (
        process.communicate()[0]
        for process in [start_python(TOKEN_SCRIPT, **environment) for _ in "ab"]
    )
    block_hub_import = "import sys; sys.modules['huggingface_hub'] = None\n"
    cached_output = start_python(
        block_hub_import + TOKEN_SCRIPT, SIGHTWORD_CACHE=str(tmp_path)
    ).communicate()[0]
    assert len(first) > 1000
    assert first == second == cached_output


def test_train_missing_or_wrong_weights_raises_with_advice(tmp_path, monkeypatch):
    monkeypatch.setenv("SIGHTWORD_CACHE", str(tmp_path / "cache"))
    with pytest.raises(MissingWeightsError, match="--method words"):
        sightword.train(scenes.make_crop_examples(1), weights=tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"something else")
    with pytest.raises(
        ModelError, match="checksum does not match the weights of facebook/dinov2-small"
    ):
        sightword.train(scenes.make_crop_examples(1), weights=tmp_path)


def test_save_custom_weights_directory_is_omitted(weights_file, tmp_path):
    sightword.train(scenes.make_crop_examples(1), weights=weights_file.parent).save(tmp_path / "m")
    assert bytes(weights_file.parent) not in (tmp_path / "m").read_bytes()


@pytest.mark.slow
def test_cache_truncated_or_unwritable_gives_same_tokens(weights_file, tmp_path):
    environment = {"SIGHTWORD_CACHE": str(tmp_path), "SIGHTWORD_WEIGHTS": str(weights_file.parent)}
    first = start_python(TOKEN_SCRIPT, **environment).communicate()[0]
    sizes = {path: path.stat().st_size for path in tmp_path.iterdir()}
    for path, size in sizes.items():
        os.truncate(path, size // 2)
    assert start_python(TOKEN_SCRIPT, **environment).communicate()[0] == first != ""
    assert {path: path.stat().st_size for path in tmp_path.iterdir()} == sizes

    unwritable = environment["SIGHTWORD_CACHE"] = str(next(iter(sizes)) / "directory")
    unwritable_tempdir = f"import tempfile; tempfile.tempdir = {unwritable!r}\n"
    assert start_python(unwritable_tempdir + TOKEN_SCRIPT, **environment).communicate()[0] == first
