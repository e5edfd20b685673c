# DEAAN, Table 5: the weight of the dependency mask.
extends: deaan.yaml
vary:
  model.lambda: [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0]
