"""Writing the towers of a model in the formats of open_clip and transformers."""
