"""Tiny transformers dual encoders with random weights, saved with their processors."""

from pathlib import Path
from random import Random

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from harness.data.toy.people import generate_caption, sample_population

from . import suites

CAPTIONS = ["A woman in a Red coat, with a bag!", "dog", "the man wearing blue shoes " * 9]
KINDS = ("clip", "siglip", "vision-text-dual-encoder", "altclip", "chinese_clip", "metaclip_2")
_CONTEXT_LENGTH = 24
_TOWER = {
    "hidden_size": 24,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_VISION = _TOWER | {"image_size": 32, "patch_size": 8}
_SQUARE = {"height": 32, "width": 32}


def create_tokenizer(template, model_input_names=("input_ids", "attention_mask")):
    """Return a word-level tokenizer for the toy captions, with the special tokens of `template`."""
    random = Random(0)
    people = sample_population(random, {"all": 50}, 0)["all"]
    tokenizer = Tokenizer(models.WordLevel(unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    special_tokens = ["<unk>", "<pad>", "<s>", "</s>", "<lang>"]
    tokenizer.train_from_iterator(
        [*CAPTIONS, *(generate_caption(person, random) for person in people)],
        trainers.WordLevelTrainer(special_tokens=special_tokens, show_progress=False),
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        template, special_tokens=[(token, index) for index, token in enumerate(special_tokens)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        unk_token="<unk>",
        pad_token="<pad>",
        eos_token="</s>",
        model_max_length=_CONTEXT_LENGTH,
        model_input_names=list(model_input_names),
    )


def save_dual_encoder(kind, directory="backbone", seed=0, **save_options):
    """Save a model whose `model_type` is `kind` in `directory`, and return its absolute path."""
    torch.manual_seed(seed)
    is_siglip = kind == "siglip"
    tokenizer_arguments = ("$A </s>", ["input_ids"]) if is_siglip else ("<s> $A </s>",)
    tokenizer = create_tokenizer(*tokenizer_arguments)
    text = _TOWER | {
        "vocab_size": len(tokenizer),
        "max_position_embeddings": _CONTEXT_LENGTH,
        **{"pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3},
    }
    if is_siglip:
        odd_size = {"intermediate_size": 58}
        config = transformers.SiglipConfig(
            text_config=text | odd_size, vision_config=_VISION | odd_size
        )
        image_processor = transformers.SiglipImageProcessorPil(size=_SQUARE, resample=2)
        processor = transformers.SiglipProcessor(image_processor, tokenizer)
    elif kind != "vision-text-dual-encoder":
        if kind == "altclip":  # RoBERTa's positions start after its padding id
            text |= {"max_position_embeddings": _CONTEXT_LENGTH + 2, "project_dim": 24}
        config = transformers.AutoConfig.for_model(
            kind, text_config=text, vision_config=_VISION, projection_dim=64
        )
        image_processor = transformers.CLIPImageProcessorPil(
            size={"shortest_edge": 32}, crop_size=_SQUARE, image_mean=[0.5, 0.4, 0.3]
        )
        processor = transformers.CLIPProcessor(image_processor, tokenizer)
    else:
        config = transformers.VisionTextDualEncoderConfig.from_vision_text_configs(
            transformers.ViTConfig(**_VISION), transformers.BertConfig(**text), projection_dim=16
        )
        image_processor = transformers.ViTImageProcessorPil(size=_SQUARE)
        processor = transformers.VisionTextDualEncoderProcessor(image_processor, tokenizer)
    model = transformers.AutoModel.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(directory, **save_options)
    processor.save_pretrained(directory)
    return str(Path(directory).absolute())


def write_images(*sizes):
    """Write a random image for each (height, width) in `sizes`, and return the paths."""
    paths = [Path(f"image{index}.png") for index in range(len(sizes))]
    for index, (path, size) in enumerate(zip(paths, sizes, strict=True)):
        pixels = np.random.default_rng(index).integers(0, 256, (*size, 3), np.uint8)
        Image.fromarray(pixels).save(path)
    return paths


@torch.no_grad()
def score_with_transformers(directory, paths, **options):
    """Return transformers' own cosines of `CAPTIONS` and the images at `paths`."""
    processor = transformers.AutoProcessor.from_pretrained(directory, backend="pil")
    inputs = processor(
        text=CAPTIONS,
        images=[Image.open(path) for path in paths],
        padding="max_length",
        truncation=True,
        return_tensors="pt",
    )
    output = transformers.AutoModel.from_pretrained(directory)(**inputs, **options)
    return output.text_embeds @ output.image_embeds.T


def plan_backbone_job(backbone, model="clip", store="runs", **settings):
    """Return a job that takes a few large steps from `backbone` on generated people."""
    short = {
        "data.train": 8,
        "data.val": 0,
        "data.test": 4,
        "train.batch_size": 8,
        "train.steps_per_epoch": 2,
        "train.epochs": 1,
        "train.lr": 0.01,
        "train.epsilon": 1e-8,
        "train.warmup_epochs": 0,
        "model.clip": backbone,
        "model.image_size": None,
    }
    path = suites.write_suite(model=model, datasets="toy-pedes", settings=short | settings)
    return suites.plan_suite(path, store=store).trials[0].job
