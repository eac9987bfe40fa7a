// A card with a scatter plot of a metric against a parameter, with one dot for each run.
sealbook._ScatterCard = class extends sealbook._Card {
  // `handlers` has the callbacks of `_Card`, and change(settings).
  constructor(handlers) {
    const createAxisMenu = (axis, label) => {
      const select = sealbook.element("select", { "aria-label": label, autocomplete: "off" });
      select.addEventListener("input", () => {
        handlers.change({ [axis]: select.value });
        handlers.zoom(null);
      });
      return select;
    };
    const menus = { y: createAxisMenu("y", "Metric to plot"), x: createAxisMenu("x", "Parameter to plot") };
    super("a metric by a parameter", [menus.y, " by ", menus.x], handlers);
    this.menus = menus;
    this.root.dataset.scatter = "";
  }

  // `view` has the labels `x` and `y`, which may be empty, and `log` and `zoom`.
  render(data, selection, runs, view) {
    const { listDistinctValues, isMissing } = sealbook._selection;
    const [params, metrics] = ["param", "metric"].map((kind) => data.columns.filter((column) => column.kind === kind));
    this.root.hidden = !params.length || !metrics.length;
    if (this.root.hidden) return null;
    const x = this.selectColumn("x", params, view.x);
    const y = this.selectColumn("y", metrics, view.y, selection.order.column.label, selection.metrics[0]?.label);
    const values = listDistinctValues(data.runs, x.label);
    const isNumeric = values.every((value) => typeof value === "number");
    // Values such as 0.001, 0.01 and 0.1 call for a log axis, and 1, 2, ... 200 do not.
    const logX = isNumeric && values[0] > 0 && values.at(-1) >= 100 * values[0] && values[values.length >> 1] < values.at(-1) / 4;
    const indexByValue = new Map(values.map((value, i) => [value, i]));
    const [marks, undrawable] = [[], []];
    for (const run of runs) {
      const [xValue, yValue, style] = [run.cells.get(x.label), run.cells.get(y.label) ?? null, selection.getStyle(run)];
      if (isMissing(xValue) || yValue === null) continue;
      const mark = { ...style, x: [isNumeric ? xValue : indexByValue.get(xValue)], width: style.isPicked ? 11 : 7 };
      if (typeof yValue === "number" && !(view.log && yValue <= 0)) marks.push({ ...mark, y: [yValue] });
      else undrawable.push({ ...mark, y: [yValue === "-inf" || yValue <= 0 ? -Infinity : Infinity] });
    }
    const xRange = isNumeric ? sealbook._getPaddedRange([...marks, ...undrawable].map((mark) => mark.x[0]), logX) : [-0.5, values.length - 0.5];
    const xNames = isNumeric ? null : values.map(String);
    const missingCount = runs.length - marks.length - undrawable.length;
    const notes = [missingCount && `${missingCount} ${missingCount > 1 ? "runs have" : "run has"} no ${x.title} or no ${y.title}.`];
    const scene = { marks, undrawable, dots: true, logX, logY: view.log, xLabel: x.title, yLabel: y.title, xNames };
    return this.draw(scene, xRange, view.zoom, notes);
  }

  // Selects and returns the column of `axis`: the first that `preferredLabels` names, or else the first of `columns`.
  selectColumn(axis, columns, ...preferredLabels) {
    const selected = preferredLabels.map((label) => columns.find((column) => column.label === label)).find(Boolean) ?? columns[0];
    sealbook._updateSelect(this.menus[axis], columns.map(({ label, title }) => [label, title]), selected.label);
    return selected;
  }
};
