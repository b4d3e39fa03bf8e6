# smalti train data/dialogues/train.jsonl --config configs/fashion-dialogues.yaml --out runs/dialogues
size: 32
tokenizer:
  steps: 4000
decoder:
  steps: 9000
  sequence_length: 128
  loss_weights: {text: 3, z: 1.0e-4}
  model: {qk_norm: true}
