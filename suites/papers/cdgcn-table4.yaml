# CDGCN, Table 4: the ablation of its two branches.
extends: cdgcn.yaml
variants:
  CDGCN: {}
  Without the fine branch: {model.fine: false}
  Without cross-dimension dependencies: {model.cross_dimension: false}
  Without the coarse branch: {model.coarse: false}
baseline: CDGCN
ensemble: 2
