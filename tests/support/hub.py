"""Small open_clip models in a temporary Hugging Face cache. Nothing is downloaded."""

import json
from pathlib import Path

import open_clip
import safetensors.torch
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

WORDS = "a the man woman person in with and wearing red blue black white coat bag shoes dog".split()
VISION_CONFIG = {"image_size": 32, "layers": 2, "width": 64, "patch_size": 8, "head_width": 32}
TEXT_CONFIG = {"context_length": 24, "vocab_size": 49408, "width": 64, "heads": 2, "layers": 2}
HF_TOKENIZER_TEXT_CONFIG = TEXT_CONFIG | {
    "vocab_size": len(WORDS) + 4,
    "tokenizer_kwargs": {"clean": "canonicalize"},
}
_SMALL_TRUNK = {"img_size": 32, "patch_size": 8, "embed_dim": 64, "depth": 2, "num_heads": 2}


def make_timm_vision_config(name, pool, projection, **model_options):
    return {
        "image_size": 32,
        "timm_model_name": name,
        "timm_pool": pool,
        "timm_proj": projection,
        "timm_model_kwargs": _SMALL_TRUNK | model_options,
    }


KINDS = {
    "plain": {"vision_cfg": VISION_CONFIG, "text_cfg": TEXT_CONFIG},
    "siglip": {
        "custom_text": True,
        "init_logit_bias": -10,
        "vision_cfg": make_timm_vision_config("vit_base_patch16_siglip_224", "map", "none"),
        "text_cfg": HF_TOKENIZER_TEXT_CONFIG
        | {"no_causal_mask": True, "proj_bias": True, "pool_type": "last"},
    },
    "eva": {
        "custom_text": True,
        "vision_cfg": make_timm_vision_config("eva02_base_patch16_clip_224", "token", None),
        "text_cfg": TEXT_CONFIG | {"no_causal_mask": True},
    },
    "clipa": {
        "vision_cfg": VISION_CONFIG
        | {"no_ln_pre": True, "pool_type": "avg", "final_ln_after_pool": True},
        "text_cfg": HF_TOKENIZER_TEXT_CONFIG
        | {
            "pool_type": "last",
            "no_causal_mask": True,
            "tokenizer_kwargs": {"strip_sep_token": True},
        },
    },
    "coca": {
        "custom_text": True,
        "vision_cfg": VISION_CONFIG
        | {
            "attentional_pool": True,
            "attn_pooler_heads": 2,
            "attn_pooler_queries": 5,
            "output_tokens": True,
        },
        "text_cfg": TEXT_CONFIG | {"embed_cls": True, "output_tokens": True},
        "multimodal_cfg": TEXT_CONFIG | {"layers": 1},
    },
    "bert": {
        "vision_cfg": VISION_CONFIG,
        "text_cfg": {
            "context_length": 24,
            "hf_pooler_type": "mean_pooler",
            "hf_proj_type": "mlp",
            "tokenizer_kwargs": {},
        },
    },
    "resnet": {
        "vision_cfg": {"image_size": 64, "layers": [1, 1, 1, 1], "width": 8},
        "text_cfg": TEXT_CONFIG,
    },
}
PREPROCESSING = {
    "mean": [0.5, 0.4, 0.3],
    "std": [0.2, 0.3, 0.4],
    "interpolation": "bilinear",
    "resize_mode": "squash",
}


def use_cache(monkeypatch, directory):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(directory))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def _create_snapshot(name, revision):
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    (repository / "refs").mkdir(parents=True, exist_ok=True)
    (repository / "refs/main").write_text(f"{revision:040x}")
    directory = repository / "snapshots" / f"{revision:040x}"
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def _save_tokenizer(directory, has_start):
    pieces = ["<pad>", "<s>", "</s>", "<unk>", *WORDS]
    tokenizer = Tokenizer(models.WordLevel({piece: n for n, piece in enumerate(pieces)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "<s> $A </s>" if has_start else "$A </s>"
    tokenizer.post_processor = processors.TemplateProcessing(
        template, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    specials = {
        "pad_token": "<pad>",
        "eos_token": "</s>",
        "sep_token": "</s>",
        "unk_token": "<unk>",
    }
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **specials).save_pretrained(directory)


def publish(kind, name=None, revision=1, file="open_clip_model.safetensors"):
    """Cache a model of `kind`. Return its `model.clip` name and its snapshot directory."""
    name = name or f"tests/{kind}"
    directory = _create_snapshot(name, revision)
    config = json.loads(json.dumps({"embed_dim": 64, **KINDS[kind]}))
    text = config["text_cfg"]
    if "tokenizer_kwargs" in text:
        text["hf_tokenizer_name"] = name
        _save_tokenizer(directory, has_start=kind != "siglip")
    if kind == "bert":
        from transformers import BertConfig

        sizes = {
            "hidden_size": 32,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "intermediate_size": 64,
        }
        BertConfig(vocab_size=len(WORDS) + 4, **sizes).save_pretrained(directory / "bert")
        text["hf_model_name"] = str(directory / "bert")
    open_clip_config = {"model_cfg": config, "preprocess_cfg": PREPROCESSING}
    (directory / "open_clip_config.json").write_text(json.dumps(open_clip_config))
    torch.manual_seed(revision)
    state = open_clip.create_model(
        f"local-dir:{directory}", load_weights=False, pretrained_text=False
    ).state_dict()
    state = {
        k: v + 0.02 * torch.randn_like(v) if v.is_floating_point() else v for k, v in state.items()
    }
    (torch.save if file.endswith(".bin") else safetensors.torch.save_file)(state, directory / file)
    return f"hf-hub:{name}", directory
