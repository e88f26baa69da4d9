"""The part of an ONNX folder's card that shows how to run it."""

from spanloom.exporters.formats import Export
from spanloom.exporters.model_card import Usage
from spanloom.exporters.onnx.names import DECODER_FILE, ENCODER_FILE, MODEL_FILE, USE_CACHE, encoder_output_names
from spanloom.exporters.snippets import GENERATION_SETTINGS, install_note, snippet
from spanloom.models.architectures import architecture_of
from spanloom.models.padded import main_head

_GENERATE = f"""\
mask = np.array([tokens.attention_mask])
(states,) = encoder.run(None, {{"input_ids": np.array([tokens.ids]), "attention_mask": mask}})
inputs = {{"encoder_hidden_states": states, "encoder_attention_mask": mask}}
for cache in decoder.get_inputs():
    if cache.name.startswith("past_key_values"):
        inputs[cache.name] = np.zeros((1, cache.shape[1], 0, cache.shape[3]), np.float32)
token = settings["decoder_start_token_id"]
ids = []
for step in range(settings["max_new_tokens"]):
    inputs |= {{"input_ids": np.array([[token]]), "{USE_CACHE}": np.array([step > 0])}}
    logits, *caches = decoder.run(None, inputs)
    for output, cache in zip(decoder.get_outputs()[1:], caches):
        if cache.size:  # Only the first step returns the cache of cross-attention.
            inputs[output.name.replace("present", "past_key_values")] = cache
    logits[0, 0, settings.get("suppress_tokens", [])] = -np.inf
    token = int(logits.argmax())
    if token == settings["eos_token_id"]:
        break
    ids.append(token)"""


def usage(export: Export) -> Usage:
    config = export.model.config
    if architecture_of(config).generates:
        setup = [_session("encoder", ENCODER_FILE), _session("decoder", DECODER_FILE), GENERATION_SETTINGS]
        run = _GENERATE.splitlines()
    else:
        setup = [_session("session", MODEL_FILE)]
        run = ['inputs = {"input_ids": np.array([tokens.ids]), "attention_mask": np.array([tokens.attention_mask])}']
        if config.takes_token_types(export.model.tokenizer):
            run.append('inputs["token_type_ids"] = np.array([tokens.type_ids])')
        if len(encoder_output_names(config)) > 1:
            run.append("outputs = np.stack(session.run(None, inputs), -1)[0]")
        else:
            run.append("outputs = session.run(None, inputs)[0][0]")
    code = snippet(export, "onnxruntime", setup, run, main_head(config))
    introduction = (
        f"The graphs in `onnx/` are in {export.precision}, and take any batch size and length. They are laid out for "
        f"optimum and transformers.js. {install_note('onnxruntime', code)}"
    )
    return Usage("onnx", introduction, code)


def _session(variable: str, file: str) -> str:
    return f'{variable} = onnxruntime.InferenceSession(f"{{folder}}/{file}")'
