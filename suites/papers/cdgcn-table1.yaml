# CDGCN, Table 1: Flickr30K, single models and ensembles of two.
extends: cdgcn.yaml
variants:
  SCAN (BiGRU):    {model: scan, model.text_encoder: bigru}
  VSE+GPO (BiGRU): {model: vse, model.pooling: gpo, model.text_encoder: bigru}
  CHAN (BiGRU):    {model: chan-bigru}
  X-Dim (BiGRU):   {model: x-dim, model.text_encoder: bigru}
  CDGCN (BiGRU):   {model: cdgcn-bigru}
  VSE+GPO (BERT):  {model: vse, model.pooling: gpo}
  CHAN (BERT):     {model: chan}
  X-Dim (BERT):    {model: x-dim}
  CDGCN (BERT):    {model: cdgcn}
baseline: X-Dim (BERT)
ensemble: 2
