"""The int8 kernels against NumPy. All but compilation need a CPU with VNNI."""

import platform

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import ndtr, softmax

from sightword.methods.deep.kernels.jit import KernelLibrary, compile_kernels, detect_host_target
from sightword.methods.deep.kernels.layout import TARGETS, compute_scratch_size, round_up
from sightword.methods.deep.kernels.packing import pack_linear

pytestmark = pytest.mark.slow
few_examples = settings(max_examples=25, deadline=None, derandomize=True)
CANARY = np.full(256, 7, np.float32)


@pytest.fixture(scope="module")
def kernels():
    """The kernels for this CPU, and a variant with the 256-bit registers of AVX-VNNI."""
    if not (target := detect_host_target()):
        pytest.skip("this processor has no VNNI, so the backbone runs on ONNX Runtime")
    narrow = target._replace(lane_count=TARGETS[-1].lane_count, panel_count=TARGETS[-1].panel_count)
    return KernelLibrary(target), KernelLibrary(narrow)


def run_kernel(kernels, name, inputs, outputs, scratch_size, *integers):
    """Return a kernel's outputs, asserting that both variants agree and overrun no buffer."""
    results = []
    for library in kernels:
        buffers = (
            np.append(outputs, CANARY),
            np.append(np.full(scratch_size, np.nan, np.float32), CANARY),
        )
        arguments = *(array.ctypes.data for array in (*inputs, *buffers)), *integers
        library.run([[[(name, arguments)]]])
        assert all((array[-len(CANARY) :] == CANARY).all() for array in buffers)
        results.append(buffers[0][: outputs.size].reshape(outputs.shape))
    assert (results[0] == results[1]).all()
    return results[0]


def compute_relative_errors(actual, expected):
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)


@few_examples
@given(st.integers(1, 4), st.integers(2, 40), st.integers(1, 3))
def test_linear_kernels_rows_of_different_scales_match_numpy(
    kernels, tile_count, vector_count, panel_count
):
    rows, depth, columns, rng = (
        6 * tile_count,
        16 * vector_count,
        64 * panel_count,
        np.random.default_rng(vector_count),
    )
    x = np.float32(rng.normal(0.5, 1, (rows, depth)) * 10 ** rng.uniform(-1, 3, (rows, 1)))
    weight, bias = rng.normal(0, 3 / depth**0.5, (columns, depth)), rng.normal(size=columns)
    residual = np.float32(rng.normal(size=(rows, columns)))
    projected = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True) @ weight.T + bias
    expectations = {
        "project": projected,
        "expand": projected * ndtr(projected),
        "add": residual + x @ weight.T + bias,
    }
    for name, expected in expectations.items():
        inputs, scratch_size = (x, pack_linear(weight, bias)), compute_scratch_size(1, depth)
        result = run_kernel(kernels, name, inputs, residual, scratch_size, depth, columns, 0, rows)
        assert compute_relative_errors(result, expected).max() < 0.025


def test_two_pass_kernels_outlier_input_keep_precision(kernels):
    rng = np.random.default_rng(0)
    x, bias = np.float32(rng.normal(size=(6, 96))), rng.normal(size=64)
    weight = rng.integers(-127, 128, (64, 96)) / 100
    x[:, 0], weight[:, 0], weight[:, 1] = 100, 0, 1.27  # exactly representable in int8
    projected = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True) @ weight.T + bias
    inputs, zeros = (x, pack_linear(weight, bias)), np.zeros((6, 64), np.float32)
    for name, expected in {
        "add": x @ weight.T + bias,
        "expand": projected * ndtr(projected),
    }.items():
        one_pass, two_pass = (
            run_kernel(kernels, kernel, inputs, zeros, compute_scratch_size(1, 96), 96, 64, 0, 6)
            for kernel in (name, f"{name}_precisely")
        )
        assert (
            compute_relative_errors(two_pass, expected).max()
            < 0.001
            < compute_relative_errors(one_pass, expected).min()
        )


def test_gelu_small_and_large_inputs_match_definition(kernels):
    points = np.concatenate([np.linspace(-6, 6, 508), [-40, -15, 15, 40]])
    inputs = np.zeros((6, 16), np.float32), pack_linear(np.zeros((512, 16)), points)
    outputs = np.zeros((6, 512), np.float32)
    result = run_kernel(
        kernels, "expand", inputs, outputs, compute_scratch_size(1, 16), 16, 512, 0, 6
    )
    assert result[0] == pytest.approx(points * ndtr(points), abs=1e-3)


@few_examples
@given(st.integers(1, 200), st.integers(1, 3))
def test_attention_any_token_count_matches_numpy(kernels, token_count, head_count):
    rows, width, rng = round_up(token_count, 6), 64 * head_count, np.random.default_rng(token_count)
    qkv = np.float32(rng.normal(0, 0.5, (rows, 3 * width)))
    qkv[:, width:] += rng.normal(0, 0.5, 2 * width)  # an offset common to all keys and values
    qkv[token_count:] = 1e6  # padding, which no token may attend to
    q, k, v = qkv[:token_count].reshape(token_count, 3, head_count, 64).transpose(1, 2, 0, 3)
    attended = softmax(np.log(2) * q @ k.swapaxes(1, 2), axis=-1) @ v
    outputs, scratch_size = (
        np.zeros((rows, width), np.float32),
        compute_scratch_size(token_count, 64),
    )
    result = run_kernel(
        kernels, "attend", [qkv, qkv], outputs, scratch_size, token_count, width, 0, head_count
    )
    assert compute_relative_errors(result[:token_count], np.hstack(list(attended))).max() < 0.025


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.feature)
def test_compile_kernels_every_target_emits_symbols(target):
    if platform.machine().lower() not in ("x86_64", "amd64"):
        pytest.skip("the kernels are compiled only on x86-64")
    assert b"add_precisely" in compile_kernels(target)
