// sealbook.chart(figure, chart) draws `chart` into a <figure>, and redraws it whenever the figure's width changes.
// Colours are the CSS variables of theme.css. A chart is saved by drawing it again with their light values inlined. The
// workspace also sets `_box` ([x0, x1, y0, y1], which fixes the axes), `_logX`, `_xNames` (if x is the index of a
// category) and `_caption`.
sealbook.chart = (() => {
  const FONT = "Helvetica, Arial, sans-serif";
  const COLOUR_COUNT = 9;
  const MARKERS = ["o", "s", "^", "D", "v"];
  const DASHES = ["none", "6 4", "1 4", "9 4 1 4", "14 5"];
  const MAX_MARKED_POINTS = 12;
  const LINE_HEIGHT = 14;
  const EXPORT_SIZE = { width: 720, margin: 14, scale: 3 };
  const ROTATED_LABEL = { minimumSlot: 60, length: 260 };
  const ARROW_LENGTH = 10;
  const MARKER_OUTLINES = {
    s: [[-1, -1], [1, -1], [1, 1], [-1, 1]],
    "^": [[0, -1.25], [1.2, 0.95], [-1.2, 0.95]],
    D: [[0, -1.3], [1.3, 0], [0, 1.3], [-1.3, 0]],
    v: [[0, 1.25], [1.2, -0.95], [-1.2, -0.95]],
  };

  const createSvgNode = (tag, attributes, ...children) =>
    sealbook._populateNode(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
  const createTooltip = (content) => createSvgNode("title", {}, content);
  const createLine = (x1, y1, x2, y2, stroke, attributes) => createSvgNode("line", { x1, y1, x2, y2, stroke, ...attributes });
  const createText = (x, y, anchor, content, attributes) =>
    createSvgNode("text", { x, y, dy: "0.35em", "text-anchor": anchor, fill: "var(--label)", ...attributes }, content);

  const measuringContext = document.createElement("canvas").getContext("2d");
  measuringContext.font = `12px ${FONT}`;
  const measureText = (content) => measuringContext.measureText(content).width;

  // Splits `content` into lines of at most `width` pixels, breaking after a space or punctuation where possible.
  function wrapText(content, width) {
    const tokens = (String(content).match(/[^\s/_,=-]*[\s/_,=-]?/gu) ?? []).flatMap((token) => (measureText(token) > width ? [...token] : token));
    const lines = [""];
    for (const token of tokens) {
      if (lines.at(-1) && measureText((lines.at(-1) + token).trimEnd()) > width) lines.push(token);
      else lines.push(lines.pop() + token);
    }
    return lines;
  }
  const measureMaxWidth = (lines) => Math.max(0, ...lines.map((content) => measureText(content.trimEnd())));
  // Returns a <text> element with `lines`. `y` is the vertical centre of the first line.
  const createParagraph = (x, y, anchor, lines, attributes, lineHeight = LINE_HEIGHT) =>
    lines.length === 1
      ? createText(x, y, anchor, lines[0], attributes)
      : sealbook._populateNode(createText(x, y, anchor, "", attributes), {}, lines.map((content, i) =>
        createSvgNode("tspan", { x, y: y + i * lineHeight, dy: "0.35em" }, content)));

  function createMarker(series, x, y) {
    const r = series.ring ? 9 : series.faint ? 3 : 4.5;
    const attributes = series.ring
      ? { fill: "none", stroke: "var(--ink)", "stroke-width": 2 }
      : series.marker === "s" // open, so that the second series does not hide the first
        ? { fill: series.colour, "fill-opacity": 0.1, stroke: series.colour, "stroke-width": 1.75 }
        : { fill: series.colour, stroke: "var(--card)", "stroke-width": 0.75 };
    const outline = !series.ring && MARKER_OUTLINES[series.marker];
    if (!outline) return createSvgNode("circle", { cx: x, cy: y, r, ...attributes });
    return createSvgNode("polygon", { points: outline.map(([dx, dy]) => [x + r * dx, y + r * dy]).join(" "), ...attributes });
  }

  function styleSeries(chart) {
    const labels = [...new Set(chart.series.filter((s) => !s.faint).map((s) => s.label))];
    // If several series have points in one named row, each label gets its own lane within the row.
    const rowNames = chart.series.filter((s) => !s.faint).flatMap((s) => [...new Set(s.y)]);
    const laneCount = new Set(rowNames).size < rowNames.length ? labels.length : 1;
    return chart.series.map((series) => {
      const index = Math.max(labels.indexOf(series.label), 0);
      return {
        style: "points", low: [], high: [], tips: [], ...series, lane: index % laneCount, laneCount,
        colour: series.faint ? "var(--faint)" : (series._colour ?? `var(--series-${(index % COLOUR_COUNT) + 1})`),
        marker: series.faint ? "o" : MARKERS[index % MARKERS.length],
        dash: DASHES[(series._dash ?? Math.floor(index / COLOUR_COUNT)) % DASHES.length],
        hasMarkers: series.style !== "line" || series.x.length <= MAX_MARKED_POINTS,
      };
    });
  }

  // `drawHeading` and `drawLegend` return the y coordinate of their bottom edge.
  function drawHeading(svg, chart, width) {
    const title = wrapText(chart.title ?? "", width / 1.4); // the title's font is larger than `wrapText` assumes
    svg.append(createParagraph(0, 9, "start", title, { class: "title", fill: "var(--ink)", "font-size": 15, "font-weight": "bold" }, 19));
    const [top, view] = [19 * title.length, chart.view ? wrapText(chart.view, width) : []];
    if (view.length) svg.append(createParagraph(0, top + 8, "start", view, { class: "view" }));
    return top + LINE_HEIGHT * view.length + 8;
  }

  function drawLegend(svg, allSeries, width, top) {
    const entries = new Map(allSeries.filter((series) => series.label).map((series) => [series.label, series]));
    if (!entries.size) return top;
    let [x, y, maxLineCount] = [0, top + 11, 1];
    for (const [label, series] of entries) {
      const keyWidth = series.style === "line" ? 28 : 20;
      const lines = wrapText(label, width - keyWidth - 6);
      if (x && x + keyWidth + 4 + measureMaxWidth(lines) > width) [x, y, maxLineCount] = [0, y + LINE_HEIGHT * maxLineCount + 5, 1];
      if (series.style === "bars") svg.append(createSvgNode("rect", { x: x + 5, y: y - 6, width: 12, height: 12, fill: series.colour }));
      else if (series.hasMarkers) svg.append(createMarker(series, x + keyWidth / 2, y));
      if (series.style === "line") svg.append(createLine(x, y, x + keyWidth, y, series.colour, { "stroke-width": 2, "stroke-dasharray": series.dash }));
      svg.append(createParagraph(x + keyWidth + 4, y, "start", lines, { class: "legend" }));
      [x, maxLineCount] = [x + keyWidth + 16 + measureMaxWidth(lines), Math.max(maxLineCount, lines.length)];
    }
    return y + LINE_HEIGHT * maxLineCount;
  }

  // Returns the x scale with the most ticks whose labels fit in `length` pixels.
  function createXScale(values, options, length) {
    for (let count = Math.max(3, length / 80); ; count -= 0.5) {
      const scale = sealbook._createScale(values, { ...options, count });
      const [first, second] = scale.ticks.map((tick) => scale.normalize(tick.value) * length);
      if (count <= 1.5 || !(second - first < measureMaxWidth(scale.ticks.map((tick) => tick.text)) + 8)) return scale;
    }
  }

  // Returns the x scale of the categories `names`, whose labels are rotated if they do not fit side by side.
  function createCategoryScale(names, range, length) {
    const ticks = names.map((name, value) => ({ value, text: name })).filter(({ value }) => range[0] <= value && value <= range[1]);
    const slotWidth = length / Math.max(1, range[1] - range[0]) - 6;
    const isRotated = slotWidth < Math.min(ROTATED_LABEL.minimumSlot, measureMaxWidth(ticks.map((tick) => tick.text)));
    for (const tick of ticks) tick.lines = wrapText(tick.text, isRotated ? ROTATED_LABEL.length : slotWidth);
    const labelHeight = Math.max(LINE_HEIGHT, ...ticks.map(({ lines }) => (isRotated ? measureMaxWidth(lines) : LINE_HEIGHT * lines.length)));
    return { normalize: sealbook._createScale([], { range }).normalize, ticks, isRotated, labelHeight };
  }

  // Draws the axes, and returns the functions `x` and `y` that map values to pixels, and the plot's dimensions.
  function drawAxes(svg, chart, allSeries, width, top, hasXLabel) {
    const rows = [...new Set(allSeries.flatMap((series) => series.y.filter((y) => typeof y === "string")))];
    const hasBars = allSeries.some((series) => series.style === "bars");
    const intervalBounds = allSeries.flatMap((series) => [...series.low, ...series.high]);
    const xs = allSeries.flatMap((series) => (series.style === "bars" ? series.stackEnds : series.x));
    const values = [...(rows.length ? xs : allSeries.flatMap((series) => series.y)), ...intervalBounds];
    const yScale = rows.length ? null : sealbook._createScale(values, { ...chart, range: chart._box?.slice(2) });
    const names = yScale ? yScale.ticks.map((tick) => [tick.text]) : rows.map((name) => wrapText(name, 0.42 * width));
    const maxLineCount = Math.max(1, ...names.map((lines) => lines.length));
    const rowHeight = Math.max(LINE_HEIGHT * maxLineCount + 6, hasBars ? 22 : Math.max(rows.length > 1 ? 24 : 34, 12 * allSeries[0].laneCount + 8));
    const bottom = top + (yScale ? Math.min(320, Math.max(220, 0.52 * width)) : rowHeight * rows.length);
    const yLabelLines = wrapText((chart.y_label ?? "") + (yScale && chart.log ? " (log scale)" : ""), Math.max(bottom - top, 60));
    const hasYLabel = yScale || chart.y_label;
    const left = Math.max(0, ...names.map(measureMaxWidth)) + (hasYLabel ? LINE_HEIGHT * yLabelLines.length + 14 : 12);
    const right = width - 14;
    const integerTicks = xs.length > 2 && xs.every((x) => x === null || Number.isInteger(x));
    const range = chart._box?.slice(0, 2);
    const xScale = chart._xNames
      ? createCategoryScale(chart._xNames, range, right - left)
      : createXScale(yScale ? xs : values, { zero: !yScale && (chart.zero || hasBars), integerTicks, range, log: chart._logX }, right - left);
    const labelTop = bottom + (chart._box ? ARROW_LENGTH : 0);
    const labelBottom = labelTop + (xScale.labelHeight ?? LINE_HEIGHT) - LINE_HEIGHT;
    const x = (value) => left + xScale.normalize(value) * (right - left);
    const y = (value) => (yScale ? bottom - yScale.normalize(value) * (bottom - top) : top + rowHeight * (rows.indexOf(value) + 0.5));
    const clampLabelCentre = (middle, size) => Math.max(size / 2, Math.min(middle, width - size / 2 - 1));

    const getGridColour = (value) => (value === 0 ? "var(--zero)" : "var(--grid)");
    for (const tick of xScale.ticks) {
      svg.append(createLine(x(tick.value), top, x(tick.value), bottom, yScale ? "var(--hairline)" : getGridColour(tick.value)));
      const lines = tick.lines ?? [tick.text];
      const transform = `translate(${x(tick.value) - (LINE_HEIGHT * (lines.length - 1)) / 2} ${labelTop + 5}) rotate(-90)`;
      svg.append(xScale.isRotated
        ? createParagraph(0, 0, "end", lines, { class: "tick", transform })
        : createParagraph(clampLabelCentre(x(tick.value), measureMaxWidth(lines)), labelTop + 12, "middle", lines, { class: "tick" }));
    }
    (yScale ? yScale.ticks.map((tick) => tick.value) : rows).forEach((value, i) => {
      if (yScale) svg.append(createLine(left, y(value), right, y(value), getGridColour(value)));
      svg.append(createParagraph(left - 6, y(value) - (LINE_HEIGHT * (names[i].length - 1)) / 2, "end", names[i]));
    });
    svg.append(createLine(left, bottom, right, bottom, "var(--edge)"));
    const xLabelLines = hasXLabel ? wrapText((chart.x_label ?? "") + (chart._logX ? " (log scale)" : ""), width - 4) : [];
    if (hasXLabel) svg.append(createParagraph(clampLabelCentre((left + right) / 2, measureMaxWidth(xLabelLines)), labelBottom + 31, "middle", xLabelLines));
    if (hasYLabel) svg.append(createParagraph(0, 0, "middle", yLabelLines, { transform: `translate(8 ${(top + bottom) / 2}) rotate(-90)` }));

    // A value without an interval is formatted with enough digits to distinguish it from the other values.
    const finite = values.filter(Number.isFinite);
    const formatValue = sealbook._createFormatter(null, finite.reduce((a, b) => Math.min(a, b), Infinity), finite.reduce((a, b) => Math.max(a, b), -Infinity));
    const bounds = chart._box && [left, right, top, bottom];
    return { x, y, rowHeight, formatValue, bounds, isHorizontal: !yScale, height: labelBottom + (hasXLabel ? 28 + LINE_HEIGHT * xLabelLines.length : 22) };
  }

  // Returns the two endpoints of the part of a segment within `bounds`, or an empty list (Liang-Barsky). An SVG clip
  // path is not enough, because renderers drop a line to a point that is 1e14 pixels away.
  function clipSegment(start, end, bounds) {
    const getDistance = ([px, py]) => Math.hypot(px - bounds[0], py - bounds[2]);
    if (getDistance(start) > getDistance(end)) return clipSegment(end, start, bounds).reverse(); // for precision
    let [entry, exit] = [0, 1];
    for (const axis of [0, 1]) {
      const [low, high, delta] = [bounds[2 * axis] - start[axis], bounds[2 * axis + 1] - start[axis], end[axis] - start[axis]];
      if (!delta && (low > 0 || high < 0)) return [];
      if (delta) [entry, exit] = [Math.max(entry, Math.min(low / delta, high / delta)), Math.min(exit, Math.max(low / delta, high / delta))];
    }
    const interpolate = (fraction) => (fraction === 1 ? end : start.map((value, axis) => value + fraction * (end[axis] - value)));
    return entry > exit ? [] : [entry, exit].map(interpolate);
  }

  // Returns the SVG path data for `points`. "h0" draws a dot for a point that has no finite neighbour.
  function formatPath(points, bounds) {
    let last = null;
    return points.map((point, i) => {
      if (!point.every(Number.isFinite)) return "";
      const previous = points[i - 1]?.every(Number.isFinite) ? points[i - 1] : null;
      const [start, end] = (bounds ? clipSegment(previous ?? point, point, bounds) : [previous, point]).map(String);
      if (!end) return "";
      const step = !previous ? `M${end}h0` : start === last ? `L${end}` : `M${start}L${end}`;
      last = end;
      return step;
    }).join("");
  }

  function drawOverflowArrows(series, box, { x, y }) {
    return sealbook._findOverflows(series, box).map((overflow) => {
      const transform = `translate(${x(overflow.x)} ${y(overflow.y)}) rotate(${(Math.atan2(overflow.dx, overflow.dy) * 180) / Math.PI})`;
      const attributes = { fill: "none", stroke: series.colour, "stroke-width": 2, "stroke-linecap": "round", "stroke-linejoin": "round" };
      return createSvgNode("path", { class: "overflow", d: `M0,0v${-ARROW_LENGTH}m-4,4l4,-4l4,4`, transform, ...attributes }, createTooltip(series.label));
    });
  }

  function drawSeries(series, { x, y, rowHeight, formatValue, bounds, isHorizontal }) {
    const group = createSvgNode("g", { "data-series": series.label });
    const shift = !isHorizontal ? 0 : series.faint ? 8 : (rowHeight - 8) * ((series.lane + 0.5) / series.laneCount - 0.5);
    const points = series.x.map((value, i) => [x(value), y(series.y[i]) + (series.style === "bars" ? 0 : shift)]);
    const isVisible = points.map((point) => point.every(Number.isFinite) && (!bounds || clipSegment(point, point, bounds).length));
    const stroke = { "stroke-width": series.hasMarkers ? 2 : 1.4, "stroke-linecap": "round" };
    if (series.style === "line") {
      const attributes = { fill: "none", stroke: series.colour, "stroke-dasharray": series.dash, ...stroke };
      group.append(createSvgNode("path", { d: formatPath(points, bounds), ...attributes }, createTooltip(series.tips[0] || series.label)));
    }
    if (!series.hasMarkers && !series.low.length) return group;
    points.forEach(([px, py], i) => {
      if (!isVisible[i]) return;
      const [low, high] = [series.low[i] ?? null, series.high[i] ?? null];
      const [a, b] = [low, high].map(isHorizontal ? x : y);
      const hasInterval = Number.isFinite(a + b);
      if (hasInterval) group.append(isHorizontal ? createLine(a, py, b, py, series.colour, stroke) : createLine(px, a, px, b, series.colour, stroke));
      if (!series.hasMarkers) return;
      const [from, to] = series.style === "bars" ? [x(series.stackEnds[i] - series.x[i]), x(series.stackEnds[i])] : [];
      const mark = series.style === "bars"
        ? createSvgNode("rect", { x: Math.min(from, to), y: py - 8, width: Math.abs(to - from), height: 16, fill: series.colour })
        : createMarker(series, px, py);
      const name = [series.label, isHorizontal && series.y[i], series.tips[i] ?? series.tips[0]].filter(Boolean).join(", ");
      const value = isHorizontal ? series.x[i] : series.y[i];
      const valueText = hasInterval ? sealbook.estimate(value, low, high) : formatValue(value);
      mark.append(createTooltip(`${name}${name && ": "}${isHorizontal ? "" : `${sealbook.number(series.x[i])}, `}${valueText}`));
      group.append(mark);
    });
    return group;
  }

  function drawChart(chart, width, hasTitle = false) {
    const allSeries = styleSeries(chart);
    const stacked = new Map();
    for (const series of allSeries.filter(({ style }) => style === "bars")) {
      series.stackEnds = series.y.map((row, i) => stacked.set(row, (stacked.get(row) ?? 0) + series.x[i]).get(row));
    }
    const name = [chart.title, chart.view].filter(Boolean).join(": ");
    const svg = createSvgNode("svg", { role: "img", "aria-label": name, "font-family": FONT, "font-size": 12 });
    const top = drawLegend(svg, allSeries, width, hasTitle ? drawHeading(svg, chart, width) : 0) + 6 + (chart._box ? ARROW_LENGTH : 0);
    // On the page, an interval plot that is named after its only quantity needs no label under it.
    const axes = drawAxes(svg, chart, allSeries, width, top, hasTitle || chart.x_label !== chart.title);
    for (const series of [...allSeries.filter((s) => s.faint), ...allSeries.filter((s) => !s.faint)]) {
      svg.appendChild(drawSeries(series, axes)).append(...(chart._box ? drawOverflowArrows(series, chart._box, axes) : []));
    }
    const caption = chart._caption ? wrapText(chart._caption, width) : [];
    if (caption.length) svg.append(createParagraph(0, axes.height + LINE_HEIGHT / 2, "start", caption, { class: "caption" }));
    const height = axes.height + LINE_HEIGHT * caption.length;
    return sealbook._populateNode(svg, { width, height, viewBox: `0 0 ${width} ${height}` }, []);
  }

  // Returns a standalone SVG of `chart`: titled, on white, and independent of the window's width and theme.
  function drawForExport(chart) {
    const { margin } = EXPORT_SIZE;
    const svg = drawChart(chart, EXPORT_SIZE.width - 2 * margin, true);
    const [width, height] = [EXPORT_SIZE.width, Math.ceil(svg.getAttribute("height")) + 2 * margin];
    sealbook._populateNode(svg, { width, height, viewBox: `${-margin} ${-margin} ${width} ${height}` }, []);
    svg.prepend(createSvgNode("rect", { x: -margin, y: -margin, width, height, fill: "#fff" }));
    const probe = document.body.appendChild(sealbook.element("span", { "data-theme": "light", hidden: "" }));
    for (const attribute of ["fill", "stroke"]) {
      for (const mark of svg.querySelectorAll(`[${attribute}^="var("]`)) {
        probe.style.color = mark.getAttribute(attribute);
        mark.setAttribute(attribute, getComputedStyle(probe).color);
      }
    }
    probe.remove();
    return svg;
  }

  async function saveChart(chart, format) {
    const svg = drawForExport(chart);
    let href = `data:image/svg+xml;charset=utf-8,${encodeURIComponent(new XMLSerializer().serializeToString(svg))}`;
    if (format === "png") {
      const image = sealbook.element("img", { src: href });
      await image.decode();
      const canvas = sealbook.element("canvas", { width: EXPORT_SIZE.scale * image.width, height: EXPORT_SIZE.scale * image.height });
      canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
      href = canvas.toDataURL();
    }
    const stem = svg.getAttribute("aria-label").toLowerCase().match(/[\p{L}\p{N}_]+/gu)?.join("-").slice(0, 100) ?? "figure";
    sealbook.element("a", { href, download: `${stem}.${format}` }).click();
  }

  function mountFigure(figure) {
    const { element } = sealbook;
    const view = { plot: element("div"), note: element("span"), width: 0 };
    const buttons = ["svg", "png"].map((format) => {
      const button = element("button", { type: "button", "aria-label": `Save as ${format.toUpperCase()}` }, format.toUpperCase());
      button.addEventListener("click", () => saveChart(view.chart, format));
      return button;
    });
    figure.append(view.plot, element("figcaption", { class: "note" }, view.note, element("span", { class: "save" }, ...buttons)));
    view.redraw = () => {
      view.width = view.plot.clientWidth;
      if (view.width) view.plot.replaceChildren(drawChart(view.chart, view.width));
    };
    // Redrawing changes the height, so defer it to the next frame to avoid a ResizeObserver loop.
    new ResizeObserver(() => requestAnimationFrame(() => view.plot.clientWidth !== view.width && view.redraw())).observe(view.plot);
    return view;
  }

  sealbook._saveChart = saveChart;
  const views = new WeakMap();
  return (figure, chart) => {
    if (!views.has(figure)) views.set(figure, mountFigure(figure));
    const view = Object.assign(views.get(figure), { chart });
    view.note.textContent = chart.note ?? "";
    view.redraw();
  };
})();
