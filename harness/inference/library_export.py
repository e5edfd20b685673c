"""Export of a model's towers for another library, verified by loading them with that library."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from harness.errors import InvalidInputError, format_error
from harness.model.module import Library, Model, cosine
from harness.model.spec import Pixels
from harness.model.weight_loading import summarize_modules
from harness.registry import Registry
from harness.store.record import Record
from harness.store.store import Store
from harness.train.weights import Weights

from .export import stage_directory
from .retriever import Retriever, require_model

TOLERANCE = 1e-4
_CAPTIONS = ["A woman in a Red coat, with a bag", "dog", "the man wearing blue shoes " * 120]
_USAGE: dict[Library, str] = {
    "open_clip": """\
import open_clip

model, _, preprocess = open_clip.create_model_and_transforms("local-dir:{directory}")
tokenizer = open_clip.get_tokenizer("local-dir:{directory}")
model.eval()
texts = model.encode_text(tokenizer(captions), normalize=True)
pixels = torch.stack([preprocess(image) for image in images])
scores = texts @ model.encode_image(pixels, normalize=True).T
""",
    "transformers": """\
from transformers import AutoModel, AutoProcessor

model = AutoModel.from_pretrained("{directory}")
# The default backend, torchvision, rounds resized pixels differently, and so gives slightly other scores.
processor = AutoProcessor.from_pretrained("{directory}", backend="pil")
inputs = processor(text=captions, images=images, padding="max_length", truncation=True, return_tensors="pt")
output = model(**inputs{options})
scores = output.text_embeds @ output.image_embeds.T
""",
}


@torch.no_grad()
def export_towers(
    record: Record, store: Store, registry: Registry, output_directory: Path, library: Library
) -> tuple[float, list[str]]:
    """Write the towers of `record` to `output_directory`, in the format of `library`.

    Return the largest difference between the library's scores and the model's global scores on a
    few generated inputs, and what the export loses. Raise `InvalidInputError`, and write nothing, if
    that difference exceeds `TOLERANCE`.
    """
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    require_model(record)
    with stage_directory(output_directory) as directory:
        fp32_record = record.copy_with(config=record.config | {"train.precision": "fp32"})
        retriever = Retriever(fp32_record, Weights.read(record, store), registry, store)
        model = retriever.model
        pixels = retriever.needs.images
        if not isinstance(pixels, Pixels):
            raise InvalidInputError(
                f"--format {library} holds a model of pixels, and {record.model} reads region "
                "features. Leave --format out."
            )
        images = _generate_images(pixels)
        expected, score_limitations = _score_with_harness(retriever, images)
        try:
            limitations = model.cpu().export_towers(
                library, directory, retriever.model_scorer.vocabulary
            )
            score = _score_with_open_clip if library == "open_clip" else _score_with_transformers
            difference = float((score(directory, images) - expected).abs().max())
        except (KeyError, AttributeError, TypeError, ValueError, RuntimeError) as error:
            raise InvalidInputError(
                f"--format {library} cannot hold the towers of {record.model} "
                f"({format_error(error)}). Leave --format out to export the whole model."
            ) from error
        if not difference <= TOLERANCE:
            raise InvalidInputError(
                f"--format {library} cannot hold {record.model}: the library's scores differ from "
                f"its global scores by {difference:.2g}, above {TOLERANCE:g}. The model adds to or "
                "changes its towers. Leave --format out to export the whole model."
            )
        limitations = score_limitations + limitations
        needs_interpolation = any("interpolate_pos_encoding" in text for text in limitations)
        usage = _USAGE[library].format(
            directory=output_directory.name,
            options=", interpolate_pos_encoding=True" if needs_interpolation else "",
        )
        (directory / "README.md").write_text(
            _format_readme(record, library, usage, limitations), "utf-8"
        )
    return difference, limitations


def _generate_images(pixels: Pixels) -> list[Image.Image]:
    """Return a wide and a tall image, whose center crops have whole offsets in every library."""
    generator = np.random.default_rng(0)
    return [
        Image.fromarray(generator.integers(0, 256, (6, 6, 3), np.uint8)).resize(
            (2 * pixels.width + extra_width, 2 * pixels.height + extra_height)
        )
        for extra_width, extra_height in ((16, 0), (0, 16))
    ]


def _score_with_harness(
    retriever: Retriever, images: list[Image.Image]
) -> tuple[Tensor, list[str]]:
    """Return the global scores of `_CAPTIONS` and `images`, and what else the model scores with."""
    model = retriever.model
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"{index}.png") for index in range(len(images))]
        for image, path in zip(images, paths, strict=True):
            image.save(path)
        image_features = retriever.encode_images(paths)
    text_features = retriever.encode_texts(_CAPTIONS)
    if "global" not in image_features.keys() & text_features.keys():
        raise InvalidInputError(
            f"{retriever.record.model} has no global features to export. Leave --format out."
        )
    scores = cosine(text_features["global"], image_features["global"]).cpu()
    full_scores = torch.from_numpy(retriever.score_encoded_images(_CAPTIONS, image_features))
    limitations = []
    if not torch.allclose(full_scores, scores, atol=TOLERANCE):
        other_features = sorted((image_features | text_features).keys() - {"global"})
        limitations.append(
            "The trial does not rank by the global cosine alone, so the export has other recalls."
            + (f" Lost features: {', '.join(other_features)}." if other_features else "")
        )
    if type(model).rerank_pairs is not Model.rerank_pairs:
        limitations.append("The second stage, which re-ranks the first one's results, is lost.")
    kept_or_unused = ("image.", "text.", *model.training_only)
    if names := [name for name in model.state_dict() if not name.startswith(kept_or_unused)]:
        limitations.append(f"Weights outside the towers are lost: {summarize_modules(names)}.")
    return scores, limitations


def _score_with_open_clip(directory: Path, images: list[Image.Image]) -> Tensor:
    import open_clip

    name = f"local-dir:{directory}"
    model, _, preprocess = open_clip.create_model_and_transforms(name)
    model.eval()
    texts = model.encode_text(open_clip.get_tokenizer(name)(_CAPTIONS))
    return cosine(texts, model.encode_image(torch.stack([preprocess(image) for image in images])))


def _score_with_transformers(directory: Path, images: list[Image.Image]) -> Tensor:
    from transformers import AutoModel, AutoProcessor

    model = AutoModel.from_pretrained(directory, trust_remote_code=False)
    processor = AutoProcessor.from_pretrained(directory, backend="pil", trust_remote_code=False)
    inputs = processor(
        text=_CAPTIONS, images=images, padding="max_length", truncation=True, return_tensors="pt"
    )
    is_resized = set(inputs.pixel_values.shape[2:]) != {model.config.vision_config.image_size}
    output = model(**inputs, **({"interpolate_pos_encoding": True} if is_resized else {}))
    return cosine(output.text_embeds, output.image_embeds)


def _format_readme(record: Record, library: Library, usage: str, limitations: list[str]) -> str:
    lost = "".join(f"- {limitation}\n" for limitation in limitations)
    return (
        f"# {record.variant}\n\n"
        f"The image and text towers of the model {record.model}, from the trial {record.trial} of "
        f"retrieval-harness, for {library}. Its training data and any pretrained weights have terms "
        "of their own.\n\n"
        "## Using it\n\n"
        "`scores` has the cosine of each caption with each image.\n\n"
        "```python\nimport torch\nfrom PIL import Image\n\n"
        'captions = ["a red jacket"]\nimages = [Image.open("person.jpg")]\n\n'
        f"{usage}```\n" + (f"\n## Differences from the trial\n\n{lost}" if lost else "")
    )
