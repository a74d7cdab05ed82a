// The queue, the keys, and saving each decision before moving on.

import { chooseClass } from "./chooser.js";
import { $, describeFix, showCase, showProblem, showTally } from "./panel.js";
import { Stage } from "./stage.js";

// How many of the next proposals' pictures are loaded in advance.
const PREFETCHED = 2;

const filters = $("filters").elements;
const stage = new Stage($("stage"), $("map"), {
  edited: show,
  drawn: (box) => act(() => addLabel(box)),
  picked: (label) => act(() => editLabel(label)),
});

// Every proposal's type, class, score and verdict, from the server.
let overview;
// True in the random sample, where no proposal is shown.
let blind = false;
let proposal = null;
// The image on show: { index, name, size, labels, fixes }.
let image = null;
// The fix being made: { rank, label, decision, category, boxes }. `rank` is null for the reviewer's own edit.
let focus = null;
let lastDrawnClass = null;
let busy = false;

/** GETs `path`, or POSTs `body` to it, and resolves to the reply. */
async function request(path, body) {
  const options = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(path, options).catch(() => {
    throw new Error("boxaudit review is not running, so that was not saved. Start it again, and open the new address.");
  });
  const reply = await response.json();
  if (!response.ok) throw new Error(reply.detail);
  return reply;
}

function setBusy(value) {
  busy = value;
  document.body.ariaBusy = value;
}

/** Runs one action at a time. A key pressed meanwhile is dropped, since it would decide on something not yet seen. */
async function act(action) {
  if (busy) return;
  setBusy(true);
  try {
    showProblem(null);
    await action();
  } catch (error) {
    showProblem(error.message);
  }
  setBusy(false);
}

/** The ranks of the proposals that pass the filters. With no lowest score, only the shortlist is filtered. */
function queue() {
  const type = filters.type.value;
  const category = filters.category.value;
  const verdict = filters.verdict.value;
  const minScore = Number(filters.score.value);
  const candidates = filters.score.value === "" ? overview.shortlist : overview.score.keys();
  const ranks = [];
  for (const rank of candidates) {
    if (overview.score[rank] < minScore) break;
    if (type && overview.type[rank] !== Number(type)) continue;
    if (category && overview.category[rank] !== Number(category)) continue;
    if (verdict && (overview.verdicts[rank] ?? "none") !== verdict) continue;
    ranks.push(rank);
  }
  return ranks;
}

function show() {
  const ranks = blind ? [] : queue();
  const number = proposal ? `No. ${(proposal.rank + 1).toLocaleString()}, ` : "";
  $("progress").textContent = `${number}${ranks.length.toLocaleString()} in this list`;

  showTally(overview.tally, blind, overview.error_ranges?.all);
  showCase(image, focus, proposal);

  $("empty").hidden = Boolean(image);
  $("empty").textContent = blind
    ? "Every image has been checked."
    : "Nothing is left in this list. Set the score to 0 or change the filters to see more, or write the fixes with boxaudit apply.";
  if (image) stage.show(image, focus);
}

/** Drops the reviewer's unsaved edit. */
function resetFocus() {
  if (!proposal) {
    focus = null;
    return;
  }
  const label = image.labels.find(({ position }) => position === proposal.position);
  focus = { rank: proposal.rank, label, decision: proposal.decision, ...structuredClone(proposal.fix) };
}

async function moveTo(nextProposal, nextImage, reframe) {
  if (nextImage) await stage.load(nextImage).catch(() => showProblem(`${nextImage.name} cannot be shown.`));
  proposal = nextProposal;
  image = nextImage;
  resetFocus();
  show();
  if (image && reframe) stage.frame(blind);
}

/** An undefined `rank` shows that the list is empty. */
async function openProposal(rank, reframe = true) {
  const next = rank === undefined ? null : await request(`proposal/${rank}`);
  await moveTo(next, next?.labelled_image ?? null, reframe);
  const laterRanks = queue().filter((other) => other > rank);
  for (const later of laterRanks.slice(0, PREFETCHED)) {
    request(`proposal/${later}`).then((reply) => stage.load(reply.labelled_image)).catch(() => {});
  }
}

async function openSample() {
  const next = (await request("sample")).labelled_image;
  const reframe = next?.index !== image?.index || !stage.whole;
  await moveTo(null, next, reframe);
}

/** Moves forwards (1) or backwards (-1) without deciding. */
async function skip(direction) {
  if (blind) return;
  const current = proposal?.rank ?? -1;
  const next = direction > 0 ? queue().find((rank) => rank > current) : previousRank(current);
  if (next !== undefined) await openProposal(next);
}

