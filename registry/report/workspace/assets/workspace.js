// A stage's runs in a table, linked to their curves. `source` has `fetchCurves(metric, attempts, step range or null)`
// and `curveLimit`, and optionally `getJobUrl(job)` and `getCompareUrl(jobs)`. `this.view` holds the user's settings.
// They are parsed from `query`, and `saveQuery` receives the new query after each change.
sealbook._Workspace = class {
  static MAX_LISTED_METRICS = 200;

  constructor(root, source, query = new URLSearchParams(), saveQuery = () => {}) {
    const { element } = sealbook;
    Object.assign(this, { root, source, saveQuery, view: this.parseQuery(query) });
    const handlers = {
      change: (settings) => this.updateView(settings),
      pick: (key) => this.toggleSetting("picked", key),
      hide: (key) => this.toggleSetting("hidden", key),
      hover: (key) => [this.table, this.charts].forEach((component) => component.highlightRun(key)),
      zoom: (name, box) => this.setMapEntry("zooms", name, box?.map((end) => Number(end.toPrecision(12)))),
      log: (name) => {
        this.view.zooms.delete(name);
        this.toggleSetting("log", name);
      },
      sort: (column) => {
        const { order } = this.selection;
        this.updateView({ sort: column.label, descending: column.label === order.column.label ? !order.descending : sealbook._selection.isHigherBetter(column) });
      },
    };
    this.table = new sealbook._RunsTable(handlers, source.getJobUrl);
    this.charts = new sealbook._RunsCharts(source, handlers);
    this.count = element("span", { class: "count" });
    this.problem = element("p", { class: "problem", role: "status" });
    this.legend = element("div", { class: "colour-key" });
    this.picks = element("ul", { class: "picks", "aria-label": "Picked runs" });
    this.actions = {
      compare: element("a", { class: "button" }, "Compare"),
      clear: sealbook._createButton("Clear", "Unpick all runs", () => {
        this.updateView({ picked: new Set() });
        this.table.root.querySelector("input")?.focus({ preventScroll: true });
      }),
      unhide: sealbook._createButton("", "Show the hidden runs", () => this.updateView({ hidden: new Set() })),
    };
    const { compare, clear, unhide } = this.actions;
    this.pickBar = element("div", { class: "pick-bar" }, this.picks, compare, clear);
    const list = element("div", { class: "card list" }, element("div", { class: "list-head" }, this.count, unhide), this.table.root);
    const panes = element("div", { class: "panes" }, element("div", { class: "drawn" }, this.pickBar, this.legend, this.charts.root), list);
    root.classList.add("workspace");
    root.replaceChildren(this.createToolbar(), this.problem, panes);
    sealbook._onThemeChange(() => this.render());
  }

  createToolbar() {
    const { element } = sealbook;
    const createField = (name, control, toSettings) => {
      control.setAttribute("autocomplete", "off");
      control.addEventListener("input", () => this.updateView(toSettings(control.value)));
      return element("label", {}, element("span", {}, name), control);
    };
    const search = element("input", { type: "search", placeholder: "lr<0.01 status=done", value: this.view.filter, spellcheck: false });
    const smoothing = element("input", { type: "range", min: 0, max: 0.99, step: 0.01, value: this.view.smoothing });
    this.colourMenu = element("select");
    this.metricSearch = element("input", { type: "search", placeholder: "Find a metric", "aria-label": "Find a metric" });
    this.metricList = element("div");
    this.metricSearch.addEventListener("input", () => this.renderMetricList());
    const menu = element("details", { class: "menu" }, element("summary", {}, "Metrics"), element("div", { class: "card" }, this.metricSearch, this.metricList));
    menu.addEventListener("toggle", () => menu.open && this.renderMetricList());
    menu.addEventListener("keydown", (event) => {
      if (event.key !== "Escape") return;
      menu.open = false;
      menu.firstChild.focus();
    });
    document.addEventListener("pointerdown", (event) => menu.contains(event.target) || (menu.open = false));
    return element("div", { class: "toolbar" },
      createField("Filter", search, (filter) => ({ filter })),
      createField("Colour by", this.colourMenu, (colour) => ({ colour })),
      createField("Smoothing", smoothing, (weight) => ({ smoothing: Number(weight) })),
      menu);
  }

  renderMetricList() {
    const { element } = sealbook;
    const needle = this.metricSearch.value.toLowerCase();
    const matches = this.data.columns.filter(({ kind, title }) => kind === "metric" && title.toLowerCase().includes(needle));
    const boxes = matches.slice(0, sealbook._Workspace.MAX_LISTED_METRICS).map(({ label, title }) => {
      const box = element("input", { type: "checkbox" });
      box.checked = this.selection.metrics.some((column) => column.label === label);
      box.addEventListener("change", () => {
        const others = this.selection.metrics.map((column) => column.label).filter((other) => other !== label);
        this.updateView({ metrics: box.checked ? [...others, label] : others });
      });
      return element("label", {}, box, title);
    });
    const hint = !matches.length ? "None found." : matches.length > boxes.length ? `Type to find the other ${matches.length - boxes.length}.` : "";
    this.metricList.replaceChildren(...boxes, element("p", { class: "note" }, hint));
  }

  loadRuns(payload) {
    this.data = sealbook._selection.parseRuns(payload);
    return this.render();
  }

  // Merges the changed runs in `payload` and renders. Returns null if they have a new column, which requires a reload.
  updateRuns(payload) {
    const { columns, runs } = sealbook._selection.parseRuns(payload);
    const mutableColumns = columns.filter((column) => column.kind !== "param");
    const columnsByLabel = new Map(this.data.columns.map((column) => [column.label, column]));
    if (mutableColumns.some(({ label, kind, isCurve }) => columnsByLabel.get(label)?.kind !== kind || (isCurve && !columnsByLabel.get(label).isCurve))) return null;
    const byKey = new Map(this.data.runs.map((run) => [run.key, run]));
    const changed = runs.filter(({ key, version }) => byKey.get(key).version !== version);
    for (const { key, cells, attempt, version } of changed) {
      const run = Object.assign(byKey.get(key), { attempt, version });
      for (const { label, kind } of columnsByLabel.values()) if (kind !== "param") run.cells.set(label, cells.get(label) ?? null);
    }
    return changed.length ? this.render() : Promise.resolve();
  }

  toggleSetting(setting, key) {
    if (!this.view[setting].delete(key)) this.view[setting].add(key);
    this.updateView();
  }

  setMapEntry(setting, key, value) {
    if (value) this.view[setting].set(key, value);
    else this.view[setting].delete(key);
    this.updateView();
  }

  updateView(settings = {}) {
    Object.assign(this.view, settings);
    this.saveQuery(this.serializeView());
    this.render().catch((error) => (this.problem.textContent = error.message));
  }

  async render() {
    const { data, view } = this;
    const selection = (this.selection = sealbook._selection.selectRuns(data, view));
    this.root.setAttribute("aria-busy", true);
    this.table.render(data, selection, view);
    const drawing = this.charts.render(data, selection, view);
    this.renderControls(selection);
    await drawing;
    if (selection === this.selection) this.root.setAttribute("aria-busy", false);
  }

  renderControls(selection) {
    const { element } = sealbook;
    const { data, view } = this;
    const [totalCount, filteredCount] = [data.runs.length, selection.filteredRuns.length].map((n) => n.toLocaleString("en-US"));
    this.count.textContent = `${totalCount === filteredCount ? totalCount : `${filteredCount} of ${totalCount}`} ${totalCount === "1" ? "run" : "runs"}`;
    this.problem.textContent = selection.problems.join(" ");
    this.actions.unhide.textContent = `Show ${view.hidden.size} hidden`;
    this.actions.unhide.hidden = !view.hidden.size;

    const colourColumns = data.columns.filter((column) =>
      column.kind === "param" || column.label === "status" || selection.metrics.includes(column) || column === selection.colourBy);
    const colourOptions = [...(selection.isByPick ? [["", "picked runs"]] : []), ["run", "run"], ...colourColumns.map(({ label, title }) => [label, title])];
    sealbook._updateSelect(this.colourMenu, colourOptions, selection.isByPick ? "" : (selection.colourBy?.label ?? "run"));

    const createSwatch = (colour) => element("span", { class: "swatch", style: `--run: ${colour}` });
    const formatLegendValue = (value) => (selection.colourBy.kind === "metric" ? sealbook._formatMetric(value) : String(value));
    const entries = selection.legend.map(([value, colour]) => element("span", {}, createSwatch(colour), formatLegendValue(value)));
    const limitNote = this.charts.omittedCount && this.charts.cards.size
      ? `Curves of the first ${this.source.curveLimit} runs in the table, and of picked ones.`
      : "";
    this.legend.replaceChildren(entries.length ? element("strong", {}, selection.colourBy.title) : "", ...entries, element("span", { class: "note" }, limitNote));
    this.renderPicks(selection, createSwatch);
  }

  renderPicks({ picked, getStyle }, createSwatch) {
    const { element } = sealbook;
    const pickedKeys = String(picked.map((run) => run.key));
    if (pickedKeys !== this.pickedKeys) {
      this.pickedKeys = pickedKeys;
      this.picks.replaceChildren(...picked.map(({ key, paramText }) => {
        const attributes = { "aria-label": `Name of run ${key}`, title: "Type to name this run", autocomplete: "off" };
        const name = element("input", { ...attributes, placeholder: paramText || "name", value: this.view.names.get(key) ?? "" });
        name.addEventListener("input", () => this.setMapEntry("names", key, name.value));
        const unpick = sealbook._createButton("×", `Unpick run ${key}`, () => this.toggleSetting("picked", key));
        return element("li", {}, createSwatch("inherit"), `#${key}`, name, unpick);
      }));
    }
    picked.forEach((run, i) => this.picks.children[i].style.setProperty("--run", getStyle(run).colour));
    const jobs = [...new Set(picked.map((run) => run.job))];
    this.pickBar.hidden = !picked.length;
    this.actions.compare.hidden = !this.source.getCompareUrl || jobs.length < 2;
    if (this.source.getCompareUrl) this.actions.compare.href = this.source.getCompareUrl(jobs);
  }

  parseQuery(query) {
    const parseKeys = (name) => new Set(query.get(name)?.split(",").filter(Boolean));
    const parsePairs = (name) => query.getAll(name).map((pair) => [pair.slice(0, pair.indexOf(":")), pair.slice(pair.indexOf(":") + 1)]);
    const zooms = parsePairs("zoom").map(([box, name]) => [name, box.split(",").map(Number)]);
    const [filter, sort, colour, x, y] = ["filter", "sort", "colour", "x", "y"].map((name) => query.get(name) ?? "");
    return {
      filter, sort, colour, x, y, descending: query.has("descending"),
      smoothing: Math.min(0.99, Math.max(0, Number(query.get("smoothing")) || 0)),
      metrics: query.has("metric") ? query.getAll("metric") : null,
      picked: parseKeys("pick"), hidden: parseKeys("hide"), log: new Set(query.getAll("log")), names: new Map(parsePairs("name")),
      zooms: new Map(zooms.filter(([, box]) => box.length === 4 && box.every(Number.isFinite))),
    };
  }

  serializeView() {
    const { filter, sort, colour, x, y, smoothing, descending, metrics, picked, hidden, log, names, zooms } = this.view;
    const scalarSettings = { filter, sort, descending: descending && 1, colour, smoothing, x, y, pick: String([...picked]), hide: String([...hidden]) };
    return new URLSearchParams([
      ...Object.entries(scalarSettings).filter(([, value]) => value),
      ...(metrics?.length === 0 ? [""] : (metrics ?? [])).map((label) => ["metric", label]),
      ...[...log].map((label) => ["log", label]),
      ...[...names].map(([key, name]) => ["name", `${key}:${name}`]),
      ...[...zooms].map(([label, box]) => ["zoom", `${box}:${label}`]),
    ]);
  }
};
