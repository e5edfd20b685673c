"""Cross-encoders load generated checkpoints, and compute what the libraries that wrote them do."""

import json
import re
from fractions import Fraction
from pathlib import Path
from string import ascii_lowercase

import open_clip
import pytest
import timm.models
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.testing import assert_close

from harness.data.text.tokenizers import get_tokenizer
from harness.errors import InvalidInputError
from harness.model.module import Texts
from harness.model.spec import DataInfo
from harness.train.weights import Weights
from harness_models.parts.checkpoints.config import CLIP_STATISTICS
from support import hub, suites
from support.models import resolve_model_settings, run_trials

PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *",.-"]
PIECES += [prefix + letter for prefix in ("", "##") for letter in ascii_lowercase]
ENC = len(PIECES) + 1
TEXTS = Texts(
    torch.tensor([[2, 15, 9, 13, 3], [2, 9, 3, 8, 8], [2, 16, 11, 3, 0]]), torch.tensor([5, 3, 4])
)
IMAGES = torch.rand(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
SIZES = {"hidden_size": 128, "intermediate_size": 48, "num_hidden_layers": 2}
TOLERANCES = {"rtol": 1e-4, "atol": 2e-5}


@pytest.fixture(autouse=True)
def disable_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def perturb_parameters(module):
    """Return `module` in eval mode, with no parameter left at a constant initial value."""
    for parameter in module.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    return module.eval()


def normalize_images(statistics=CLIP_STATISTICS):
    mean, std = (torch.tensor(statistics[key])[:, None, None] for key in ("mean", "std"))
    return (IMAGES - mean) / std


def save_tokenizer(directory):
    vocabulary = {piece: index for index, piece in enumerate(PIECES)}
    transformers.BertTokenizer(vocabulary).save_pretrained(directory)
    return directory


def load_model(name, **values):
    """Return the pretrained model `name` with the `model.*` settings `values`, and its notes."""
    values = {"image_size": [32, 32], "queue_size": 4} | values
    settings = resolve_model_settings(name, {f"model.{k}": v for k, v in values.items()})
    model = settings.build(DataInfo(get_tokenizer(settings.bert).get_vocabulary(), [1]))
    return model.eval(), model.load_pretrained()


def assert_same_scores(model, cosines, pair_scores):
    texts, images = model.encode_texts(TEXTS), model.encode_rerank_images(IMAGES)
    assert_close(model.score(texts, model.encode_images(IMAGES)), cosines, **TOLERANCES)
    assert_close(model.rerank_pairs(texts, images), pair_scores, **TOLERANCES)


def save_blip(directory="blip"):
    """Save a `BlipForImageTextRetrieval` whose config.json omits the defaults of transformers."""
    config = transformers.BlipConfig(
        text_config=SIZES | {"vocab_size": ENC + 1, "bos_token_id": 2, "sep_token_id": 3},
        vision_config=SIZES
        | {"hidden_size": 48, "image_size": 32, "patch_size": 8, "initializer_range": 0.02},
        image_text_hidden_size=16,
    )
    blip = perturb_parameters(transformers.BlipForImageTextRetrieval(config))
    blip.save_pretrained(save_tokenizer(directory))
    file = Path(directory, "config.json")
    saved = json.loads(file.read_text())
    del saved["text_config"]["num_attention_heads"], saved["vision_config"]["layer_norm_eps"]
    file.write_text(json.dumps(saved))
    return blip


@pytest.mark.parametrize("enc_token", [True, False])
def test_transformers_directory_gives_the_scores_of_transformers(enc_token):
    blip = save_blip()
    processor = {f"image_{key}": hub.PREPROCESSING[key] for key in ("mean", "std")}
    Path("blip/preprocessor_config.json").write_text(json.dumps(processor))
    model, notes = load_model("blip", checkpoint="blip", enc_token=enc_token)
    inputs = {"pixel_values": normalize_images(hub.PREPROCESSING), "attention_mask": TEXTS.valid}
    cosines = blip(TEXTS.tokens, use_itm_head=False, **inputs).itm_score.T
    tokens = TEXTS.tokens.masked_fill((TEXTS.tokens == 2) & enc_token, ENC)
    assert_same_scores(model, cosines, blip(tokens, **inputs).itm_score[:, 1] + cosines.diagonal())
    assert len(notes) == 1  # further notes would flag the row


def build_release(text_encoder, **extra_heads):
    """Return the modules of a release, whose image tower is timm's ViT."""
    vit = timm.models.VisionTransformer(32, 8, num_classes=0, embed_dim=128, depth=2, num_heads=2)
    projections = {name: nn.Linear(128, 16) for name in ("vision_proj", "text_proj")}
    modules = {"visual_encoder": vit, "text_encoder": text_encoder, "itm_head": nn.Linear(128, 2)}
    return perturb_parameters(nn.ModuleDict(modules | projections | extra_heads))


def save_release(release, pointer_name):
    state = release.state_dict()
    state |= {re.sub(r"^(\w+(encoder|proj))", r"\1_m", k): 0 * v for k, v in state.items()} | state
    state |= {name: torch.zeros(16, 8) for name in ("image_queue", "text_queue", "idx_queue")}
    state |= {pointer_name: torch.zeros(1), "temp": torch.tensor(0.03)}
    torch.save({"model": state, "config": {"k_test": 128}, "epoch": 3}, "release.pth")
    return {"checkpoint": "release.pth", "bert": save_tokenizer("tokenizer")}


def compute_release_cosines(release, text_states, image_tokens):
    texts = F.normalize(release.text_proj(text_states[:, 0]))
    return texts @ F.normalize(release.vision_proj(image_tokens[:, 0])).T


def test_blip_release_gives_the_scores_of_its_modules():
    config = transformers.BlipTextConfig(
        **SIZES, num_attention_heads=2, vocab_size=ENC + 1, encoder_hidden_size=128
    )
    bert = transformers.BlipTextModel(config, add_pooling_layer=False)
    release = build_release(bert, text_decoder=nn.Linear(2, 2))
    model, notes = load_model("blip", **save_release(release, "ptr_queue"))
    image_tokens = release.visual_encoder.forward_features(normalize_images())
    cosines = compute_release_cosines(release, bert(TEXTS.tokens, TEXTS.valid)[0], image_tokens)
    tokens = TEXTS.tokens.masked_fill(TEXTS.tokens == 2, ENC)
    fused = bert(tokens, TEXTS.valid, encoder_hidden_states=image_tokens)[0]
    assert_same_scores(model, cosines, release.itm_head(fused[:, 0])[:, 1] + cosines.diagonal())
    assert len(notes) == 1 and model.temperature == pytest.approx(0.03)


def build_bert():
    config = transformers.BertConfig(
        **SIZES, num_attention_heads=2, vocab_size=len(PIECES), attn_implementation="eager"
    )
    return transformers.BertForMaskedLM(config)


def build_rasa_release():
    from transformers.models.bert.modeling_bert import BertAttention

    bert = build_bert()
    bert.bert.encoder.layer[1].crossattention = BertAttention(bert.config, is_cross_attention=True)
    return build_release(bert, prd_head=nn.Linear(128, 2), mrtd_head=nn.Linear(128, 2))


def test_rasa_release_gives_the_scores_and_token_logits_of_its_modules():
    release = build_rasa_release()
    model, notes = load_model("rasa", **save_release(release, "queue_ptr"))
    image_tokens = release.visual_encoder.forward_features(normalize_images())
    bert = release.text_encoder.bert
    lower, upper = bert.encoder.layer
    bias = torch.where(TEXTS.valid, 0, -torch.inf)[:, None, None]
    states = lower(bert.embeddings(TEXTS.tokens), bias)
    attended = upper.crossattention(
        upper.attention(states, bias)[0], encoder_hidden_states=image_tokens
    )[0]
    fused = upper.feed_forward_chunk(attended)
    cosines = compute_release_cosines(release, states, image_tokens)
    assert_same_scores(model, cosines, release.itm_head(fused[:, 0])[:, 1])
    actual = model.fuse_captions(TEXTS, model.image(IMAGES)["tokens"])[TEXTS.valid]
    for head, expected_head in (
        (model.mlm_head, release.text_encoder.cls),
        (model.relation_head, release.prd_head),
        (model.replaced_token_head, release.mrtd_head),
    ):
        assert_close(head(actual), expected_head(fused[TEXTS.valid]), **TOLERANCES)
    assert len(notes) == 1


@pytest.mark.parametrize(("name", "layer_count"), [("blip", 2), ("rasa", 1)])
def test_towers_start_as_clip_and_bert(name, layer_count, monkeypatch, tmp_path):
    hub.use_cache(monkeypatch, tmp_path / "hub")
    clip_name, directory = hub.publish("plain")
    bert = perturb_parameters(build_bert())
    bert.save_pretrained(save_tokenizer("bert"))
    model, notes = load_model(name, clip=clip_name, bert="bert")
    visual = open_clip.create_model(f"local-dir:{directory}").visual.eval()
    image_tokens = model.image(IMAGES)["tokens"]
    expected = visual(normalize_images(hub.PREPROCESSING))
    assert_close(image_tokens[:, 0] @ visual.proj, expected, **TOLERANCES)
    states = bert(TEXTS.tokens, TEXTS.valid, output_hidden_states=True).hidden_states[layer_count]
    expected = F.normalize(model.text.projection(states[:, 0]))
    assert_close(model.encode_texts(TEXTS)["global"], expected, **TOLERANCES)
    assert_close(*(model.fuse_captions(TEXTS, x) for x in (image_tokens, 0 * image_tokens)))
    assert notes == [] and "from CLIP and BERT" in model.settings.notes()[0]
    names = ("image.layers.0.mlp.fc1.weight", "text.layers.1.crossattention.self.key.weight")
    assert [*map(model.rate_scale, (*names, "matching_head.bias"))] == [1, 10, 10]


def test_positions_are_resampled_to_another_grid_and_back_from_stored_weights():
    blip = save_blip()
    model, _ = load_model("blip", checkpoint="blip", image_size=[16, 64])
    source = blip.vision_model.embeddings.position_embedding[0]
    grid = source[1:].T.reshape(1, 48, 4, 4)
    expected = F.interpolate(grid, (2, 8), mode="bicubic", antialias=True)[0].flatten(1).T
    assert_close(model.image.embeddings.position_embedding[0], torch.cat([source[:1], expected]))

    stored = Weights(model.state_dict(), model.settings.model_dump(mode="json"))
    square, _ = load_model("blip", checkpoint="blip")
    stored.initialize_model(square, "a trial")
    expected = F.interpolate(expected.T.reshape(1, 48, 2, 8), 4, mode="bicubic", antialias=True)
    assert_close(square.image.embeddings.position_embedding[0, 1:], expected[0].flatten(1).T)
    config = model.settings.vision_config | {"hidden_act": "quick_gelu"}
    other, _ = load_model("blip", checkpoint="blip", vision_config=config)
    with pytest.raises(InvalidInputError, match="hidden_act gelu, and this model has quick_gelu"):
        stored.initialize_model(other, "a trial")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"itm_head.weight": None}, "lacks 1 tensors that testing needs, such as matching_head"),
        ({"visual_encoder.norm.bias": None}, "such as image.post_layernorm.bias"),
        ({"text_proj.weight": None}, "has no tensor for text.projection.weight"),
        ({"visual_encoder.blocks.0.adapter.weight": torch.ones(2)}, "no layer for"),
        ({"visual_encoder.pos_embed": torch.ones(1, 8, 128)}, "positions for 7 patches"),
        ({"options": Fraction(1, 2)}, "holds Python objects"),
    ],
)
def test_unusable_release_file_is_refused(changes, message):
    settings = save_release(build_rasa_release(), "queue_ptr")
    state = torch.load("release.pth")["model"] | changes
    torch.save({"model": {k: v for k, v in state.items() if v is not None}}, "release.pth")
    with pytest.raises(InvalidInputError, match=message):
        load_model("rasa", **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"checkpoint": "Salesforce/blip-itm-base-coco"}, "hf download Salesforce/blip-itm"),
        ({"clip": "RN50-quickgelu"}, "needs CLIP's standard ViT, which RN50-quickgelu"),
        ({"clip": "ViT-B-16"}, "OpenAI's weights need ViT-B-16-quickgelu"),
        ({"image_size": [100, 96]}, r"\[100, 96\] must be a multiple of the patch size, 16"),
        ({"text_config": {"hiden_size": 8}}, "Did you mean hidden_size"),
        ({"vision_config": {"patch_size": "big"}}, "patch_size is 'big'"),
        ({"redraw_rate": 0}, "Set model.redraw_rate above 0"),
        ({"masked_token_weight": 0}, "Set model.masked_token_weight above 0"),
    ],
)
def test_invalid_settings_are_refused_with_a_remedy(settings, message):
    with pytest.raises(InvalidInputError, match=message):
        load_model("rasa", **settings)


@pytest.mark.slow
def test_checkpoint_is_evaluated_once_from_either_setting():
    save_blip()
    settings = {"model.image_size": [48, 16], "model.queue_size": 4, "train.epochs": 0}
    path = suites.write_suite(
        model="blip",
        datasets=["toy-pedes"],
        seeds=[0, 1],
        settings=suites.SMALL_SPLIT_SIZES | settings | {"test.rerank": 3},
        variants={"A": {"model.checkpoint": "blip"}, "B": {"train.init_from": "blip"}},
    )
    records = [record for record in run_trials(path) if record.kind == "evaluated"]
    assert [record.variant for record in records] == ["A", "B"]
    assert records[0].metrics == records[1].metrics
