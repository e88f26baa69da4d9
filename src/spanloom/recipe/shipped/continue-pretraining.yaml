# Continues a released encoder's pre-training on your text, and fine-tunes it with and without that step.
# Build the corpus with the model's own tokenizer:
#   spanloom corpus FILE… --tokenizer distilbert/distilbert-base-multilingual-cased --out corpus
# Then pass tasks.text.corpus=corpus, and tasks.labelled.train and tasks.labelled.test with the columns `text` and `label`.
# For another encoder pass vars.model=NAME, and for a longer run vars.steps=N. To see the gain:
#   spanloom compare DIR --baseline direct
vars: {model: distilbert/distilbert-base-multilingual-cased, steps: 1000}
sweep:
  variants:
    pretrain:
      model: ${model}
      tasks.text: {corpus: null, objective: masked_lm, input_length: 128, next_sentence: false}
      train:
        steps: ${steps}
        batch_size: 16
        optimizer: adamw
        learning_rate: {schedule: linear, peak: 1e-4, warmup: 0.1}
      evaluate: {limit: 100}
      checkpoints: {every: 500, keep: {last: 1}}
    continued:
      after: pretrain
      tasks.labelled: &task {input: "{text}", target: "{label}", input_length: 128, metrics: [f1_macro, accuracy]}
      train: &train {epochs: 3, batch_size: 16, learning_rate: {schedule: linear, peak: 5e-5, warmup: 0.1}}
      checkpoints: &checkpoints {every: epoch, keep: {last: 1}}
    direct:
      model: ${model}
      tasks.labelled: *task
      train: *train
      checkpoints: *checkpoints
