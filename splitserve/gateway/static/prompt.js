// Sends one chat request, and shows its answer and how it was served.
const MAX_TOKENS = 128;
const DATA_PREFIX = "data: ";
const CUT_OFF = "The connection was lost before the answer ended.";

// This is the AbortController of the request in progress, if there is one.
let openRequest = null;

function showTimeline(timings) {
  const stages = Object.entries(timings);
  const total = stages.reduce((sum, [, ms]) => sum + ms, 0);
  $("timeline").replaceChildren(...stages.map(([stage, ms]) => make("div", stage, [], { width: `${(100 * ms) / total}%` })));
  $("stages").replaceChildren(...stages.map(([stage, ms]) => make("span", "", [make("i", stage), `${stage} ${duration(ms)} `])));
}

function showTrace({ timings_ms, prefill_worker, decode_worker, transferred_tokens, transport, failovers }, usage) {
  const prompt = `${usage.prompt_tokens} prompt tokens, ${usage.prompt_tokens_details.cached_tokens} cached`;
  // The hand-off and the timings of an answer that has moved are those of only one of its parts.
  if (failovers) {
    const times = failovers === 1 ? "once" : `${failovers} times`;
    say("route", `${prompt}. The answer moved ${times} to another worker or router, and ended on ${decode_worker}.`);
    return;
  }
  showTimeline(timings_ms);
  const path = prefill_worker
    ? `${prefill_worker} handed ${transferred_tokens} to ${decode_worker} over ${transport}`
    : `${decode_worker} computed the rest`;
  say("route", `${prompt}; ${path}.`);
}

async function* serverEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const piece = await reader.read();
    if (piece.done) throw new CallError(CUT_OFF);
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === `${DATA_PREFIX}[DONE]`) return;
      if (line.startsWith(DATA_PREFIX)) yield JSON.parse(line.slice(DATA_PREFIX.length));
    }
  }
}

async function ask(signal) {
  const body = JSON.stringify({
    messages: [{ role: "user", content: $("prompt").value }],
    stream: true,
    stream_options: { include_usage: true },
    max_tokens: MAX_TOKENS,
    temperature: 0,
  });
  for await (const event of serverEvents(await call("v1/chat/completions", { method: "POST", body, signal }))) {
    if (event.error) throw new CallError(event.error.message);
    const [choice] = event.choices;
    $("reasoning").append(choice?.delta.reasoning_content ?? "");
    $("answer").append(choice?.delta.content ?? "");
    if (choice?.finish_reason === "length") say("notice", `The answer was cut at this page's limit of ${MAX_TOKENS} tokens.`, "warning");
    if (event.splitserve) showTrace(event.splitserve, event.usage);
  }
}

function setOpenRequest(request) {
  openRequest = request;
  $("send").disabled = request !== null;
  $("stop").disabled = request === null;
}

$("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  for (const id of ["reasoning", "answer", "notice", "timeline", "stages", "route"]) $(id).replaceChildren();
  setOpenRequest(new AbortController());
  try {
    await ask(openRequest.signal);
  } catch (error) {
    if (openRequest.signal.aborted) say("notice", "Stopped.");
    else say("notice", `The request failed. ${error instanceof CallError ? error.message : CUT_OFF}`, "bad");
  }
  setOpenRequest(null);
});

// A quick answer may be over before the second click of a double click.
$("send").addEventListener("click", (event) => {
  if (event.detail > 1) event.preventDefault();
});

$("stop").addEventListener("click", () => openRequest.abort());
