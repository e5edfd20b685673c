# Noisy correspondence in person search, at RDE's rates, each method with its own recipe.
#
# To shuffle the same pairs as RDE, give a dataset's variants `vary: {data.noise_index: [...]}`
# with the files of its noiseindex directory.
# Above 40% noise, RDE's release sets `model.mixture_fit: close`. Here no setting depends on the rate.
# ICFG-PEDES has no validation split, so its table shows only the last epoch.
datasets: [cuhk-pedes, icfg-pedes, rstpreid]
seeds: [0, 1, 2]
settings:
  train.precision: bf16
variants:
  CLIP: {model: clip}
  IRRA: {model: irra}
  RDE:  {model: rde}
vary:
  data.noise: [0, 0.2, 0.5, 0.8]
