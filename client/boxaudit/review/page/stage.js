// The picture with its boxes: zooming, and dragging them. Boxes are [x1, y1, x2, y2] in the image's pixels.

// The view is this many times the size of the boxes in focus, and at least MIN_VIEW image pixels high.
const CONTEXT = 2.8;
const MIN_VIEW = 120;
// The least room around those boxes, and around the whole image, as factors of their size.
const BOX_MARGIN = 1.15;
const IMAGE_MARGIN = 1.02;
// In screen pixels. A shorter drag is a click.
const DRAG_PIXELS = 5;
const HANDLE_RADIUS = 4.5;
// The stroke width of the boxes in focus.
const FOCUS_STROKE = 3;
// For each handle, the indices of the coordinates that it moves.
const HANDLES = [[0, 1], [1], [2, 1], [2], [2, 3], [3], [0, 3], [0]];

function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
}

function addElement(tag, attributes, parent) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  setAttributes(element, attributes);
  return parent.appendChild(element);
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const ordered = ([x1, y1, x2, y2]) => [Math.min(x1, x2), Math.min(y1, y2), Math.max(x1, x2), Math.max(y1, y2)];
const contains = ([x1, y1, x2, y2], [x, y]) => x1 <= x && x <= x2 && y1 <= y && y <= y2;

function rectangle(box) {
  const [x1, y1, x2, y2] = ordered(box);
  return { x: x1, y: y1, width: x2 - x1, height: y2 - y1 };
}

function area(box) {
  const { width, height } = rectangle(box);
  return width * height;
}

function hull(boxes) {
  const column = (i) => boxes.map((box) => box[i]);
  return [Math.min(...column(0)), Math.min(...column(1)), Math.max(...column(2)), Math.max(...column(3))];
}

export class Stage {
  /** `map` is the thumbnail that shows where the view is. `callbacks` has edited(), drawn(box) and picked(label). */
  constructor(svg, map, callbacks) {
    Object.assign(this, { svg, map, callbacks });
    this.picture = addElement("image", { preserveAspectRatio: "none" }, svg);
    this.layer = addElement("g", {}, svg);
    this.mapPicture = addElement("image", { preserveAspectRatio: "none" }, map);
    this.mapWindow = addElement("rect", { class: "window" }, map);
    svg.addEventListener("pointerdown", (event) => this.press(event));
    svg.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    new ResizeObserver(() => this.image && this.frame()).observe(svg);
  }

  /** Resolves once the picture can be drawn, so that its boxes never appear over the previous picture. */
  async load(image) {
    const picture = new Image();
    picture.src = `picture/${image.index}`;
    await picture.decode();
  }

  show(image, focus) {
    Object.assign(this, { image, focus });
    const [width, height] = image.size;
    for (const picture of [this.picture, this.mapPicture]) {
      setAttributes(picture, { href: `picture/${image.index}`, width, height });
    }
    this.map.setAttribute("viewBox", `0 0 ${width} ${height}`);
    if (this.view) this.draw();
  }

  /** Fits the view to the boxes in focus, or to the whole image. */
  frame(whole = this.whole) {
    this.whole = whole;
    const [width, height] = this.image.size;
    const aspect = this.svg.clientWidth / this.svg.clientHeight;
    const boxes = this.focus ? [this.focus.label?.xyxy, ...this.focus.boxes].filter(Boolean) : [];
    let viewHeight = Math.max(width / aspect, height) * IMAGE_MARGIN;
    let centre = [width / 2, height / 2];
    if (boxes.length && !whole) {
      const [x1, y1, x2, y2] = hull(boxes);
      const tightHeight = Math.max((x2 - x1) / aspect, y2 - y1);
      viewHeight = Math.min(viewHeight, Math.max(CONTEXT * tightHeight, MIN_VIEW));
      viewHeight = Math.max(viewHeight, BOX_MARGIN * tightHeight);
      // The boxes are always in the middle, so that the reviewer need not look for them.
      centre = [(x1 + x2) / 2, (y1 + y2) / 2];
    }
    const viewWidth = viewHeight * aspect;
    this.setView([centre[0] - viewWidth / 2, centre[1] - viewHeight / 2, viewWidth, viewHeight]);
  }

