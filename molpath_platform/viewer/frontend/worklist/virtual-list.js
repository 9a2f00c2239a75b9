// A scrolling list that holds elements only for the rows near its visible part.

import { createElement } from "../core/dom.js";

const OVERSCAN_COUNT = 4;

export class VirtualList {
  /** @type {Map<number, HTMLElement>} */
  #rows = new Map();
  #rowCount = 0;
  /** @type {(index: number) => HTMLElement} */
  #createRow = () => createElement("div");
  #observer = new ResizeObserver(() => this.#render());

  /**
   * @param {HTMLElement} scroller It may hold a sticky header before `body`.
   * @param {HTMLElement} body
   * @param {number} rowHeightPx
   */
  constructor(scroller, body, rowHeightPx) {
    this.scroller = scroller;
    this.body = body;
    this.rowHeightPx = rowHeightPx;
    body.classList.add("virtual-list");
    body.style.setProperty("--row-height", `${rowHeightPx}px`);
    scroller.addEventListener("scroll", () => this.#render(), { passive: true });
    this.#observer.observe(scroller);
  }

  /**
   * @param {number} rowCount
   * @param {(index: number) => HTMLElement} createRow
   */
  setRows(rowCount, createRow) {
    const focusedIndex = this.getFocusedIndex();
    this.#rowCount = rowCount;
    this.#createRow = createRow;
    this.#rows.clear();
    this.body.replaceChildren();
    this.body.style.height = `${rowCount * this.rowHeightPx}px`;
    this.#render();
    this.#rows.get(focusedIndex)?.querySelector("a")?.focus({ preventScroll: true });
  }

  /** Return the index of the row that has the keyboard focus, or -1. */
  getFocusedIndex() {
    return this.#rows.entries().find(([, row]) => row.contains(document.activeElement))?.[0] ?? -1;
  }

  /**
   * Scroll as little as makes a row visible.
   *
   * @param {number} index
   */
  scrollToRow(index) {
    const { scroller, body, rowHeightPx } = this;
    const maxTop = index * rowHeightPx;
    const minTop = body.offsetTop + maxTop + rowHeightPx - scroller.clientHeight;
    scroller.scrollTop = Math.min(Math.max(scroller.scrollTop, minTop), maxTop);
    this.#render();
  }

  /** @param {number} index Clamped to the list. */
  focusRow(index) {
    const validIndex = Math.min(Math.max(index, 0), this.#rowCount - 1);
    this.scrollToRow(validIndex);
    this.#rows.get(validIndex)?.querySelector("a")?.focus({ preventScroll: true });
  }

  destroy() {
    this.#observer.disconnect();
  }

  #render() {
    const { scrollTop, clientHeight } = this.scroller;
    const start = Math.max(Math.floor(scrollTop / this.rowHeightPx) - OVERSCAN_COUNT, 0);
    const visibleEnd = Math.ceil((scrollTop + clientHeight) / this.rowHeightPx);
    const end = Math.min(visibleEnd + OVERSCAN_COUNT, this.#rowCount);
    for (const [index, row] of this.#rows) {
      if (index >= start && index < end) continue;
      row.remove();
      this.#rows.delete(index);
    }
    // The elements stay in the order of their indices, which is the order of the Tab key.
    for (let index = start; index < end; index++) {
      if (this.#rows.has(index)) continue;
      const row = this.#createRow(index);
      row.style.top = `${index * this.rowHeightPx}px`;
      const previous = this.#rows.get(index - 1);
      if (previous) previous.after(row);
      else this.body.prepend(row);
      this.#rows.set(index, row);
    }
  }
}
