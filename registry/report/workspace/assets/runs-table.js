// The table of runs. Rows are reused and updated in place, so that an update does not lose the focus or a click.
sealbook._RunsTable = class {
  static PAGE_SIZE = 100;

  // `handlers` has sort(column), pick(key), hide(key) and hover(key or null). `getJobUrl(job)` is optional.
  constructor(handlers, getJobUrl) {
    const { element } = sealbook;
    Object.assign(this, { handlers, getJobUrl, rows: new Map(), limit: sealbook._RunsTable.PAGE_SIZE });
    this.head = element("tr");
    this.body = element("tbody");
    this.moreButton = sealbook._createButton("Show more", "Show more runs", () => {
      this.limit += 2 * sealbook._RunsTable.PAGE_SIZE;
      this.render(...this.lastArguments);
    });
    this.empty = element("p", { class: "empty" }, "No run passes the filter.");
    const table = element("table", { class: "runs" }, element("thead", {}, this.head), this.body);
    this.root = element("div", { class: "scroll", role: "region", "aria-label": "Runs" }, table, this.empty, this.moreButton);
    this.body.addEventListener("pointerleave", () => handlers.hover(null));
    this.body.addEventListener("focusout", () => handlers.hover(null));
    this.body.addEventListener("keydown", (event) => this.moveFocus(event));
  }

  render(data, selection, view) {
    this.lastArguments = [data, selection, view];
    const focused = this.root.contains(document.activeElement) && document.activeElement;
    const getBuiltinColumn = (key) => data.columns.filter((column) => column.kind === "builtin" && column.key === key);
    const getColumnIfVaries = (key, defaultValue) => (data.runs.some((run) => run.cells.get(key) !== defaultValue) ? getBuiltinColumn(key) : []);
    const sortedMetric = selection.order.column.kind === "metric" && !selection.metrics.includes(selection.order.column) ? [selection.order.column] : [];
    const [firstMetric, ...otherMetrics] = [...sortedMetric, ...selection.metrics];
    const params = data.columns.filter((column) => column.kind === "param");
    const stage = getColumnIfVaries("stage", data.runs[0]?.cells.get("stage"));
    const columns = [...getColumnIfVaries("status", "done"), ...stage, firstMetric, ...params, ...otherMetrics, ...getBuiltinColumn("seconds")].filter(Boolean);
    const isNumeric = columns.map(({ label }) => data.runs.some((run) => typeof run.cells.get(label) === "number"));

    const layoutKey = JSON.stringify([columns.map(({ label }) => label), isNumeric]);
    if (layoutKey !== this.layoutKey) {
      this.layoutKey = layoutKey;
      for (const row of this.rows.values()) row.replaceChildren(row.cells[0]);
      this.headings = [...getBuiltinColumn("job_id"), ...columns].map((column, i) => [column, this.createHeaderCell(column, isNumeric[i - 1])]);
      this.head.replaceChildren(...this.headings.map(([, cell]) => cell));
    }
    for (const [{ label }, cell] of this.headings) {
      cell.setAttribute("aria-sort", label !== selection.order.column.label ? "none" : selection.order.descending ? "descending" : "ascending");
    }
    const rows = selection.filteredRuns.slice(0, this.limit).map((run) => {
      if (!this.rows.has(run.key)) this.rows.set(run.key, this.createRow(run));
      const row = this.rows.get(run.key);
      if (row.cells.length === 1) row.append(...isNumeric.map((flag) => sealbook.element("td", { class: flag ? "number" : "" }, sealbook.element("span"))));
      return this.updateRow(row, run, columns, selection.getStyle(run), view);
    });
    if (rows.length !== this.body.rows.length || rows.some((row, i) => row !== this.body.rows[i])) this.body.replaceChildren(...rows);
    if (focused && focused !== document.activeElement) focused.focus({ preventScroll: true });
    this.moreButton.hidden = selection.filteredRuns.length <= this.limit;
    this.empty.hidden = rows.length > 0;
  }

  createHeaderCell(column, isNumeric) {
    const title = column.label === "job_id" ? "run" : column.title;
    const button = sealbook._createButton(title, `Sort by ${title}`, () => this.handlers.sort(column));
    return sealbook.element("th", { scope: "col", class: `${column.kind}${isNumeric ? " number" : ""}` }, button);
  }

  createRow(run) {
    const { element } = sealbook;
    const pick = element("input", { type: "checkbox", "aria-label": `Pick run ${run.key}` });
    pick.addEventListener("change", () => this.handlers.pick(run.key));
    const hide = sealbook._createButton(element("span", { class: "swatch" }), `Hide run ${run.key}`, () => this.handlers.hide(run.key));
    hide.title = "Hide or show its curves";
    const name = this.getJobUrl ? element("a", { href: this.getJobUrl(run.job) }) : element("span");
    const first = element("th", { scope: "row" }, element("div", {}, pick, hide, name));
    const row = element("tr", { "data-run": run.key }, first);
    for (const event of ["pointerenter", "focusin"]) row.addEventListener(event, () => this.handlers.hover(run.key));
    return row;
  }

  updateRow(row, run, columns, style, view) {
    const setText = (node, text) => node.textContent === text || (node.textContent = text);
    const [pick, hide, name] = row.cells[0].firstChild.children;
    pick.checked = style.isPicked;
    hide.setAttribute("aria-pressed", view.hidden.has(run.key));
    row.style.setProperty("--run", style.colour);
    setText(name, `#${run.key} ${view.names.get(run.key) ?? ""}`.trim());
    columns.forEach(({ label, kind }, i) => {
      const [value, cell] = [run.cells.get(label), row.cells[i + 1].firstChild];
      const text = kind === "metric" ? sealbook._formatMetric(value) : label === "seconds" && value !== null ? value.toFixed(1) : String(value ?? "");
      setText(cell, text);
      cell.title = value ?? "";
      if (label === "status") cell.className = `status ${value}`;
    });
    return row;
  }

  highlightRun(key) {
    this.body.querySelector(".lit")?.classList.remove("lit");
    this.rows.get(key)?.classList.add("lit");
  }

  // The up and down arrow keys move the focus to the same control in the adjacent row.
  moveFocus(event) {
    const row = event.target.closest("tr");
    const next = { ArrowDown: row.nextElementSibling, ArrowUp: row.previousElementSibling }[event.key];
    if (!next) return;
    event.preventDefault();
    next.querySelector(event.target.localName).focus();
  }
};
