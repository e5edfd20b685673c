"""Data loading: dataset adapters, the corpus, prepared arrays, batches and augmentation."""
