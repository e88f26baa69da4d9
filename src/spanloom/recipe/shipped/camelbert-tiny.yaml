# A tiny BERT from fresh weights, in CAMeLBERT's two phases, for two cores.
# It masks more tokens than BERT does, to learn more per step. It only tries the chain: see `pretrain-small-encoder`.
# Build the corpus as follows, then pass tasks.short.corpus=corpus (and tasks.short.fraction=1/8 to use a part of it):
#   spanloom tokenizer FILE… --kind wordpiece --size 4000 --normalizer arabic --out vocabulary
#   spanloom corpus FILE… --tokenizer vocabulary --normalizer arabic --out corpus
model:
  preset: bert-tiny
  hidden_size: 64
  intermediate_size: 128
  max_position_embeddings: 128
  initializer_range: 0.06
  dropout_rate: 0
tasks:
  short: {corpus: null, objective: masked_lm, input_length: 32, masked_lm_prob: 0.25, whole_word: false}
  long: {like: short, input_length: 128}
train:
  - {task: short, steps: 1800, batch_size: 48, learning_rate: {schedule: bert, peak: 2e-3, warmup: 100, steps: 2200}}
  - {task: long, steps: 200, batch_size: 12}
checkpoints: {every: 1000}
