// Polls /status each second. While that fails, the page says why and dims what it last knew.
const SILENCE_MS = 3000;
// A call stays open past that silence, so that a slow answer is still shown.
const STATUS_TIMEOUT_MS = 20000;
const SILENCE = "The cluster is not answering.";
const WORKER_FIELDS = ["role", "layout", "kernels", "transport", "running", "waiting"];

// This has the last status that came, and its time.
let lastSeen = null;
let isOutOfContact = false;

function showWorker(worker) {
  const { total, cached, in_use, quarantined } = worker.kv_blocks;
  const parts = Object.entries({ used: in_use + quarantined, cached });
  const bar = make("div", "bar", parts.map(([kind, n]) => make("div", kind, [], { width: `${(100 * n) / total}%` })));
  const cells = WORKER_FIELDS.map((field) => {
    const cell = make("td", "", worker[field].toLocaleString("en"));
    cell.dataset.label = field;
    return cell;
  });
  return make("tr", "", [
    make("td", "", worker.id),
    make("td", `state ${TONE_OF_STATE[worker.state]}`, worker.state),
    ...cells,
    make("td", "", [bar, `${percent(in_use + quarantined + cached, total)} of ${count(total)} blocks`]),
  ]);
}

function showHealth(workers) {
  const has = (role) => workers.some((worker) => worker.role === role && worker.state === "ready");
  if (!has("decode")) {
    say("state", "not ready", "bad");
    say("problem", "No decode worker is ready, so no request can be answered.", "bad");
  } else if (!has("prefill")) {
    say("state", "ready, with no prefill worker", "warning");
    say("problem", "No prefill worker is ready, so decode workers compute the prompts themselves.", "warning");
  } else if (workers.some((worker) => worker.state === "unready")) {
    say("state", "ready, but a worker is not answering", "warning");
    say("problem", "");
  } else if (hasRecentLoss()) {
    say("state", "ready, but a worker is gone", "warning");
    say("problem", "");
  } else {
    say("state", "ready", "good");
    say("problem", "");
  }
}

function showModels(model, clusters = []) {
  const loaded = clusters.filter((cluster) => cluster.model);
  const listed = (field) => [...new Set(loaded.map((cluster) => cluster[field]).filter(Boolean))].join(", ");
  // Only decode workers have a longest sequence.
  const length = model?.max_model_len ? `, up to ${count(model.max_model_len)} tokens` : "";
  say("model", loaded.length > 1 ? listed("model") : (model?.name ?? "") + length);
  say("fingerprint", listed("fingerprint") && `weights ${listed("fingerprint")}`);
}

function showStatus({ model, clusters, workers, requests, queued_requests, prefix_cache }) {
  showModels(model, clusters);
  // The router counts the queued requests among the running ones.
  say("running", count(requests.running - queued_requests));
  say("queued", count(queued_requests));
  for (const name of ["received", "finished", "cancelled", "failed", "rejected"]) say(name, count(requests[name]));
  say("hits", percent(prefix_cache.hit_tokens, prefix_cache.prompt_tokens));
  const sources = Object.entries(prefix_cache.hits ?? {}).filter(([, tokens]) => tokens);
  say("hit-sources", sources.map(([name, tokens]) => `${name} ${percent(tokens, prefix_cache.prompt_tokens)}`).join(", "));
  $("workers").replaceChildren(...workers.map(showWorker));
  showHealth(workers);
}

function showOutage(state, cause) {
  const when = lastSeen ? ` Last seen at ${clock(lastSeen.at)}, and the figures are from then.` : "";
  say("state", state, "bad");
  say("problem", cause && cause + when, "bad");
  if (lastSeen && !isOutOfContact) noteEvent(cause, "bad");
  isOutOfContact = true;
  $("cluster").classList.add("stale");
}

function showFailure(error, hasTimedOut) {
  if (error.status === 401) showOutage("locked", lastSeen ? "The gateway wants another key." : "");
  else if (hasTimedOut) showOutage("no contact", SILENCE);
  else if (error.status) showOutage("no contact", `The gateway gets no status from a router (${error.status}).`);
  else if (error instanceof CallError) showOutage("no contact", error.message);
  else showOutage("no contact", "The reply was not the gateway's status.");
}

function takeStatus(status) {
  if (lastSeen && isOutOfContact) noteEvent("The cluster answers again.");
  if (lastSeen) noteChanges(lastSeen.status, status);
  showStatus(status);
  lastSeen = { status, at: new Date() };
  isOutOfContact = false;
  $("cluster").classList.remove("stale");
  document.querySelector("main").hidden = false;
}

async function refreshStatus() {
  const signal = AbortSignal.timeout(STATUS_TIMEOUT_MS);
  const silence = setTimeout(() => showOutage("no contact", SILENCE), SILENCE_MS);
  try {
    takeStatus(await (await call("status", { signal })).json());
  } catch (error) {
    showFailure(error, signal.aborted);
  }
  clearTimeout(silence);
  setTimeout(refreshStatus, 1000);
}

refreshStatus();
