# A small ModernBERT from fresh weights, which learns to use context within minutes on a CPU.
# It needs 10 MB of text or more. Build the corpus as follows, then pass tasks.text.corpus=corpus:
#   spanloom tokenizer FILE… --kind wordpiece --size 4000 --out vocabulary
#   spanloom corpus FILE… --tokenizer vocabulary --out corpus
model: {preset: modernbert-tiny}
tasks:
  text: {corpus: null, objective: masked_lm, input_length: 64, documents: joined, whole_word: false, short_seq_prob: 0}
train:
  steps: 5600
  batch_size: 16
