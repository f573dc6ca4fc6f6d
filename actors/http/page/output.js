// A job's output as a terminal would show it: a progress bar redraws its line, and other control codes are dropped.
const OUTPUT_SHOWN = 256 * 1024; // characters
const OUTPUT_PARTS = /(\r|\n|\x1b\[[0-9;?]*[A-Za-z])/;
const UNFINISHED_CODE = /\x1b(\[[0-9;?]{0,32})?$/;

class OutputText {
  isCut = false;
  #lines = [""];
  #row = 0;
  #overwriting = false; // the next text replaces the line
  #heldBack = "";
  #decoder = new TextDecoder();
  #node = new Text();

  constructor(pre) {
    this.pre = pre;
    pre.replaceChildren(this.#node);
  }

  // `skipped` is the number of bytes between the output that was given before and these.
  append(bytes, skipped) {
    if (skipped > 0) {
      if (this.#node.length) this.#lines.push(`[${size(skipped)} left out]`, "");
      [this.isCut, this.#row, this.#heldBack, this.#decoder] = [true, this.#lines.length - 1, "", new TextDecoder()];
    }
    const text = this.#heldBack + this.#decoder.decode(bytes, { stream: true });
    this.#heldBack = text.match(UNFINISHED_CODE)?.[0] ?? "";
    for (const part of text.slice(0, text.length - this.#heldBack.length).split(OUTPUT_PARTS)) this.#write(part);
    this.#draw();
  }

  #write(part) {
    const up = part.match(/^\x1b\[(\d*)A$/);
    if (part === "\n") {
      this.#lines[++this.#row] ??= "";
      this.#overwriting = true;
    } else if (part === "\r") {
      this.#overwriting = true;
    } else if (up) {
      this.#row = Math.max(0, this.#row - (Number(up[1]) || 1));
    } else if (part && !OUTPUT_PARTS.test(part)) {
      this.#lines[this.#row] = (this.#overwriting ? "" : this.#lines[this.#row]) + part;
      this.#overwriting = false;
    }
  }

  // Only the text that has changed is replaced, so that the reader's selection stays.
  #draw() {
    const { pre } = this;
    const selecting = !getSelection().isCollapsed && getSelection().containsNode(pre, true);
    const following = !selecting && pre.scrollTop + pre.clientHeight >= pre.scrollHeight - 8;
    const [before, after] = [this.#node.data, this.#lines.join("\n")];
    let same = 0;
    while (same < before.length && before[same] === after[same]) same++;
    if (before !== after) this.#node.replaceData(same, before.length - same, after.slice(same));

    const excess = after.length - (following ? 1 : 8) * OUTPUT_SHOWN; // text is not pulled from under a reader
    if (excess > 0) {
      const rowsFromEnd = this.#lines.length - this.#row;
      this.#node.deleteData(0, excess);
      this.#lines = after.slice(excess).split("\n");
      [this.isCut, this.#row] = [true, Math.max(0, this.#lines.length - rowsFromEnd)];
    }
    if (following) pre.scrollTop = pre.scrollHeight;
  }
}
