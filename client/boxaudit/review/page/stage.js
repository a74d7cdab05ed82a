// The picture with its boxes: zooming, and dragging them. Boxes are [x1, y1, x2, y2] in the image's pixels.

const CONTEXT = 2.8, MIN_VIEW = 120, DRAG_PIXELS = 5;
// The coordinates that each handle moves.
const HANDLES = [[0, 1], [1], [2, 1], [2], [2, 3], [3], [0, 3], [0]];

function element(tag, attributes, parent) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return parent.appendChild(made);
}

const ordered = ([a, b, c, d]) => [Math.min(a, c), Math.min(b, d), Math.max(a, c), Math.max(b, d)];
const rectangle = (box) => (([x, y, right, bottom]) => ({ x, y, width: right - x, height: bottom - y }))(ordered(box));
const area = (box) => rectangle(box).width * rectangle(box).height;
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

export class Stage {
  /** `on` has edited(), drawn(box) and picked(label). */
  constructor(svg, map, on) {
    Object.assign(this, { svg, map, on });
    this.image = element("image", { preserveAspectRatio: "none" }, svg);
    this.layer = element("g", {}, svg);
    this.mapImage = element("image", { preserveAspectRatio: "none" }, map);
    this.window = element("rect", { class: "window" }, map);
    svg.addEventListener("pointerdown", (event) => this.press(event));
    svg.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    new ResizeObserver(() => this.scene && this.frame()).observe(svg);
  }

  /** Resolves once the picture can be drawn, so that boxes are never seen on the last one. */
  async load(scene) {
    const picture = new Image();
    picture.src = `picture/${scene.image}`;
    await picture.decode();
  }

  show(scene, focus) {
    Object.assign(this, { scene, focus });
    const [width, height] = scene.size;
    for (const image of [this.image, this.mapImage]) {
      for (const [name, value] of Object.entries({ href: `picture/${scene.image}`, width, height })) {
        image.setAttribute(name, value);
      }
    }
    this.map.setAttribute("viewBox", `0 0 ${width} ${height}`);
    if (this.view) this.draw();
  }

  /** Fits the view to the boxes in focus, or to the whole image. */
  frame(whole = this.whole) {
    this.whole = whole;
    const [width, height] = this.scene.size, shape = this.svg.clientWidth / this.svg.clientHeight;
    const boxes = this.focus ? [this.focus.label?.xyxy, ...this.focus.boxes].filter(Boolean) : [];
    let span = Math.max(width / shape, height) * 1.02, centre = [width / 2, height / 2];
    if (boxes.length && !whole) {
      const [x1, y1, x2, y2] = [Math.min, Math.min, Math.max, Math.max].map((pick, i) => pick(...boxes.map((b) => b[i])));
      // Always in the middle, so that the eye need not hunt for it.
      span = Math.min(span, Math.max(CONTEXT * Math.max((x2 - x1) / shape, y2 - y1), MIN_VIEW));
      span = Math.max(span, 1.15 * Math.max((x2 - x1) / shape, y2 - y1));
      centre = [(x1 + x2) / 2, (y1 + y2) / 2];
    }
    this.look([centre[0] - span * shape / 2, centre[1] - span / 2, span * shape, span]);
  }

  look(view) {
    this.view = view;
    this.svg.setAttribute("viewBox", view.join(" "));
    const [width, height] = this.scene.size, [x, y, w, h] = view;
    const seen = rectangle([clamp(x, 0, width), clamp(y, 0, height), clamp(x + w, 0, width), clamp(y + h, 0, height)]);
    for (const [name, value] of Object.entries(seen)) this.window.setAttribute(name, value);
    this.draw();
  }

