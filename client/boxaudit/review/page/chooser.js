// Picking a class by typing part of its name.

const MAX_LISTED = 12;

/** The classes that contain `typed`: an exact match first, then by how early it comes. `preferred` wins a tie. */
function matchingClasses(classes, typed, preferred) {
  function sortKey(name) {
    if (name.toLowerCase() === typed) return -1;
    const tieBreak = name === preferred ? 0 : 0.5;
    return name.toLowerCase().indexOf(typed) + tieBreak;
  }
  const matches = classes.filter((name) => name.toLowerCase().includes(typed));
  return matches.sort((a, b) => sortKey(a) - sortKey(b)).slice(0, MAX_LISTED);
}

/** Resolves to a class, or to null if the reviewer backs out. `preferred` leads the list. */
export function chooseClass(form, classes, preferred) {
  const input = form.querySelector("input");
  const list = form.querySelector("ul");
  const listeners = new AbortController();
  const options = { signal: listeners.signal };
  let matches = [];
  let selected = 0;

  /** Lists the matches, and selects the one nearest to `index`. */
  function update(index) {
    matches = matchingClasses(classes, input.value.trim().toLowerCase(), preferred);
    selected = Math.min(Math.max(index, 0), matches.length - 1);
    list.replaceChildren(...matches.map((name, row) =>
      Object.assign(document.createElement("li"), { textContent: name, ariaSelected: row === selected })));
  }

  return new Promise((resolve) => {
    function finish(name) {
      listeners.abort();
      input.blur();
      form.hidden = true;
      resolve(name);
    }

    input.addEventListener("input", () => update(0), options);
    input.addEventListener("blur", () => finish(null), options);
    list.addEventListener("pointerdown", (event) => {
      const row = [...list.children].indexOf(event.target);
      finish(matches[row] ?? null);
    }, options);
    input.addEventListener("keydown", (event) => {
      event.stopPropagation();
      if (!["Enter", "Escape", "ArrowDown", "ArrowUp"].includes(event.key)) return;
      event.preventDefault();
      if (event.key === "Escape") finish(null);
      if (event.key === "Enter" && matches.length) finish(matches[selected]);
      if (event.key === "ArrowDown") update(selected + 1);
      if (event.key === "ArrowUp") update(selected - 1);
    }, options);
    input.value = "";
    form.hidden = false;
    update(0);
    input.focus();
  });
}