/** Going back also visits decided proposals, which have dropped out of the "to review" list. */
function previousRank(current) {
  const listed = new Set(queue());
  const start = current < 0 ? overview.score.length : current;
  for (let rank = start - 1; rank >= 0; rank--) {
    if (listed.has(rank) || (filters.verdict.value === "none" && overview.verdicts[rank])) return rank;
  }
}

async function save(path, body) {
  const reply = await request(path, { blind, ...body });
  Object.assign(overview.verdicts, reply.verdicts);
  overview.tally = reply.tally;
  return reply;
}

async function decide(verdict) {
  if (!focus) return;
  const { rank, label, category, boxes } = focus;
  const isOwnEdit = rank === null;
  if (isOwnEdit && verdict !== "accept") return;
  if (verdict === "accept" && !describeFix(focus)) throw new Error("That would leave the label as it is.");
  await save("decide", { verdict, rank, image: image.index, position: label?.position, fix: { category, boxes } });
  if (blind) return openSample();
  if (isOwnEdit) return openProposal(proposal.rank, false);
  // At the end of the list, start again with what was skipped.
  const ranks = queue();
  await openProposal(ranks.find((other) => other > rank) ?? ranks.find((other) => other !== rank));
}

async function imageDone() {
  if (!blind || !image) return;
  if (focus && describeFix(focus)) throw new Error("Save your edit with A, or drop it with Esc.");
  await save("decide", { verdict: "checked", image: image.index });
  await openSample();
}

async function undo() {
  // `rank` is null if the decision was not about a proposal.
  const { rank } = await save("undo", {});
  if (blind) return openSample();
  const reframe = rank !== null || !proposal;
  await openProposal(rank ?? proposal?.rank ?? queue()[0], reframe);
}

async function changeClass() {
  if (!focus) return;
  const category = await chooseClass($("chooser"), overview.classes, focus.category);
  if (!category) return;
  focus.category = category;
  if (!focus.boxes.length) focus.boxes = [[...focus.label.xyxy]];
  show();
}

function toggleRemoval() {
  if (!focus?.label) return;
  focus.boxes = focus.boxes.length ? [] : [[...focus.label.xyxy]];
  show();
}

async function addLabel(box) {
  const previousFocus = focus;
  const likelyClass = lastDrawnClass ?? previousFocus?.category ?? overview.classes[0];
  focus = { rank: null, label: null, category: likelyClass, boxes: [box] };
  show();
  const category = await chooseClass($("chooser"), overview.classes, likelyClass);
  if (category) {
    focus.category = category;
    lastDrawnClass = category;
    return decide("accept");
  }
  focus = previousFocus;
  show();
}

function editLabel(label) {
  if (label.position === proposal?.position) {
    resetFocus();
  } else {
    const fix = image.fixes.findLast(({ position }) => position === label.position);
    const boxes = structuredClone(fix?.boxes ?? [label.xyxy]);
    focus = { rank: null, label, decision: fix, category: (fix ?? label).category, boxes };
  }
  show();
}

function setMode(isSample) {
  blind = isSample;
  document.body.classList.toggle("blind", blind);
  $("mode-proposals").ariaPressed = !blind;
  $("mode-sample").ariaPressed = blind;
  // The address keeps the mode and the filters, so that they survive a reload.
  const settings = new URLSearchParams([...new FormData($("filters")), ["sample", blind || ""]]);
  history.replaceState(null, "", `#${settings}`);
  return blind ? openSample() : openProposal(queue()[0]);
}

const KEYS = {
  a: () => decide("accept"),
  r: () => decide("reject"),
  s: () => decide("unsure"),
  d: imageDone,
  z: undo,
  c: changeClass,
  x: toggleRemoval,
  arrowright: () => skip(1),
  arrowleft: () => skip(-1),
  escape: () => {
    resetFocus();
    show();
  },
  f: () => {
    if (image) stage.frame(!stage.whole);
  },
  b: () => $("stage").classList.toggle("bright"),
  h: () => $("stage").classList.add("bare"),
};

addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  const action = KEYS[key];
  const isBrowserShortcut = event.altKey || ((event.ctrlKey || event.metaKey) && key !== "z");
  if (!action || isBrowserShortcut || event.target.matches("input, select")) return;
  // A key that is held down may skip, but never decides.
  if (event.repeat && !key.startsWith("arrow")) return;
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
  overview = await request("overview");
  $("dataset").textContent = overview.dataset;
  document.title = `${overview.dataset}: boxaudit review`;
  filters.type.append(...overview.types.map((name, index) => new Option(name.replace("_", " "), index)));
  filters.category.append(...overview.classes.map((name, index) => new Option(name, index)));
  filters.score.value = overview.calibrated ? "" : 0;
  const settings = new URLSearchParams(location.hash.slice(1));
  for (const [name, value] of settings) {
    if (filters[name]) filters[name].value = value;
  }
  await setMode(Boolean(settings.get("sample")));
});
