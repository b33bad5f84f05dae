"""ONNX graphs of SAM 2.1 tiny, built from the published weights. Tokens are in Z-order.

Built graphs are cached by name: raise `predictor._GRAPH_VERSION` when their bytes change.
"""

from collections.abc import Mapping
from typing import NamedTuple

import cv2
import numpy as np
from onnx import TensorProto

from sightword.runtime.graph_builder import IMAGENET_MEAN, IMAGENET_STD, GraphBuilder
from sightword.sam import EMBEDDING_DIM, EMBEDDING_SHAPES, GRID_SIZE, INPUT_SIZE, compute_z_order

_BACKBONE = "vision_encoder.backbone"
_ENCODER_HEAD_DIM = 96  # channels per attention head
_PATCH_STRIDE_PIXELS = 4
_GLOBAL = 0  # the window size that stands for global attention
# Attention window size in tokens, by Hiera stage and block. Later stages pool in their first block.
_WINDOW_SIZES = ((8,), (8, 4), (4, 14, _GLOBAL, 14, _GLOBAL, 14, _GLOBAL), (14, 7))

_DECODER = "mask_decoder"
_TRANSFORMER = f"{_DECODER}.transformer"
_DECODER_HEAD_COUNT, _DECODER_LAYER_COUNT, _MASK_COUNT = 8, 2, 4
_DECODER_EPSILON = 1e-5  # of layer normalization in the two-way transformer
_IOU_TOKEN_INDEX, _FIRST_MASK_TOKEN_INDEX = 1, 2


class _Tokens(NamedTuple):
    """A square token grid in the encoder."""

    tensor: str  # name of a (1, side**2, dim) tensor
    side: int
    dim: int


def build_encoder(weights: Mapping[str, np.ndarray], quantize: bool) -> bytes:
    """Build the image encoder (Hiera and its neck), with int8 linear layers if `quantize`.

    Its input is `pixels`, (1, INPUT_SIZE, INPUT_SIZE, 3) uint8. Its outputs are `EMBEDDING_SHAPES`.
    """
    graph = GraphBuilder(weights, quantize)
    x = _embed_patches(graph, graph.add_input("pixels", np.uint8, [1, INPUT_SIZE, INPUT_SIZE, 3]))
    stage_outputs, block_index = [], 0
    for window_sizes in _WINDOW_SIZES:
        for window_size in window_sizes:
            x = _add_hiera_block(graph, x, f"{_BACKBONE}.blocks.{block_index}", window_size)
            block_index += 1
        stage_outputs.append(x.tensor)
    image, *skip_features = _add_neck(graph, stage_outputs)
    # The image projections of the first decoder layer do not depend on the prompt.
    projections = _project_image(graph, image, f"{_TRANSFORMER}.layers.0")
    outputs = [image, *projections, *skip_features]
    return graph.serialize(dict(zip(outputs, EMBEDDING_SHAPES.values(), strict=True)))


def _compute_raster_indices(side: int) -> np.ndarray:
    """Return the row-major index of each token in Z-order."""
    return np.argsort(compute_z_order(side), axis=None)


