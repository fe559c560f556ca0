// The status page polls /status and /metrics each second, and can send one chat request.
// Everything from the server is set as text, never as HTML.
const $ = (id) => document.getElementById(id);
const count = (number) => Math.round(number).toLocaleString("en");
const percent = (part, whole) => `${Math.round((100 * part) / (whole || 1))}%`;
const duration = (ms) => (ms < 1000 ? `${+ms.toPrecision(3)} ms` : `${+(ms / 1000).toPrecision(3)} s`);

const PLOT_HEIGHT_PX = 78;
const MIN_HISTOGRAM_COLUMNS = 6;

let apiKey = "";
// This is the AbortController of the chat request in progress, if there is one.
let openRequest = null;
// This is the last reading of the token counter, with its time.
let lastReading = null;
// These are the tokens a second at each of the last 60 readings.
const rates = Array(60).fill(0);

function make(tag, className, content = [], style = {}) {
  const element = Object.assign(document.createElement(tag), { className });
  Object.assign(element.style, style);
  element.append(...[content].flat());
  return element;
}

async function call(path, options = {}) {
  const response = await fetch(path, { ...options, headers: apiKey ? { Authorization: `Bearer ${apiKey}` } : {} });
  $("login").hidden = response.status !== 401;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

function showWorker(worker) {
  const { total, cached, in_use, quarantined } = worker.kv_blocks;
  const parts = Object.entries({ used: in_use + quarantined, cached });
  const bar = make("div", "bar", parts.map(([kind, n]) => make("div", kind, [], { width: `${(100 * n) / total}%` })));
  const plain = [worker.layout, worker.kernels, worker.transport, worker.running, worker.waiting];
  return make("tr", "", [
    make("td", "", worker.id),
    make("td", `state ${worker.state}`, worker.state),
    ...plain.map((value) => make("td", "", String(value))),
    make("td", "", [bar, `${percent(in_use + quarantined + cached, total)} of ${count(total)} blocks`]),
  ]);
}

function showStatus({ model, workers, requests, queued_requests, prefix_cache }) {
  const isReady = workers.some((worker) => worker.role === "decode" && worker.state === "ready");
  $("state").textContent = isReady ? "ready" : "no decode worker is ready";
  $("state").className = isReady ? "ready" : "";
  $("model").textContent = model ? `${model.name}, up to ${count(model.max_model_len)} tokens` : "";
  $("running").textContent = count(requests.running);
  $("queued").textContent = count(queued_requests);
  $("finished").textContent = count(requests.finished);
  $("others").textContent = `finished, ${count(requests.failed)} failed, ${count(requests.rejected)} rejected`;
  $("hits").textContent = percent(prefix_cache.hit_tokens, prefix_cache.prompt_tokens);
  $("workers").replaceChildren(...workers.map(showWorker));
}

function plot(id, values, labels = []) {
  const most = Math.max(...values, 1);
  $(id).replaceChildren(...values.map((value, i) => {
    const column = make("div", "column", [], { height: `${(PLOT_HEIGHT_PX * value) / most}px` });
    return make("div", "slot", labels[i] ? [value ? count(value) : "", column, labels[i]] : column);
  }));
}

function showHistogram(id, metrics, name) {
  // Prometheus's buckets are cumulative. Here they are summed over the routers.
  const totals = new Map();
  for (const [, bound, value] of metrics.matchAll(new RegExp(`^${name}_bucket.*le="(.+?)".* (\\S+)$`, "gm"))) {
    totals.set(bound, (totals.get(bound) ?? 0) + Number(value));
  }
  const counts = [...totals.values()].map((total, i, all) => total - (all[i - 1] ?? 0));
  const labels = [...totals.keys()].map((bound) => (bound === "+Inf" ? "more" : duration(bound * 1000).replace(/ (ms)?/, "")));
  const first = Math.max(0, counts.findIndex(Boolean) - 1);
  const end = Math.max(first + MIN_HISTOGRAM_COLUMNS, counts.findLastIndex(Boolean) + 1);
  plot(id, counts.slice(first, end), labels.slice(first, end));
}

function showMetrics(metrics) {
  showHistogram("first-token", metrics, "splitserve_time_to_first_token_seconds");
  showHistogram("token-gap", metrics, "splitserve_inter_token_latency_seconds");
  const samples = [...metrics.matchAll(/^splitserve_generation_tokens_total\S* (\S+)$/gm)];
  const now = { tokens: samples.reduce((sum, [, value]) => sum + Number(value), 0), at: performance.now() };
  if (lastReading) {
    rates.shift();
    rates.push(Math.max(0, (1000 * (now.tokens - lastReading.tokens)) / (now.at - lastReading.at)));
  }
  lastReading = now;
  $("rate").textContent = count(rates.at(-1));
  plot("rates", rates);
}

async function refresh() {
  try {
    showStatus(await (await call("status")).json());
    showMetrics(await (await call("metrics")).text());
    document.querySelector("main").hidden = false;
  } catch (error) {
    Object.assign($("state"), { className: "", textContent: $("login").hidden ? error.message : "locked" });
  }
  setTimeout(refresh, 1000);
}

function showTrace({ timings_ms, prefill_worker, decode_worker, transferred_tokens, transport }, usage) {
  const stages = Object.entries(timings_ms);
  const total = stages.reduce((sum, [, ms]) => sum + ms, 0);
  $("timeline").replaceChildren(...stages.map(([stage, ms]) => make("div", stage, [], { width: `${(100 * ms) / total}%` })));
  $("stages").replaceChildren(...stages.flatMap(([stage, ms]) => [make("i", stage), `${stage} ${duration(ms)}  `]));
  const path = prefill_worker
    ? `${prefill_worker} handed ${transferred_tokens} to ${decode_worker} over ${transport}`
    : `${decode_worker} computed the rest`;
  $("route").textContent = `${usage.prompt_tokens} prompt tokens, ${usage.prompt_tokens_details.cached_tokens} cached; ${path}.`;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const piece = await reader.read();
    if (piece.done) return;
    const lines = (rest + piece.value).split("\n\n");
    rest = lines.pop();
    for (const line of lines) if (line !== "data: [DONE]") yield JSON.parse(line.slice("data: ".length));
  }
}

async function ask(signal) {
  const messages = [{ role: "user", content: $("prompt").value }];
  const body = JSON.stringify({ messages, stream: true, stream_options: { include_usage: true }, max_tokens: 128, temperature: 0 });
  for await (const event of events(await call("v1/chat/completions", { method: "POST", body, signal }))) {
    if (event.error) throw new Error(event.error.message);
    $("reasoning").append(event.choices[0]?.delta.reasoning_content ?? "");
    $("answer").append(event.choices[0]?.delta.content ?? "");
    if (event.splitserve) showTrace(event.splitserve, event.usage);
  }
}

$("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (openRequest) return openRequest.abort();
  for (const id of ["reasoning", "answer", "timeline", "stages", "route"]) $(id).replaceChildren();
  $("answer").className = "";
  $("send").textContent = "Stop";
  openRequest = new AbortController();
  try {
    await ask(openRequest.signal);
  } catch (error) {
    if (error.name !== "AbortError") Object.assign($("answer"), { className: "failed", textContent: error.message });
  }
  openRequest = null;
  $("send").textContent = "Send";
});

$("login").addEventListener("submit", (event) => {
  event.preventDefault();
  apiKey = $("key").value.trim();
});

refresh();
