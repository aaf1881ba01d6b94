// Builds elements. Text from a recording only ever becomes a text node or an attribute's value.

/** `h("td.numeric", {title: "…", onclick}, "text", child, [more])`. Null and false are left out. */
export function h(selector, properties, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(properties ?? {})) {
    if (value == null || value === false) continue;
    if (name === "style") Object.assign(element.style, value);
    else if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, ...children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((c) => c != null && c !== false));
  return element;
}

/** A labelled drop-down of `[value, text]` pairs. */
export function select(id, label, options, chosen, onChange, { disabled = false } = {}) {
  const items = options.map(([value, text]) =>
    h("option", { value, selected: String(value) === String(chosen) }, text),
  );
  const onchange = (event) => onChange(event.target.value);
  return h("label", {}, label, h("select", { id, disabled, onchange }, items));
}

/** A list of `[label, value]` pairs, without those that have no value. */
export function facts(pairs) {
  const known = pairs.filter((pair) => pair && pair[1] != null && pair[1] !== "");
  return h(
    "dl.facts",
    {},
    known.map(([label, value]) => [h("dt", {}, label), h("dd", {}, value)]),
  );
}

export const swatch = (colour) => h("span.swatch", { style: { background: colour } });

/** Says what is missing, and which command would fill the view. */
export const empty = (text, command) =>
  h(".empty", {}, h("p", {}, text), command && h("code", {}, command));

/** Calls `move(dx, dy)` until the pointer that went down in `event` is released. */
export function drag(event, move, done) {
  const target = event.currentTarget;
  const listening = new AbortController();
  const options = { signal: listening.signal };
  const shift = (later) => [later.clientX - event.clientX, later.clientY - event.clientY];
  target.setPointerCapture(event.pointerId);
  target.addEventListener("pointermove", (later) => move(...shift(later)), options);
  target.addEventListener("pointerup", (later) => done?.(...shift(later)), options);
  target.addEventListener("lostpointercapture", () => listening.abort(), options);
}

/** Goes between two rows, and resizes the one below it. */
export function divider() {
  const onpointerdown = (event) => {
    const below = event.currentTarget.nextElementSibling;
    const [height, most] = [below.offsetHeight, below.parentElement.offsetHeight - 180];
    drag(event, (_, dy) => {
      below.style.flex = `0 0 ${Math.max(Math.min(height - dy, most), 110)}px`;
    });
  };
  return h(".divider", { onpointerdown });
}

export function showTooltip(content, event) {
  const tooltip = document.getElementById("tooltip");
  tooltip.hidden = !content;
  if (!content) return;
  fill(tooltip, content);
  const place = (at, size, room) => Math.max(at + 14 + size < room ? at + 14 : at - 14 - size, 0);
  tooltip.style.left = tooltip.style.top = "0"; // so that the window's edge does not squeeze it
  const { offsetWidth, offsetHeight } = tooltip;
  tooltip.style.left = `${place(event.clientX, offsetWidth, innerWidth)}px`;
  tooltip.style.top = `${place(event.clientY, offsetHeight, innerHeight)}px`;
}
