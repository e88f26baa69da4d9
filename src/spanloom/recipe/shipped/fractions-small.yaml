# The study of corpus size for two cores: a small ModernBERT on five fractions, fine-tuned on two tasks with three seeds.
# Build the corpus as in `pretrain-small-encoder`, then pass tasks.text.corpus=corpus and your labelled files:
# tasks.pos.train takes CoNLL-U; tasks.sentiment.train and tasks.sentiment.test take the columns `text` and `label`.
# For several test sets, pass tasks.sentiment.test_sets.NAME=FILE. Skip a fine-tune with sweep.variants.pos=null.
# For other seeds, pass sweep.variants.pos.sweep.seed=[4,5] and the same for sentiment.
sweep:
  vars.fraction: [1, 1/2, 1/4, 1/8, 1/16]
  variants:
    pretrain:
      model: {preset: modernbert-tiny}
      tasks.text:
        {corpus: null, fraction: "${fraction}", objective: masked_lm, input_length: 64, documents: joined,
         whole_word: false, short_seq_prob: 0}
      train: {steps: 1400, batch_size: 16}
      checkpoints: {every: 700}
    pos:
      after: pretrain
      sweep: &seeds {seed: [1, 2, 3]}
      tasks.pos: {take: 100, test: 0.3, input: "{words}", target: "{upos}", predicts: tags}
      train: {epochs: 10, batch_size: 8, learning_rate: {schedule: linear, peak: 1e-3, warmup: 0.1}}
      checkpoints: &once {every: 100000}
    sentiment:
      after: pretrain
      sweep: *seeds
      tasks.sentiment: {take: 1500, input: "{text}", target: "{label}", input_length: 64, metrics: [f1_macro]}
      train: {epochs: 2, batch_size: 16, learning_rate: {schedule: linear, peak: 1e-3, warmup: 0.1}}
      checkpoints: *once
