// The queue, the keys, and saving each decision before moving on.

import { chooseClass } from "./chooser.js";
import { $, describeFix, showCase, showProblem, showTally } from "./panel.js";
import { Stage } from "./stage.js";

const MIN_SHOWN = 0.3, PREFETCHED = 2;
const filters = $("filters").elements;
const stage = new Stage($("stage"), $("map"), { edited: show, drawn: (box) => act(() => draw(box)), picked: (label) => act(() => pick(label)) });
// `focus` is the fix being made: { rank, label, category, boxes }, where rank is null for the reviewer's own.
let overview, blind = false, proposal = null, scene = null, focus = null, lastDrawn = null, busy = false;

async function ask(path, body) {
  const options = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(path, options).catch(() => {
    throw new Error("boxaudit review is not running, so that was not saved. Start it again, and open the new address.");
  });
  const reply = await response.json();
  if (!response.ok) throw new Error(reply.detail);
  return reply;
}

/** One at a time. A key that comes meanwhile is dropped, since it would decide on something not yet seen. */
async function act(action) {
  if (busy) return;
  document.body.ariaBusy = busy = true;
  try {
    showProblem(null);
    await action();
  } catch (error) {
    showProblem(error.message);
  }
  document.body.ariaBusy = busy = false;
}

function queue() {
  const [type, category, verdict] = [filters.type.value, filters.category.value, filters.verdict.value];
  const least = Number(filters.score.value), ranks = [];
  for (let rank = 0; rank < overview.score.length && overview.score[rank] >= least; rank++) {
    if ((!type || overview.type[rank] === +type) && (!category || overview.category[rank] === +category) &&
        (!verdict || (overview.verdicts[rank] ?? "none") === verdict)) ranks.push(rank);
  }
  return ranks;
}

function show() {
  const ranks = blind ? [] : queue(), open = ranks.filter((rank) => !overview.verdicts[rank]);
  $("progress").textContent = `${proposal ? `No. ${(proposal.rank + 1).toLocaleString()}, ` : ""}${ranks.length.toLocaleString()} in this list`;
  showTally(overview.tally, blind, overview.calibrated ? open.reduce((sum, rank) => sum + overview.score[rank], 0) : null);
  showCase(scene, focus, proposal);
  $("empty").hidden = Boolean(scene);
  $("empty").textContent = blind ? "Every image has been checked." : "Nothing is left in this list. Change the filters, or write the fixes with boxaudit apply.";
  if (scene) stage.show(scene, focus);
}

function resetFocus() {
  const label = proposal && scene.labels.find((one) => one.position === proposal.position);
  focus = proposal && { rank: proposal.rank, label, decision: proposal.decision, ...structuredClone(proposal.fix) };
}

async function enter(nextProposal, nextScene, reframe) {
  if (nextScene) await stage.load(nextScene).catch(() => showProblem(`${nextScene.name} cannot be shown.`));
  [proposal, scene] = [nextProposal, nextScene];
  resetFocus();
  show();
  if (scene && reframe) stage.frame(blind);
}

async function open(rank, reframe = true) {
  const next = rank === undefined ? null : await ask(`proposal/${rank}`);
  await enter(next, next?.scene ?? null, reframe);
  for (const later of queue().filter((one) => one > rank).slice(0, PREFETCHED)) {
    ask(`proposal/${later}`).then((one) => stage.load(one.scene)).catch(() => {});
  }
}

async function openSample() {
  const next = (await ask("sample")).scene;
  await enter(null, next, next?.image !== scene?.image || !stage.whole);
}

function step(direction) {
  const ranks = queue(), here = proposal?.rank ?? -1;
  const next = direction > 0 ? ranks.find((rank) => rank > here) : previous(here);
  return next === undefined ? undefined : open(next);
}

/** Going back passes through what was just decided, whatever the list holds now. */
function previous(here) {
  const listed = new Set(queue());
  for (let rank = (here < 0 ? overview.score.length : here) - 1; rank >= 0; rank--) {
    if (listed.has(rank) || (filters.verdict.value === "none" && overview.verdicts[rank])) return rank;
  }
}

async function save(path, body) {
  const reply = await ask(path, { blind, ...body });
  Object.assign(overview.verdicts, reply.verdicts);
  overview.tally = reply.tally;
  return reply;
}

