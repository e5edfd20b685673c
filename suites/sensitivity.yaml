# DEAAN's lambda and kappa and CDGCN's alpha, small, on generated data.
extends: small.yaml
settings:
  model.joint_width: 32
  model.bert_lr_scale: 1
variants:
  DEAAN:
    vary:
      model.lambda: [0, 0.1, 0.3, 0.6, 1.0]
      model.kappa: [0.1, 0.2, 0.4, 0.7, 1.0]
  CDGCN:
    model: cdgcn
    datasets: [toy-regions]
    vary:
      model.alpha: [0, 0.06, 0.2, 1.0]