  draw() {
    const { scene, focus } = this, pixel = this.view[2] / this.svg.clientWidth, [x, y, w, h] = this.view;
    const box = (xyxy, role, thickness, name) => {
      const at = rectangle(xyxy);
      if (at.x > x + w || at.y > y + h || at.x + at.width < x || at.y + at.height < y) return;
      if (role !== "replaced") element("rect", { ...at, class: "halo", "stroke-width": thickness + 2 }, this.layer);
      element("rect", { ...at, class: role, "stroke-width": thickness }, this.layer);
      if (!name || (thickness < 3 && at.width < 24 * pixel)) return;
      const size = (thickness < 3 ? 11 : 15) * pixel, inside = thickness < 3;
      const baseline = inside ? at.y + size : role === "draft" ? at.y + at.height + 1.3 * size : at.y - 0.5 * size;
      const place = { x: Math.max(at.x, x) + 2 * pixel, y: clamp(baseline, y + size, y + h - size / 3) };
      element("text", { ...place, class: role, "font-size": size }, this.layer).textContent = name;
    };
    this.layer.replaceChildren();
    const replaced = new Set(scene.fixes.map((fix) => fix.position));
    // A second label in the same place would be hidden under the one in focus, so it is drawn a little smaller.
    const hidden = ({ xyxy }) => focus?.label?.xyxy.every((value, i) => Math.abs(value - xyxy[i]) < 6 * pixel);
    const inset = (xyxy) => xyxy.map((value, i) => value + (i < 2 ? 12 : -12) * pixel);
    for (const label of scene.labels.filter((one) => one.position !== focus?.label?.position)) {
      if (replaced.has(label.position)) box(label.xyxy, "replaced", 1);
      else if (hidden(label)) box(inset(label.xyxy), "other", 2, `also labelled ${label.category}`);
      else if (label.crowd) box(label.xyxy, "crowd", 1, label.category ? `${label.category} (crowd)` : "ignored");
      else box(label.xyxy, "other", 1, label.category);
    }
    for (const fix of scene.fixes.filter((one) => one.id !== focus?.decision?.id)) {
      for (const xyxy of fix.boxes) box(xyxy, "fixed", 2, `✓ ${fix.category}`);
    }
    if (!focus) return;
    if (focus.label) box(focus.label.xyxy, "label", 3, `${focus.boxes.length ? "" : "✕ "}${focus.label.category}`);
    focus.boxes.forEach((xyxy, part) => {
      box(xyxy, "draft", 3, focus.category === focus.label?.category ? "" : focus.category);
      element("rect", { ...rectangle(xyxy), class: "grip", "data-part": part, "data-moves": "0,1,2,3" }, this.layer);
      for (const moves of HANDLES) {
        const [cx, cy] = [0, 1].map((axis) => xyxy[moves.find((i) => i % 2 === axis)] ?? (xyxy[axis] + xyxy[axis + 2]) / 2);
        const at = rectangle([cx - 4.5 * pixel, cy - 4.5 * pixel, cx + 4.5 * pixel, cy + 4.5 * pixel]);
        element("rect", { ...at, class: "handle", "data-part": part, "data-moves": moves }, this.layer);
      }
    });
  }

  point(event) {
    const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(this.svg.getScreenCTM().inverse());
    return [x, y];
  }

  wheel(event) {
    event.preventDefault();
    const [px, py] = this.point(event), [x, y, w, h] = this.view;
    const zoom = clamp(Math.exp(event.deltaY / 500), 16 / h, 3 * Math.max(...this.scene.size) / h);
    this.look([px - (px - x) * zoom, py - (py - y) * zoom, w * zoom, h * zoom]);
  }

  press(down) {
    if (!this.scene || down.button === 2) return;
    const from = this.point(down), { part, moves } = down.target.dataset, { focus } = this;
    const pans = down.shiftKey || down.button === 1, before = moves && [...focus.boxes[part]];
    const onImage = (box) => ordered(box).map((value, i) => clamp(value, 0, this.scene.size[i % 2]));
    const listening = new AbortController(), options = { signal: listening.signal };
    let dragged = null;
    this.svg.setPointerCapture(down.pointerId);
    this.svg.addEventListener("pointermove", (event) => {
      if (!dragged && Math.hypot(event.clientX - down.clientX, event.clientY - down.clientY) < DRAG_PIXELS) return;
      const to = this.point(event), by = [to[0] - from[0], to[1] - from[1]];
      dragged = onImage([...from, ...to]);
      if (pans) return this.look([this.view[0] - by[0], this.view[1] - by[1], this.view[2], this.view[3]]);
      if (moves) {
        const moved = onImage(before.map((value, i) => moves.includes(i) ? value + by[i % 2] : value));
        if (area(moved) >= 1) focus.boxes[part] = moved;
      }
      this.draw();
      if (!moves) element("rect", { ...rectangle(dragged), class: "draft", "stroke-width": 3 }, this.layer);
    }, options);
    this.svg.addEventListener("lostpointercapture", () => {
      listening.abort();
      this.draw();
      if (pans) return;
      if (dragged) return moves ? this.on.edited() : area(dragged) >= 1 && this.on.drawn(dragged);
      const under = ({ xyxy, crowd }) => !crowd && from.every((at, axis) => xyxy[axis] <= at && at <= xyxy[axis + 2]);
      const [smallest] = this.scene.labels.filter(under).sort((a, b) => area(a.xyxy) - area(b.xyxy));
      if (smallest) this.on.picked(smallest);
    }, options);
  }
}
