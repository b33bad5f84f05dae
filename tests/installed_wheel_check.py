"""Run by `make wheel` in a new environment: the installed command trains and classifies."""

import json
import subprocess
import sys
from pathlib import Path

from PIL import Image
from skimage import data

import sightword

assert Path(sightword.__file__).is_relative_to(sys.prefix), sightword.__file__
for label, pixels in {"cat": data.chelsea(), "cup": data.coffee()}.items():
    Path("data", label).mkdir(parents=True)
    Image.fromarray(pixels).save(f"data/{label}/0.png")
Image.fromarray(data.coffee()[10:-10, 20:-20]).save("query.jpg")
command = Path(sys.executable).with_name("sightword")
subprocess.run([command, "train", "data", "-o", "model"], check=True)
subprocess.run([command, "name", "model", "query.jpg", "-o", "names.json"], check=True)
(row,) = json.loads(Path("names.json").read_text())
assert row["label"] == "cup", row
print(f"The installed wheel names query.jpg {row['label']!r}.")
