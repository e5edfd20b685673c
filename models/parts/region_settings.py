"""Settings shared by the models that match words to regions."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from harness.errors import InvalidInputError
from harness.model.hub import fetch_hub_file, find_cached_hub_file
from harness.model.spec import Needs, Regions
from harness.settings import Before, Count, MayBeFile, Positive

from .encoder_settings import EncoderSettings

REGION_MATCHING_RECIPE = {
    "train.batch_size": 128,
    "train.optimizer": "adamw",
    "train.weight_decay": 1e-4,
    "train.schedule": "step",
    "train.clip_norm": 2,
    "train.select_by": "rSum",
    "augment.drop_regions": 0.2,
    "augment.words": 0.2,
}
"""The part of VSE-infinity's recipe that these models share."""


class RegionSettings(EncoderSettings):
    text_encoder: Literal["bert", "bigru"] = "bert"
    """The network that reads the caption."""
    bert: Annotated[str, MayBeFile] = "google-bert/bert-base-uncased"
    """A BERT on the Hugging Face hub, or its local directory."""
    bert_lr_scale: Positive = 0.1
    """The factor on train.lr for BERT."""
    glove: Annotated[str | None, MayBeFile] = None
    """The BiGRU's word vectors: a GloVe text file, or `owner/repository/file` on the hub."""
    word_width: Count = 300
    """The width of the BiGRU's word vectors."""
    bigru_projection: Annotated[bool, Before(False)] = False
    """A linear layer after the BiGRU. CDGCN has one, and CHAN has none."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """Dropout on the BiGRU's word vectors or within BERT, and on the words of CDGCN's fine branch."""
    joint_width: Annotated[int, Field(ge=2)] = 1024
    """The width d of the joint embedding space of words and regions."""
    margin: Positive = 0.2
    """The hinge loss's margin."""
    all_negatives_epochs: Annotated[int, Field(ge=0)] = 1
    """The number of epochs that use all negatives, before only the hardest are used."""

    @model_validator(mode="after")
    def _validate_lora(self) -> Self:
        if self.lora_rank and self.text_encoder == "bert" and "text" not in self.lora_towers:
            raise ValueError(
                "model.lora_towers is image, but BERT is this model's only transformer. Set it to text"
            )
        return self

    def idle(self) -> set[str]:
        if self.text_encoder == "bert":
            unused = {"glove", "word_width", "bigru_projection", "lora_towers"}
            return unused | self.get_idle_lora_names()
        return {"bert", "bert_lr_scale", *EncoderSettings.names()} - {"context_length"}

    def needs(self) -> Needs:
        if self.text_encoder == "bigru":
            return Needs(Regions(), "words", self.context_length)
        return Needs(Regions(), self.bert, self.context_length, self.vocabulary == "compact")

    def notes(self) -> list[str]:
        if self.text_encoder == "bert":
            return []
        notes = [] if self.glove else ["no GloVe vectors"]
        return (
            [*notes, "no LoRA, since the BiGRU is not a transformer"] if self.lora_rank else notes
        )

    def fetch(self) -> None:
        self.fetch_glove_file() if self.text_encoder == "bigru" else self.fetch_bert_directory()

    def hub_copies(self) -> dict[str, Path | None]:
        if self.text_encoder == "bert":
            name = f"{self.bert}/model.safetensors" if self.pretrained else None
        else:
            name = self.glove
        if name is None or Path(name).is_absolute():
            return {}
        repository, _, file = name.rpartition("/")
        return {name: find_cached_hub_file(repository, [file])}

    def fetch_bert_directory(self) -> Path:
        if Path(self.bert).is_absolute():
            return Path(self.bert)
        if self.pretrained:
            fetch_hub_file(self.bert, "model.safetensors", "model.bert")
        return fetch_hub_file(self.bert, "config.json", "model.bert").parent

    def fetch_glove_file(self) -> Path | None:
        if self.glove is None:
            return None
        repository, _, file = self.glove.rpartition("/")
        if Path(self.glove).is_absolute():
            return Path(self.glove)
        if repository.count("/") != 1:
            raise InvalidInputError(
                f"model.glove: {self.glove} is neither an existing file nor `owner/repository/file`."
            )
        return fetch_hub_file(repository, file, "model.glove")
