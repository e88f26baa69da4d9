# CAMeLBERT (Inoue et al., 2021): bert-base, from fresh weights, on Arabic text, in two phases.
# Build the corpus as follows, then pass tasks.short.corpus=corpus (and tasks.short.fraction=1/8 to use a part of it):
#   spanloom tokenizer FILE… --kind wordpiece --size 30000 --normalizer arabic --out vocabulary
#   spanloom corpus FILE… --tokenizer vocabulary --normalizer arabic --documents paragraph --out corpus
model: {preset: bert-base, hidden_act: gelu_new, dropout_rate: 0.1}
seed: 12345
tasks:
  short: {corpus: null, objective: masked_lm, whole_word: true, input_length: 128, max_predictions: 20}
  long: {like: short, input_length: 512, max_predictions: 80}
train:
  - task: short
    steps: 900000
    batch_size: 1024
    optimizer: bert_adam
    learning_rate: {schedule: bert, peak: 1e-4, warmup: 10000, steps: 5000000}
    clip_norm: 1
  - {task: long, steps: 100000, batch_size: 256, restart: [optimizer, schedule]}
evaluate: {every: 10000}
checkpoints: {every: 1000, keep: {last: 5, every: 100000}}
log: {every: 100}
