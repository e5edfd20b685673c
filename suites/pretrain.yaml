# Pretraining, direct transfer and fine-tuning, small, on generated data. Nothing was tuned.
# The two sources stand in for large sets: other people, one with a fifth of its captions shuffled.
extends: small.yaml
model: clip
datasets:
  - {name: toy-pedes, settings: {data.train: 100}}
settings: {model.losses: sdm}
variants:
  Scratch: {}
  Direct transfer:
    train_on:
      - name: toy-pedes
        label: web
        settings: {data.seed: 1, data.views: 1, data.train: 1000, data.val: 0, data.noise: 0.2}
      - name: toy-pedes
        label: studio
        weight: 2
        settings: {data.seed: 2, data.train: 100}
  Fine-tuned:
    train.init_from: Direct transfer
reports: comparison
