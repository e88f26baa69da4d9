# The built-in tasks as instructions, for models that were tuned on those and never saw T5's prefixes or label words.
# `words` are what such a model writes for each of the task's labels, in their order. Options are listed as in Flan
# (Wei et al., 2022). Circa's instructions are generated in instructions.py.
esnli/labels: &esnli
  input: &three_way 'Premise: {premise} Hypothesis: {hypothesis} Does the premise entail the hypothesis? OPTIONS: - yes - it is not possible to tell - no'
  words: ["yes", it is not possible to tell, "no"]
esnli: *esnli
esnli/choices: *esnli
cos_e/labels: &cos_e {input: 'Question: {question} Answer with one of these choices. {listed_choices}'}
cos_e: *cos_e
cos_e/nli: *cos_e
cos_e/nli_explain: *cos_e

superglue/boolq:
  input: '{passage} Going by this text, {question}? OPTIONS: - no - yes'
  words: ["no", "yes"]
superglue/cb:
  input: *three_way
  words: ["yes", "no", it is not possible to tell]
superglue/copa:
  input: '{premise} What is the {question}? OPTIONS: (A) {choice1} (B) {choice2} The answer is:'
  words: [(A), (B)]
superglue/multirc:
  input: '{paragraph} Question: "{question}" Response: "{answer}" Is the response a correct answer to the question? OPTIONS: - no - yes'
  words: ["no", "yes"]
superglue/record:
  input: '{passage} Sentence: {query} Which of these names does @placeholder stand for? {entities}'
superglue/rte:
  input: 'Premise: {premise} Hypothesis: {hypothesis} Does the premise entail the hypothesis? OPTIONS: - yes - no'
  words: ["yes", "no"]
superglue/wic:
  input: 'Sentence 1: {sentence1} Sentence 2: {sentence2} What about the word "{word}" in the two sentences? OPTIONS: - different meanings - the same meaning'
  words: [different meanings, the same meaning]
superglue/wsc:
  input: '{marked_text} Who or what does the pronoun between the asterisks refer to?'

glue/cola:
  input: 'Sentence: {sentence} Is this sentence linguistically acceptable? OPTIONS: - unacceptable - acceptable'
  words: [unacceptable, acceptable]
glue/sst2:
  input: 'Review: {sentence} Is this movie review negative or positive? OPTIONS: - negative - positive'
  words: [negative, positive]
glue/mrpc:
  input: 'Sentence 1: {sentence1} Sentence 2: {sentence2} Do the two sentences have the same meaning? OPTIONS: - no - yes'
  words: ["no", "yes"]
glue/qqp:
  input: 'Question 1: {question1} Question 2: {question2} Do the two questions ask the same thing? OPTIONS: - no - yes'
  words: ["no", "yes"]
glue/stsb:
  input: 'Sentence 1: {sentence1} Sentence 2: {sentence2} How similar are the two sentences, on a scale from 0 (unrelated) to 5 (the same meaning)? OPTIONS: - 0 - 1 - 2 - 3 - 4 - 5'
glue/mnli: *esnli
glue/qnli:
  input: 'Question: {question} Sentence: {sentence} Does the sentence answer the question? OPTIONS: - yes - no'
  words: ["yes", "no"]
glue/rte:
  input: &two_sentences 'Premise: {sentence1} Hypothesis: {sentence2} Does the premise entail the hypothesis? OPTIONS: - yes - no'
  words: ["yes", "no"]
glue/wnli:
  input: *two_sentences
  words: ["no", "yes"]

squad: {input: 'Answer the question from the passage. Passage: {context} Question: {question} Answer:'}
cnn_dailymail: {input: 'Write highlights for this news article: {article}'}
wmt_en_de: {input: 'Translate to German: {en}'}
wmt_en_fr: {input: 'Translate to French: {en}'}
wmt_en_ro: {input: 'Translate to Romanian: {en}'}
