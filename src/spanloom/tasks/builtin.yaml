# The built-in tasks and mixtures, as a recipe would declare them. Templates, labels, lengths and rates are those of
# T5 (Raffel et al., 2020) and WT5 (Narang et al., 2020). Names that follow a pattern are generated in builtin.py.
tasks:
  esnli:
    like: esnli/labels
    input: "explain nli hypothesis: {hypothesis} premise: {premise}"
    explanation: "{explanations}"
    metrics: &explained {accuracy: accuracy, bleu: explanation_bleu, explanation_length: explanation_length}
  esnli/labels:
    dataset: esnli
    input: "nli hypothesis: {hypothesis} premise: {premise}"
    encoder_input: ["{premise}", "{hypothesis}"]
    target: "{label}"
    labels: [entailment, neutral, contradiction]
    explains: true
    target_length: 256
  esnli/choices:
    like: esnli
    input:
      - "explain nli hypothesis: {hypothesis} premise: {premise}"
      - "choice: entailment choice: neutral choice: contradiction"
  cos_e:
    like: cos_e/labels
    input: "explain cos_e question: {question} {listed_choices}"
    explanation: "{abstractive_explanation}"
    metrics: *explained
  cos_e/labels:
    dataset: cos_e
    input: "cos_e question: {question} {listed_choices}"
    target: "{answer}"
    explains: true
    target_length: 256
  cos_e/nli: {like: cos_e, input: "nli premise: {question} {listed_choices}"}
  cos_e/nli_labels: {like: cos_e/labels, input: "nli premise: {question} {listed_choices}"}
  cos_e/nli_explain: {like: cos_e, input: "explain nli premise: {question} {listed_choices}"}

  superglue/boolq:
    dataset: superglue/boolq
    input: "boolq passage: {passage} question: {question}"
    encoder_input: ["{question}", "{passage}"]
    truncate: passage
    target: "{label}"
    labels: [False, True]
    target_length: 62
  superglue/cb:
    dataset: superglue/cb
    input: "cb hypothesis: {hypothesis} premise: {premise}"
    encoder_input: ["{premise}", "{hypothesis}"]
    truncate: premise
    target: "{label}"
    labels: [entailment, contradiction, neutral]
    metrics: {mean_3class_f1: f1_macro_all, accuracy: accuracy}
    target_length: 62
  superglue/copa:
    dataset: superglue/copa
    input: "copa choice1: {choice1} choice2: {choice2} premise: {premise} question: {question}"
    encoder_input: ["{premise} What was the {question}?", "1: {choice1} 2: {choice2}"]
    target: "{label}"
    labels: [choice1, choice2]
    target_length: 62
  superglue/multirc:
    dataset: superglue/multirc
    input: "multirc question: {question} answer: {answer} paragraph: {paragraph}"
    encoder_input: ["{paragraph}", "{question} {answer}"]
    truncate: paragraph
    target: "{label}"
    labels: [False, True]
    group_by: question_id
    metrics: {f1: f1, exact_match: group_exact_match}
    target_length: 62
  superglue/record:
    dataset: superglue/record
    input: "record query: {query} entities: {entities} passage: {passage}"
    truncate: passage
    target: "{answers.0}"
    references: "{answers}"
    train_on_references: true
    group_by: idx.passage
    metrics: {em: squad_em, f1: squad_f1}
    target_length: 62
  superglue/rte:
    dataset: superglue/rte
    input: "rte hypothesis: {hypothesis} premise: {premise}"
    encoder_input: ["{premise}", "{hypothesis}"]
    truncate: premise
    target: "{label}"
    labels: [entailment, not_entailment]
    target_length: 62
  superglue/wic:
    dataset: superglue/wic
    input: "wic sentence1: {sentence1} sentence2: {sentence2} word: {word}"
    encoder_input: ["{word}: {sentence1}", "{sentence2}"]
    target: "{label}"
    labels: [False, True]
    target_length: 62
  superglue/wsc:
    dataset: superglue/wsc
    input: "wsc: {marked_text}"
    encoder_input: "{marked_text}"
    candidate: "{span1_text}"
    target: "{label}"
    labels: [False, True]
    target_length: 62
  superglue/axb: {like: superglue/rte, dataset: superglue/axb, metrics: [matthews_corrcoef]}
  superglue/axg: {like: superglue/rte, dataset: superglue/axg}
  dpr: {like: superglue/wsc, dataset: dpr}

  glue/cola:
    dataset: glue/cola
    input: "cola sentence: {sentence}"
    encoder_input: "{sentence}"
    target: "{label}"
    labels: [unacceptable, acceptable]
    metrics: [matthews_corrcoef]
    target_length: 84
  glue/sst2:
    dataset: glue/sst2
    input: "sst2 sentence: {sentence}"
    encoder_input: "{sentence}"
    target: "{label}"
    labels: [negative, positive]
    target_length: 84
  glue/mrpc:
    dataset: glue/mrpc
    input: "mrpc sentence1: {sentence1} sentence2: {sentence2}"
    encoder_input: ["{sentence1}", "{sentence2}"]
    target: "{label}"
    labels: [not_equivalent, equivalent]
    metrics: [f1, accuracy]
    target_length: 84
  glue/qqp:
    dataset: glue/qqp
    input: "qqp question1: {question1} question2: {question2}"
    encoder_input: ["{question1}", "{question2}"]
    target: "{label}"
    labels: [not_duplicate, duplicate]
    metrics: [f1, accuracy]
    target_length: 84
  glue/stsb:
    dataset: glue/stsb
    input: "stsb sentence1: {sentence1} sentence2: {sentence2}"
    encoder_input: ["{sentence1}", "{sentence2}"]
    target: "{rounded}"
    metrics: [pearson_corrcoef, spearman_corrcoef]
    target_length: 84
  glue/mnli:
    dataset: glue/mnli
    splits: {train: train, validation: validation_matched, test: test_matched}
    input: "mnli hypothesis: {hypothesis} premise: {premise}"
    encoder_input: ["{premise}", "{hypothesis}"]
    truncate: premise
    target: "{label}"
    labels: [entailment, neutral, contradiction]
    target_length: 84
  glue/mnli_mismatched: {like: glue/mnli, splits: {validation: validation_mismatched, test: test_mismatched}}
  glue/qnli:
    dataset: glue/qnli
    input: "qnli question: {question} sentence: {sentence}"
    encoder_input: ["{question}", "{sentence}"]
    truncate: sentence
    target: "{label}"
    labels: [entailment, not_entailment]
    target_length: 84
  glue/rte:
    dataset: glue/rte
    input: "rte sentence1: {sentence1} sentence2: {sentence2}"
    encoder_input: ["{sentence1}", "{sentence2}"]
    truncate: sentence1
    target: "{label}"
    labels: [entailment, not_entailment]
    target_length: 84
  glue/wnli:
    dataset: glue/wnli
    input: "wnli sentence1: {sentence1} sentence2: {sentence2}"
    encoder_input: ["{sentence1}", "{sentence2}"]
    target: "{label}"
    labels: [not_entailment, entailment]
    target_length: 84

  squad:
    dataset: squad
    input: "question: {question} context: {context}"
    encoder_input: ["{question}", "{context}"]
    truncate: context
    target: "{answers.0}"
    references: "{answers}"
    metrics: {em: squad_em, f1: squad_f1}
    target_length: 97
  cnn_dailymail:
    dataset: cnn_dailymail
    input: "summarize: {article}"
    target: "{highlights}"
    metrics: [rouge1, rouge2, rougeLsum]
    target_length: 512
  wmt_en_de:
    dataset: wmt/en-de
    input: "translate English to German: {en}"
    target: "{de}"
    metrics: [bleu]
    target_length: 512
  wmt_en_fr: {like: wmt_en_de, dataset: wmt/en-fr, input: "translate English to French: {en}", target: "{fr}"}
  wmt_en_ro: {like: wmt_en_de, dataset: wmt/en-ro, input: "translate English to Romanian: {en}", target: "{ro}"}

