// Polls /metrics each second, and plots the latencies and the rate of tokens.
const PLOT_HEIGHT_PX = 78;
const MIN_HISTOGRAM_COLUMNS = 6;
const MAX_HISTOGRAM_COLUMNS = 10;
// The gateway may wait some seconds for a silent router before it answers with the others' metrics.
const METRICS_TIMEOUT_MS = 8000;

const shortCount = new Intl.NumberFormat("en", { notation: "compact" }).format;

// This is the last reading of the token counter, with its time.
let lastReading = null;
// These are the tokens a second at each of the last 60 readings.
const rates = Array(60).fill(0);

function plot(id, values, labels = []) {
  const most = Math.max(...values, 1);
  $(id).replaceChildren(...values.map((value, i) => {
    const column = make("div", "column", [], { height: `${(PLOT_HEIGHT_PX * value) / most}px` });
    const slot = make("div", "slot", labels[i] ? [value ? shortCount(value) : "", column, labels[i]] : column);
    return Object.assign(slot, { title: count(value) });
  }));
}

function showHistogram(id, metrics, name) {
  // Prometheus's buckets are cumulative. Here they are summed over the routers.
  const totals = new Map();
  for (const [, bound, value] of metrics.matchAll(new RegExp(`^${name}_bucket.*le="(.+?)".* (\\S+)$`, "gm"))) {
    totals.set(bound, (totals.get(bound) ?? 0) + Number(value));
  }
  const cumulative = [...totals.values()];
  const labels = [...totals.keys()].map((bound) => (bound === "+Inf" ? "more" : duration(bound * 1000).replace(/ (ms)?/, "")));
  const first = Math.max(0, cumulative.findIndex(Boolean) - 1);
  const lastUsed = cumulative.indexOf(cumulative.at(-1));
  const last = Math.min(cumulative.length - 1, Math.max(first + MIN_HISTOGRAM_COLUMNS - 1, lastUsed));
  // Neighbouring buckets share a column if there are more than the card has room for.
  const width = Math.ceil((last + 1 - first) / MAX_HISTOGRAM_COLUMNS);
  const ends = [...cumulative.keys()].filter((i) => i >= first && i <= last && (i === last || (i + 1 - first) % width === 0));
  const counts = ends.map((end, column) => cumulative[end] - (cumulative[ends[column - 1]] ?? 0));
  plot(id, counts, ends.map((end) => labels[end]));
}

function showRate(metrics) {
  const samples = [...metrics.matchAll(/^splitserve_generation_tokens_total\S* (\S+)$/gm)];
  const tokens = samples.reduce((sum, [, value]) => sum + Number(value), 0);
  const now = { tokens, routers: samples.length, at: performance.now() };
  // A router that comes back brings its whole count with it, which is no rate.
  if (lastReading?.routers === now.routers) {
    rates.shift();
    rates.push(Math.max(0, (1000 * (now.tokens - lastReading.tokens)) / (now.at - lastReading.at)));
  }
  lastReading = now;
  $("rate").textContent = count(rates.at(-1));
  plot("rates", rates);
}

async function refreshPlots() {
  let metrics = "";
  try {
    metrics = await (await call("metrics", { signal: AbortSignal.timeout(METRICS_TIMEOUT_MS) })).text();
  } catch {
    // The poll of the status tells of the cause.
  }
  // The metrics are empty if no router answers.
  const hasMetrics = metrics.includes("splitserve_generation_tokens_total");
  $("plots").classList.toggle("stale", !hasMetrics);
  if (hasMetrics) {
    showHistogram("first-token", metrics, "splitserve_time_to_first_token_seconds");
    showHistogram("token-gap", metrics, "splitserve_inter_token_latency_seconds");
    showRate(metrics);
  }
  setTimeout(refreshPlots, 1000);
}

refreshPlots();
