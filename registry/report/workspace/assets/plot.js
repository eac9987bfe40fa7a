// A Bokeh plot of lines or dots. It keeps its zoom while the data change, and works by pointer and keyboard.
// Users' text never goes to Bokeh as a string, since it would read "$$" as TeX.
sealbook._Plot = class {
  static HEIGHT = 260;
  static HOVER_RADIUS = 24; // the maximum distance in pixels from the pointer to a hovered mark
  static KEY_TRANSFORMS = { // by key: [x scale, x shift, y scale, y shift]
    "+": [0.7, 0, 0.7, 0], "=": [0.7, 0, 0.7, 0], "-": [1 / 0.7, 0, 1 / 0.7, 0],
    ArrowLeft: [1, -0.2, 1, 0], ArrowRight: [1, 0.2, 1, 0], ArrowDown: [1, 0, 1, -0.2], ArrowUp: [1, 0, 1, 0.2],
  };

  // `handlers` has zoom(box or null), hover(key or null) and pick(key).
  constructor(name, handlers) {
    const { element } = sealbook;
    this.handlers = handlers;
    this.canvas = element("div");
    this.tooltip = element("div", { class: "plot-tip", hidden: "" });
    const help = "Plus and minus zoom, the arrows pan, and 0 resets.";
    this.root = element("div", { class: "plot", tabindex: 0, role: "img", "aria-label": `${name}. ${help}` }, this.canvas, this.tooltip);
    this.root.addEventListener("pointermove", (event) => this.updateTooltip(event.buttons ? null : this.findNearestPoint(event)));
    this.root.addEventListener("pointerleave", () => this.updateTooltip(null));
    this.root.addEventListener("pointerdown", (event) => (this.pointerDownEvent = event));
    this.root.addEventListener("click", (event) => {
      const wasDragged = this.pointerDownEvent && Math.hypot(event.clientX - this.pointerDownEvent.clientX, event.clientY - this.pointerDownEvent.clientY) > 4;
      const nearest = !wasDragged && this.findNearestPoint(event);
      if (nearest) handlers.pick(nearest.mark.key);
    });
    this.root.addEventListener("dblclick", () => handlers.zoom(null));
    this.root.addEventListener("keydown", (event) => this.handleKeyDown(event));
    this.queue = Promise.resolve();
  }

  // `scene` has `marks` ({key, name, group, x, y, colour, alpha, width}), `backgroundMarks` (fainter lines without
  // tooltips), `dots`, `box` ([x0, x1, y0, y1]), `logX`, `logY`, `xLabel`, and `xNames` if x is a category index.
  draw(scene) {
    this.scene = scene;
    this.queue = this.queue.catch(reportError).then(async () => {
      if (scene !== this.scene) return;
      const [textColour, gridColour] = ["--muted", "--hairline"].map((variable) => this.resolveColour(variable));
      const layoutKey = JSON.stringify([scene.logX, scene.logY, scene.xLabel, scene.xNames, textColour]);
      if (layoutKey === this.layoutKey) return this.updateData(scene);
      this.layoutKey = layoutKey;
      await this.buildFigure(scene, textColour, gridColour);
    });
    return this.queue;
  }

  remove() {
    this.scene = null;
    this.queue = this.queue.then(() => this.document?.clear());
  }

  resolveColour(variable) {
    this.canvas.style.color = `var(${variable})`;
    return getComputedStyle(this.canvas).color || "gray";
  }

  async buildFigure(scene, textColour, gridColour) {
    await new Promise((resolve) => setTimeout(resolve)); // building is slow, so the page is painted first
    this.document?.clear();
    const createPlainText = (text) => new Bokeh.PlainText({ text });
    const [x, y] = [0, 2].map((offset) => new Bokeh.Range1d({ start: scene.box[offset], end: scene.box[offset + 1] }));
    const figure = Bokeh.Plotting.figure({
      height: sealbook._Plot.HEIGHT, sizing_mode: "stretch_width", x_range: x, y_range: y,
      x_axis_type: scene.logX ? "log" : "linear", y_axis_type: scene.logY ? "log" : "linear",
      // On a touch screen, dragging must scroll the page.
      tools: matchMedia("(pointer: coarse)").matches ? [] : [new Bokeh.BoxZoomTool({ dimensions: "auto" })],
      toolbar_location: null, background_fill_color: null, border_fill_color: null, outline_line_color: null,
      context_menu: null, lod_threshold: null, min_border_right: 12,
    });
    const font = "system-ui, sans-serif";
    for (const axis of [...figure.xaxes, ...figure.yaxes]) {
      axis.setv({
        axis_line_color: null, major_tick_line_color: null, minor_tick_line_color: null, major_tick_out: 0, minor_tick_out: 0,
        major_label_text_color: textColour, major_label_text_font: font, axis_label_text_color: textColour, axis_label_text_font: font,
        axis_label_text_font_style: "normal", axis_label_text_font_size: "12px",
        // Bokeh's default formatter rounds small ticks of a log axis to 0, and its custom formatter needs `eval`.
        formatter: Object.assign(new Bokeh.BasicTickFormatter(), { doFormat: (ticks) => ticks.map(sealbook._formatTick) }),
      });
    }
    for (const lines of [...figure.xgrids, ...figure.ygrids]) lines.grid_line_color = gridColour;
    const [xAxis] = figure.xaxes;
    xAxis.axis_label = createPlainText(scene.xLabel);
    if (scene.xNames) {
      xAxis.ticker = new Bokeh.FixedTicker({ ticks: scene.xNames.map((_, i) => i) });
      xAxis.major_label_overrides = new Map(scene.xNames.map((name, i) => [i, createPlainText(name)]));
    } else if (!scene.dots) xAxis.ticker.min_interval = 1;

    const [lines, dots, highlight] = [0, 1, 2].map(() => new Bokeh.ColumnDataSource({ data: this.buildColumns([]) }));
    const createField = (name) => ({ field: name });
    const coordinates = [createField("x"), createField("y")];
    const paint = { color: createField("colour"), alpha: createField("alpha") };
    figure.multi_line(...coordinates, { source: lines, ...paint, line_width: createField("width"), line_join: "round" });
    figure.scatter(...coordinates, { source: dots, ...paint, size: createField("width") });
    const overlay = { source: highlight, color: createField("colour"), level: "overlay" };
    if (scene.dots) figure.scatter(...coordinates, { ...overlay, size: 14 });
    else figure.multi_line(...coordinates, { ...overlay, line_width: 3.5, line_join: "round" });

    const logTicks = [[scene.logX, xAxis, ...figure.xgrids], [scene.logY, ...figure.yaxes, ...figure.ygrids]]
      .map(([log, axis, lines]) => log && (axis.ticker = lines.ticker = new Bokeh.FixedTicker()));
    Object.assign(this, { x, y, logTicks, lines, dots, highlight, view: null, document: new Bokeh.Document() });
    this.updateData(scene);
    for (const range of [x, y]) range.change.connect(() => this.isUpdating || this.reportZoom());
    this.document.add_root(figure);
    [this.view] = await Bokeh.Plotting.show(this.document, this.canvas);
  }

  buildColumns(marks, dots) {
    const getColumn = (name) => marks.map((mark) => mark[name]);
    const getCoordinates = (name) => (dots ? getColumn(name).flat() : getColumn(name));
    return { x: getCoordinates("x"), y: getCoordinates("y"), colour: getColumn("colour"), alpha: getColumn("alpha"), width: getColumn("width") };
  }

  updateData({ marks, backgroundMarks = [], dots, box }) {
    // A line does not show a point without a finite neighbour, such as a running job's first, so draw a dot.
    const findIsolatedPoints = (mark) => mark.y.flatMap((y, i) =>
      Number.isFinite(y) && !Number.isFinite(mark.y[i - 1]) && !Number.isFinite(mark.y[i + 1]) ? [{ ...mark, x: [mark.x[i]], y: [y], width: 5 }] : []);
    this.lines.data = this.buildColumns(dots ? [] : [...backgroundMarks, ...marks]);
    this.dots.data = this.buildColumns(dots ? marks : marks.flatMap(findIsolatedPoints), true);
    this.highlightRun(this.highlightedKey);
    this.logTicks.forEach((ticker, i) => ticker && (ticker.ticks = sealbook._computeLogTicks(box[2 * i], box[2 * i + 1])));
    this.isUpdating = true;
    this.x.setv({ start: box[0], end: box[1] });
    this.y.setv({ start: box[2], end: box[3] });
    this.isUpdating = false;
  }

  highlightRun(key) {
    this.highlightedKey = key;
    if (this.highlight && this.scene) this.highlight.data = this.buildColumns(this.scene.marks.filter((mark) => mark.key === key), this.scene.dots);
  }

  // The zoom tool sets the x and y ranges separately, so report them in a microtask, after both have changed.
  reportZoom() {
    queueMicrotask(() => this.handlers.zoom([this.x.start, this.x.end, this.y.start, this.y.end]));
  }

  handleKeyDown(event) {
    const transform = sealbook._Plot.KEY_TRANSFORMS[event.key];
    if (event.ctrlKey || event.metaKey || event.altKey || !this.scene || (!transform && event.key !== "0")) return;
    event.preventDefault();
    const { logX, logY } = this.scene;
    const box = this.nextBox ?? this.scene.box;
    const transformRange = (offset, log) => {
      const [low, high] = box.slice(offset, offset + 2).map(log ? Math.log : Number);
      const [middle, half] = [(low + high) / 2 + transform[offset + 1] * (high - low), (transform[offset] * (high - low)) / 2];
      return [middle - half, middle + half].map(log ? Math.exp : Number);
    };
    this.handlers.zoom(transform ? [...transformRange(0, logX), ...transformRange(2, logY)] : null);
  }

  // Returns the mark nearest to the pointer and the index `i` of its nearest point, or null if none is in range.
  findNearestPoint(event) {
    if (!this.view || !this.scene) return null;
    const corner = this.canvas.getBoundingClientRect();
    const [px, py] = [event.clientX - corner.left, event.clientY - corner.top];
    const { x_scale: xScale, y_scale: yScale, bbox } = this.view.frame;
    if (!bbox.contains(px, py)) return null;
    const pointerX = xScale.invert(px);
    let best = null;
    for (const mark of this.scene.marks) {
      const after = mark.x.findIndex((x) => x >= pointerX);
      const endpoints = (after < 0 ? [mark.x.length - 1] : [after - 1, after])
        .map((i) => ({ i, sx: xScale.compute(mark.x[i]), sy: yScale.compute(mark.y[i]) }))
        .filter(({ sx, sy }) => Number.isFinite(sx + sy));
      if (!endpoints.length) continue;
      const [a, b] = [endpoints[0], endpoints.at(-1)];
      const [dx, dy] = [b.sx - a.sx, b.sy - a.sy];
      const fraction = Math.min(1, Math.max(0, ((px - a.sx) * dx + (py - a.sy) * dy) / (dx * dx + dy * dy) || 0));
      const distance = Math.hypot(a.sx + fraction * dx - px, a.sy + fraction * dy - py);
      if (distance <= (best?.distance ?? sealbook._Plot.HOVER_RADIUS)) best = { mark, distance, i: (fraction < 0.5 ? a : b).i, px, py };
    }
    return best;
  }

  updateTooltip(nearest) {
    this.tooltip.hidden = !nearest;
    if ((nearest?.mark.key ?? null) !== (this.highlightedKey ?? null)) this.handlers.hover(nearest?.mark.key ?? null);
    if (!nearest) return;
    const { mark, i, px, py } = nearest;
    const { xLabel, xNames } = this.scene;
    const value = sealbook._formatMetric((mark.logged ?? mark.y)[i]) + (mark.logged ? ` (smoothed ${sealbook._formatMetric(mark.y[i])})` : "");
    this.tooltip.replaceChildren(sealbook.element("strong", {}, mark.name), `${xLabel} ${xNames?.[mark.x[i]] ?? mark.x[i]}: ${value}`);
    const isLeft = px < this.root.clientWidth / 2;
    Object.assign(this.tooltip.style, { top: `${py + 14}px`, left: isLeft ? `${px}px` : "", right: isLeft ? "" : `${this.root.clientWidth - px}px` });
  }
};

