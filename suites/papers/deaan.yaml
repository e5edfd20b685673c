# DEAAN with the paper's recipe on its three datasets. The deaan-table suites extend this one.
# The recipe is the model's defaults: `harness show deaan`.
model: deaan
datasets: [cuhk-pedes, icfg-pedes, rstpreid]
seeds: [0, 1, 2]
settings:
  train.precision: bf16
