# A tiny T5 from fresh weights, which learns in under ten minutes on two cores.
# It needs 10 MB of text or more. Build the corpus as follows, then pass tasks.text.corpus=corpus:
#   spanloom tokenizer FILE… --size 4000 --out vocabulary
#   spanloom corpus FILE… --tokenizer vocabulary --out corpus
model: {preset: t5-1.1-small, d_model: 128, d_ff: 256, d_kv: 32, num_heads: 4, num_layers: 2}
tasks:
  text: {corpus: null, objective: span_corruption, input_length: 32}
train:
  steps: 2500
  batch_size: 64
  optimizer: adamw_scaled
  learning_rate: {schedule: linear, peak: 3e-2, warmup: 100}
  clip_norm: 1
