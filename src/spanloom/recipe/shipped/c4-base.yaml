# T5 1.1 base, from fresh weights, on C4.
# The settings are those of the released model. Build the corpus as follows, then pass tasks.c4.corpus=corpora/c4:
#   spanloom corpus 'hf://datasets/allenai/c4/en/c4-train.*.json.gz' --tokenizer google-t5/t5-small \
#     --validation 'hf://datasets/allenai/c4/en/c4-validation.*.json.gz' --out corpora/c4
model: {preset: t5-1.1-base, dropout_rate: 0}
tasks:
  c4: {corpus: null, objective: span_corruption, input_length: 512}
train:
  steps: 1000000
  batch_size: 2048
  optimizer: {name: adafactor, scale_parameter: true}
  learning_rate: {schedule: inverse_sqrt, start: 0.01, peak: 0.01, warmup: 10000}
  z_loss: 1e-4
checkpoints: {every: 5000, keep: {last: 2, every: 100000}}
log: {every: 100}
