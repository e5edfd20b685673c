"""Recognition of `$...$` in the text of a table that has `math: true`."""

import re
from collections.abc import Iterator

from harness.errors import InvalidInputError

_TOKEN_PATTERN = re.compile(r"\\\$|\$((?:\\.|[^$\\])+)\$|\$", re.DOTALL)
"""An escaped dollar sign, a formula, or a dollar sign that has no partner."""


def _find_problem(formula: str | None) -> str | None:
    """Return why LaTeX cannot typeset `formula` in a table, or None. None is an unpaired `$`."""
    if formula is None:
        return r"a $ that encloses no formula. Write \$ for a dollar sign"
    unescaped = re.sub(r"\\[^\\]", "", formula)
    if special := re.search(r"[%&#`]|\\\\", unescaped):
        return f"{special[0]} in a formula"
    braces = re.sub(r"[^{}]", "", unescaped)
    while "{}" in braces:
        braces = braces.replace("{}", "")
    return "unbalanced braces in a formula" if braces else None


def validate_math(text: str) -> None:
    """Raise `InvalidInputError` if `text` has a malformed formula."""
    for match in _TOKEN_PATTERN.finditer(text):
        if match[0] != r"\$" and (problem := _find_problem(match[1])):
            raise InvalidInputError(f"math is true, and '{text}' has {problem}.")


def split_math(text: str, has_math: bool) -> Iterator[tuple[str, bool]]:
    """Yield each span of `text`, with whether it is a formula. A malformed formula is text.

    A formula is yielded without its dollar signs. Without `has_math`, `text` is a single span.
    """
    text = " ".join(text.split())
    start = 0
    for match in _TOKEN_PATTERN.finditer(text) if has_math else ():
        is_dollar = match[0] == r"\$"
        if is_dollar or not _find_problem(match[1]):
            yield text[start : match.start()], False
            yield ("$", False) if is_dollar else (match[1], True)
            start = match.end()
    yield text[start:], False
