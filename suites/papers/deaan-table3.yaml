# DEAAN, Table 3: against earlier methods, the baseline and other text backbones.
# BLIP and RaSa start from CLIP and BERT, unless you give each its paper's model.checkpoint.
extends: deaan.yaml
variants:
  CLIP:                {model: clip}
  IRRA:                {model: irra}
  TBPS-CLIP:           {model: tbps-clip}
  RDE:                 {model: rde}
  BLIP:                {model: blip}
  RaSa:                {model: rasa}
  DEAAN (BiLSTM):      {model: deaan-bilstm}
  DEAAN (RAN):         {model: deaan-ran}
  Baseline (CLIP+MLM): {model: clip-mlm}
  DEAAN:               {model: deaan}
baseline: Baseline (CLIP+MLM)
tables:
  table3:
    caption: Comparison with the state of the art on CUHK-PEDES, ICFG-PEDES and RSTPReid
    datasets: {cuhk-pedes: CUHK-PEDES, icfg-pedes: ICFG-PEDES, rstpreid: RSTPReid}
    spread: false # standard deviations would not fit the page; comparison.tex has them
    rows: # add `cite: KEY` to a row for your bibliography
      - group: Published
        rows:
          - {published: SSAN,      venue: arXiv21}
          - {published: TIPCB,     venue: Neuro22}
          - {published: SRCF,      venue: ECCV22}
          - {published: UniPT,     venue: ICCV23}
          - {published: CFine,     venue: TIP23}
          - {published: VGSG,      venue: TIP23}
          - {published: IRRA,      venue: CVPR23}
          - {published: TBPS-CLIP, venue: AAAI24}
          - {published: RDE,       venue: CVPR24}
          - {published: RaSa,      venue: IJCAI23}
      - group: Measured
        rows:
          - CLIP
          - IRRA
          - {variant: TBPS-CLIP, label: TBPS-CLIP (simplified)}
          - RDE
          - BLIP
          - RaSa
          - DEAAN (BiLSTM)
          - DEAAN (RAN)
          - Baseline (CLIP+MLM)
          - DEAAN
