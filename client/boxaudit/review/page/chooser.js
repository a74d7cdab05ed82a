// Picking a class by typing part of its name.

const SHOWN = 12;

/** Resolves to a class, or to null if the reviewer backs out. `first` leads the list. */
export function chooseClass(form, classes, first) {
  const input = form.querySelector("input"), list = form.querySelector("ul");
  const listening = new AbortController(), options = { signal: listening.signal };
  let matches = [], selected = 0;

  function update() {
    const typed = input.value.trim().toLowerCase();
    const rank = (name) => (name.toLowerCase() === typed ? 0 : 2 + name.toLowerCase().indexOf(typed) - (name === first) / 2);
    matches = classes.filter((name) => name.toLowerCase().includes(typed)).sort((a, b) => rank(a) - rank(b)).slice(0, SHOWN);
    selected = Math.min(Math.max(selected, 0), matches.length - 1);
    list.replaceChildren(...matches.map((name, index) =>
      Object.assign(document.createElement("li"), { textContent: name, ariaSelected: index === selected })));
  }

  return new Promise((resolve) => {
    const finish = (name) => {
      listening.abort();
      input.blur();
      form.hidden = true;
      resolve(name);
    };
    input.addEventListener("input", () => { selected = 0; update(); }, options);
    input.addEventListener("blur", () => finish(null), options);
    list.addEventListener("pointerdown", (event) => finish(matches[[...list.children].indexOf(event.target)] ?? null), options);
    input.addEventListener("keydown", (event) => {
      event.stopPropagation();
      if (!["Enter", "Escape", "ArrowDown", "ArrowUp"].includes(event.key)) return;
      event.preventDefault();
      if (event.key === "Escape") finish(null);
      else if (event.key === "Enter") matches.length && finish(matches[selected]);
      else { selected += event.key === "ArrowDown" ? 1 : -1; update(); }
    }, options);
    input.value = "";
    form.hidden = false;
    update();
    input.focus();
  });
}
