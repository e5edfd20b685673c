# A search over DEAAN's settings with Optuna and ASHA, small, on generated data.
extends: small.yaml
search:
  space:
    train.lr: {low: 3e-4, high: 1e-2, log: true}
    model.temperature: {low: 0.01, high: 0.2, log: true}
    model.kappa: [0.2, 0.4, 0.8]
  trials: 16
  algorithm: optuna
  scheduler: asha
  finalists: 2
