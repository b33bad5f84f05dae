"""DotDotGoose's `.pnt` file: JSON with the points of each class in each image of a directory."""

from functools import partial
from typing import Any

from sightword.datasets.documents import read_json, wrap_read_errors
from sightword.datasets.file_names import PathParts, find_split_in_name, get_stem
from sightword.datasets.index import DatasetIndex, ReaderOutput, ReadResult
from sightword.datasets.shapes import ShapeAnnotator, create_shape_sample


def read_dotdotgoose(index: DatasetIndex) -> ReaderOutput:
    """Yield each counted image. The tool also lists the images that were only loaded."""
    label_files: dict[PathParts, PathParts] = {}
    for file in index.list_files(".pnt"):
        split = find_split_in_name(get_stem(file[-1]))
        with wrap_read_errors(index.get_path(file)):
            records = read_json(index.get_path(file))["points"]
            yield ReadResult(used_files={file})
            for reference, points_by_class in records.items():
                image = index.find_image(file, reference, split or index.get_split(file))
                if not any(points_by_class.values()):
                    yield ReadResult(used_files={image or file})
                    yield index.create_skipped_sample(file, split, f"{reference} has no points")
                elif image and (other := label_files.setdefault(image, file)) != file:
                    reason = f"{reference} is labelled by {other[-1]} already"
                    yield index.create_skipped_sample(file, split, reason)
                else:
                    add_shapes = partial(_add_points, points_by_class)
                    yield create_shape_sample(
                        index, file, reference, image, add_shapes, split, ignores_exif=True
                    )


def _add_points(points_by_class: dict[str, Any], shapes: ShapeAnnotator) -> None:
    for label, points in points_by_class.items():
        for point in points:
            shapes.add_point(label, (point["x"], point["y"]))
