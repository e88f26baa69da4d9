# t5-large on e-SNLI and CoS-E, scored on Circa without training on it.
# The settings are those of Li, Neely and Nolte (2021), who also ran vars.kind=unmatched, seed=948 and seed=2756.
model: google-t5/t5-large
seed: 13
vars: {kind: matched}
train:
  task: esnli_and_cos_e_to_circa_zero_shot
  steps: 20000
  batch_tokens: 65536
  optimizer: {name: adafactor, scale_parameter: true}
  learning_rate: 1e-3
  z_loss: 1e-4
evaluate:
  task: circa_eval_v100_nli_relaxed_${kind}${seed}
checkpoints: {every: 1000, keep: {last: 2, best: 1}}
