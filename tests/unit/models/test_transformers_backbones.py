"""A transformers dual encoder as `model.clip` gives transformers' own scores."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from harness.data.text.captions import tokenize_captions
from harness.data.text.tokenizers import get_tokenizer
from harness.errors import InvalidInputError
from harness.model.module import cosine
from harness.train.step import sum_losses
from harness_models.parts.clip import ImageTower, TextTower
from support import hub
from support.dual_encoders import (
    CAPTIONS,
    KINDS,
    create_tokenizer,
    plan_backbone_job,
    save_dual_encoder,
    score_with_transformers,
    write_images,
)
from support.models import build_job, encode_pretrained, resolve_model_settings


def resolve_zero_shot(name, **settings):
    overrides = {"model.clip": name, "model.image_size": None} | settings
    return resolve_model_settings("clip-zero-shot", overrides)


def assert_equals_transformers(name, directory):
    paths = write_images(
        (64, 70)
    )  # the crop's offset is 1.5, which the libraries round differently
    image, texts = encode_pretrained(resolve_zero_shot(name), paths[0], CAPTIONS)
    assert_close(cosine(texts, image), score_with_transformers(directory, paths), rtol=0, atol=1e-4)


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


@pytest.mark.parametrize("kind", KINDS)
def test_directory_gives_the_scores_of_transformers(kind):
    directory = save_dual_encoder(kind)
    assert_equals_transformers(directory, directory)


@pytest.mark.parametrize("prefix", ["", "hf-hub:"])
def test_sharded_repository_gives_the_scores_of_transformers(prefix, monkeypatch, tmp_path):
    hub.use_cache(monkeypatch, tmp_path / "hub")
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))
    name = f"tests/sharded{len(prefix)}"
    directory = save_dual_encoder("siglip", hub._create_snapshot(name, 1), max_shard_size="40KB")
    assert_equals_transformers(prefix + name, directory)
    hashed_files = {path.name for path in resolve_zero_shot(prefix + name).hub_copies().values()}
    shards = {path.name for path in Path(directory).glob("*.safetensors")}
    assert len(shards) > 1 and hashed_files >= shards | {"config.json", "processor_config.json"}


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_backbone_trains_a_model_of_tokens_on_a_rectangular_grid(kind):
    settings = {"model.image_size": [48, 16], "model.selection_width": 8}
    built = build_job(plan_backbone_job(save_dual_encoder(kind), "rde", **settings))
    model = built.model
    model.load_pretrained()
    sum_losses(model.losses(built.load_batch(np.arange(4) * 3))).backward()
    assert model.image_selection.linear.weight.grad.any() and model.image.grid == (6, 2)
    is_packed = isinstance(model.image, ImageTower) and isinstance(model.text, TextTower)
    assert is_packed == (kind == "clip")


def test_trial_id_depends_on_the_directorys_content_and_not_its_path():
    first = plan_backbone_job(save_dual_encoder("siglip", "first")).record.trial
    assert plan_backbone_job(str(shutil.copytree("first", "copy"))).record.trial == first
    assert plan_backbone_job(save_dual_encoder("siglip", "other", seed=1)).record.trial != first


def test_planning_imports_neither_pytorch_nor_transformers():
    plan_backbone_job(save_dual_encoder("siglip"), **{"model.lora_rank": 2})
    script = (
        "import sys, pathlib; from harness.cli.options import open_plan\n"
        "open_plan(pathlib.Path('suite.yaml'), [], 'runs', pathlib.Path('data'), False).trials\n"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "siglip2"}, "NaFlex"),
        ({"model_type": "mine", "auto_map": {"AutoModel": "mine.Mine"}}, "own code is never run"),
        ({"text_config": {"hidden_act": "relu"}}, "hidden_act"),
        ({"text_config": 3}, "malformed"),
    ],
)
def test_unsupported_model_is_rejected(changes, message):
    directory = save_dual_encoder("siglip")
    edit_json("backbone/config.json", **changes)
    with pytest.raises(InvalidInputError, match=message):
        resolve_zero_shot(directory)


def test_misplaced_or_incomplete_directory_is_rejected_with_the_remedy():
    directory = save_dual_encoder("siglip")
    with pytest.raises(InvalidInputError, match=f"`model.clip: {directory}`"):
        resolve_model_settings("clip-zero-shot", {"model.clip_weights": directory})
    Path(directory, "processor_config.json").unlink()
    with pytest.raises(InvalidInputError, match="has no image processor"):
        resolve_zero_shot(directory)
    generic = save_dual_encoder("vision-text-dual-encoder", "generic")
    with pytest.raises(InvalidInputError, match="gives only global features"):
        resolve_model_settings("irra", {"model.clip": generic})


@pytest.mark.parametrize(
    "template", ["<s> $A </s>", "$A </s>", "<s> $A", "$A", "<s> <lang> $A </s>", "$A </s> <lang>"]
)
def test_any_special_token_template_gives_the_tokenizers_own_ids(template):
    tokenizer = create_tokenizer(template)
    tokenizer.save_pretrained("tokenizer")
    name = str(Path("tokenizer").absolute())
    vocabulary = get_tokenizer(name).get_vocabulary()
    text = tokenize_captions(CAPTIONS[:1], name, 24)
    token_ids = text.map_token_ids(vocabulary)[text.tokens[0]].tolist()
    appended = [] if "</s>" in template else [tokenizer.eos_token_id]
    assert vocabulary.has_start == template.startswith("<s>")
    assert token_ids[not vocabulary.has_start :] == tokenizer(CAPTIONS[0]).input_ids + appended
    assert vocabulary.pieces[vocabulary.mask] == "[MASK]"


def test_tokenizer_without_offsets_gives_its_own_ids_and_the_words():
    from transformers import ByT5Tokenizer

    tokenizer = ByT5Tokenizer()
    tokenizer.save_pretrained("tokenizer")
    name = str(Path("tokenizer").absolute())
    text = tokenize_captions(["Red bag"], name, 24)
    token_ids = text.map_token_ids(get_tokenizer(name).get_vocabulary())[text.tokens[0]]
    assert token_ids[1:].tolist() == tokenizer("Red bag").input_ids
    letters = [piece for piece in get_tokenizer(name).split("Red bag") if piece.text != " "]
    assert [(piece.word, piece.start) for piece in letters] == [
        *((0, start) for start in (0, 1, 2)),
        *((1, start) for start in (4, 5, 6)),
    ]


def test_code_and_pickled_objects_in_a_directory_are_not_run():
    directory = Path(save_dual_encoder("vision-text-dual-encoder"))
    (directory / "mine.py").write_text("open('ran', 'w')")
    auto_map = {"AutoTokenizer": ["mine.Mine", "mine.Mine"]}
    tokenizer = shutil.copytree(directory, Path("tokenizer").absolute())
    (tokenizer / "config.json").unlink()
    edit_json(tokenizer / "tokenizer_config.json", auto_map=auto_map, tokenizer_class="Mine")
    with pytest.raises(InvalidInputError, match="own code, which is never run"):
        get_tokenizer(str(tokenizer))

    edit_json(directory / "config.json", auto_map={"AutoModel": "mine.Mine"})
    (directory / "model.safetensors").unlink()
    torch.save({"weight": torch.ones(1), "path": Path("x")}, directory / "pytorch_model.bin")
    with pytest.raises(InvalidInputError, match="holds Python objects"):
        build_job(plan_backbone_job(str(directory))).model.load_pretrained()
    assert not Path("ran").exists()


@pytest.mark.parametrize("kind", ["siglip", "vision-text-dual-encoder"])
def test_weights_that_the_towers_would_not_apply_are_refused(kind):
    directory = Path(save_dual_encoder(kind))
    model = build_job(plan_backbone_job(str(directory))).model
    state = safetensors.torch.load((directory / "model.safetensors").read_bytes())
    state["text_model.adapter.weight"] = torch.ones(1)
    safetensors.torch.save_file(state, directory / "model.safetensors")
    with pytest.raises(InvalidInputError, match=r"no layer for, such as .*adapter\.weight"):
        model.load_pretrained()
    (directory / "adapter_config.json").write_text("{}")
    with pytest.raises(InvalidInputError, match="holds a PEFT adapter"):
        model.load_pretrained()
