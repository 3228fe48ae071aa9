// Brings a part of the page up to date without taking away the focus or the selected text.
import { byId } from "./dom.js";

/** Gives the element with this id these children. The nodes that it has are kept and edited. */
export function refill(id, ...children) {
  const wanted = document.createElement("div");
  wanted.append(...children.filter(Boolean));
  updateChildren(byId(id), wanted);
}

const isSelected = (node) => !getSelection().isCollapsed && getSelection().containsNode(node, true);
const isInUse = (node) => isSelected(node) || node.contains(document.activeElement);
const identity = (node, place) => `${node.nodeName} ${node.dataset?.key ?? place}`;

function updateChildren(parent, wanted) {
  const old = new Map([...parent.childNodes].map((node, place) => [identity(node, place), node]));
  const nodes = [...wanted.childNodes].map((node, place) => {
    const kept = old.get(identity(node, place));
    old.delete(identity(node, place));
    return kept ? update(kept, node) : node;
  });
  for (const node of old.values()) {
    if (node.dataset?.key && isInUse(node)) nodes.push(node);
    else node.remove();
  }
  nodes.forEach((node, place) => {
    // A node that is moved loses the focus and the selection, so the others move round it.
    while (parent.childNodes[place] !== node) {
      if (node.parentNode === parent && isInUse(node)) parent.append(parent.childNodes[place]);
      else parent.insertBefore(node, parent.childNodes[place] ?? null);
    }
  });
}

function update(node, wanted) {
  if (node.isEqualNode(wanted)) return node;
  if (node.nodeType === Node.TEXT_NODE) {
    if (!isSelected(node)) node.data = wanted.data;
    return node;
  }
  for (const name of new Set([...node.getAttributeNames(), ...wanted.getAttributeNames()])) {
    if (name === "open") continue; // the reader opens and closes things
    if (name === "style") node.style.cssText = wanted.style.cssText;
    else if (wanted.hasAttribute(name)) node.setAttribute(name, wanted.getAttribute(name));
    else node.removeAttribute(name);
  }
  updateChildren(node, wanted);
  return node;
}
