"""A dataset of three classes, in the layouts that labelling tools write."""

import json

import cv2
import numpy as np
from PIL import Image, ImageDraw

from tests.voc_files import obj, write, xml

COLOURS = {"boat": "red", "buoy": "yellow", "crane": "white"}


def draw(path, names, rng, light=1.0):
    """Saves a 96×64 image with a block for each name. Returns their (name, x, y, width, height)."""
    image = Image.fromarray(rng.integers(0, 90, (64, 96, 3), np.uint8))
    objects = []
    for slot, name in enumerate(names):
        x, y, width, height = (
            32 * slot + rng.integers(6),
            *rng.integers((0, 16, 16), (30, 26, 32)),
        )
        ImageDraw.Draw(image).rectangle((x, y, x + width - 1, y + height - 1), COLOURS[name])
        objects.append((name, *map(int, (x, y, width, height))))
    image.point(lambda value: value * light).save(write(path, b""))
    return objects


def write_labelimg(folder, count, names=tuple(COLOURS), seed=0):
    rng = np.random.default_rng(seed)
    for i in range(count):
        objects = draw(folder / f"{i}.jpg", rng.permutation(names).tolist(), rng)
        boxes = [obj(name, (x + 1, y + 1, x + w, y + h)) for name, x, y, w, h in objects]
        write(folder / f"{i}.xml", xml(*boxes))
    return folder


def write_roboflow(folder, count, names, seed=0, light=1.0):
    rng = np.random.default_rng(seed)
    categories = [{"id": 0, "name": "things", "supercategory": "none"}]
    categories += [{"id": i, "name": n, "supercategory": "things"} for i, n in enumerate(names, 1)]
    data = {"categories": categories, "images": [], "annotations": []}
    for i in range(count):
        data["images"].append({"id": i, "file_name": f"{i}.jpg", "width": 96, "height": 64})
        for name, *box in draw(folder / f"{i}.jpg", rng.permutation(names).tolist(), rng, light):
            entry = {"image_id": i, "category_id": names.index(name) + 1, "bbox": box, "iscrowd": 0}
            data["annotations"].append({"id": len(data["annotations"]), **entry})
    return write(folder / "_annotations.coco.json", json.dumps(data))


def write_harbour(root, train=4, test=2):
    """The folders of docs/own-data.md. The night has two of the classes, in another order."""
    write_labelimg(root / "day", train)
    write_labelimg(root / "day_val", test, seed=1)
    write_roboflow(root / "night", test, ["crane", "boat"], seed=2, light=0.7)
    for i in range(test):
        draw(root / "fog" / f"{i}.png", ["boat"], np.random.default_rng(i), light=0.5)
    return root


def write_video(path, frames, codec="mp4v", fps=10):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), fps, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(frame[..., ::-1].copy())
    writer.release()
    return path
