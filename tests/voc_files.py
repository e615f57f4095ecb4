"""Small VOC folders for the tests of reading and evaluation."""

from PIL import Image

SIZE = (60, 40)  # width, height


def obj(name="car", box=(11, 6, 30, 25), extra=""):
    tags = ("xmin", "ymin", "xmax", "ymax")
    corners = "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(tags, box, strict=True))
    return f"<object><name>{name}</name>{extra}<bndbox>{corners}</bndbox></object>"


def size(width, height):
    return f"<size><width>{width}</width><height>{height}</height></size>"


def xml(*parts):
    return f"<annotation>{''.join(parts)}</annotation>"


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_voc(folder, annotations=None, *, split="train", listing=None):
    """A blank image and an XML file for each id, and their list. By default, "a" with one car."""
    annotations = annotations or {"a": xml(obj())}
    for image_id, content in annotations.items():
        write(folder / "Annotations" / f"{image_id}.xml", content)
        Image.new("RGB", SIZE).save(write(folder / "JPEGImages" / f"{image_id}.jpg", b""))
    listing = "\n".join(annotations) if listing is None else listing
    write(folder / "ImageSets" / "Main" / f"{split}.txt", listing)
    return folder


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags
