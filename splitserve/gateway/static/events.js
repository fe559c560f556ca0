// Lists what has changed from one status to the next, as a worker that is gone has no row.
const MAX_EVENTS = 8;
// A worker that is gone counts as a problem for this long, unless another takes its place sooner.
const LOSS_MS = 5 * 60 * 1000;
const TONE_OF_STATE = { ready: "good", joining: "warning", draining: "warning", unready: "bad" };

// Each loss has the worker's id and role, and the time.
let losses = [];

function noteEvent(text, tone = "") {
  $("events").prepend(make("li", "", [make("time", "", clock(new Date())), " ", make("span", tone, text)]));
  $("events").children[MAX_EVENTS]?.remove();
  $("event-card").hidden = false;
}

function noteChanges(before, after) {
  const find = (status, id) => status.workers.find((worker) => worker.id === id);
  for (const { id, role, state } of before.workers) {
    if (find(after, id)) continue;
    if (state === "draining") {
      noteEvent(`${id} has left after draining.`);
    } else {
      noteEvent(`${id} is gone.`, "bad");
      losses.push({ id, role, at: Date.now() });
    }
  }
  for (const { id, role, state } of after.workers) {
    const earlier = find(before, id);
    if (!earlier) {
      noteEvent(`${id} has joined.`);
      const replaced = losses.find((loss) => loss.id === id) ?? losses.find((loss) => loss.role === role);
      losses = losses.filter((loss) => loss !== replaced);
    } else if (earlier.state !== state) {
      noteEvent(`${id} is ${state}.`, TONE_OF_STATE[state]);
    } else if (earlier.role !== role) {
      noteEvent(`${id} has switched to ${role}.`);
    }
  }
  const oldWeights = before.model?.fingerprint;
  const newWeights = after.model?.fingerprint;
  if (oldWeights && newWeights && oldWeights !== newWeights) {
    noteEvent(`The weights have changed from ${oldWeights} to ${newWeights}.`, "warning");
  }
}

function hasRecentLoss() {
  losses = losses.filter((loss) => Date.now() - loss.at < LOSS_MS);
  return losses.length > 0;
}
