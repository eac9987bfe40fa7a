// Computes what to display from a stage's runs and a view's settings: the filtered runs, their order, names and
// colours.
sealbook._selection = (() => {
  const CATEGORICAL_COLOURS = ["#3b82d6", "#e8762c", "#1fa37a", "#c658a8", "#c9a227", "#8268e0", "#2bb3d1", "#dc4c54", "#7f9a3c", "#a9765a"];
  const GRADIENT_STOPS = [[59, 110, 222], [31, 163, 154], [217, 165, 33], [220, 76, 84]];
  const GREY = "#8b95a1";
  const DEFAULT_METRIC_COUNT = 6;
  const HIGHER_IS_BETTER = /acc|correct|score|reward|(?<![a-z])(auc|f1|r2|iou|bleu|precision|recall)(?![a-z])/i;
  const LOWER_IS_BETTER = /loss(?!less)|perplexity|grad.*norm|(?<![a-z])(err|errors?|nll|ppl|ce|kl|bpc|r?mse|mae|wer|cer|fid)(?![a-z])/i;
  const FILTER_TERM = /\s*(?:("[^"]*"|[^\s<>=!"]+)\s*(<=|>=|!=|==?|<|>)\s*("[^"]*"|[^\s"]*)|("[^"]*"?|\S+))/g;
  const OPERATORS = { "<": (c) => c < 0, "<=": (c) => c <= 0, ">": (c) => c > 0, ">=": (c) => c >= 0, "=": (c) => !c, "==": (c) => !c, "!=": Boolean };

  const stripQuotes = (text) => text.replace(/^"|"$/g, "");
  const isHigherBetter = ({ kind, label }) => kind === "metric" && HIGHER_IS_BETTER.test(label) && !/loss|err/i.test(label);
  // Returns 1 if higher values of the metric `label` are better, -1 if lower ones are, and 0 if its name implies
  // neither.
  const getDirection = (label) => isHigherBetter({ kind: "metric", label }) - LOWER_IS_BETTER.test(label);
  const isMissing = (value) => value === null || value === undefined || value === "nan";
  const parseInfinity = (value) => (value === "inf" ? Infinity : value === "-inf" ? -Infinity : value);
  function compareValues(first, second) {
    const [a, b] = [parseInfinity(first), parseInfinity(second)];
    const isText = [a, b].map((value) => typeof value === "string");
    return isText[0] - isText[1] || (a < b ? -1 : a > b ? 1 : 0);
  }

  function interpolateColour(fraction) {
    const position = fraction * (GRADIENT_STOPS.length - 1);
    const i = Math.min(Math.floor(position), GRADIENT_STOPS.length - 2);
    return `rgb(${GRADIENT_STOPS[i].map((from, c) => Math.round(from + (position - i) * (GRADIENT_STOPS[i + 1][c] - from))).join(", ")})`;
  }

  function parseRuns({ columns, rows, attempts, points }) {
    const params = columns.filter((column) => column.kind === "param");
    const runs = rows.map((row, i) => {
      const cells = new Map(columns.map((column, index) => [column.label, row[index]]));
      const key = [cells.get("job_id"), cells.get("trial")].filter((part) => !isMissing(part)).join(".");
      const paramLabels = params.filter(({ label }) => cells.get(label) !== null).map(({ label, title }) => `${title}=${cells.get(label)}`);
      const version = [attempts[i], cells.get("status"), points[i]].join(); // changes whenever the curves change
      return { key, cells, version, job: cells.get("job_id"), attempt: attempts[i], paramText: paramLabels.join(" ") };
    });
    return { columns, runs };
  }

  // Parses the filter `text` into a predicate and a list of problems. A run must satisfy every term such as `lr<0.01`
  // or `status=failed`, and match one of any IDs such as `#12 #13`. Any other word must occur in the run's text.
  function parseFilter(text, { columns, runs }, names) {
    const [problems, jobs] = [[], new Set()];
    const tests = [...text.matchAll(FILTER_TERM)].map(([, name, operator, operand, word]) => {
      if (word) {
        const needle = stripQuotes(word).toLowerCase();
        if (/^#\d+$/.test(needle)) {
          jobs.add(Number(needle.slice(1)));
          return (run) => jobs.has(run.job);
        }
        return (run) => [run.paramText, run.cells.get("status"), names.get(run.key) ?? ""].join(" ").toLowerCase().includes(needle);
      }
      const column = columns.find(({ label }) => label === stripQuotes(name)) ??
        columns.find(({ label }) => label.toLowerCase() === stripQuotes(name).toLowerCase());
      if (!column) problems.push(`No column is named "${stripQuotes(name)}". Parameters that do not vary have none, and a name with a space needs quotes.`);
      if (!column || !operand) return () => true;
      const [bound, number] = [stripQuotes(operand).toLowerCase(), Number(operand)];
      const hasText = runs.some((run) => !isMissing(run.cells.get(column.label)) && typeof parseInfinity(run.cells.get(column.label)) === "string");
      if (/[<>]/.test(operator) && Number.isNaN(number) && !hasText) problems.push(`"${bound}" is not a number.`);
      return (run) => {
        const value = run.cells.get(column.label);
        const isNumeric = typeof parseInfinity(value) === "number" && !Number.isNaN(number);
        if (isMissing(value) && /[<>]/.test(operator)) return false;
        return OPERATORS[operator](isNumeric ? compareValues(value, number) : compareValues(String(value).toLowerCase(), bound));
      };
    });
    return { problems, test: (run) => tests.every((test) => test(run)) };
  }

  // Sorts as `sealbook runs` does: complete runs first, then those that stopped early, then those without a value.
  function sortRuns(runs, { column, descending }) {
    const getValue = (run) => run.cells.get(column.label);
    const getSortGroup = (run) => (isMissing(getValue(run)) ? 2 : column.kind === "metric" && ["failed", "pending", "diverged"].includes(run.cells.get("status")));
    return runs.toSorted((a, b) =>
      getSortGroup(a) - getSortGroup(b) || (getSortGroup(a) === 2 ? 0 : compareValues(getValue(a), getValue(b)) * (descending ? -1 : 1)));
  }

  const listDistinctValues = (runs, label) => [...new Set(runs.map((run) => run.cells.get(label)))].filter((v) => !isMissing(v)).sort(compareValues);

  // Numbers are coloured by rank, so that 0.001, 0.01 and 0.1 are evenly spaced on the gradient.
  function buildPalette(runs, column) {
    if (!column) {
      const indexByKey = new Map(runs.map((run, i) => [run.key, i]));
      return { getColour: (run) => CATEGORICAL_COLOURS[indexByKey.get(run.key) % CATEGORICAL_COLOURS.length], legend: [] };
    }
    const values = listDistinctValues(runs, column.label);
    const isNominal = values.length <= CATEGORICAL_COLOURS.length && (column.key === "seed" || values.some((value) => typeof parseInfinity(value) !== "number"));
    const colourByValue = new Map(values.map((value, i) => [value, isNominal ? CATEGORICAL_COLOURS[i] : interpolateColour(i / Math.max(1, values.length - 1))]));
    const legendValues = values.length <= CATEGORICAL_COLOURS.length ? values : [0, 1, 2, 3, 4].map((i) => values[Math.round((i * (values.length - 1)) / 4)]);
    return { getColour: (run) => colourByValue.get(run.cells.get(column.label)) ?? GREY, legend: legendValues.map((value) => [value, colourByValue.get(value)]) };
  }

  function selectRuns({ columns, runs }, view) {
    const findColumn = (label) => columns.find((column) => column.label === label);
    const metricColumns = columns.filter((column) => column.kind === "metric");
    const selectedMetrics = view.metrics ? view.metrics.map(findColumn).filter(Boolean) : metricColumns.slice(0, DEFAULT_METRIC_COUNT);
    const defaultSortColumn = selectedMetrics[0] ?? findColumn("job_id");
    const order = findColumn(view.sort)
      ? { column: findColumn(view.sort), descending: view.descending }
      : { column: defaultSortColumn, descending: isHigherBetter(defaultSortColumn) };
    const { problems, test } = parseFilter(view.filter, { columns, runs }, view.names);
    const defaultColourColumn = findColumn("arm") ?? (runs.length > CATEGORICAL_COLOURS.length ? order.column : null);
    const colourBy = view.colour === "run" ? null : (findColumn(view.colour) ?? defaultColourColumn);
    const palette = buildPalette(runs, colourBy);
    const picked = [...view.picked].map((key) => runs.find((run) => run.key === key)).filter(Boolean);
    // Each picked run gets a distinct colour, unless the user has selected a column to colour by.
    const usesPickColours = colourBy && !view.colour;
    const getStyle = (run) => {
      const pickIndex = picked.indexOf(run);
      return {
        key: run.key, isPicked: pickIndex >= 0, name: `#${run.key} ${view.names.get(run.key) ?? run.paramText}`.trim(),
        colour: !usesPickColours || !picked.length ? palette.getColour(run) : pickIndex < 0 ? GREY : CATEGORICAL_COLOURS[pickIndex % CATEGORICAL_COLOURS.length],
        group: pickIndex < 0 && colourBy?.kind === "param" ? `${colourBy.title}=${run.cells.get(colourBy.label)}` : null,
        hasFailed: ["diverged", "failed"].includes(run.cells.get("status")),
        alpha: pickIndex >= 0 ? 1 : picked.length ? 0.25 : 0.85,
      };
    };
    const isByPick = Boolean(usesPickColours && picked.length);
    return {
      metrics: selectedMetrics, order, problems, colourBy, isByPick, picked, getStyle,
      legend: isByPick ? [] : palette.legend, filteredRuns: sortRuns(runs.filter(test), order),
    };
  }

  return { parseRuns, selectRuns, listDistinctValues, isMissing, isHigherBetter, getDirection, CATEGORICAL_COLOURS };
})();
