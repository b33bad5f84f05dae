"""Baseline implementations on other libraries, which the benchmarks compare against."""

import sys
from functools import cache, partial

import cv2
import numpy as np
from PIL import Image

# The sigmas of the filter bank, in pixels.
GAUSSIAN_SIGMAS, LAPLACIAN_SIGMAS, DERIVATIVE_SIGMAS = (1, 2, 4), (1, 2, 4, 8), (2, 4)
BACKBONE = "facebook/dinov2-small"


def read_image(path):
    """Read an image as an RGB array."""
    return np.asarray(Image.open(path).convert("RGB"))


def split_lab_planes(pixels):
    """Return the float32 L, a and b planes of RGB `pixels`."""
    return cv2.split(cv2.cvtColor(pixels, cv2.COLOR_RGB2Lab).astype(np.float32))


def compute_scipy_responses(pixels):
    """Return the (pixels, 17) filter bank responses, computed with SciPy."""
    from scipy import ndimage

    planes = split_lab_planes(pixels)
    responses = [ndimage.gaussian_filter(plane, s) for s in GAUSSIAN_SIGMAS for plane in planes]
    responses += [ndimage.gaussian_laplace(planes[0], s) for s in LAPLACIAN_SIGMAS]
    responses += [
        ndimage.gaussian_filter(planes[0], s, order)
        for s in DERIVATIVE_SIGMAS
        for order in ((0, 1), (1, 0))
    ]
    return np.stack(responses, axis=-1).reshape(-1, 17)


def compute_opencv_responses(pixels):
    """Return the (pixels, 17) filter bank responses, computed with OpenCV."""
    planes = split_lab_planes(pixels)
    blur = {s: cv2.GaussianBlur(planes[0], (0, 0), s) for s in LAPLACIAN_SIGMAS}
    responses = []
    for s in GAUSSIAN_SIGMAS:
        responses += [blur[s], *(cv2.GaussianBlur(plane, (0, 0), s) for plane in planes[1:])]
    responses += [cv2.Laplacian(blur[s], -1) for s in LAPLACIAN_SIGMAS]
    responses += [
        cv2.Sobel(blur[s], -1, *order, ksize=1, scale=0.5)
        for s in DERIVATIVE_SIGMAS
        for order in ((1, 0), (0, 1))
    ]
    return cv2.merge(responses).reshape(-1, 17)


class BagOfWordsBaseline:
    """Filters, k-means, histograms and logistic regression on SciPy and scikit-learn.

    It omits word merging, which no library offers. That only makes it faster.
    """

    def __init__(self, dataset, word_count=1200, sampled_pixels=60_000):
        from sklearn.cluster import KMeans
        from sklearn.linear_model import LogisticRegression
        from sklearn.preprocessing import StandardScaler

        rng = np.random.default_rng(0)
        opened = [sample.open() for sample in dataset.samples]
        responses = [compute_scipy_responses(image.pixels()) for image, _ in opened]
        pixels_per_image = sampled_pixels // len(responses)
        sample = np.concatenate([rng.choice(points, pixels_per_image) for points in responses])
        self.scaler = StandardScaler().fit(sample)
        self.k_means = KMeans(word_count, init="random", n_init=1, max_iter=10, random_state=0)
        self.k_means.fit(self.scaler.transform(sample))
        rows, labels = [], []
        for (image, annotations), points in zip(opened, responses, strict=True):
            word_map = self.k_means.predict(self.scaler.transform(points)).reshape(image.size[::-1])
            for annotation in annotations:
                x0, y0, x1, y1 = annotation.region.box
                rows.append(
                    self.compute_histogram(word_map[y0:y1, x0:x1][annotation.region.mask()])
                )
                labels.append(annotation.label)
        self.classifier = LogisticRegression(C=100, max_iter=300).fit(rows, labels)

    def compute_histogram(self, words):
        """Return the square root of the normalized histogram of `words`."""
        return np.sqrt(np.bincount(words, minlength=self.k_means.n_clusters) / len(words))

    def predict(self, pixels):
        """Classify an entire image."""
        words = self.k_means.predict(self.scaler.transform(compute_scipy_responses(pixels)))
        return self.classifier.predict([self.compute_histogram(words)])

    def build_faiss_predictor(self):
        """Return a faster `predict` that uses OpenCV and faiss."""
        import faiss

        index = faiss.IndexFlatL2(17)
        index.add(self.k_means.cluster_centers_)
        mean, scale = np.float32(self.scaler.mean_), np.float32(self.scaler.scale_)

        def predict(pixels):
            words = index.search((compute_opencv_responses(pixels) - mean) / scale, 1)[1].ravel()
            return (
                self.classifier.coef_ @ self.compute_histogram(words) + self.classifier.intercept_
            ).argmax()

        return predict


