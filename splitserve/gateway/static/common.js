// These helpers serve all parts of the page. Everything from the server is set as text, never as HTML.
const $ = (id) => document.getElementById(id);
const count = (number) => Math.round(number).toLocaleString("en");
const percent = (part, whole) => `${Math.round((100 * part) / (whole || 1))}%`;
const duration = (ms) => (ms < 1000 ? `${+ms.toPrecision(3)} ms` : `${+(ms / 1000).toPrecision(3)} s`);
const clock = (date) => date.toLocaleTimeString("en", { hourCycle: "h23" });

function make(tag, className, content = [], style = {}) {
  const element = Object.assign(document.createElement(tag), { className });
  Object.assign(element.style, style);
  element.append(...[content].flat());
  return element;
}

// The tone is "good", "warning", "bad" or "". A screen reader repeats any text that is set again.
function say(id, text, tone = "") {
  if ($(id).textContent !== text) $(id).textContent = text;
  $(id).className = tone;
}