def _embed_patches(graph: GraphBuilder, pixels: str) -> _Tokens:
    kernel, bias = graph.get_layer(f"{_BACKBONE}.patch_embed.projection")
    side, dim = INPUT_SIZE // _PATCH_STRIDE_PIXELS, len(bias)
    x = graph.op("Cast", graph.op("Transpose", pixels, perm=[0, 3, 1, 2]), to=TensorProto.FLOAT)
    # The mean cannot be folded into the bias: zero padding applies after normalization.
    x = graph.op("Sub", x, (255 * IMAGENET_MEAN).astype(np.float32)[:, None, None])
    kernel = (kernel / (255 * IMAGENET_STD)[:, None, None]).astype(np.float32)
    padding = [kernel.shape[-1] // 2] * 4
    x = graph.op("Conv", x, kernel, bias, strides=[_PATCH_STRIDE_PIXELS] * 2, pads=padding)
    x = graph.reshape(graph.op("Transpose", x, perm=[0, 2, 3, 1]), 1, -1, dim)

    coarse, local = (
        graph.weights[f"{_BACKBONE}.{name}"][0] for name in ("pos_embed", "pos_embed_window")
    )
    positions = np.array(
        [cv2.resize(plane, (side, side), interpolation=cv2.INTER_CUBIC) for plane in coarse]
    ) + np.tile(local, [side // local.shape[-1]] * 2)
    x = graph.op("Add", x, positions.reshape(1, dim, -1).transpose(0, 2, 1))
    return _Tokens(graph.op("Gather", x, _compute_raster_indices(side), axis=1), side, dim)


def _add_hiera_block(graph: GraphBuilder, x: _Tokens, name: str, window_size: int) -> _Tokens:
    weight, bias = graph.get_layer(f"{name}.attn.qkv")
    dim, biases = len(bias) // 3, np.split(bias, 3)
    layers = list(zip(np.split(weight, 3), biases, strict=True))
    stride = 2 if dim > x.dim else 1
    if stride > 1:
        layers.append(graph.get_layer(f"{name}.proj"))
    queries, keys, values, *projected = graph.layer_norm_linears(
        x.tensor, f"{name}.layer_norm1", layers
    )
    shortcut, side = x.tensor, x.side // stride
    if stride > 1:
        queries, shortcut = (_max_pool(graph, tensor, dim) for tensor in (queries, *projected))
    if window_size != _GLOBAL:
        # The reference code pads with zeros before the projection, so padding equals its bias.
        queries = _partition_windows(graph, queries, side, window_size // stride, biases[0])
        keys = _partition_windows(graph, keys, x.side, window_size, biases[1])
        values = _partition_windows(graph, values, x.side, window_size, biases[2])
    attended = graph.attention(queries, keys, values, dim // _ENCODER_HEAD_DIM)
    attended = graph.reshape(attended, 1, -1, dim)
    if window_size != _GLOBAL and x.side % window_size:
        indices = np.argsort(_compute_window_indices(side, window_size // stride), axis=None)
        attended = graph.op("Gather", attended, indices[: side * side], axis=1)
    y = graph.op("Add", shortcut, graph.linear(attended, *graph.get_layer(f"{name}.attn.proj")))

    mlp_in, mlp_out = (graph.get_layer(f"{name}.mlp.{layer}") for layer in ("proj_in", "proj_out"))
    (hidden,) = graph.layer_norm_linears(y, f"{name}.layer_norm2", [mlp_in])
    return _Tokens(graph.op("Add", y, graph.linear(graph.gelu(hidden), *mlp_out)), side, dim)


def _max_pool(graph: GraphBuilder, x: str, dim: int) -> str:
    return graph.op("ReduceMax", graph.reshape(x, 1, -1, 4, dim), np.array([2]), keepdims=0)


def _partition_windows(
    graph: GraphBuilder, x: str, side: int, window_size: int, padding: np.ndarray
) -> str:
    """Rearrange tokens to (windows, window_size**2, dim)."""
    if side % window_size:
        padded = graph.op("Concat", x, padding[None, None], axis=1)
        x = graph.op("Gather", padded, _compute_window_indices(side, window_size).ravel(), axis=1)
    return graph.reshape(x, -1, window_size * window_size, len(padding))


def _compute_window_indices(side: int, window_size: int) -> np.ndarray:
    """Return the token indices of each window. The index `side**2` denotes padding."""
    indices = np.pad(compute_z_order(side), (0, -side % window_size), constant_values=side * side)
    count = len(indices) // window_size
    return indices.reshape(count, window_size, count, window_size).transpose(0, 2, 1, 3)


def _add_neck(graph: GraphBuilder, stages: list[str]) -> list[str]:
    """Return the image tokens, then their skip features at 2× and 4× resolution."""

    def get_pointwise_layer(name: str) -> tuple[np.ndarray, np.ndarray]:
        kernel, bias = graph.get_layer(name)
        return kernel[:, :, 0, 0], bias

    laterals = [get_pointwise_layer(f"vision_encoder.neck.convs.{i}") for i in (3, 2, 1, 0)]
    weight, bias = laterals[3]
    # There is no video memory and no mask prompt, so both embeddings are constant.
    for constant in ("no_memory_embedding", "prompt_encoder.no_mask_embed.weight"):
        bias = bias + graph.weights[constant].ravel()
    dim = len(bias)
    coarse = graph.reshape(graph.float_linear(stages[3], weight, bias), -1, 1, dim)
    fine = graph.reshape(graph.float_linear(stages[2], *laterals[2]), -1, 4, dim)
    outputs = [graph.reshape(graph.op("Add", fine, coarse), 1, -1, dim)]
    for level, upscaling in ((1, "upscale_conv1"), (0, "upscale_conv2")):
        # Fuse two consecutive linear layers, and fold in the bias of the decoder's upscaling.
        first, first_bias = laterals[level]
        second, bias = get_pointwise_layer(f"{_DECODER}.conv_s{level}")
        bias = bias + second @ first_bias + graph.weights[f"{_DECODER}.{upscaling}.bias"]
        skip = graph.float_linear(stages[level], second @ first, bias)
        outputs.append(graph.reshape(skip, GRID_SIZE * GRID_SIZE, -1))
    return outputs


def build_decoder(weights: Mapping[str, np.ndarray], quantize: bool) -> bytes:
    """Build the prompt encoder and mask decoder, with int8 linear layers if `quantize`.

    Its inputs are `EMBEDDING_SHAPES`; `points`, (x, y) in [0, 1]; `kinds`, their point labels; and
    `cells`, the indices of the tokens to decode. Its outputs are the logits of four masks,
    (4, 16 * len(cells)), and their predicted IoU.
    """
    graph = GraphBuilder(weights, quantize)
    image, keys, values, queries, skip, fine_skip = (
        graph.add_input(name, np.float32, shape) for name, shape in EMBEDDING_SHAPES.items()
    )
    prompt = _embed_prompt(
        graph,
        graph.add_input("points", np.float32, [1, "points", 2]),
        graph.add_input("kinds", np.int64, ["points"]),
    )
    token_indices = graph.add_input("cells", np.int64, ["cells"])

    tokens = prompt
    for index in range(_DECODER_LAYER_COUNT):
        name = f"{_TRANSFORMER}.layers.{index}"
        if index:
            keys, values, queries = _project_image(graph, image, name)
            positioned = graph.op("Add", tokens, prompt)
            update = _add_self_attention(graph, f"{name}.self_attn", positioned, positioned, tokens)
            tokens = graph.op("Add", tokens, update)
        else:
            tokens = _add_self_attention(graph, f"{name}.self_attn", tokens, tokens, tokens)
        tokens = graph.layer_norm(tokens, f"{name}.layer_norm1", _DECODER_EPSILON)
        update = _attend_to_image(
            graph, f"{name}.cross_attn_token_to_image", tokens, prompt, keys, values
        )
        tokens = _add_and_normalize(graph, tokens, update, f"{name}.layer_norm2")
        update = _add_mlp(graph, f"{name}.mlp", tokens)
        tokens = _add_and_normalize(graph, tokens, update, f"{name}.layer_norm3")
        update = _attend_to_tokens(
            graph, f"{name}.cross_attn_image_to_token", queries, tokens, prompt
        )
        image = _add_and_normalize(graph, image, update, f"{name}.layer_norm4")

    name = f"{_TRANSFORMER}.final_attn_token_to_image"
    update = _attend_to_image(
        graph, name, tokens, prompt, *_project_keys_and_values(graph, image, name)
    )
    tokens = _add_and_normalize(graph, tokens, update, f"{_TRANSFORMER}.layer_norm_final_attn")

    def add_head(name: str, token_index: int) -> str:
        token = graph.op("Gather", tokens, np.array([token_index]), axis=1)
        return graph.reshape(_add_mlp(graph, f"{_DECODER}.{name}", token), 1, -1)

    filters = [
        add_head(f"output_hypernetworks_mlps.{index}", _FIRST_MASK_TOKEN_INDEX + index)
        for index in range(_MASK_COUNT)
    ]
    levels = (graph.reshape(image, -1, EMBEDDING_DIM), skip, fine_skip)
    features = _upscale(graph, *(graph.op("Gather", level, token_indices) for level in levels))
    logits = graph.op("Gemm", graph.op("Concat", *filters, axis=0), features, transB=1)
    predicted_ious = graph.op("Sigmoid", add_head("iou_prediction_head", _IOU_TOKEN_INDEX))
    return graph.serialize({logits: [_MASK_COUNT, "logits"], predicted_ious: [1, _MASK_COUNT]})


def _embed_prompt(graph: GraphBuilder, points: str, point_labels: str) -> str:
    frequencies = 2 * np.pi * graph.weights["prompt_encoder.shared_embedding.positional_embedding"]
    angles = graph.float_linear(points, 2 * frequencies.T, -frequencies.sum(axis=0))
    positions = graph.op("Concat", graph.op("Sin", angles), graph.op("Cos", angles), axis=2)
    labels = graph.op("Gather", graph.weights["prompt_encoder.point_embed.weight"], point_labels)
    names = ("obj_score_token", "iou_token", "mask_tokens")
    outputs = np.concatenate([graph.weights[f"{_DECODER}.{name}.weight"] for name in names])
    padding = graph.weights["prompt_encoder.not_a_point_embed.weight"]
    embedded = graph.op("Add", positions, labels)
    return graph.op("Concat", outputs[None], embedded, padding[None], axis=1)


def _project_with_positions(graph: GraphBuilder, image: str, layer: str) -> str:
    """Apply a linear layer to image + positional encoding, whose term is precomputed."""
    rows, columns = np.divmod(_compute_raster_indices(GRID_SIZE), GRID_SIZE)
    centers = 2 * (np.stack([columns, rows], axis=1) + 0.5) / GRID_SIZE - 1
    angles = 2 * np.pi * centers @ graph.weights["shared_image_embedding.positional_embedding"]
    weight, bias = graph.get_layer(layer)
    position_term = (np.hstack([np.sin(angles), np.cos(angles)]) @ weight.T).astype(np.float32)
    return graph.op("Add", graph.linear(image, weight, bias), position_term)


def _project_keys_and_values(graph: GraphBuilder, image: str, name: str) -> list[str]:
    values = graph.linear(image, *graph.get_layer(f"{name}.v_proj"))
    return [_project_with_positions(graph, image, f"{name}.k_proj"), values]


def _project_image(graph: GraphBuilder, image: str, name: str) -> list[str]:
    """Return the keys, values and queries of the image in decoder layer `name`."""
    queries = _project_with_positions(graph, image, f"{name}.cross_attn_image_to_token.q_proj")
    return [*_project_keys_and_values(graph, image, f"{name}.cross_attn_token_to_image"), queries]


def _project_tokens(graph: GraphBuilder, layer: str, tokens: str) -> str:
    # The output heads are small and affect every logit, so they are not quantized.
    linear = graph.linear if layer.startswith(_TRANSFORMER) else graph.float_linear
    return linear(tokens, *graph.get_layer(layer))


def _add_self_attention(graph: GraphBuilder, name: str, *inputs: str) -> str:
    queries, keys, values = (
        _project_tokens(graph, f"{name}.{role}_proj", x)
        for role, x in zip("qkv", inputs, strict=True)
    )
    attended = graph.attention(queries, keys, values, _DECODER_HEAD_COUNT)
    return _project_tokens(graph, f"{name}.o_proj", attended)


def _attend_to_image(
    graph: GraphBuilder, name: str, tokens: str, prompt: str, keys: str, values: str
) -> str:
    queries = _project_tokens(graph, f"{name}.q_proj", graph.op("Add", tokens, prompt))
    attended = graph.attention(queries, keys, values, _DECODER_HEAD_COUNT)
    return _project_tokens(graph, f"{name}.o_proj", attended)


def _attend_to_tokens(
    graph: GraphBuilder, name: str, queries: str, tokens: str, prompt: str
) -> str:
    keys = _project_tokens(graph, f"{name}.k_proj", graph.op("Add", tokens, prompt))
    values = _project_tokens(graph, f"{name}.v_proj", tokens)
    attended = graph.attention(queries, keys, values, _DECODER_HEAD_COUNT)
    return graph.linear(attended, *graph.get_layer(f"{name}.o_proj"))


def _add_and_normalize(graph: GraphBuilder, x: str, update: str, norm_name: str) -> str:
    # With Add, ONNX Runtime would fuse the two into a kernel that is five times slower.
    return graph.layer_norm(graph.op("Sum", x, update), norm_name, _DECODER_EPSILON)


def _add_mlp(graph: GraphBuilder, name: str, tokens: str) -> str:
    for layer in (f"{name}.proj_in", f"{name}.layers.0"):
        if f"{layer}.weight" in graph.weights:
            tokens = graph.op("Relu", _project_tokens(graph, layer, tokens))
    return _project_tokens(graph, f"{name}.proj_out", tokens)


def _upscale(graph: GraphBuilder, tokens: str, skip: str, fine_skip: str) -> str:
    """Upscale 4×. In Z-order, a 2×2 transposed convolution is a linear layer on each token."""

    def upscale_2x(x: str, layer: str, skip: str) -> str:
        kernel = graph.weights[f"{_DECODER}.{layer}.weight"]
        weight = kernel.transpose(2, 3, 1, 0).reshape(-1, len(kernel))
        x = graph.linear(x, weight, np.zeros(len(weight), np.float32))  # the bias is in `skip`
        x = graph.op("Add", x, graph.reshape(skip, -1, len(weight)))
        return graph.reshape(x, -1, kernel.shape[1])

    x = upscale_2x(tokens, "upscale_conv1", skip)
    x = graph.layer_norm(x, f"{_DECODER}.upscale_layer_norm")
    return graph.gelu(upscale_2x(graph.gelu(x), "upscale_conv2", fine_skip))
