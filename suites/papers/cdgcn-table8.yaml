# CDGCN, Table 8: the weight of the coarse loss, on COCO 1K and 5K.
extends: cdgcn-table7.yaml
datasets: [{name: coco-precomp, protocol: [five-fold, 5k]}]