  /** `view` is [x, y, width, height] in the image's pixels. */
  setView(view) {
    this.view = view;
    this.svg.setAttribute("viewBox", view.join(" "));
    const [x, y, w, h] = view;
    setAttributes(this.mapWindow, rectangle(this.clip([x, y, x + w, y + h])));
    this.draw();
  }

  clip(box) {
    return ordered(box).map((value, i) => clamp(value, 0, this.image.size[i % 2]));
  }

  draw() {
    // The size of a screen pixel, in the image's pixels.
    this.pixel = this.view[2] / this.svg.clientWidth;
    this.layer.replaceChildren();
    this.drawOtherLabels();
    this.drawAcceptedFixes();
    if (this.focus) this.drawFocus();
  }

  drawOtherLabels() {
    const { image, focus, pixel } = this;
    const replaced = new Set(image.fixes.map((fix) => fix.position));
    // A second label in the same place would be hidden under the one in focus, so it is drawn a little smaller.
    const isHidden = ({ xyxy }) => focus?.label?.xyxy.every((value, i) => Math.abs(value - xyxy[i]) < 6 * pixel);
    const inset = (xyxy) => xyxy.map((value, i) => value + (i < 2 ? 12 : -12) * pixel);
    for (const label of image.labels) {
      if (label.position === focus?.label?.position) continue;
      if (replaced.has(label.position)) this.drawBox(label.xyxy, "replaced", 1);
      else if (isHidden(label)) this.drawBox(inset(label.xyxy), "other", 2, `also labelled ${label.category}`);
      else if (label.crowd) this.drawBox(label.xyxy, "crowd", 1, label.category ? `${label.category} (crowd)` : "ignored");
      else this.drawBox(label.xyxy, "other", 1, label.category);
    }
  }

  drawAcceptedFixes() {
    for (const fix of this.image.fixes) {
      if (fix.id === this.focus?.decision?.id) continue;
      for (const xyxy of fix.boxes) this.drawBox(xyxy, "fixed", 2, `✓ ${fix.category}`);
    }
  }

  drawFocus() {
    const { label, category, boxes } = this.focus;
    if (label) this.drawBox(label.xyxy, "label", FOCUS_STROKE, `${boxes.length ? "" : "✕ "}${label.category}`);
    boxes.forEach((xyxy, part) => {
      this.drawBox(xyxy, "draft", FOCUS_STROKE, category === label?.category ? "" : category);
      this.drawHandles(xyxy, part);
    });
  }

  /** `part` is the box's index among those in focus. The grip covers the box, and moves all of it. */
  drawHandles(xyxy, part) {
    addElement("rect", { ...rectangle(xyxy), class: "grip", "data-part": part, "data-moves": "0,1,2,3" }, this.layer);
    const radius = HANDLE_RADIUS * this.pixel;
    for (const moves of HANDLES) {
      // Along each axis, a handle is on the edge that it moves, or else in the middle.
      const [cx, cy] = [0, 1].map((axis) => {
        const edge = moves.find((i) => i % 2 === axis);
        return edge === undefined ? (xyxy[axis] + xyxy[axis + 2]) / 2 : xyxy[edge];
      });
      const rect = rectangle([cx - radius, cy - radius, cx + radius, cy + radius]);
      addElement("rect", { ...rect, class: "handle", "data-part": part, "data-moves": moves }, this.layer);
    }
  }

