"""Builders of small datasets in the formats of the annotation tools, and readers of them."""

import io
import json
import zipfile

import numpy as np
from PIL import Image
from roifile import ROI_TYPE, ImagejRoi

from sightword.datasets import read_dataset

WIDTH, HEIGHT = 64, 48
BOXES = [("cat", (4, 6, 30, 40)), ("dog", (40, 0, 64, 9))]


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        content = Image.fromarray(content)
    if isinstance(content, Image.Image):
        content.save(path)
    elif isinstance(content, bytes):
        path.write_bytes(content)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return path


def write_image(path, size=(WIDTH, HEIGHT)):
    return write_file(path, np.random.default_rng(0).integers(0, 255, (*size[::-1], 3), np.uint8))


def read_annotations(data, split="train"):
    return [a for sample in read_dataset(data, split).samples for a in sample.open()[1]]


def read_boxes(data, split="train"):
    return [(a.label, a.region.box) for a in read_annotations(data, split)]


def read_sample_names(data, split="train"):
    return [sample.name for sample in read_dataset(data, split).samples]


def make_coco(boxes=BOXES, image="a.png"):
    return {
        "images": [{"id": 7, "file_name": image, "width": WIDTH, "height": HEIGHT}],
        "categories": [{"id": 1, "name": "cat"}, {"id": 3, "name": "dog"}],
        "annotations": [
            {
                "image_id": 7,
                "category_id": 1 if label == "cat" else 3,
                "bbox": [x0, y0, x1 - x0, y1 - y0],
            }
            for label, (x0, y0, x1, y1) in boxes
        ],
    }


def make_labelme(boxes=BOXES, image="a.png"):
    shapes = [
        {"label": label, "shape_type": "rectangle", "points": [box[2:], box[:2]]}
        for label, box in boxes
    ]
    return {"shapes": shapes, "imagePath": image, "imageWidth": WIDTH, "imageHeight": HEIGHT}


def make_voc(boxes=BOXES, image="a.png"):
    objects = "".join(
        f"<object><name>{label}</name><difficult>1</difficult><bndbox><xmin>{x0 + 1}</xmin>"
        f"<ymin>{y0 + 1}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>\n"
        for label, (x0, y0, x1, y1) in boxes
    )
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    return f"<annotation><filename>{image}</filename>{size}\n{objects}</annotation>"


def make_cvat(boxes=BOXES, image="a.png", extra_xml=""):
    shapes = "".join(
        f'<box label="{label}" xtl="{x0}" ytl="{y0}" xbr="{x1}" ybr="{y1}"/>\n'
        for label, (x0, y0, x1, y1) in boxes
    )
    record = f'<image name="{image}" width="{WIDTH}" height="{HEIGHT}">{shapes}{extra_xml}</image>'
    return f"<annotations>{record}</annotations>"


def make_yolo(boxes=BOXES, image=None):
    return "".join(
        f"{int(label == 'dog')} {(x0 + x1) / 2 / WIDTH:.6f} {(y0 + y1) / 2 / HEIGHT:.6f} "
        f"{(x1 - x0) / WIDTH:.6f} {(y1 - y0) / HEIGHT:.6f}\n"
        for label, (x0, y0, x1, y1) in boxes
    )


def make_label_studio(boxes=BOXES, image="a.png"):
    values = [
        {
            "x": 100 * x0 / WIDTH,
            "y": 100 * y0 / HEIGHT,
            "width": 100 * (x1 - x0) / WIDTH,
            "height": 100 * (y1 - y0) / HEIGHT,
            "rectanglelabels": [label],
        }
        for label, (x0, y0, x1, y1) in boxes
    ]
    return [{"data": {"image": image}, "annotations": [{"result": [{"value": v} for v in values]}]}]


def make_via(boxes=BOXES, image="a.png"):
    shapes = [
        {
            "shape_attributes": {
                "name": "rect",
                "x": x0,
                "y": y0,
                "width": x1 - x0,
                "height": y1 - y0,
            },
            "region_attributes": {"pet": label},
        }
        for label, (x0, y0, x1, y1) in boxes
    ]
    return {"a": {"filename": image, "regions": shapes, "file_attributes": {}}}


def make_qupath(boxes=BOXES, image=None):
    features = [
        {
            "type": "Feature",
            "geometry": {
                "type": "Polygon",
                "coordinates": [[[x0, y0], [x1, y0], [x1, y1], [x0, y1]]],
            },
            "properties": {"objectType": "annotation", "classification": {"name": label}},
        }
        for label, (x0, y0, x1, y1) in boxes
    ]
    return {"type": "FeatureCollection", "features": features}


def make_imagej(boxes=BOXES, image=None):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for number, (label, (x0, y0, x1, y1)) in enumerate(boxes):
            roi = ImagejRoi(roitype=ROI_TYPE.RECT, left=x0, top=y0, right=x1, bottom=y1, name=label)
            archive.writestr(f"{number}.roi", roi.tobytes())
    return content.getvalue()


def make_cell_counter(types, title="a.png"):
    groups = "".join(
        f"<Marker_Type><Type>{number}</Type>{f'<Name>{name}</Name>' if name else ''}"
        + "".join(
            f"<Marker><MarkerX>{x}</MarkerX><MarkerY>{y}</MarkerY><MarkerZ>{z}</MarkerZ></Marker>"
            for x, y, z in markers
        )
        + "</Marker_Type>"
        for number, (name, markers) in enumerate(types, 1)
    )
    return (
        f"<CellCounter_Marker_File><Image_Properties><Image_Filename>{title}</Image_Filename>"
        f"</Image_Properties><Marker_Data>{groups}</Marker_Data></CellCounter_Marker_File>"
    )


def make_csv(boxes=BOXES, image="a.png"):
    rows = [",".join(map(str, (image, label, *box))) for label, box in boxes]
    return "\n".join(["file,label,xmin,ymin,xmax,ymax", *rows])


TOOLS = {
    "coco": (make_coco, "all.json"),
    "labelme": (make_labelme, "a.json"),
    "voc": (make_voc, "a.xml"),
    "cvat": (make_cvat, "all.xml"),
    "yolo": (make_yolo, "a.txt"),
    "labelstudio": (make_label_studio, "all.json"),
    "via": (make_via, "all.json"),
    "qupath": (make_qupath, "a.geojson"),
    "imagej": (make_imagej, "a.zip"),
    "csv": (make_csv, "all.csv"),
}


def write_export(root, tool, boxes=BOXES, image="a.png", images=".", labels="."):
    """Write one image and its labels, and return the path of the label file."""
    write_image(root / images / "a.png")
    if tool == "yolo":
        write_file(root / "classes.txt", "cat\ndog\n")
    make_document, name = TOOLS[tool]
    return write_file(root / labels / name, make_document(boxes, image))


def write_class_directories(root, *directories):
    for directory in directories:
        write_image(root / directory / "1.png", (4, 4))
    return root


def read_class_views(data, split="train"):
    return [f"{a.label}/{a.view}" if a.view else a.label for a in read_annotations(data, split)]


def read_with_image(root, name, content):
    write_image(root / "a.png")
    write_file(root / name, content)
    return read_dataset(root)
