"""Cross-encoders, which re-rank the candidates of a dual encoder: BLIP and RaSa."""
