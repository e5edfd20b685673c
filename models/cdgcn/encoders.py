"""The region and word encoders, which project to the joint space."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness.errors import InvalidInputError
from harness.model.lora import apply_lora
from harness.model.module import Texts
from harness.model.original_names import StateDict
from harness.model.spec import Vocabulary
from harness.model.tensor_files import read_state_dict

from ..parts.fusion import is_unmodified
from ..parts.packing import Packing
from ..parts.recurrent import BidirectionalRnn
from ..parts.region_settings import RegionSettings


class RegionEncoder(nn.Module):
    """A linear layer plus an MLP over region features.

    Layer norm replaces the release's batch norm, which would depend on the world size.
    """

    def __init__(self, input_width: int, width: int) -> None:
        super().__init__()
        self.fc = nn.Linear(input_width, width)
        hidden_width = width // 2
        self.mlp = nn.Sequential(
            nn.Linear(input_width, hidden_width),
            nn.LayerNorm(hidden_width),
            nn.ReLU(),
            nn.Linear(hidden_width, width),
        )
        nn.init.xavier_uniform_(self.fc.weight)
        nn.init.zeros_(self.fc.bias)

    def forward(self, regions: Tensor) -> Tensor:
        return self.fc(regions) + self.mlp(regions)


class BiGru(nn.Module):
    """A bidirectional GRU over word embeddings, with the two directions averaged."""

    def __init__(self, settings: RegionSettings, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.settings = settings
        self.vocabulary = vocabulary
        self.embedding = nn.Embedding(len(vocabulary), settings.word_width)
        nn.init.normal_(self.embedding.weight, std=0.4)  # about GloVe's standard deviation
        self.dropout = nn.Dropout(settings.dropout)
        width = settings.joint_width
        self.gru = BidirectionalRnn(nn.GRU, settings.word_width, width)
        self.fc = nn.Linear(width, width) if settings.bigru_projection else nn.Identity()

    def read_pretrained(self, state: StateDict) -> StateDict:
        """Return the word embedding of `state`, with GloVe's vectors for the words that have one."""
        path = self.settings.fetch_glove_file()
        if path is None:
            return {}
        if not path.is_file():
            raise InvalidInputError(f"model.glove: {path} is not a file. Name a GloVe text file.")
        embedding = state["embedding.weight"].clone()
        for index, vector in read_glove(path, self.vocabulary, self.settings.word_width).items():
            embedding[index] = vector
        return {"embedding.weight": embedding}

    def forward(self, texts: Texts) -> Tensor:
        forward_states, backward_states = self.gru(
            self.dropout(self.embedding(texts.tokens)), texts.lengths
        )
        return self.fc((forward_states + backward_states) / 2)


def read_glove(path: Path, vocabulary: Vocabulary, width: int) -> dict[int, Tensor]:
    """Return the vectors in the GloVe file `path` for the words of `vocabulary`, by token id."""
    token_ids = {word.encode(): index for index, word in enumerate(vocabulary.pieces)}
    vectors = {}
    with path.open("rb") as lines:
        for line_number, line in enumerate(lines, 1):
            word, _, vector_text = line.removeprefix(b"\xef\xbb\xbf").partition(b" ")
            if word not in token_ids:
                continue
            try:
                values = [float(value) for value in vector_text.split()]
            except ValueError:  # the larger files have entries such as ". . ."
                continue
            if len(values) == width:
                vectors[token_ids[word]] = torch.tensor(values)
            elif line_number > 1:  # word2vec's header line has two numbers
                raise InvalidInputError(
                    f"{path}, line {line_number}: {len(values)} numbers; model.word_width is {width}."
                )
    if not vectors:
        raise InvalidInputError(
            f"{path} has no vector of width {width} for any word of the captions."
        )
    return vectors


