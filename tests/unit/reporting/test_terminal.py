"""Terminal rendering of tables."""

import re
from random import Random

import pytest
from rich.cells import cell_len

from harness.reporting.document import Cell, Column, Table, make_number_column
from harness.reporting.render.terminal import print_table


@pytest.mark.parametrize("terminal", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_columns_are_aligned_and_names_are_not_parsed_as_markup(
    capsys, monkeypatch, seed, terminal
):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    random = Random(seed)
    names = ["".join(random.choices(["a", "é", "語", "[red]", "\n"], k=4)) for _ in range(20)]
    values = [random.random() * 10 ** random.randrange(6) for _ in names]
    methods = Column("Method", [Cell(name, is_bold=not row) for row, name in enumerate(names)])
    print_table(Table("Title", [methods, make_number_column("R@1", values, ".2f")]))

    output = capsys.readouterr().out
    assert ("\x1b[1m" + names[0].replace("\n", " ") in output) == terminal
    _, heading, rule, *rows, _ = re.sub("\x1b.*?m", "", output).splitlines()
    assert {cell_len(line) for line in [heading, *rows]} == {len(rule)}
    for row, name, value in zip(rows, names, values, strict=True):
        assert row.lstrip().startswith(name.replace("\n", " ").strip()) and row.endswith(
            f"  {value:.2f}"
        )
