"""Output of a report as Markdown, LaTeX, CSV, HTML and terminal text."""
