# A tiny BERT from fresh weights, with settings for a run of a minute or two.
# Build the corpus as follows, then pass tasks.text.corpus=corpus:
#   spanloom tokenizer FILE… --kind wordpiece --size 4000 --out vocabulary
#   spanloom corpus FILE… --tokenizer vocabulary --out corpus
model: {preset: bert-tiny, dropout_rate: 0}
tasks:
  text: {corpus: null, objective: masked_lm, input_length: 32, documents: joined,
         masked_lm_prob: 0.3, next_sentence: false, whole_word: false}
train:
  steps: 2500
  batch_size: 64
  optimizer: adamw_scaled
  learning_rate: {schedule: wsd, peak: 3e-2, warmup: 0.1}
  clip_norm: 1
