"""One reader for each layout in which datasets are distributed."""