// Formats `value` with five significant digits, as `sealbook runs` does.
sealbook._formatMetric = (value) => {
  if (typeof value !== "number") return String(value ?? "");
  const magnitude = Math.abs(value);
  if (magnitude >= 1e15 || (magnitude > 0 && magnitude < 1e-4)) return Number(value.toPrecision(5)).toExponential();
  return magnitude >= 1e5 ? sealbook.number(value, 0) : String(Number(value.toPrecision(5)));
};

// Returns the minimum and maximum of the finite `values`.
sealbook._getExtent = (values) =>
  values.filter(Number.isFinite).reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [Infinity, -Infinity]);

// Returns the bounds of an axis that contains `values`, padded by the fraction `margin` of their range.
sealbook._getPaddedRange = (values, log, margin = 0.05) => {
  const extent = sealbook._getExtent(values.map(log ? Math.log : Number));
  const [low, high] = extent[0] <= extent[1] ? extent : [0, 1];
  const padding = (high - low) * margin || Math.abs(high) / 10 || 1;
  return [low - padding, high + padding].map(log ? Math.exp : Number);
};

// Calls `redraw` whenever the colours change between light and dark.
sealbook._onThemeChange = (redraw) => {
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
  new MutationObserver(redraw).observe(document.documentElement, { attributeFilter: ["data-theme"] });
};

Bokeh.logger.set_level("warn");
