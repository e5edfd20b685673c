# CDGCN, Table 7: the weight of the coarse loss, on Flickr30K.
# We do not have the table's own list of values. These include all that the paper's text names.
extends: cdgcn.yaml
vary:
  model.alpha: [0, 0.05, 0.06, 0.1, 0.2, 0.5, 1.0]
