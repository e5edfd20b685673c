# CDGCN, Table 5: the ablation of the coarse branch's aggregation.
extends: cdgcn.yaml
variants:
  CGDSA:            {model.pooling: cgdsa}
  Mean:             {model.pooling: mean}
  Max:              {model.pooling: max}
  GPO:              {model.pooling: gpo}
  Only SDAA:        {model.pooling: sdaa}
  Only DDA:         {model.pooling: dda}
  Scalar weights:   {model.pooling: cgdsa-scalar}
  Row-wise softmax: {model.pooling: cgdsa-row-wise}
baseline: CGDSA
ensemble: 2
