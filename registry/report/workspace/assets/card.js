// A card with a plot, its buttons, and a note on the data that the plot omits.
sealbook._Card = class {
  static OUTLIER_FACTOR = 10; // a run whose magnitude exceeds the median's by this factor may be clipped
  static BEST_RUN_COUNT = 3; // this many of the best runs are never clipped
  static MAX_LISTED_RUNS = 12;

  // `handlers` has the callbacks of `_Plot`, and log(), which toggles the log axis.
  constructor(name, heading, handlers) {
    const { element, _createButton: createButton } = sealbook;
    this.plot = new sealbook._Plot(`A chart of ${name}`, handlers);
    this.note = element("p", { class: "note" });
    this.resetButton = createButton("Reset zoom", `Reset the zoom of ${name}`, () => handlers.zoom(null));
    this.logButton = createButton("Log", `Log axis for ${name}`, () => handlers.log());
    this.showAllButton = createButton("Show all", `Show all of ${name}`, () => handlers.zoom(this.fullBox));
    const saveButtons = ["SVG", "PNG"].map((format) => createButton(format, `Save ${name} as ${format}`, () => this.saveChart(format.toLowerCase())));
    const head = element("div", { class: "chart-head" }, element("h3", {}, ...heading), this.resetButton, this.logButton, ...saveButtons);
    this.root = element("section", { class: "card chart" }, head, this.plot.root, this.note);
  }

  // Draws `scene`, which is a scene of `_Plot` with `yLabel` and without `box`. `scene.undrawable` has the marks of
  // runs with no value on this axis, each with one x and a y of Infinity or -Infinity. `xRange` bounds the x axis.
  draw(scene, xRange, zoom, notes) {
    const { marks, logY, yLabel, undrawable } = scene;
    const extents = marks.filter((mark) => mark.y.some(Number.isFinite)).map((mark) => ({ mark, range: sealbook._getExtent(mark.y) }));
    const [low, high] = this.chooseRange(extents, logY, sealbook._selection.getDirection(yLabel));
    const toBox = (values) => [...xRange, ...sealbook._getPaddedRange(values, logY)];
    this.fullBox = toBox(extents.flatMap(({ range }) => range));
    const box = zoom ?? toBox([low, high]);
    const clippedCount = zoom ? 0 : extents.filter(({ range }) => range[0] < box[2] || range[1] > box[3]).length;
    this.notes = notes.filter(Boolean);
    const text = [
      !marks.length && "No run that is shown has a value here.",
      ...this.notes,
      undrawable.length && `No ${logY ? "finite, positive" : "finite"} value: ${this.formatRunNames(undrawable)}.`,
      clippedCount && `${clippedCount} ${clippedCount > 1 ? "runs go" : "run goes"} off the chart. `,
    ].filter(Boolean).join(" ");
    if (this.note.firstChild?.data !== text) this.note.replaceChildren(text, clippedCount ? this.showAllButton : "");
    this.logButton.setAttribute("aria-pressed", logY);
    this.resetButton.hidden = !zoom;
    return this.plot.draw({ ...scene, box });
  }

  // Returns the range of y to show, so that one diverged run does not flatten the rest. An outlier is left out only
  // if it cannot be among the best: it is on the worse side, or, where `direction` is 0, its run diverged or failed.
  chooseRange(extents, log, direction) {
    const { OUTLIER_FACTOR, BEST_RUN_COUNT } = sealbook._Card;
    const getMagnitude = ({ range }) => Math.max(...range.map(Math.abs));
    const magnitudes = extents.map(getMagnitude).sort((a, b) => a - b);
    const limit = Math.max(1, magnitudes[(magnitudes.length - 1) >> 1] * OUTLIER_FACTOR ** (log ? 6 : 1));
    const getLastValue = ({ mark }) => mark.y.findLast(Number.isFinite);
    const ranked = extents.filter(({ mark }) => !mark.hasFailed).sort((a, b) => direction * (getLastValue(b) - getLastValue(a)));
    const best = ranked.slice(0, direction ? Math.min(BEST_RUN_COUNT, Math.ceil(ranked.length / 2)) : Infinity);
    const mustFit = (extent) => extent.mark.isPicked || best.includes(extent) || getMagnitude(extent) <= limit;
    const [low, high] = sealbook._getExtent(extents.filter(mustFit).flatMap(({ range }) => range));
    // An outlier may have reached the best value of all before it diverged.
    const candidates = extents.flatMap(({ mark, range }) => range.filter((end) => !mark.hasFailed || Math.abs(end) <= limit));
    return [direction < 0 ? Math.min(low, ...candidates) : low, direction > 0 ? Math.max(high, ...candidates) : high];
  }

  formatRunNames(marks) {
    const { MAX_LISTED_RUNS } = sealbook._Card;
    const names = marks.slice(0, MAX_LISTED_RUNS).map(({ name }) => name.match(/^#\S+/)?.[0] ?? name);
    return names.join(", ") + (marks.length > MAX_LISTED_RUNS ? ` and ${marks.length - MAX_LISTED_RUNS} more` : "");
  }

  // Saves the plot as "svg" or "png", on the same axes, in the style of the page's other charts. If any run is picked,
  // the others are faint.
  saveChart(format) {
    const { dots, box, logX, logY, xLabel, yLabel, xNames, smoothing, undrawable } = this.plot.scene;
    const drawable = this.plot.scene.marks.filter((mark) => mark.y.some(Number.isFinite));
    const marks = [...drawable, ...undrawable];
    const picked = marks.filter((mark) => mark.isPicked);
    const series = marks.map((mark) => {
      const faint = picked.length > 0 && !mark.isPicked;
      const dashed = mark.isPicked && { _dash: picked.filter(({ colour }) => colour === mark.colour).indexOf(mark) };
      const style = dots ? "points" : "line";
      return { label: faint ? "" : (mark.group ?? mark.name), x: mark.x, y: mark.y, style, faint, _colour: mark.colour, ...dashed };
    });
    const clipped = drawable.filter((mark) => sealbook._findOverflows(mark, box).length);
    const _caption = [
      clipped.length && `Off the axes, and marked by an arrow at the edge: ${this.formatRunNames(clipped)}.`,
      undrawable.length && `No ${logY ? "finite, positive" : "finite"} value, and marked by an arrow at the edge: ${this.formatRunNames(undrawable)}.`,
      ...this.notes,
    ].filter(Boolean).join(" ");
    const view = smoothing ? `Smoothed with a weight of ${smoothing}` : "";
    const axes = { x_label: xLabel, y_label: yLabel, log: logY, _logX: logX, _xNames: xNames, _box: box };
    if (series.length) sealbook._saveChart({ title: `${yLabel} by ${xLabel}`, view, series, _caption, ...axes }, format);
  }
};

sealbook._createButton = (content, label, onClick) => {
  const button = sealbook.element("button", { type: "button", class: "quiet", "aria-label": label }, content);
  button.addEventListener("click", onClick);
  return button;
};

// Sets the options and the value of `menu`. Unchanged options are not replaced, since the user may have it open.
sealbook._updateSelect = (menu, pairs, selectedValue) => {
  if (JSON.stringify([...menu.options].map(({ value }) => value)) !== JSON.stringify(pairs.map(([value]) => value))) sealbook.options(menu, pairs);
  if (menu.value !== selectedValue) menu.value = selectedValue;
};
