// Build and update elements. A string is always inserted as text, never parsed as HTML.

/** @typedef {Node | string | null | undefined | false} Child */

/** @type {WeakMap<Element, unknown[]>} */
const renderedDependencies = new WeakMap();

/** @param {(Child | Child[])[]} children */
function flattenChildren(children) {
  return /** @type {(Node | string)[]} */ (children.flat().filter(Boolean));
}

/**
 * Create an element. In `attributes`, `onevent` adds a listener, `style` maps CSS properties to
 * values, and a false or null value is omitted unless the attribute is an ARIA state.
 *
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string | Record<string, any>} [attributes] A string is the class.
 * @param {...(Child | Child[])} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function createElement(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  const entries = Object.entries(
    typeof attributes === "string" ? { class: attributes } : attributes,
  );
  for (const [name, value] of entries) {
    if (value === null || value === undefined) continue;
    if (name.startsWith("on")) {
      element.addEventListener(name.slice(2), value);
    } else if (name === "style") {
      for (const property in value) element.style.setProperty(property, value[property]);
    } else if (typeof value === "boolean" && !name.startsWith("aria-")) {
      element.toggleAttribute(name, value);
    } else {
      element.setAttribute(name, value);
    }
  }
  element.append(...flattenChildren(children));
  return element;
}

/**
 * @param {unknown[] | undefined} previous
 * @param {unknown[]} current
 */
function areIdentical(previous, current) {
  return (
    previous?.length === current.length &&
    current.every((value, index) => Object.is(value, previous[index]))
  );
}

/**
 * Replace the children of `element` if a dependency differs from the last call's. The keyboard
 * focus moves to the new element with the same `data-key`.
 *
 * @param {Element} element
 * @param {unknown[]} dependencies
 * @param {() => Child | (Child | Child[])[]} createChildren
 */
export function renderIfChanged(element, dependencies, createChildren) {
  if (areIdentical(renderedDependencies.get(element), dependencies)) return;
  renderedDependencies.set(element, dependencies);
  const focused = document.activeElement;
  const focusKey = element.contains(focused) && focused?.getAttribute("data-key");
  element.replaceChildren(...flattenChildren([createChildren()].flat()));
  if (focusKey) {
    const successor = element.querySelector(`[data-key="${CSS.escape(focusKey)}"]`);
    if (successor instanceof HTMLElement) successor.focus({ preventScroll: true });
  }
}

/**
 * Return a function that calls `compute` only when an argument differs from the last call's.
 *
 * @template {unknown[]} Arguments
 * @template Result
 * @param {(...values: Arguments) => Result} compute
 * @returns {(...values: Arguments) => Result}
 */
export function memoizeLast(compute) {
  /** @type {{values: Arguments, result: Result} | undefined} */
  let last;
  return (...values) => {
    if (!last || !areIdentical(last.values, values)) last = { values, result: compute(...values) };
    return last.result;
  };
}