class ForestSegmenter:
    """scikit-image's trainable segmentation, with the settings of its gallery example."""

    def __init__(self, dataset):
        from skimage.feature import multiscale_basic_features
        from sklearn.ensemble import RandomForestClassifier

        self.features = partial(
            multiscale_basic_features, edges=False, sigma_min=1, sigma_max=16, channel_axis=-1
        )
        rows, labels = [], []
        for image, annotations in (sample.open() for sample in dataset.samples):
            features = self.features(image.pixels())
            for annotation in annotations:
                x0, y0, x1, y1 = annotation.region.box
                rows.append(features[y0:y1, x0:x1][annotation.region.mask()])
                labels += [annotation.label] * len(rows[-1])
        self.classes, indices = np.unique(labels, return_inverse=True)
        self.forest = RandomForestClassifier(50, n_jobs=-1, max_depth=10, max_samples=0.05)
        self.forest.fit(np.concatenate(rows), indices)

    def segment(self, pixels):
        """Return a class index for each pixel."""
        from skimage.future import predict_segmenter

        return predict_segmenter(self.features(pixels), self.forest)


@cache
def load_torch_backbone(precision="float32"):
    """Return a function from RGB pixels, a multiple of 14 a side, to the reference tokens."""
    import torch
    from transformers import AutoModel

    dtype = getattr(torch, precision)
    network = AutoModel.from_pretrained(BACKBONE).eval().to(dtype)
    mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])

    def compute_tokens(pixels):
        batch = ((torch.tensor(pixels) / 255 - mean) / std).permute(2, 0, 1)[None]
        with torch.inference_mode():
            return network(batch.to(dtype)).last_hidden_state[0].float().numpy()

    return compute_tokens


def quantize_openvino_network(images):
    """Quantize the backbone to static int8 with NNCF, calibrated on `images` of one size."""
    sys.modules["openvino_telemetry"] = None  # both libraries then use a stub that sends nothing
    import nncf
    import openvino
    import torch
    from transformers import AutoModel

    class Tokens(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = AutoModel.from_pretrained(BACKBONE).eval()

        def forward(self, batch):
            return self.network(batch).last_hidden_state

    batches = [normalize_batch(image) for image in images]
    example = torch.tensor(batches[0])
    network = openvino.convert_model(Tokens(), example_input=example, input=list(example.shape))
    return nncf.quantize(network, nncf.Dataset(batches), model_type=nncf.ModelType.TRANSFORMER)


def compile_openvino_backbone(network, threads):
    """Like `load_torch_backbone`. Layers that are not int8 run in bf16 where it is supported."""
    import openvino

    options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    request = openvino.Core().compile_model(network, "CPU", options).create_infer_request()
    return lambda pixels: request.infer(normalize_batch(pixels), share_inputs=True)[0][0]


def normalize_batch(pixels):
    """Return a (1, 3, height, width) batch with ImageNet normalization."""
    planes = pixels.transpose(2, 0, 1)[None].astype(np.float32, order="C")
    planes -= 255 * np.float32([0.485, 0.456, 0.406])[:, None, None]
    planes /= 255 * np.float32([0.229, 0.224, 0.225])[:, None, None]
    return planes


MINIMAL_SCRIPT = f"""
import sys, numpy, torch
from PIL import Image
from transformers import AutoModel
network = AutoModel.from_pretrained({BACKBONE!r}, local_files_only=True)
pixels = numpy.array(Image.open(sys.argv[1]).convert("RGB").resize((322, 210)), "float32") / 255
with torch.inference_mode():
    print(network(torch.tensor(pixels).permute(2, 0, 1)[None]).pooler_output.argmax())
"""
