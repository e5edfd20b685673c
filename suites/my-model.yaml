# The model in my_model.py compared with DEAAN, on generated data.
extends: small.yaml
plugins: [my_model.py]
variants:
  DEAAN: {}
  Mine: {model: my-model}
baseline: DEAAN
