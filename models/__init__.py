"""The built-in models. Installed as `harness_models`, and registered through entry points."""