class PackedLayer(nn.Module):
    """One of BERT's layers, on packed tokens."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor, packing: Packing, bias: Tensor) -> Tensor:
        layer = self.layer
        attention = self.layer.attention.self
        qkv = torch.stack([attention.query(x), attention.key(x), attention.value(x)], 1)
        dropout = attention.dropout.p if layer.training else 0.0
        attended = packing.attend(
            qkv.unflatten(2, (attention.num_attention_heads, -1)), bias, dropout=dropout
        )
        x = layer.attention.output(attended, x)
        return layer.output(layer.intermediate(x), x)


class Bert(nn.Module):
    """A Hugging Face BERT and a linear projection. It skips the padding if `can_pack()`."""

    def __init__(self, settings: RegionSettings, vocabulary: Vocabulary) -> None:
        from transformers import BertConfig, BertModel

        super().__init__()
        self.settings = settings
        width = settings.encoder_width
        sizes = {
            "hidden_size": width,
            "intermediate_size": width and 4 * width,
            "num_hidden_layers": settings.encoder_layers,
            "num_attention_heads": settings.encoder_heads,
        }
        config = BertConfig.from_pretrained(
            settings.fetch_bert_directory(),
            vocab_size=len(vocabulary),
            hidden_dropout_prob=settings.dropout,
            attention_probs_dropout_prob=settings.dropout,
            **{name: size for name, size in sizes.items() if size},
        )
        if settings.vocabulary == "compact":  # id 0 is not padding there, and must be trained
            config.pad_token_id = None
        self.bert = BertModel(config, add_pooling_layer=False)
        apply_lora(settings, "text", self.bert)
        # Not an `nn.ModuleList`, so that each weight has only its state-dict key under `bert`.
        self.layers = [PackedLayer(layer) for layer in self.bert.encoder.layer]
        self.fc = nn.Linear(config.hidden_size, settings.joint_width)

    def read_pretrained(self, state: StateDict) -> StateDict:
        """Return the tensors of `model.bert` under this module's names, without its heads."""
        if not self.settings.pretrained:
            return {}
        directory = self.settings.fetch_bert_directory()
        config = json.loads((directory / "config.json").read_bytes())
        if config.get("model_type", "bert") != "bert" or config.get("is_decoder"):
            raise InvalidInputError(
                f"model.bert: {self.settings.bert} has model_type {config.get('model_type')} and "
                f"is_decoder {bool(config.get('is_decoder'))}. Name a bidirectional BERT."
            )
        tensors = {}
        for name, tensor in read_state_dict(directory).items():
            name = name.removeprefix("bert.").replace("LayerNorm.gamma", "LayerNorm.weight")
            if name.startswith(("embeddings.", "encoder.")):
                tensors["bert." + name.replace("LayerNorm.beta", "LayerNorm.bias")] = tensor
        if not tensors:
            raise InvalidInputError(
                f"model.bert: {directory} has no tensors of a BertModel. Save one there."
            )
        return tensors

    def can_pack(self) -> bool:
        """Return whether none of the modules that `PackedLayer` bypasses is hooked or replaced."""
        from transformers.models.bert import modeling_bert as library

        return (
            is_unmodified(self.bert, library.BertModel)
            and is_unmodified(self.bert.encoder, library.BertEncoder)
            and list(self.bert.encoder.layer) == [packed.layer for packed in self.layers]
            and all(
                is_unmodified(layer, library.BertLayer)
                and is_unmodified(layer.attention, library.BertAttention)
                and is_unmodified(layer.attention.self, library.BertSelfAttention)
                for layer in self.bert.encoder.layer
            )
        )

    def get_blocks(self) -> list[nn.Module]:
        """Return the repeated layers that `forward` calls."""
        if self.can_pack():
            return list(self.layers)
        stacks = (module for module in self.bert.modules() if isinstance(module, nn.ModuleList))
        return list(next(stacks, ()))

    def forward(self, texts: Texts) -> Tensor:
        packing = Packing.of(texts.valid, texts.capacity)
        if self.can_pack():
            x = packing.pack(self.bert.embeddings(texts.tokens))
            bias = packing.get_padding_bias()
            for layer in self.layers:
                x = layer(x, packing, bias)
        else:
            x = packing.pack(self.bert(texts.tokens, texts.valid).last_hidden_state)
        return packing.unpack(self.fc(x))