mixtures:
  superglue:
    tasks: [superglue/boolq, superglue/cb, superglue/copa, superglue/multirc, superglue/record, superglue/rte,
            superglue/wic, superglue/wsc, superglue/axb, superglue/axg]
    average: [superglue/boolq, superglue/cb, superglue/copa, superglue/multirc, superglue/record, superglue/rte,
              superglue/wic, superglue/wsc]
  glue:
    rates: {glue/cola: 8551, glue/sst2: 67349, glue/mrpc: 3668, glue/qqp: 363849, glue/stsb: 5749, glue/mnli: 392702,
            glue/mnli_mismatched: 0, glue/qnli: 104743, glue/rte: 2490, glue/wnli: 0}
    average: [glue/cola, glue/sst2, glue/mrpc, glue/qqp, glue/stsb, [glue/mnli, glue/mnli_mismatched], glue/qnli,
              glue/rte]
  super_glue_v102_proportional:
    rates: {super_glue_boolq_v102: 9427, super_glue_cb_v102: 250, super_glue_copa_v102: 400,
            super_glue_multirc_v102: 27243, super_glue_record_v102: 138854, super_glue_rte_v102: 2490,
            super_glue_wic_v102: 5428, super_glue_wsc_v102_simple_train: 259, super_glue_wsc_v102_simple_eval: 0,
            dpr_v001_simple: 1322, super_glue_axb_v102: 0, super_glue_axg_v102: 0}
    average: [super_glue_boolq_v102, super_glue_cb_v102, super_glue_copa_v102, super_glue_multirc_v102,
              super_glue_record_v102, super_glue_rte_v102, super_glue_wic_v102, super_glue_wsc_v102_simple_eval]
  glue_v002_proportional:
    rates: {glue_cola_v002: 8551, glue_sst2_v002: 67349, glue_mrpc_v002: 3668, glue_qqp_v002: 363849,
            glue_stsb_v002: 5749, glue_mnli_v002: 392702, glue_mnli_matched_v002: 0, glue_mnli_mismatched_v002: 0,
            glue_qnli_v002: 104743, glue_rte_v002: 2490}
    average: [glue_cola_v002, glue_sst2_v002, glue_mrpc_v002, glue_qqp_v002, glue_stsb_v002,
              [glue_mnli_matched_v002, glue_mnli_mismatched_v002], glue_qnli_v002, glue_rte_v002]
  esnli_and_cos_e_to_circa_zero_shot:
    rates: {esnli_v010: 549367, esnli_v010_0_expln: 549367, cos_e_v001_like_esnli: 9741}
  esnli_cos_e_transfer:
    rates: {esnli_v010: 549367, esnli_v010_0_expln: 549367, cos_e_v001_0_expln_like_esnli: 9741,
            cos_e_eval_v001_like_esnli: 1221}

