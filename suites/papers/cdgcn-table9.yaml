# CDGCN, Table 9: trained on COCO, tested on Flickr30K without retraining.
# The paper's "basic matching model" is taken to be SCAN.
extends: cdgcn.yaml
datasets: [coco-precomp]
test_on: [f30k-precomp]
variants:
  Baseline (BiGRU): {model: scan, model.text_encoder: bigru}
  CDGCN (BiGRU):    {model: cdgcn-bigru}
  Baseline (BERT):  {model: scan}
  CDGCN (BERT):     {model: cdgcn}
baseline: Baseline (BERT)
