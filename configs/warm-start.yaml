# smalti train-lm data/fashion --init HuggingFaceTB/SmolLM2-135M-Instruct --tokenizer runs/fashion \
#   --config configs/warm-start.yaml --out runs/warm
decoder:
  steps: 400
  batch_size: 16
  optimizer: adam
  sources: {data/text/train.jsonl: 0.25}
  sequence_length: 64
  task_shares: {raster: 3}
  model: {orders: [raster]}