# The same tasks under the names that T5 and WT5 registered. builtin.py has the regular GLUE and SuperGLUE ones.
registered:
  esnli_v010: {like: esnli}
  esnli_v010_0_expln: {like: esnli/labels}
  esnli_v010_with_choices: {like: esnli/choices}
  esnli_eval_v010: {like: esnli, splits: [validation, test]}
  cos_e_v001: {like: cos_e}
  cos_e_v001_0_expln: {like: cos_e/labels}
  cos_e_eval_v001: {like: cos_e, splits: [validation]}
  cos_e_v001_like_esnli: {like: cos_e/nli}
  cos_e_v001_0_expln_like_esnli: {like: cos_e/nli_labels}
  cos_e_eval_v001_like_esnli: {like: cos_e/nli_explain, splits: [validation]}
  super_glue_wsc_v102_simple_train: {like: superglue/wsc, splits: [train]}
  super_glue_wsc_v102_simple_eval: {like: superglue/wsc, splits: [validation, test]}
  dpr_v001_simple: {like: dpr}
  glue_mnli_v002: {like: glue/mnli, splits: [train]}
  glue_mnli_matched_v002: {like: glue/mnli, splits: {validation: validation_matched, test: test_matched}}
  squad_v010: {like: squad}
  squad_v010_allanswers: {like: squad}
  cnn_dailymail_v002: {like: cnn_dailymail}
  wmt_t2t_ende_v003: {like: wmt_en_de}
  wmt15_enfr_v003: {like: wmt_en_fr}
  wmt16_enro_v003: {like: wmt_en_ro}
