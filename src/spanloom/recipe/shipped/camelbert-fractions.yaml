# CAMeLBERT's study of corpus size (Inoue et al., 2021): five nested fractions of one corpus, and fine-tunes from each.
# Build the corpus as in the `camelbert` recipe, then pass tasks.short.corpus=corpus. The study's labelled data needs
# licences, so pass your files, as in tasks.sentiment.train=train.csv and tasks.sentiment.test=test.csv:
# sentiment, dialect and poetry take the columns `text` and `label`; pos takes CoNLL-U, and ner one word and tag per line.
# A task can have several test sets, as in tasks.sentiment.test_sets.astd=astd.csv. To score dialects by user, pass
# tasks.dialect.group_by=user and tasks.dialect.metrics=vote_f1_macro.
# Skip a fine-tune with sweep.variants.poetry=null.
seed: 12345
sweep:
  vars.fraction: [1, 1/2, 1/4, 1/8, 1/16]
  variants:
    pretrain:
      model: {preset: bert-base, hidden_act: gelu_new, dropout_rate: 0.1}
      tasks:
        short:
          {corpus: null, fraction: "${fraction}", objective: masked_lm, whole_word: true, input_length: 128, max_predictions: 20}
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
    sentiment:
      after: pretrain
      tasks.sentiment: &texts {validation: 0.1, input: "{text}", target: "{label}", input_length: 128, metrics: [f1_macro]}
      train: {epochs: 3, learning_rate: {schedule: linear, peak: 3e-5}}
    dialect:
      after: pretrain
      tasks.dialect: *texts
      train: {epochs: 10, learning_rate: {schedule: linear, peak: 3e-5}}
    poetry:
      after: pretrain
      tasks.poetry: *texts
      train: {epochs: 3, learning_rate: {schedule: linear, peak: 3e-5}}
    pos:
      after: pretrain
      tasks.pos: {validation: 0.1, input: "{words}", target: "{upos}", predicts: tags, metrics: [accuracy]}
      train: {epochs: 10, learning_rate: {schedule: linear, peak: 5e-5}}
    ner:
      after: pretrain
      tasks.ner: {input: "{words}", target: "{tags}", predicts: tags, metrics: [entity_f1]}
      train: {epochs: 3, learning_rate: {schedule: linear, peak: 5e-5}}
