# CDGCN with the paper's recipe on Flickr30K. The cdgcn-table suites extend this one.
# The recipe is the model's defaults (`harness show cdgcn`); on COCO, alpha is 0.1 and train.lr 5e-4.
# The paper's BiGRU starts from GloVe: add `--set model.glove=/path/to/glove.840B.300d.txt`.
# Without it those rows are labelled "no GloVe vectors".
model: cdgcn
datasets: [f30k-precomp]
seeds: [0, 1, 2, 3] # two independent ensembles
settings:
  train.precision: bf16
