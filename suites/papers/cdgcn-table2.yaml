# CDGCN, Table 2: COCO, the mean of five folds of 1,000 images.
extends: cdgcn-table1.yaml
datasets: [{name: coco-precomp, protocol: five-fold}]
