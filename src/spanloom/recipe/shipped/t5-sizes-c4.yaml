# T5 1.1 in its five sizes, from fresh weights, on C4: the training time and cost of each.
# The settings are those of the released models. Any corpus with T5's vocabulary is enough for an estimate:
#   spanloom plan t5-sizes-c4 tasks.c4.corpus=corpus --on v3-8
model: {dropout_rate: 0}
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
sweep:
  variants:
    small: {model.preset: t5-1.1-small}
    base: {model.preset: t5-1.1-base}
    large: {model.preset: t5-1.1-large}
    xl: {model.preset: t5-1.1-xl}
    xxl: {model.preset: t5-1.1-xxl}
