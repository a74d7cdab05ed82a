// The words beside the picture. Everything goes in as text.

export const $ = (id) => document.getElementById(id);
const say = (id, text) => { $(id).textContent = text; };
const percent = (share, digits = 0) => `${(100 * share).toFixed(digits)} %`;
const VERDICTS = { accept: "Accepted", reject: "Rejected", unsure: "Marked unsure" };

export function describeFix({ label, category, boxes }) {
  if (!label) return `Add ${category}`;
  if (!boxes.length) return "Remove the label";
  const moved = boxes[0].some((value, i) => Math.abs(value - label.xyxy[i]) > 0.011);
  const steps = [
    category !== label.category && `change ${label.category} to ${category}`,
    boxes.length > 1 ? `split it into ${boxes.length} boxes` : moved && "move the box",
  ].filter(Boolean).join(", and ");
  return steps && steps[0].toUpperCase() + steps.slice(1);
}

export function showCase(scene, focus, proposal) {
  const proposed = Boolean(focus) && focus.rank !== null, decision = proposed && proposal.decision;
  say("type", proposed ? proposal.type.replace("_", " ") : focus ? "your edit" : scene ? "any errors?" : "");
  say("score", proposed ? proposal.score.toFixed(2) : "");
  const blind = scene ? "Fix every wrong label, and draw every missing one. Then press D." : "";
  say("reason", proposed ? proposal.reason : focus ? "A saves it, and Esc drops it." : blind);
  say("fix", focus ? describeFix(focus) || "Drag the box, or press C or X." : "");
  say("verdict", decision ? `${VERDICTS[decision.verdict]} by ${decision.by}` : "");
  say("accept-text", proposed ? "Accept" : "Save");
  say("where", scene ? scene.name + (proposed && proposal.annotation_id !== null ? `, label ${proposal.annotation_id}` : "") : "");
  const terms = Object.entries(proposed ? proposal.loss : {}).filter(([, value]) => value !== null);
  $("loss").replaceChildren();
  for (const [tag, text] of [["th", ([name]) => name.replace("total", "loss")], ["td", ([, value]) => value.toFixed(2)]]) {
    $("loss").insertRow().append(...terms.map((term) => Object.assign(document.createElement(tag), { textContent: text(term) })));
  }
}

export function showTally({ all, recent, sample }, blind, expected) {
  if (blind) {
    say("progress", `${sample?.images ?? 0} images checked`);
    say("tally", !sample ? "" : `Error rate ${percent(sample.rate, 1)}: ${sample.errors} of ${sample.labels} labels.
      95 % interval: ${percent(sample.low, 1)} to ${percent(sample.high, 1)}.`);
    return;
  }
  const precision = ({ accept = 0, reject = 0, unsure = 0 }) =>
    accept + reject + unsure ? `${percent(accept / (accept + reject + unsure))} (${accept} of ${accept + reject + unsure})` : "none yet";
  const left = expected === null ? "" : `\nThe model expects ${Math.round(expected).toLocaleString()} more in this list.`;
  say("tally", `Real errors so far: ${precision(all)}\nLately: ${precision(recent)}${left}`);
}

export function showProblem(text) {
  say("problem", text ?? "");
  $("problem").hidden = !text;
}
