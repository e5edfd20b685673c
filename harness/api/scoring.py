"""Evaluation of models that the harness did not train: `harness.evaluate` and `harness score`."""

from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, get_args

from harness.errors import InvalidInputError, suggest_name
from harness.utils.console import print_message

from .inputs import (
    DEFAULT_DATA_ROOT,
    DEFAULT_STORE,
    Overrides,
    PathLike,
    Plugins,
    format_assignments,
    open_dataset,
)

if TYPE_CHECKING:
    from PIL.Image import Image

    from harness.data.source import DataSource
    from harness.evaluation.protocols import Scorer

type ImageEncoder = Callable[[list[Image]], Any]
type TextEncoder = Callable[[list[str]], Any]
ProtocolOption = Literal["full", "5k", "five-fold", "eccv", "cxc"]


def evaluate(
    dataset: str,
    *,
    encode_images: ImageEncoder,
    encode_texts: TextEncoder,
    batch_size: int = 64,
    root: PathLike | None = None,
    split: str = "test",
    protocol: ProtocolOption = "full",
    name: str | None = None,
    seed: int = 0,
    set: Overrides = None,
    store: PathLike = DEFAULT_STORE,
    data_root: PathLike = DEFAULT_DATA_ROOT,
    plugins: Plugins = None,
) -> dict[str, Any]:
    """Score any model on `dataset`, and return `{"t2i": {"R@1": ...}, "i2t": {...}, "rSum": ...}`.

    `encode_images` receives a list of at most `batch_size` RGB PIL images, and `encode_texts` a
    list of captions. Each returns an array or a tensor with one embedding per item. Pairs are
    ranked by cosine similarity.

    With `name`, the result is stored as seed `seed` of an imported row. The other arguments are
    the options of `harness score`.
    """
    from harness.evaluation.encoders import encode_split

    for parameter, function in (("encode_images", encode_images), ("encode_texts", encode_texts)):
        if not callable(function):
            raise InvalidInputError(
                f"{parameter} must be a function, and is of type {type(function).__name__}."
            )
    for parameter, value, minimum in (("batch_size", batch_size, 1), ("seed", seed, 0)):
        if not isinstance(value, Integral) or value < minimum:
            raise InvalidInputError(
                f"{parameter} ({value!r}) must be an integer of at least {minimum}."
            )
    if protocol not in (protocols := get_args(ProtocolOption)):
        raise InvalidInputError(
            f"Unknown protocol '{protocol}'. {suggest_name(str(protocol), protocols)}"
        )
    if not isinstance(dataset, str):
        raise InvalidInputError(
            f"dataset must be a name such as 'coco', and is {dataset!r:.60}. Pass its directory as root."
        )
    source = open_dataset(dataset, root, data_root, format_assignments(set), plugins)
    return score_split(
        source,
        split,
        protocol,
        lambda: encode_split(source, split, encode_images, encode_texts, int(batch_size)),
        name,
        int(seed),
        store,
    )


def score_split(
    source: DataSource,
    split: str,
    protocol: ProtocolOption,
    create_scorer: Callable[[], Scorer],
    name: str | None,
    seed: int,
    store: PathLike,
) -> dict[str, Any]:
    """Return the metrics of `create_scorer()` on `split`, and store them if `name` is given.

    The other arguments are validated first, since `create_scorer` may take long.
    """
    from harness.data.validation import get_dataset_warnings
    from harness.evaluation.imported import get_chance_warning
    from harness.evaluation.judgments import get_judgment_notes, read_judgments
    from harness.evaluation.protocols import evaluate_scorer, resolve_protocol

    save_scores = None
    if name is not None:
        from harness.planning.imported_scores import save_imported_scores
        from harness.store.store import Store

        if not name.strip():
            raise InvalidInputError("--name is empty.")
        save_scores = partial(save_imported_scores, Store(store), name=name, seed=seed)
    pairing = source.get_pairing(split)
    resolved_protocol = resolve_protocol(protocol, source, split)
    judgments = read_judgments(source, split, resolved_protocol)
    for warning in get_dataset_warnings(source, [split]) + get_judgment_notes(
        source, split, resolved_protocol
    ):
        print_message(f"{source.dataset.name}: {warning}")
    evaluation = evaluate_scorer(
        create_scorer(), pairing.identities, pairing.caption_images, resolved_protocol, judgments
    )
    if chance_message := get_chance_warning(evaluation, pairing, resolved_protocol):
        print_message(chance_message)
    if save_scores:
        record = save_scores(source, split, resolved_protocol, evaluation=evaluation)
        print_message(f"Stored as {record.trial}. `harness report` ranks it.")
    return evaluation.metrics
