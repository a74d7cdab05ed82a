// The words beside the picture. Everything is set as text, so a class or file name cannot become markup.

const VERDICTS = { accept: "Accepted", reject: "Rejected", unsure: "Marked unsure" };
// In pixels. Boxes are rounded to hundredths, so a smaller difference is not a move.
const MIN_MOVE = 0.011;

export const $ = (id) => document.getElementById(id);
const percent = (share, digits = 0) => `${(100 * share).toFixed(digits)} %`;

/** Two decimals, or more where a small score would look like zero. */
function scoreText(score) {
  if (score > 0 && score < 0.001) return "<0.001";
  return score.toFixed(score > 0 && score < 0.01 ? 3 : 2);
}

function setText(id, text) {
  $(id).textContent = text;
}

/** What a fix would do, in words. Empty if it would change nothing. */
export function describeFix({ label, category, boxes }) {
  if (!label) return `Add ${category}`;
  if (!boxes.length) return "Remove the label";
  const moved = boxes[0].some((value, i) => Math.abs(value - label.xyxy[i]) > MIN_MOVE);
  const steps = [];
  if (category !== label.category) steps.push(`change ${label.category} to ${category}`);
  if (boxes.length > 1) steps.push(`split it into ${boxes.length} boxes`);
  else if (moved) steps.push("move the box");
  const sentence = steps.join(", and ");
  return sentence.charAt(0).toUpperCase() + sentence.slice(1);
}

function headingAndReason(image, focus, proposal) {
  if (proposal) return [proposal.type.replace("_", " "), proposal.reason];
  if (focus) return ["your edit", "A saves it, and Esc drops it."];
  if (image) return ["any errors?", "Fix every wrong label, and draw every missing one. Then press D."];
  return ["", ""];
}

/** Says what is being decided: a proposal, the reviewer's own edit, or an image of the random sample. */
export function showCase(image, focus, openProposal) {
  const proposal = focus && focus.rank !== null ? openProposal : null;
  const decision = proposal?.decision;
  const [heading, reason] = headingAndReason(image, focus, proposal);
  const labelId = proposal && proposal.annotation_id !== null ? `, label ${proposal.annotation_id}` : "";
  setText("type", heading);
  setText("score", proposal ? scoreText(proposal.score) : "");
  setText("reason", reason);
  setText("fix", focus ? describeFix(focus) || "Drag the box, or press C or X." : "");
  setText("verdict", decision ? `${VERDICTS[decision.verdict]} by ${decision.by}` : "");
  setText("accept-text", proposal ? "Accept" : "Save");
  setText("where", image ? image.name + labelId : "");
  showLoss(proposal?.loss ?? {});
}

function showLoss(loss) {
  const cell = (tag, textContent) => Object.assign(document.createElement(tag), { textContent });
  $("loss").replaceChildren();
  const names = $("loss").insertRow();
  const values = $("loss").insertRow();
  for (const [name, value] of Object.entries(loss)) {
    if (value === null) continue;
    names.append(cell("th", name.replace("total", "loss")));
    values.append(cell("td", value.toFixed(2)));
  }
}

function describePrecision({ accept = 0, reject = 0, unsure = 0 }) {
  const total = accept + reject + unsure;
  return total ? `${percent(accept / total)} (${accept} of ${total})` : "none yet";
}

/** `errorRange` is the fewest and most errors that the audit finds plausible. Only a calibrated audit has one. */
export function showTally({ all, recent, sample }, blind, errorRange) {
  if (blind) {
    setText("progress", `${sample?.images ?? 0} images checked`);
    setText("tally", !sample ? "" : `Error rate ${percent(sample.rate, 1)}: ${sample.errors} of ${sample.labels} labels.
      95 % interval: ${percent(sample.low, 1)} to ${percent(sample.high, 1)}.`);
    return;
  }
  const lines = [`Real errors so far: ${describePrecision(all)}`, `Lately: ${describePrecision(recent)}`];
  if (errorRange) {
    const [fewest, most] = errorRange.map((count) => count.toLocaleString());
    lines.push(`There may be ${fewest} to ${most} errors in all. That is unconfirmed: the random sample measures it.`);
  }
  setText("tally", lines.join("\n"));
}

export function showProblem(text) {
  setText("problem", text ?? "");
  $("problem").hidden = !text;
}
