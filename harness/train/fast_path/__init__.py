"""Compiled blocks and CUDA graphs, each verified against the eager step."""
