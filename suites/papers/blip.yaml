# BLIP on COCO's 5K test split and on Flickr30K, beside its published figures.
# Those start from BLIP's pretrained weights. To do so too: --set model.checkpoint=model_base.pth
model: blip
datasets: [coco, flickr30k]
seeds: [0, 1, 2]
settings:
  train.precision: bf16
variants:
  BLIP: {}
tables:
  blip:
    caption: BLIP on COCO (5K) and Flickr30K
    datasets: {coco: COCO, flickr30k: Flickr30K}
    metrics: [i2t R@1, i2t R@5, i2t R@10, R@1, R@5, R@10]
    decimals: 1
    spread: false
    rows:
      - group: Published
        rows:
          - label: BLIP
            source: salesforce/LAVIS, docs/benchmark.rst
            figures:
              coco:      {i2t R@1: 82.0, i2t R@5: 95.8, i2t R@10: 98.1, R@1: 64.5, R@5: 86.0, R@10: 91.7}
              flickr30k: {i2t R@1: 96.9, i2t R@5: 99.9, i2t R@10: 100.0, R@1: 87.5, R@5: 97.6, R@10: 98.9}
      - group: Measured
        rows: [BLIP]
