// Turns an element tree that the server built (viewer/markup.py) into DOM nodes.
import { link } from "./view.js";

const SVG = "http://www.w3.org/2000/svg";

export function build(node, inSvg = false) {
  if (typeof node === "string") return node;
  const isSvg = inSvg || node.tag === "svg";
  const tag = node.view ? "a" : node.tag;
  const element = isSvg ? document.createElementNS(SVG, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(node.attributes)) element.setAttribute(name, value);
  if (node.view) element.setAttribute("href", link(node.view));
  if (node.view && isSvg) element.setAttribute("tabindex", -1); // a chart has a hundred bars
  element.append(...node.children.map((child) => build(child, isSvg)));
  return element;
}
