"""Readers for JSON annotations: a list of objects, JSON Lines, and Karpathy's and COCO's layouts."""

from pathlib import Path
from typing import Any

from harness.errors import InvalidInputError

from .annotation_table import AnnotationTable, build_table_from_objects, normalize_column_name
from .files import parse_json, read_lines, read_text


def read_json_lines(path: Path) -> AnnotationTable:
    lines = read_lines(path)
    locations = [location for location, _ in lines]
    objects = [parse_json(line, location) for location, line in lines]
    return build_table_from_objects(path, objects, locations.__getitem__)


def read_json(path: Path) -> AnnotationTable:
    """Read a JSON annotation file, detecting its layout from the content."""
    text = read_text(path)
    first_line, _, remainder = text.lstrip().partition("\n")
    if first_line.rstrip().endswith("}") and remainder.lstrip().startswith("{"):
        return read_json_lines(path)  # as Hugging Face's `to_json` writes
    content = parse_json(text, str(path))
    if isinstance(content, list):
        return _build_numbered_table(path, content, "entry")
    items = content.items() if isinstance(content, dict) else ()
    lists = {normalize_column_name(key): value for key, value in items if isinstance(value, list)}
    if "images" in lists and "annotations" in lists:
        return _build_coco_table(path, lists["images"], lists["annotations"])
    if "images" in lists:
        return _build_karpathy_table(path, lists["images"])
    if len(lists) == 1:
        return _build_numbered_table(path, lists.popitem()[1], "entry")
    raise InvalidInputError(
        f'{path} contains no list of images. Save it as [{{"image": ..., "caption": ...}}, ...], '
        "or in Karpathy's or COCO's layout."
    )


def _build_numbered_table(path: Path, objects: list[Any], noun: str) -> AnnotationTable:
    """Build a table whose row locations are `noun` and a number that starts at 1."""
    return build_table_from_objects(path, objects, lambda row: f"{path}, {noun} {row + 1}")


def _build_karpathy_table(path: Path, images: list[Any]) -> AnnotationTable:
    """Build a table from Karpathy's layout, joining the directory `filepath` to `filename`."""
    table = _build_numbered_table(path, images, "image")
    if "filename" in table.columns and "filepath" in table.columns:
        pairs = zip(table.columns.pop("filepath"), table.columns["filename"], strict=True)
        table.columns["filename"] = [
            f"{directory}/{name}" if directory and name else name for directory, name in pairs
        ]
    return table


def _build_coco_table(
    path: Path, image_list: list[Any], annotation_list: list[Any]
) -> AnnotationTable:
    """Build a table from COCO's layout.

    It has a row without captions for each image, then a row for each caption, so that both images
    and captions keep their order.
    """
    images = _build_numbered_table(path, image_list, "image")
    annotations = _build_numbered_table(path, annotation_list, "annotation")
    image_rows: dict[str, int] = {}
    for row, image_id in enumerate(images.columns[images.require_column("id")]):
        if image_rows.setdefault(str(image_id), row) != row:
            raise InvalidInputError(
                f"{images.get_location(row)}: the id {image_id} is duplicated. Use unique ids."
            )
    annotation_image_rows = []
    first_annotation: dict[int, int] = {}
    for row, image_id in enumerate(annotations.columns[annotations.require_column("image_id")]):
        if str(image_id) not in image_rows:
            raise InvalidInputError(
                f"{annotations.get_location(row)}: no image has the id {image_id}. "
                "Add the image, or remove its annotations."
            )
        annotation_image_rows.append(image_rows[str(image_id)])
        first_annotation.setdefault(annotation_image_rows[-1], row)

    image_count = len(image_list)
    first_annotation_rows = [first_annotation.get(row) for row in range(image_count)]
    columns = {
        name: [None if row is None else cells[row] for row in first_annotation_rows] + list(cells)
        for name, cells in annotations.columns.items()
    }
    columns[annotations.require_column("caption")][:image_count] = [[]] * image_count
    for name, cells in images.columns.items():
        columns["image_id" if name == "id" else name] = [
            *cells,
            *(cells[row] for row in annotation_image_rows),
        ]
    return AnnotationTable(
        path,
        dict(columns),
        lambda row: (
            images.get_location(row)
            if row < image_count
            else annotations.get_location(row - image_count)
        ),
    )
