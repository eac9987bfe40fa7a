"use strict";
sealbook.explorer((root, data) => {
  const { element, number } = sealbook;
  const KINDS = { resilient: "robust", mixed: "in between", fragile: "fragile" };
  const findElement = (selector) => root.querySelector(selector);
  const getControl = (name) => findElement(`[name=state-${name}]`);
  const formatPercent = (value) => (value === null ? "undefined" : `${number(100 * value, 1)}%`);
  const sumValues = (values) => values.reduce((a, b) => a + b, 0);

  function createExampleFigure({ digit, index, resilience }) {
    const survived = Math.round(resilience * data.panel);
    const alt = `Image ${index}, class ${digit}, right under ${survived} of ${data.panel} masks`;
    const content = index in data.images ? element("img", { src: data.images[index], alt, title: alt }) : `#${index}`;
    return element("figure", { "data-index": index }, content, element("figcaption", {}, `${survived}/${data.panel}`));
  }

  function showGallery({ gallery, kinds }) {
    findElement("#survivors").hidden = !gallery.length;
    findElement("#survivors-note").textContent =
      `Of the ${data.split} images that the full network gets right, the first two of each digit that stay right ` +
      `under all, some or none of the ${data.panel} masks that keep two branches. They are picked by outcome, so they illustrate and do not estimate.` +
      (Object.keys(data.images).length ? "" : " The images themselves cannot be read from this registry, so their numbers stand in.");
    const head = Object.entries(KINDS).map(([kind, name]) =>
      element("th", { scope: "col" }, kinds ? `${name} (${number(kinds[kind], 0)})` : name),
    );
    const rows = [...new Set(gallery.map(({ digit }) => digit))].map((digit) => {
      const cells = Object.keys(KINDS).map((kind) => {
        const figures = gallery.filter((image) => image.digit === digit && image.kind === kind).map(createExampleFigure);
        return element("td", figures.length ? {} : { class: "muted" }, ...(figures.length ? figures : ["none"]));
      });
      return element("tr", {}, element("td", {}, `${digit}`), ...cells);
    });
    findElement("#survivors table").replaceChildren(
      element("thead", {}, element("tr", {}, element("th", { scope: "col" }, "digit"), ...head)),
      element("tbody", {}, ...rows),
    );
  }

  function formatMarginRange(edges, bin) {
    const [low, high] = [edges[bin - 1], edges[bin]].map((edge) => (edge === undefined ? null : number(edge, 2)));
    if (low === null) return high === null ? "any" : `below ${high}`;
    return high === null ? `from ${low}` : `${low} to ${high}`;
  }

  function showBins({ strata, cells, coverage }) {
    findElement("#bins").hidden = !strata;
    if (!strata) return;
    const { edges, support, weights } = strata;
    const digits = cells ? strata.digits : [];
    const bins = Array.from({ length: edges.length + 1 }, (_, bin) => bin);
    const getImageCount = (bin, digit) => cells[`${bin} ${digit} images`];
    const formatCell = (bin, digit) =>
      getImageCount(bin, digit) ? `${formatPercent(cells[`${bin} ${digit} raw`])} (${number(getImageCount(bin, digit), 0)})` : "none";
    const rows = bins.map((bin) => [
      formatMarginRange(edges, bin),
      support.includes(bin) ? formatPercent(weights[support.indexOf(bin)]) : "left out",
      ...digits.map((digit) => formatCell(bin, digit)),
    ]);
    sealbook.table(findElement("#bins table"), ["margin", "weight", ...digits.map((digit) => `digit ${digit}`)], rows);
    findElement("#bins-note").textContent =
      "A margin is the true class's logit minus the largest other. The bins and weights come from validation, " +
      `and a bin is left out if it has too few images of any of the digits ${strata.digits.join(", ")}.` +
      (cells ? ` Each cell gives the resilience of its correct ${data.split} images, and their number.` : "");
    const formatImageCount = (selectedBins) => number(sumValues(selectedBins.flatMap((bin) => digits.map((digit) => getImageCount(bin, digit)))), 0);
    const countText = cells ? ` (${formatImageCount(support)} of ${formatImageCount(bins)})` : "";
    findElement("#coverage").textContent =
      coverage === null ? "" : `Coverage: ${formatPercent(coverage)}${countText} of these digits' correct images are in a bin with a weight.`;
  }

  // A diverged run has no state, so each menu lists only the values that remain after the previous menus' filters.
  function renderExplorer() {
    let states = data.states;
    for (const name of ["arm", "endpoint", "seed"]) {
      const options = [...new Set(states.map((state) => `${state[name]}`))];
      sealbook.options(getControl(name), (name === "endpoint" ? options.reverse() : options).map((value) => [value, value]));
      states = states.filter((state) => `${state[name]}` === getControl(name).value);
    }
    showGallery(states[0]);
    showBins(states[0]);
  }

  if (data.states.some(({ arm }) => arm === "residual")) sealbook.options(getControl("arm"), [["residual", "residual"]]);
  root.addEventListener("input", renderExplorer);
  renderExplorer();
});
