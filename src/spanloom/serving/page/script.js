// Whatever comes from the user or the model enters the page as a text node, and never as HTML.
"use strict";
const MAX_BARS = 20;
const RIGHT_TO_LEFT = /[\p{sc=Arabic}\p{sc=Hebrew}\p{sc=Syriac}\p{sc=Thaana}\p{sc=Nko}\p{sc=Adlam}]/u;
const find = (selector) => document.querySelector(selector);
let info = null;

function element(tag, properties, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

// "rtl" if over a third of the letters run right to left. dir="auto" would go by the first letter alone.
function direction(text) {
  const letters = text.slice(0, 1000).match(/\p{L}/gu) ?? [];
  return 3 * letters.filter((letter) => RIGHT_TO_LEFT.test(letter)).length > letters.length ? "rtl" : "ltr";
}

// `text` decides the direction, and `children` are shown.
function paragraph(text, children = [text]) {
  return element("p", { className: "text", dir: direction(text) }, children);
}

function note(text) {
  return element("p", { className: "note" }, [text]);
}

function percent(score) {
  return `${(100 * score).toFixed(1)}%`;
}

function bars(items, key) {
  const cells = items.slice(0, MAX_BARS).flatMap((item) => {
    const bar = element("div", { className: "bar" });
    bar.style.width = percent(item.score);
    const share = element("span", { className: "share" }, [percent(item.score)]);
    return [element("bdi", {}, [item[key]]), element("div", { className: "track" }, [bar]), share];
  });
  return element("div", { className: "bars" }, cells);
}

function marked(text, spans) {
  const characters = Array.from(text); // Offsets count code points, and a string's indices don't.
  const types = [...new Set(spans.map((span) => span.type))].sort();
  const parts = [];
  let position = 0;
  for (const { start, end, type, score } of spans) {
    const mark = element("mark", { title: score === null ? "" : percent(score) }, [characters.slice(start, end).join("")]);
    mark.style.setProperty("--hue", 45 + 137 * types.indexOf(type));
    if (type) mark.dataset.type = type;
    parts.push(characters.slice(position, start).join(""), mark);
    position = end;
  }
  return paragraph(text, [...parts, characters.slice(position).join("")]);
}

// Each takes a reply and the text that its offsets point into, and returns the nodes to show.
const VIEWS = {
  "text-classification": ([labels]) =>
    info.predicts === "number" ? [paragraph(String(labels[0].score))] : [bars(labels, "label")],
  "token-classification": (entities, text) => [
    marked(text, entities.map((entity) => ({ ...entity, type: entity.entity_group ?? entity.entity }))),
    ...(entities.length ? [] : [note("No entities found.")]),
  ],
  "question-answering": (found, text) => [
    found.answer ? paragraph(text, [found.answer]) : note("The text has no answer."),
    ...(found.end ? [marked(text, [found])] : []),
  ],
  "text-generation": ([output]) => [output.generated_text ? paragraph(output.generated_text) : note("The output is empty.")],
  "fill-mask": (reply) => (Array.isArray(reply[0]) ? reply : [reply]).map((candidates) => bars(candidates, "token_str")),
};

async function call(path, body) {
  const key = find("#key input").value;
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { method: body ? "POST" : "GET", headers, body });
  if (response.status === 401) {
    find("#key").hidden = false;
    throw new Error(key ? "That is not the server's key." : "");
  }
  const reply = await response.json();
  if (!response.ok) throw new Error(reply.error);
  return { reply, isTruncated: response.headers.has("X-Truncated-Inputs") };
}

async function showForm() {
  info = (await call("info")).reply;
  document.title = `${info.model_id} · Spanloom`;
  find("#name").textContent = info.model_id;
  find("#about").textContent = `${info.pipelines[0]} · ${info.model_dtype} · inputs of ${info.max_input_length} tokens`;
  for (const name of info.fields) {
    const area = element("textarea", { rows: name === info.text_field ? 5 : 2 });
    area.dataset.field = name;
    area.placeholder = info.pipelines[0] === "fill-mask" ? "The sky is [MASK]." : "";
    area.addEventListener("input", () => (area.dir = direction(area.value)));
    find("#fields").append(element("label", {}, [element("span", {}, [name]), area]));
  }
  find("textarea").focus();
}

async function showPrediction() {
  const areas = [...document.querySelectorAll("textarea")];
  const inputs = Object.fromEntries(areas.map((area) => [area.dataset.field, area.value]));
  const body = JSON.stringify({ inputs });
  const nodes = [];
  const log = [];
  const start = performance.now();
  // A model that writes its labels as text shows that text, and their probabilities too.
  const pipelines = info.pipelines.filter((name, index) => index === 0 || name === "text-classification");
  for (const pipeline of pipelines) {
    const path = pipeline === pipelines[0] ? "" : `pipeline/${pipeline}`;
    const { reply, isTruncated } = await call(`./${path}`, body);
    nodes.push(...VIEWS[pipeline](reply, inputs[info.text_field]));
    if (isTruncated && !path) nodes.push(note(`The model read only ${info.max_input_length} tokens of this input.`));
    log.push(`POST /${path}\n${body}\n\n${JSON.stringify(reply, null, 2)}`);
  }
  find("#result").replaceChildren(...nodes);
  find("#status").textContent = `${Math.round(performance.now() - start)} ms`;
  find("pre").textContent = log.join("\n\n");
  find("details").hidden = false;
}

async function submit() {
  if (find("button").disabled) return;
  find("button").disabled = true;
  find("#error").textContent = "";
  try {
    await (info ? showPrediction() : showForm());
  } catch (error) {
    find("#result").replaceChildren();
    find("details").hidden = true;
    find("#error").textContent = error.message;
  }
  find("button").disabled = false;
}

find("form").addEventListener("submit", (event) => {
  event.preventDefault();
  submit();
});
find("form").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) submit();
});
submit();
