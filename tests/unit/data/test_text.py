"""Tokens, and the dependency distances between them."""

from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.sparse.csgraph import shortest_path

from harness.data.text.captions import fill_distances, tokenize_captions
from harness.data.text.parser import align_pieces_to_words, parse_texts, tree_distances
from harness.data.text.tokenizers import build_compact_vocabulary, clean_text, get_tokenizer
from harness.model.spec import NO_PATH_DISTANCE
from harness_models.deaan.dair import dependency_mask
from support import suites

UNNORMALIZED_CAPTION = "She isn’t wearing a T-shirt &amp;  café-brown shoes.She has a bag"
BERT = "google-bert/bert-base-uncased"


def get_token_ids(captions, name="clip", context=77):
    text = tokenize_captions(captions, name, context)
    rows = text.map_token_ids(get_tokenizer(name).get_vocabulary())[text.tokens]
    return [row[:length].tolist() for row, length in zip(rows, text.lengths, strict=True)]


def get_open_clip_ids(caption):
    row, valid = open_clip.tokenizer.SimpleTokenizer.__call__(
        get_tokenizer("clip").bpe, caption, output_mask=True
    )
    return row[valid].tolist()


def compute_distances(caption):
    text = tokenize_captions([caption], "clip", 77)
    out = np.empty((1, *text.tokens.shape[1:] * 2), np.uint8)
    fill_distances(out, [caption], "clip", None)
    return [text.pieces[token].removesuffix("</w>") for token in text.tokens[0]], out[0]


def test_token_ids_match_open_clip_and_pieces_align_to_words():
    assert get_token_ids([UNNORMALIZED_CAPTION]) == [get_open_clip_ids(UNNORMALIZED_CAPTION)]
    text = clean_text(UNNORMALIZED_CAPTION)
    pieces, doc = list(get_tokenizer("clip").split(text)), next(parse_texts([text], None))
    alignment = [
        (text[p.start : p.end], doc[int(w)].text)
        for p, w in zip(pieces, align_pieces_to_words(pieces, text, doc), strict=True)
    ]
    assert alignment == [
        *[("She", "She"), ("isn", "is"), ("'t", "n't")],
        *[
            (word, word)
            for word in "wearing a T - shirt & café - brown shoes . She has a bag".split()
        ],
    ]


@given(st.text("abİßſΣ é’'&;ampx19.-!\n猫🙂", min_size=1, max_size=30).filter(clean_text))
def test_token_ids_match_open_clip_for_any_caption(caption):
    assert get_token_ids([caption]) == [get_open_clip_ids(caption)]


@pytest.mark.slow
def test_bert_ids_are_those_of_transformers():
    from transformers import AutoTokenizer

    caption = "An unaffable man's T-shirt, 2 cafés."
    assert get_token_ids([caption], BERT) == [
        AutoTokenizer.from_pretrained(BERT)(caption)["input_ids"]
    ]
    assert get_tokenizer(BERT).get_vocabulary().mask not in get_token_ids(["a [MASK] b"], BERT)[0]


def test_truncation_keeps_end_token_and_is_counted():
    captions, vocabulary = ["a", "word " * 200, "[MASK]"], get_tokenizer("clip").get_vocabulary()
    short, long, mask = get_token_ids(captions)
    assert (len(short), len(long), long[-1]) == (3, 77, vocabulary.end)
    assert tokenize_captions(captions, "clip", 77).truncated_count == 1
    assert vocabulary.mask == 49_408 and vocabulary.mask not in mask


def test_compact_vocabulary_maps_other_words_to_unknown():
    vocabulary = build_compact_vocabulary(tokenize_captions(["red coat"], "words", 9).pieces)
    text = tokenize_captions(["Blue coat"], "words", 9)
    pieces = [vocabulary.pieces[token] for token in text.map_token_ids(vocabulary)[text.tokens[0]]]
    assert pieces == ["[SOS]", "[UNK]", "coat", "[EOS]"]


def test_dependency_mask_weights_adjective_toward_its_head_noun():
    words, distance_matrix = compute_distances("a yellow shirt, black and loose fitting pants")
    g = dependency_mask(torch.tensor(distance_matrix), 1.2)[words.index("black")]
    assert g[words.index("pants")] > g[words.index("shirt")]


def test_distance_is_zero_within_word_and_no_path_across_sentences_and_special_tokens():
    words, distance_matrix = compute_distances("The man wears a windcheater.She has a bag.")
    first, last = words.index("a") + 1, words.index(".") - 1
    assert last > first and distance_matrix[first, last] == 0
    assert distance_matrix[words.index("man"), words.index("wears")] == 1
    assert distance_matrix[words.index("man"), words.index("bag")] == NO_PATH_DISTANCE
    assert distance_matrix[0, 0] == distance_matrix[-1, -1] == 0 and set(
        distance_matrix[0, 1:]
    ) == set(distance_matrix[-1, :-1]) == {NO_PATH_DISTANCE}


@given(st.lists(st.floats(0, 1), min_size=1, max_size=25), st.randoms())
def test_tree_distances_are_shortest_paths(choices, random):
    order = random.sample(range(len(choices)), len(choices))
    heads, arcs = [0] * len(order), np.zeros((len(order), len(order)))
    for rank, choice in enumerate(choices):
        heads[order[rank]] = order[round(choice * rank)]
        arcs[order[rank], heads[order[rank]]] = 1
    expected = np.nan_to_num(shortest_path(arcs, directed=False), posinf=NO_PATH_DISTANCE)
    np.testing.assert_array_equal(tree_distances(heads), expected)


def write_caption_suite(train, test):
    rows = ["image,caption,split"]
    for number, (caption, split) in enumerate(
        [(c, "train") for c in train] + [(c, "test") for c in test]
    ):
        Image.new("RGB", (8, 8), (number, 0, 0)).save(f"{number}.png")
        rows.append(f"{number}.png,{caption},{split}")
    Path("pairs.csv").write_text("\n".join(rows), "utf-8")
    keys = {"plugins": str(suites.SUITES / "my_model.py"), "model": "my-model"}
    settings = {"train.epochs": 1, "train.batch_size": 2}
    return suites.write_suite(
        **keys, datasets=[{"name": "table", "root": "pairs.csv"}], settings=settings
    )


def test_unknown_tokens_and_truncated_captions_are_counted_in_output_and_report(cli):
    path = write_caption_suite(
        ["a red coat", "a blue bag", "a " * 50], ["a green coat", "a red bag a coat"]
    )
    output = cli("run", path, "--debug").err
    report = Path("reports/suite/README.md").read_text()
    for text in (output, report):
        assert "unknown tokens: 12% in test" in text
        assert "captions cut to 40 tokens: 1 in train" in text


def test_captions_that_are_mostly_unknown_tokens_are_rejected_before_training(cli):
    path = write_caption_suite(
        ["一个穿红色外套的女人", "他背着蓝色的包"], ["她戴着帽子", "男孩骑着自行车"]
    )
    assert "100% of the tokens in the test captions" in cli("run", path, "--debug", status=2).err
    assert cli("results", "--json").json == []
    text = tokenize_captions(["她穿着蓝色裙子", "a dog"], BERT, 77)
    unknown = [
        piece == get_tokenizer(BERT).get_vocabulary().unknown
        for piece in get_token_ids(["她穿着蓝色裙子"], BERT)[0]
    ]
    assert (
        text.compute_unknown_fraction(get_tokenizer(BERT).get_vocabulary())
        == sum(unknown) / 9
        > 0.5
    )
