# Three methods trained with mismatched captions, small, on generated data.
# Every model gets the same small budget. None of them was tuned.
extends: small.yaml
settings:
  model.bias_lr_scale: 1
  train.epochs: 8
variants:
  CLIP: {model: clip}
  IRRA: {model: irra}
  RDE:  {model: rde}
vary:
  data.noise: [0, 0.2, 0.5, 0.8]
