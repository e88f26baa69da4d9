"""The part of a CTranslate2 folder's card that shows how to run it."""

from spanloom.exporters.formats import Export
from spanloom.exporters.model_card import Usage
from spanloom.exporters.snippets import GENERATION_SETTINGS, install_note, snippet
from spanloom.models.architectures import architecture_of
from spanloom.models.heads.table import CLASSIFIER_HEADS
from spanloom.tasks.examples import CLASSIFIER

CLASSIFIER_FILE = "classifier.npz"  # an encoder's output layer, which CTranslate2 has no place for
VOCABULARY_FILE = "shared_vocabulary.json"  # as CTranslate2 names that of an encoder-decoder

_GENERATE = """\
(result,) = translator.translate_batch(
    [[vocabulary[id_] for id_ in tokens.ids]],
    beam_size=1,
    max_input_length=0,
    min_decoding_length=0,
    max_decoding_length=settings["max_new_tokens"],
    suppress_sequences=[[vocabulary[id_]] for id_ in settings.get("suppress_tokens", [])],
)
ids = [tokenizer.token_to_id(token) for token in result.hypotheses[0]]"""


def usage(export: Export) -> Usage:
    config = export.model.config
    classifier = config.heads.classifier
    introduction = f"The model is in {export.precision}. "
    if architecture_of(config).generates:
        vocabulary = f'vocabulary = json.loads(Path(folder, "{VOCABULARY_FILE}").read_text())'
        setup = ["translator = ctranslate2.Translator(folder)", vocabulary, GENERATION_SETTINGS]
        run = _GENERATE.splitlines()
    else:
        setup = ["encoder = ctranslate2.Encoder(folder)"]
        types = ", token_type_ids=[tokens.type_ids]" if config.takes_token_types(export.model.tokenizer) else ""
        run = [f"result = encoder.forward_batch([tokens.ids]{types})"]
        is_pooled = classifier and CLASSIFIER_HEADS[classifier.kind].pooled
        states = f"np.array(result.{'pooler_output' if is_pooled else 'last_hidden_state'})[0]"
        if classifier:
            introduction += f"CTranslate2 runs the encoder, and the output layer is in `{CLASSIFIER_FILE}`. "
            setup.append(f'classifier = dict(np.load(f"{{folder}}/{CLASSIFIER_FILE}"))')
            run.append(f'outputs = {states} @ classifier["weight"].T + classifier["bias"]')
        else:
            run.append(f"outputs = {states}")
    code = snippet(export, "ctranslate2", setup, run, CLASSIFIER if classifier else None)
    return Usage("ctranslate2", introduction + install_note("ctranslate2", code), code)
