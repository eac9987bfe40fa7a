// The charts beside the table: a curve card for each selected metric, and a scatter plot.
sealbook._RunsCharts = class {
  // `handlers` has the cards' callbacks, but `zoom` and `log` first take the metric's label ("" for the scatter plot).
  constructor(source, handlers) {
    const { element } = sealbook;
    Object.assign(this, { source, handlers, cards: new Map() });
    this.scatter = new sealbook._ScatterCard(this.bindHandlers(""));
    this.empty = element("p", { class: "card empty" });
    this.root = element("div", { class: "charts" }, this.scatter.root, this.empty);
  }

  bindHandlers(name) {
    const { handlers } = this;
    return { ...handlers, zoom: (box) => handlers.zoom(name, box), log: () => handlers.log(name) };
  }

  // Returns a promise that resolves when all charts are drawn. Picked runs are drawn last, so that they are on top.
  render(data, selection, view) {
    const filterVisible = (runs) => runs.filter((run) => !view.hidden.has(run.key));
    const unpicked = filterVisible(selection.filteredRuns).filter((run) => !selection.picked.includes(run));
    const filterWithCurves = (runs) => runs.filter((run) => run.attempt !== null);
    const drawnRuns = [...filterWithCurves(unpicked).slice(0, this.source.curveLimit).reverse(), ...filterWithCurves(filterVisible(selection.picked))];
    this.omittedCount = Math.max(0, filterWithCurves(unpicked).length - this.source.curveLimit);
    const lines = drawnRuns.map((run) => {
      const style = selection.getStyle(run);
      return { ...style, width: style.isPicked ? 2.5 : 1.4, attempt: run.attempt, version: run.version };
    });

    const note = this.omittedCount &&
      `${this.omittedCount} more ${this.omittedCount > 1 ? "runs" : "run"} of the table ${this.omittedCount > 1 ? "are" : "is"} not drawn.`;

    const curveColumns = selection.metrics.filter((column) => column.isCurve);
    for (const [label, card] of this.cards) {
      if (curveColumns.some((column) => column.label === label)) continue;
      card.plot.remove();
      card.root.remove();
      this.cards.delete(label);
    }
    const drawings = curveColumns.map(({ label, title, key }, i) => {
      const fetchCurves = (attempts, steps) => this.source.fetchCurves(key, attempts, steps);
      if (!this.cards.has(label)) this.cards.set(label, new sealbook._CurveCard(title, fetchCurves, this.bindHandlers(label)));
      const card = this.cards.get(label);
      if (this.root.children[i] !== card.root) this.root.children[i].before(card.root);
      return card.render({ lines, log: view.log.has(label), smoothing: view.smoothing, zoom: view.zooms.get(label), note });
    });
    const axes = { x: view.x, y: view.y, log: view.log.has(""), zoom: view.zooms.get("") };
    drawings.push(this.scatter.render(data, selection, [...unpicked, ...filterVisible(selection.picked)], axes));

    const hasMetrics = data.columns.some((column) => column.kind === "metric");
    this.empty.hidden = curveColumns.length > 0 || !this.scatter.root.hidden;
    this.empty.textContent = hasMetrics
      ? "There is no curve to draw. A metric has one once a job has logged it at two steps."
      : 'Nothing is logged here yet. Curves appear as jobs call job.log({"loss": loss}, step=step).';
    return Promise.all(drawings);
  }

  highlightRun(key) {
    for (const card of [this.scatter, ...this.cards.values()]) card.plot.highlightRun(key);
  }
};
