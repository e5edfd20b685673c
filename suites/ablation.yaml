# DEAAN's ablation (the rows of the paper's Table 4), small, on generated data.
extends: small.yaml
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
