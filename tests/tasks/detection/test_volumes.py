"""Linking the detections of a z-stack into 3D objects."""

import numpy as np
from skimage.measure import regionprops

from sightword import Detection
from sightword.images import Layout, PixelSize
from sightword.tasks.detection.volumes import link_detections

UNCALIBRATED_LAYOUT = Layout((40, 40))


def draw_spheres(*centers_and_radii):
    """Return a label stack. Where two spheres overlap, a voxel belongs to the nearer one."""
    coordinates = np.moveaxis(np.indices((40, 40, 40)), 0, -1)
    distances = [
        np.linalg.norm(coordinates - center, axis=-1) / r for center, r in centers_and_radii
    ]
    return np.argmin([np.ones((40, 40, 40)), *distances], axis=0)


def extract_detections(labels, classes="aaaa", confidences=(0.9,) * 4):
    return [
        [
            Detection((x0, y0, x1, y1), classes[n], None, confidences[n], region.image)
            for region in regionprops(plane)
            for n, (y0, x0, y1, x1) in [(region.label - 1, region.bbox)]
        ]
        for plane in labels
    ]


def test_link_detections_spheres_equal_scikit_image_regions():
    labels = draw_spheres(((10, 12, 10), 7.5), ((14, 14, 24), 7), ((28, 28, 20), 5.5))
    layout = Layout((40, 40), pixel_size=PixelSize(0.5, 0.25, "µm"), slice_spacing=2)
    detections = sorted(
        link_detections(extract_detections(labels), layout), key=lambda detection: detection.z0
    )
    for detection, expected in zip(
        detections, regionprops(labels, spacing=(2, 0.25, 0.5)), strict=True
    ):
        assert np.array_equal(detection.mask, expected.image) and detection.volume == expected.area
        assert np.allclose(np.multiply(detection.centroid, (0.5, 0.25, 2)), expected.centroid[::-1])


def test_link_detections_stacked_spheres_are_split():
    labels = draw_spheres(((12, 20, 20), 8), ((25, 20, 20), 8))
    assert labels[:, 20, 20][5:33].all()
    assert len(link_detections(extract_detections(labels), UNCALIBRATED_LAYOUT)) == 2


def test_link_detections_missed_slice_keeps_one_object():
    labels = draw_spheres(((20, 20, 20), 9))
    labels[19] = 0
    assert [
        (detection.z0, detection.z1)
        for detection in link_detections(extract_detections(labels), UNCALIBRATED_LAYOUT)
    ] == [(12, 29)]


def test_link_detections_different_classes_stay_separate():
    labels = np.zeros((6, 40, 40), int)
    labels[:3, 5:20, 5:20], labels[3:, 5:20, 5:20] = 1, 2
    assert len(link_detections(extract_detections(labels), UNCALIBRATED_LAYOUT)) == 1
    assert len(link_detections(extract_detections(labels, "ab"), UNCALIBRATED_LAYOUT)) == 2


def test_link_detections_thin_fragment_survives_only_if_confident():
    labels = draw_spheres(((20, 20, 20), 9))
    labels[3, 2:5, 2:5] = 2
    assert (
        len(
            link_detections(extract_detections(labels, confidences=(0.8, 0.4)), UNCALIBRATED_LAYOUT)
        )
        == 1
    )
    assert (
        len(
            link_detections(extract_detections(labels, confidences=(0.8, 0.9)), UNCALIBRATED_LAYOUT)
        )
        == 2
    )


def test_link_detections_without_slice_spacing_has_no_volume():
    layout = Layout((40, 40), pixel_size=PixelSize(0.5, 0.5, "µm"))
    (detection,) = link_detections(
        extract_detections(labels := draw_spheres(((20, 20, 20), 5))), layout
    )
    assert (detection.volume, detection.voxels) == (None, labels.sum())
