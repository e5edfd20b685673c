# DEAAN, Table 4: the ablation of DAIR, BITC and TSITC.
extends: deaan.yaml
datasets: [cuhk-pedes, icfg-pedes]
variants:
  Baseline:            {model.dair: false, model.bitc: false, model.tsitc: false}
  +DAIR:               {model.dair: true,  model.bitc: false, model.tsitc: false}
  +RATS w/ BITC:       {model.dair: false, model.bitc: true,  model.tsitc: false}
  +RATS w/ TSITC:      {model.dair: false, model.bitc: false, model.tsitc: true}
  +RATS:               {model.dair: false, model.bitc: true,  model.tsitc: true}
  +DAIR+RATS w/ BITC:  {model.dair: true,  model.bitc: true,  model.tsitc: false}
  +DAIR+RATS w/ TSITC: {model.dair: true,  model.bitc: false, model.tsitc: true}
  DEAAN:               {model.dair: true,  model.bitc: true,  model.tsitc: true}
baseline: Baseline
tables:
  table4:
    caption: Ablation of DEAAN's components on CUHK-PEDES and ICFG-PEDES
    datasets: {cuhk-pedes: CUHK-PEDES, icfg-pedes: ICFG-PEDES}
    metrics: [R@1, R@5, R@10]
    settings: {model.dair: DAIR, model.bitc: BITC, model.tsitc: TSITC}
    numbered: true
