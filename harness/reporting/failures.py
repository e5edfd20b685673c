"""Failure analysis: each caption's rank and its top-ranked image."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from harness.data.corpus import Split
from harness.evaluation.metrics import RECALL_CUTOFFS, QueryResults, get_query_values
from harness.utils.console import format_count

from .document import Table, drop_empty_columns, make_number_column, make_text_column
from .render.formats import format_csv

_LENGTH_GROUP_COUNT = 5
_METRIC_NAMES = (*RECALL_CUTOFFS, "mAP")


@dataclass(frozen=True)
class Ranking:
    """One trial's results for each query."""

    trial: str
    queries: QueryResults
    top_images: np.ndarray | None
    """The index of each query's top-ranked image, or None if it is unknown."""

    @property
    def ranks(self) -> np.ndarray:
        return self.queries["t2i.rank"].astype(np.int64)


@dataclass(frozen=True)
class FailureAnalysis:
    title: str
    split: Split
    captions: np.ndarray
    """For each query, the index of its caption in the split."""
    image_names: list[str]
    ranking: Ranking
    other_ranking: Ranking | None = None

    @cached_property
    def word_counts(self) -> np.ndarray:
        return np.array([len(self.split.captions[caption].split()) for caption in self.captions])

    @cached_property
    def queries(self) -> pl.DataFrame:
        """All queries, by descending rank, or by descending loss of rank against a second trial."""
        columns = [
            pl.Series("query", self.captions),
            pl.Series("caption", [self.split.captions[caption] for caption in self.captions]),
            pl.Series("words", self.word_counts),
            self._build_name_series("image", self.split.caption_images[self.captions]),
            pl.Series("rank", self.ranking.ranks),
            self._build_name_series("first", self.ranking.top_images),
        ]
        severity = self.ranking.ranks
        if self.other_ranking:
            columns.append(pl.Series("other_rank", self.other_ranking.ranks))
            columns.append(self._build_name_series("other_first", self.other_ranking.top_images))
            severity = self.ranking.ranks - self.other_ranking.ranks
        return pl.DataFrame(columns)[np.argsort(-severity, kind="stable")]

    def _build_name_series(self, column: str, images: np.ndarray | None) -> pl.Series:
        if images is None:
            return pl.Series(column, [None] * len(self.captions), pl.String)
        return pl.Series(column, self.image_names).gather(images)

    @cached_property
    def length_groups(self) -> list[dict[str, Any]]:
        """The metrics by caption length.

        The groups are quantiles, because one dataset's captions have 10 words and another's 80.
        """
        quantiles = np.arange(1, _LENGTH_GROUP_COUNT) / _LENGTH_GROUP_COUNT
        groups = np.searchsorted(
            np.quantile(self.word_counts, quantiles, method="lower"), self.word_counts
        )
        return [self._summarize_group(groups == group) for group in np.unique(groups)]

    def _summarize_group(self, mask: np.ndarray) -> dict[str, Any]:
        def compute_means(ranking: Ranking) -> dict[str, float]:
            values = {
                name: get_query_values(ranking.queries, "t2i", name) for name in _METRIC_NAMES
            }
            return {name: float(query_scores[mask].mean()) for name, query_scores in values.items()}

        word_counts = self.word_counts[mask]
        return {
            "words": [int(word_counts.min()), int(word_counts.max())],
            "queries": len(word_counts),
            "metrics": compute_means(self.ranking),
            "other_metrics": compute_means(self.other_ranking) if self.other_ranking else None,
        }

    def to_json(self) -> dict[str, Any]:
        return {
            "trial": self.ranking.trial,
            "against": self.other_ranking.trial if self.other_ranking else None,
            "lengths": self.length_groups,
            "queries": self.queries.to_dicts(),
        }

    def to_csv(self) -> str:
        return format_csv(self.queries)

    def build_worst_table(self, top: int) -> Table:
        failed = self.queries.filter(
            pl.col("rank") > (pl.col("other_rank") if self.other_ranking else 1)
        )
        rows = failed.head(top).to_dict(as_series=False)
        columns = [
            make_number_column("Query", rows["query"], "d"),
            make_number_column("Rank", rows["rank"], "d"),
            make_number_column("Other's rank", rows.get("other_rank", []), "d"),
            make_text_column("Image", rows["image"]),
            make_text_column("Came first", [name or "" for name in rows["first"]]),
            make_text_column("Caption", rows["caption"]),
        ]
        misses = self.ranking.ranks > 1
        notes = [
            f"{misses.sum():,} of {format_count(len(misses), 'caption')} did not put a match first."
        ]
        if self.other_ranking:
            other_misses = self.other_ranking.ranks > 1
            notes.append(
                f"The other trial put one first for {(misses & ~other_misses).sum():,} of those, "
                f"and failed on {(other_misses & ~misses).sum():,} of the rest."
            )
        if len(failed) > top:
            notes.append(f"These are the worst {top}. --top shows more, and --csv every caption.")
        return Table(f"Failures of {self.title}", drop_empty_columns(columns), [" ".join(notes)])

    def build_lengths_table(self) -> Table:
        groups = [*self.length_groups, self._summarize_group(np.ones(len(self.word_counts), bool))]
        names = [
            " to ".join(map(str, dict.fromkeys(group["words"]))) for group in self.length_groups
        ]
        columns = [
            make_text_column("Words", [*names, "all"]),
            make_number_column("Captions", [group["queries"] for group in groups], ",d"),
            *(
                make_number_column(m, [g["metrics"][m] for g in groups], ".2f")
                for m in _METRIC_NAMES
            ),
        ]
        if self.other_ranking:
            other_recalls = [group["other_metrics"]["R@1"] for group in groups]
            deltas = [
                g["metrics"]["R@1"] - other_recall
                for g, other_recall in zip(groups, other_recalls, strict=True)
            ]
            columns.append(make_number_column("Other's R@1", other_recalls, ".2f"))
            columns.append(make_number_column("Δ R@1", deltas, "+z.2f"))
        return Table("Text to image, by the caption's length", columns)
