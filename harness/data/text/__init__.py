"""Tokenizers, tokenized captions and dependency parses."""
