# Pretraining on LUPerson-MLLM and fine-tuning with IRRA (Tan et al., CVPR 2024).
#
# The paper masks the tokens that its model finds noisy. This suite masks uniformly, which the paper
# reports as 2.3 points worse in direct transfer from 0.1 million images. The paper chooses the
# pretraining epoch on each test split, and this suite takes the last one.
# For its smaller subsets, add `data.sample_count: 100000` to Pretrained.
model: irra
datasets: [cuhk-pedes, icfg-pedes, rstpreid]
seeds: [0, 1, 2]
settings:
  train.precision: bf16
variants:
  IRRA: {}
  Pretrained:
    model: clip
    train_on: [luperson-mllm]
    seeds: [0]
    model.losses: sdm
    train.epochs: 30
    train.batch_size: 512
    # 15% of the tokens are selected: 80% of those are masked, 10% replaced and 10% kept.
    augment: {unit: token, words: 0.135, masked: 0.888, replaced: 0.112}
  IRRA, pretrained:
    train.init_from: Pretrained
reports: comparison
tables:
  pretraining:
    caption: Direct transfer and fine-tuning
    metrics: R@1
    rows:
      - group: Direct transfer
        rows:
          - label: MALS
            source: &mllm MLLM4Text-ReID, Tables 3 and 4
            figures: {cuhk-pedes: {R@1: 19.36}, icfg-pedes: {R@1: 7.93}, rstpreid: {R@1: 22.85}}
          - label: LUPerson-MLLM, 0.1 M
            source: *mllm
            figures: {cuhk-pedes: {R@1: 52.64}, icfg-pedes: {R@1: 32.61}, rstpreid: {R@1: 47.75}}
          - label: LUPerson-MLLM, 1 M
            source: *mllm
            figures: {cuhk-pedes: {R@1: 57.61}, icfg-pedes: {R@1: 38.36}, rstpreid: {R@1: 51.50}}
          - label: SYNTH-PEDES, 1 M
            source: &gadms GA-DMS, Tables 2 and 3
            figures: {cuhk-pedes: {R@1: 57.29}, icfg-pedes: {R@1: 57.13}, rstpreid: {R@1: 42.20}}
          - label: WebPerson, 1 M
            source: *gadms
            figures: {cuhk-pedes: {R@1: 66.26}, icfg-pedes: {R@1: 51.99}, rstpreid: {R@1: 55.35}}
          - Pretrained
      - group: Fine-tuned
        rows:
          - label: No pretraining
            source: *mllm
            figures: {cuhk-pedes: {R@1: 73.48}, icfg-pedes: {R@1: 63.83}, rstpreid: {R@1: 60.40}}
          - label: MALS
            source: *mllm
            figures: {cuhk-pedes: {R@1: 74.05}, icfg-pedes: {R@1: 64.37}, rstpreid: {R@1: 61.90}}
          - label: LUPerson-MLLM, 0.1 M
            source: *mllm
            figures: {cuhk-pedes: {R@1: 74.64}, icfg-pedes: {R@1: 65.30}, rstpreid: {R@1: 64.05}}
          - label: LUPerson-MLLM, 1 M
            source: *mllm
            figures: {cuhk-pedes: {R@1: 76.82}, icfg-pedes: {R@1: 67.05}, rstpreid: {R@1: 68.50}}
          - label: SYNTH-PEDES, 1 M
            source: *gadms
            figures: {cuhk-pedes: {R@1: 74.12}, icfg-pedes: {R@1: 66.63}, rstpreid: {R@1: 66.75}}
          - label: WebPerson, 1 M
            source: *gadms
            figures: {cuhk-pedes: {R@1: 77.02}, icfg-pedes: {R@1: 69.07}, rstpreid: {R@1: 70.30}}
          - IRRA
          - IRRA, pretrained
