# CDGCN, Table 6: poolings in a standard visual-semantic embedding.
extends: cdgcn.yaml
model: vse
variants:
  CGDSA (addition):      {model.pooling: cgdsa}
  CGDSA (concatenation): {model.pooling: cgdsa-concatenated}
  Mean:                  {model.pooling: mean}
  Max:                   {model.pooling: max}
  GPO:                   {model.pooling: gpo}
  Only SDAA:             {model.pooling: sdaa}
  Only DDA:              {model.pooling: dda}
baseline: CGDSA (addition)
