# CDGCN, Table 3: COCO, all 5,000 test images. The models are those of Table 2.
extends: cdgcn-table1.yaml
datasets: [{name: coco-precomp, protocol: 5k}]
