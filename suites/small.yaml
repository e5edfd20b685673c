# Sizes that train in seconds on one core. The other small suites extend this one.
# The code is that of the full-size models; `harness show deaan` has the defaults that these replace.
model: deaan
datasets: [toy-pedes]
seeds: [0, 1, 2]
settings:
  model:
    pretrained: false
    vocabulary: compact
    context_length: 32
    image_size: [48, 16]
    patch_size: 8
    encoder_width: 32
    encoder_layers: 1
    encoder_heads: 2
    interaction_layers: 1
    selection_width: 64
    new_lr_scale: 1
  train:
    epochs: 4
    batch_size: 32
    lr: 2e-3
    epsilon: 1e-8
    warmup_epochs: 1
  augment:
    pad: 1
    erase: 0.1
    words: 0.05
