"""Reading of other programs' CLIP checkpoints."""
