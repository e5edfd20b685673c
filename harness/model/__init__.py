"""The model interface: `ModelSettings` describes a model without PyTorch, and builds a `Model`."""