async function decide(verdict) {
  if (!focus || (focus.rank === null && verdict !== "accept")) return;
  if (verdict === "accept" && !describeFix(focus)) throw new Error("That would leave the label as it is.");
  const { rank, label, category, boxes } = focus;
  await save("decide", { verdict, rank, image: scene.image, position: label?.position, fix: { category, boxes } });
  if (blind) return openSample();
  if (rank === null) return open(proposal.rank, false);
  const ranks = queue();
  await open(ranks.find((one) => one > rank) ?? ranks.find((one) => one !== rank));
}

async function imageDone() {
  if (!blind || !scene) return;
  if (focus && describeFix(focus)) throw new Error("Save your edit with A, or drop it with Esc.");
  await save("decide", { verdict: "checked", image: scene.image });
  await openSample();
}

async function undo() {
  const { rank } = await save("undo", {});
  await (blind ? openSample() : open(rank ?? proposal?.rank ?? queue()[0], rank !== null || !proposal));
}

async function changeClass() {
  const category = focus && await chooseClass($("chooser"), overview.classes, focus.category);
  if (!category) return;
  Object.assign(focus, { category, boxes: focus.boxes.length ? focus.boxes : [[...focus.label.xyxy]] });
  show();
}

function remove() {
  if (!focus?.label) return;
  focus.boxes = focus.boxes.length ? [] : [[...focus.label.xyxy]];
  show();
}

async function draw(box) {
  const before = focus;
  focus = { rank: null, label: null, category: lastDrawn ?? before?.category ?? overview.classes[0], boxes: [box] };
  show();
  const category = await chooseClass($("chooser"), overview.classes, focus.category);
  if (category) {
    focus.category = lastDrawn = category;
    return decide("accept");
  }
  focus = before;
  show();
}

function pick(label) {
  if (label.position === proposal?.position) resetFocus();
  else {
    const fix = scene.fixes.findLast((one) => one.position === label.position);
    focus = { rank: null, label, decision: fix, category: (fix ?? label).category, boxes: structuredClone(fix?.boxes ?? [label.xyxy]) };
  }
  show();
}

function setMode(sample) {
  blind = sample;
  document.body.classList.toggle("blind", blind);
  [$("mode-proposals").ariaPressed, $("mode-sample").ariaPressed] = [!blind, blind];
  history.replaceState(null, "", `#${new URLSearchParams([...new FormData($("filters")), ["sample", blind || ""]])}`);
  return blind ? openSample() : open(queue()[0]);
}

const KEYS = {
  a: () => decide("accept"),
  r: () => decide("reject"),
  s: () => decide("unsure"),
  d: imageDone,
  z: undo,
  c: changeClass,
  x: remove,
  arrowright: () => blind || step(1),
  arrowleft: () => blind || step(-1),
  escape: () => { resetFocus(); show(); },
  f: () => scene && stage.frame(!stage.whole),
  b: () => $("stage").classList.toggle("bright"),
  h: () => $("stage").classList.add("bare"),
};

addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase(), action = KEYS[key];
  const modified = event.altKey || ((event.ctrlKey || event.metaKey) && key !== "z");
  // A key that is held down may skip, but never decides.
  if (!action || modified || event.target.matches("input, select") || (event.repeat && !key.startsWith("arrow"))) return;
  event.preventDefault();
  act(action);
});
addEventListener("keyup", () => $("stage").classList.remove("bare"));
for (const button of document.querySelectorAll("[data-key]")) button.onclick = () => act(KEYS[button.dataset.key]);
$("mode-proposals").onclick = () => act(() => setMode(false));
$("mode-sample").onclick = () => act(() => setMode(true));
$("filters").onsubmit = (event) => event.preventDefault();
$("filters").onchange = (event) => {
  event.target.blur();
  act(() => setMode(false));
};

act(async () => {
  overview = await ask("overview");
  $("dataset").textContent = overview.dataset;
  document.title = `${overview.dataset}: boxaudit review`;
  filters.type.append(...overview.types.map((name, index) => new Option(name.replace("_", " "), index)));
  filters.category.append(...overview.classes.map((name, index) => new Option(name, index)));
  filters.score.value = overview.calibrated ? MIN_SHOWN : 0;
  const kept = new URLSearchParams(location.hash.slice(1));
  for (const [name, value] of kept) if (filters[name]) filters[name].value = value;
  await setMode(Boolean(kept.get("sample")));
});