  /** `role` is the box's class in style.css. */
  drawBox(xyxy, role, stroke, caption) {
    const { pixel, layer } = this;
    const [x, y, w, h] = this.view;
    const rect = rectangle(xyxy);
    if (rect.x > x + w || rect.y > y + h || rect.x + rect.width < x || rect.y + rect.height < y) return;
    if (role !== "replaced") addElement("rect", { ...rect, class: "halo", "stroke-width": stroke + 2 }, layer);
    addElement("rect", { ...rect, class: role, "stroke-width": stroke }, layer);

    // A label in focus has its caption above it, and a draft below. Other boxes have theirs inside, if there is room.
    const inFocus = stroke === FOCUS_STROKE;
    if (!caption || (!inFocus && rect.width < 24 * pixel)) return;
    const fontSize = (inFocus ? 15 : 11) * pixel;
    let baseline = rect.y + fontSize;
    if (inFocus) baseline = role === "draft" ? rect.y + rect.height + 1.3 * fontSize : rect.y - 0.5 * fontSize;
    const place = { x: Math.max(rect.x, x) + 2 * pixel, y: clamp(baseline, y + fontSize, y + h - fontSize / 3) };
    addElement("text", { ...place, class: role, "font-size": fontSize }, layer).textContent = caption;
  }

  /** Where the pointer is, in the image's pixels. */
  point(event) {
    const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(this.svg.getScreenCTM().inverse());
    return [x, y];
  }

  /** Zooms about the pointer, between a view 16 pixels high and one of three times the image's size. */
  wheel(event) {
    event.preventDefault();
    const [px, py] = this.point(event);
    const [x, y, w, h] = this.view;
    const zoom = clamp(Math.exp(event.deltaY / 500), 16 / h, 3 * Math.max(...this.image.size) / h);
    this.setView([px - (px - x) * zoom, py - (py - y) * zoom, w * zoom, h * zoom]);
  }

  /** Follows a press until it ends. It pans, adjusts a box in focus, draws a new box, or picks a label. */
  press(down) {
    const isMiddleButton = down.button === 1;
    const isRightButton = down.button === 2;
    if (!this.image || isRightButton) return;
    const { focus } = this;
    const start = this.point(down);
    const pans = down.shiftKey || isMiddleButton;
    // These are set only if the press is on a handle or a grip.
    const { part, moves } = down.target.dataset;
    const boxAtStart = moves && [...focus.boxes[part]];
    const listeners = new AbortController();
    const options = { signal: listeners.signal };
    // From the start to the pointer, once the press has become a drag.
    let draggedBox = null;

    this.svg.setPointerCapture(down.pointerId);
    this.svg.addEventListener("pointermove", (event) => {
      if (!draggedBox && Math.hypot(event.clientX - down.clientX, event.clientY - down.clientY) < DRAG_PIXELS) return;
      const end = this.point(event);
      const shift = [end[0] - start[0], end[1] - start[1]];
      draggedBox = this.clip([...start, ...end]);
      if (pans) {
        const [x, y, w, h] = this.view;
        this.setView([x - shift[0], y - shift[1], w, h]);
      } else if (moves) {
        const moved = this.clip(boxAtStart.map((value, i) => (moves.includes(i) ? value + shift[i % 2] : value)));
        if (area(moved) >= 1) focus.boxes[part] = moved;
        this.draw();
      } else {
        this.draw();
        addElement("rect", { ...rectangle(draggedBox), class: "draft", "stroke-width": FOCUS_STROKE }, this.layer);
      }
    }, options);
    this.svg.addEventListener("lostpointercapture", () => {
      listeners.abort();
      this.draw();
      if (pans) return;
      if (!draggedBox) this.pickLabelAt(start);
      else if (moves) this.callbacks.edited();
      else if (area(draggedBox) >= 1) this.callbacks.drawn(draggedBox);
    }, options);
  }

  pickLabelAt(point) {
    const candidates = this.image.labels.filter((label) => !label.crowd && contains(label.xyxy, point));
    const [smallest] = candidates.sort((a, b) => area(a.xyxy) - area(b.xyxy));
    if (smallest) this.callbacks.picked(smallest);
  }
}
