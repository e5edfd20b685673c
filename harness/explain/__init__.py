"""The papers' qualitative figures for a trained model."""
