// A list that has elements only for the rows in view, so that its length does not matter.

const SPARE_ROWS = 8;

class VirtualList {
  #canvas = element("div");
  #rows = new Map();
  #cursor = -1;
  #rowHeight;
  #revealed;
  items = [];

  /**
   * `render` makes an item's row. `pick` is told of a move, which stops only where `canPick` allows. For a click or
   * Enter, it also gets the event. `refit` is called when a new size has made the list reveal its row again.
   */
  constructor(view, { render, pick, canPick = () => true, refit = () => {} }) {
    Object.assign(this, { view, render, pick, canPick, refit });
    this.#rowHeight = parseFloat(getComputedStyle(view).getPropertyValue("--row"));
    view.tabIndex = 0;
    view.append(this.#canvas);
    view.addEventListener("scroll", () => this.#paint());
    view.addEventListener("keydown", (event) => this.#onKey(event));
    new ResizeObserver(() => this.#onResize()).observe(view);
  }

  /** Replaces the items. `cursor` is the index that the keys move from. */
  show(items, cursor, width = "") {
    this.items = items;
    this.#cursor = cursor;
    this.#canvas.style.height = `${items.length * this.#rowHeight}px`;
    this.#canvas.style.minWidth = width;
    this.#canvas.replaceChildren();
    this.#rows.clear();
    this.#paint();
  }

  /** Scrolls only if the row is out of view: a little if it is next to the edge, and otherwise to the middle. */
  reveal(index) {
    this.#revealed = null;
    if (index < 0) return;
    const { scrollTop, clientHeight } = this.view;
    const top = index * this.#rowHeight;
    const nearest = Math.min(top, Math.max(scrollTop, top + this.#rowHeight - clientHeight));
    const isFar = Math.abs(nearest - scrollTop) > 2 * this.#rowHeight;
    this.view.scrollTop = isFar ? top - (clientHeight - this.#rowHeight) * 0.4 : nearest;
    this.#revealed = { item: this.items[index], scrollTop: this.view.scrollTop };
    this.#paint();
  }

  /** Picks the item that many rows from the cursor, or the next one that can be picked. */
  move(rows) {
    const step = Math.sign(rows);
    const start = Math.min(Math.max(this.#cursor + rows, 0), this.items.length - 1);
    for (const direction of [step, -step]) {
      for (let index = start; index in this.items; index += direction) {
        if (!this.canPick(this.items[index])) continue;
        this.pick(this.items[index]);
        return this.reveal(this.#cursor);
      }
    }
  }

  /** Keeps the revealed row in view, unless the user has scrolled. A frame may get its size only after it loads. */
  #onResize() {
    const { scrollTop, scrollHeight, clientHeight } = this.view;
    // A taller list cannot scroll as far.
    const expected = this.#revealed && Math.min(this.#revealed.scrollTop, scrollHeight - clientHeight);
    const isUnmoved = this.#revealed && Math.abs(expected - scrollTop) <= 1;
    if (isUnmoved) this.reveal(this.items.indexOf(this.#revealed.item));
    this.#paint();
    if (isUnmoved) this.refit();
  }

  #onKey(event) {
    const page = Math.max(Math.floor(this.view.clientHeight / this.#rowHeight) - 1, 1);
    const moves = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, End: Infinity, Home: -Infinity };
    const rows = moves[event.key];
    if (hasModifier(event)) return;
    if (rows) this.move(rows);
    else if (event.key === "Enter" && this.items.length) this.pick(this.items[Math.max(this.#cursor, 0)], event);
    else return;
    event.preventDefault();
  }

  #paint() {
    const { scrollTop, clientHeight } = this.view;
    const first = Math.max(Math.floor(scrollTop / this.#rowHeight) - SPARE_ROWS, 0);
    const end = Math.min(Math.ceil((scrollTop + clientHeight) / this.#rowHeight) + SPARE_ROWS, this.items.length);
    for (const [index, row] of this.#rows) {
      if (index >= first && index < end) continue;
      row.remove();
      this.#rows.delete(index);
    }
    // Rows stay in order, for copying text and for screen readers.
    for (let index = end - 1; index >= first; index--) {
      if (this.#rows.has(index)) continue;
      this.#rows.set(index, this.#canvas.insertBefore(this.#row(index), this.#rows.get(index + 1) ?? null));
    }
    if (this.#rows.has(this.#cursor)) this.view.setAttribute("aria-activedescendant", this.#rows.get(this.#cursor).id);
    else this.view.removeAttribute("aria-activedescendant");
  }

  #row(index) {
    const item = this.items[index];
    const row = this.render(item);
    row.classList.add("row");
    row.id = `${this.view.id}-${index}`;
    row.role = this.view.role === "tree" ? "treeitem" : "option";
    row.ariaSelected ??= String(index === this.#cursor);
    row.style.top = `${index * this.#rowHeight}px`;
    row.onclick = (event) => {
      const isSelectingText = !getSelection().isCollapsed && this.view.contains(getSelection().anchorNode);
      if (!isSelectingText) this.pick(item, event);
    };
    return row;
  }
}
