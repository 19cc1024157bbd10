// Polls the proxy's rounds and shows them. Every string goes in as a text node, never as markup.

const MOST_ROUNDS = 500;
const SVG = "http://www.w3.org/2000/svg";
let rounds = [];
let chosen = null; // Until the user chooses, the latest conversation is shown.

function element(tag, attributes, ...children) {
  const drawn = ["svg", "polyline", "circle"].includes(tag);
  const node = drawn ? document.createElementNS(SVG, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function spent(some) {
  const total = (name) => some.reduce((sum, round) => sum + round[name], 0);
  const cost = total("cost") ? `, cost ${total("cost").toPrecision(3)}` : "";
  return `${total("input_tokens")} tokens in, ${total("output_tokens")} out${cost}, ${total("seconds").toFixed(1)} s`;
}

function candidate(round, entry, index) {
  const wins = index === round.winner && !entry.error;
  const score = entry.score == null ? "" : `: ${entry.score.toFixed(3)}`;
  const title = element("h3", {}, `Candidate ${index + 1}${score}${wins ? " (returned)" : ""}`);
  let body = element("pre", {}, entry.text);
  if (entry.error) body = element("p", { class: "problem" }, `Failed: ${entry.error}`);
  if ("same_as" in entry) body = element("small", {}, `The same as candidate ${entry.same_as + 1}`);
  return element("article", wins ? { class: "winner" } : {}, title, body);
}

function tournament(matches) {
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  const rows = matches.map(([a, b, x, y]) => row("td", [`${a + 1} against ${b + 1}`, x.toFixed(3), y.toFixed(3)]));
  const table = element("table", {}, row("th", ["Candidates", "First", "Second"]), ...rows);
  return element("details", {}, element("summary", {}, `Tournament: ${matches.length} comparisons`), table);
}

function turn(round, index) {
  const cards = round.candidates.map((entry, index) => candidate(round, entry, index));
  return element(
    "section",
    { "data-number": round.number },
    element("h2", {}, `Turn ${index + 1}`),
    element("pre", {}, round.asked),
    round.unranked ? element("p", { class: "problem" }, `Unranked: ${round.unranked}`) : "",
    element("div", { class: "candidates" }, ...cards),
    round.matches.length ? tournament(round.matches) : "",
    element("small", {}, spent([round])),
  );
}

function chart(some) {
  const points = some
    .map((round, index) => [10 + (460 * index) / Math.max(1, some.length - 1), 80 - 70 * round.grade])
    .filter((_, index) => some[index].grade != null);
  const dots = points.map(([cx, cy]) => element("circle", { cx, cy, r: 3 }));
  const label = "The returned reply's grade at each turn, from 0 to 1";
  const line = element("polyline", { points: points.join(" ") });
  return [element("svg", { viewBox: "0 0 480 90", role: "img", "aria-label": label }, line, ...dots), element("small", {}, label)];
}

function show() {
  const conversations = Map.groupBy(rounds, (round) => round.conversation);
  const current = conversations.has(chosen) ? chosen : rounds.at(-1).conversation;
  const buttons = [...conversations].reverse().map(([id, some]) => {
    const count = element("small", {}, `${some.length} turn${some.length > 1 ? "s" : ""}`);
    const button = element("button", id === current ? { "aria-current": true } : {}, some[0].title.slice(0, 80), count);
    button.onclick = () => {
      chosen = id;
      show();
    };
    return button;
  });
  document.querySelector("#conversations").replaceChildren(...buttons);
  const some = conversations.get(current);
  const summary = [element("h2", {}, some[0].title), element("p", {}, spent(some)), ...chart(some)];
  document.querySelector("#summary").replaceChildren(...summary);
  // Turns that are shown already stay as they are, with whatever the user has opened or selected in them.
  const list = document.querySelector("#rounds");
  if (list.firstChild?.dataset.number !== String(some[0].number)) list.replaceChildren();
  list.append(...some.map(turn).slice(list.children.length));
}

async function poll() {
  const status = document.querySelector("#status");
  try {
    const reply = await fetch(new URL(`rounds?after=${rounds.at(-1)?.number ?? 0}`, location.origin + location.pathname));
    const fresh = await reply.json();
    rounds = [...rounds, ...fresh].slice(-MOST_ROUNDS);
    status.textContent = rounds.length ? "" : "No turns yet. Start with --upstream, and point an agent here.";
    if (fresh.length) show();
  } catch {
    status.textContent = "The server does not answer.";
    rounds = []; // It may come back with other numbers.
    document.querySelector("#rounds").replaceChildren();
  }
  setTimeout(poll, 1000);
}

poll();
