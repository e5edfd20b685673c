# All seventeen trainable models, small, on generated data: a table for each dataset.
# Every model gets the same small budget, and no setting was searched.
extends: small.yaml
settings:
  model.joint_width: 32
  model.word_width: 32
  model.bert_lr_scale: 1
  model.bias_lr_scale: 1
  # From random weights, embeddings change quickly: with 256 and 0.9, BLIP stayed at chance.
  model.queue_size: 32
  model.momentum: 0.5
variants:
  CLIP:           {model: clip}
  CLIP+MLM:       {model: clip-mlm}
  IRRA:           {model: irra}
  TBPS-CLIP:      {model: tbps-clip}
  RDE:            {model: rde}
  BLIP:           {model: blip, test.rerank: 16}
  RaSa:           {model: rasa, test.rerank: 16}
  DEAAN (BiLSTM): {model: deaan-bilstm}
  DEAAN (RAN):    {model: deaan-ran}
  DEAAN:          {model: deaan}
  VSE:            {model: vse, datasets: [toy-regions]}
  SCAN:           {model: scan, datasets: [toy-regions]}
  CHAN (BiGRU):   {model: chan-bigru, datasets: [toy-regions]}
  CHAN:           {model: chan, datasets: [toy-regions]}
  X-Dim:          {model: x-dim, datasets: [toy-regions]}
  CDGCN (BiGRU):  {model: cdgcn-bigru, datasets: [toy-regions]}
  CDGCN:          {model: cdgcn, datasets: [toy-regions]}
