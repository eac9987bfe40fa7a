// The curves on a job's screen, with one line for each attempt. The metrics and attempts are read from JSON in a
// `data-live` region, which live.js refreshes.
{
  const { element, _selection: { CATEGORICAL_COLOURS } } = sealbook;
  const DEFAULT_CHART_COUNT = 6;
  const [container, metadataNode] = ["curves", "plotted"].map((id) => document.getElementById(id));
  const [legend, charts, cards] = [element("div", { class: "colour-key" }), element("div", { class: "charts" }), new Map()];
  const menu = element("select", { "aria-label": "Draw another metric" });
  container.append(legend, charts, menu);

  function addCard(name) {
    const view = { log: false, smoothing: 0, zoom: null };
    const updateView = (settings) => {
      Object.assign(view, settings);
      drawCharts();
    };
    const handlers = {
      pick() {},
      hover: (key) => card.plot.highlightRun(key),
      zoom: (zoom) => updateView({ zoom }),
      log: () => updateView({ log: !view.log, zoom: null }),
    };
    const card = new sealbook._CurveCard(name, (attempts, steps) => live.createCurveFetcher(metadataNode.dataset.study)(name, attempts, steps), handlers);
    cards.set(name, { card, view });
    charts.append(card.root);
  }

  async function drawCharts() {
    const { curves, attempts, statuses, points } = sealbook._readJsonData(metadataNode);
    curves.slice(0, DEFAULT_CHART_COUNT).filter((name) => !cards.has(name)).forEach(addCard);
    const lines = attempts.map((attempt, i) => ({
      key: attempt, attempt, name: `attempt ${attempt}, ${statuses[i]}`, version: statuses[i] === "running" ? points : statuses[i],
      colour: CATEGORICAL_COLOURS[(attempts.length - 1 - i) % CATEGORICAL_COLOURS.length], alpha: 1, width: 2, isPicked: true,
    }));
    const createLegendEntry = ({ colour, name }) => element("span", {}, element("span", { class: "swatch", style: `--run: ${colour}` }), name);
    legend.replaceChildren(...lines.map(createLegendEntry));
    legend.hidden = lines.length < 2 || !cards.size;
    const undrawnMetrics = curves.filter((name) => !cards.has(name));
    sealbook._updateSelect(menu, [["", "Draw another metric…"], ...undrawnMetrics.map((name) => [name, name])], "");
    menu.hidden = !undrawnMetrics.length;
    await Promise.all([...cards.values()].map(({ card, view }) => card.render({ ...view, lines })));
    container.setAttribute("aria-busy", false);
  }

  menu.addEventListener("change", () => {
    addCard(menu.value);
    drawCharts();
  });
  sealbook._onThemeChange(drawCharts);
  let previousMetadata;
  live.updateCallbacks.push(async () => {
    const metadata = metadataNode.textContent;
    if (metadata !== previousMetadata) await drawCharts();
    previousMetadata = metadata;
  });
}
