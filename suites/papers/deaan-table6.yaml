# DEAAN, Table 6: the selection ratio.
extends: deaan.yaml
vary:
  model.kappa: [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 1.0]
