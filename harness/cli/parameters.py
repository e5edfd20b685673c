"""The parameter table of `harness show MODEL --parameters`."""

import torch

from harness.data.adapters.pedes import CuhkPedes
from harness.data.text.tokenizers import build_compact_vocabulary, get_tokenizer
from harness.model.spec import DataInfo, ModelSettings
from harness.reporting.document import Table, make_text_column
from harness.reporting.render.terminal import print_table
from harness.suite.config import get_setting_keys, require_known_keys, resolve_config
from harness.suite.layers import LocatedValue
from harness.suite.loader import parse_assignment
from harness.train.optim import freeze_parameters

_IDENTITY_COUNT = 11_003
_REGION_WIDTH = 2048
_COMPACT_TOKEN_COUNT = 10_000


def print_parameters(settings_class: type[ModelSettings], assignments: list[str]) -> None:
    overrides = {
        key: LocatedValue(value, location)
        for key, value, location in map(parse_assignment, assignments)
    }
    require_known_keys(overrides, get_setting_keys(settings_class, CuhkPedes))
    config = resolve_config(settings_class, CuhkPedes, overrides)
    if config.needs.renumbers_tokens:
        vocabulary = build_compact_vocabulary(
            [str(number) for number in range(_COMPACT_TOKEN_COUNT - 4)]
        )
    else:
        vocabulary = get_tokenizer(config.needs.tokenizer).get_vocabulary()
    with torch.device("meta"):
        model = config.model.build(DataInfo(vocabulary, [1] * _IDENTITY_COUNT, _REGION_WIDTH))
    freeze_parameters(model, config.train.freeze)
    if not config.train.epochs:
        model.requires_grad_(False)

    parameters = dict(model.named_parameters())
    learning_rates = [
        f"{config.train.lr * model.rate_scale(name):g}" if parameter.requires_grad else "frozen"
        for name, parameter in parameters.items()
    ]
    columns = [
        make_text_column("Parameter", list(parameters)),
        make_text_column(
            "Shape", [" x ".join(map(str, p.shape)) or "1" for p in parameters.values()]
        ),
        make_text_column("Peak rate", learning_rates),
    ]
    trained_count = sum(
        parameter.numel() for parameter in parameters.values() if parameter.requires_grad
    )
    notes = [
        f"{trained_count:,} of {sum(p.numel() for p in parameters.values()):,} values are trained.",
        f"Sizes that follow from the data are for {_IDENTITY_COUNT:,} identities, regions of width "
        f"{_REGION_WIDTH} and {len(vocabulary):,} tokens.",
    ]
    print_table(Table(f"The parameters of {settings_class.name}", columns, notes))
