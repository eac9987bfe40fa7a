"use strict";
sealbook.explorer((root, data, charts) => {
  const { element, number } = sealbook;
  const BASELINE = 0;
  const CATEGORIES = { changed: "newly wrong or correct", harmed: "newly wrong", repaired: "newly correct", unchanged: "unchanged" };
  const findElement = (selector) => root.querySelector(selector);
  const getControl = (name) => findElement(`[name=${name}]`);
  const getControlValue = (name) => getControl(name).value;
  const listPrefixMasks = (order) => [...order].reduce((path, branch) => [...path, path.at(-1) | (1 << (branch - 1))], [BASELINE]);
  const formatScaled = (value, factor, decimals) => number(value === null ? null : factor * value, decimals);
  const formatInterval = ([, low, high], factor, decimals) =>
    low === null ? "no interval" : `[${formatScaled(low, factor, decimals)}, ${formatScaled(high, factor, decimals)}]`;
  const getChanges = (...key) => data.changes[[getControlValue("endpoint"), ...key].join(" ")];
  const formatComparison = (subset, reference) => `subset${subset} against subset${reference}`;

  // A change is plotted relative to the selected reference. Accuracy and CE are absolute, so both subsets get a ring.
  function showChart(path, step, getReferenceStep) {
    const isChange = getControlValue("measure") === "accuracy_change_pp";
    const stepwise = isChange && getControlValue("against") === "previous";
    const view = stepwise ? "step_change_pp" : getControlValue("measure");
    const base = charts[data.views.findIndex(([endpoint, measure]) => endpoint === getControlValue("endpoint") && measure === view)];
    const buildPoints = (counts) => ({
      x: counts,
      y: counts.map((k) => (isChange ? getChanges(path[k], path[getReferenceStep(k)]).accuracy_change_pp[0] : base.series[0].y[path[k]])),
      tips: counts.map((k) => (stepwise ? formatComparison(path[k], path[k - 1]) : `subset${path[k]}`)),
    });
    const orderSeries = { label: `order ${getControlValue("order")}`, ...buildPoints([...path.keys()].slice(stepwise ? 1 : 0)), style: "line" };
    const label = formatComparison(path[step], path[getReferenceStep(step)]);
    const selectedSeries = { label, ...buildPoints(isChange ? [step] : [getReferenceStep(step), step]), ...(isChange && { tips: [] }), ring: true };
    const isFrozenOrder = getControlValue("order") === data.frozen;
    const note = base.note + (isFrozenOrder ? "" : " Only the frozen order was chosen before the opening.");
    findElement("#chart-title").textContent = stepwise
      ? "All 32 steps, each against the subset before it"
      : `All 16 subsets${isChange ? `, each against subset${BASELINE}` : ""}`;
    sealbook.chart(findElement("#count-chart"), { ...base, note, series: [...base.series, ...(isFrozenOrder ? [] : [orderSeries]), selectedSeries] });
  }

  function showTiles(subset, reference) {
    const createTile = (name, title, factor, decimals, statistics = getChanges(subset, reference)) =>
      element("div", {}, element("dt", {}, title),
        element("dd", { "data-score": name }, formatScaled(statistics[name][0], factor, decimals)),
        element("dd", {}, formatInterval(statistics[name], factor, decimals)));
    findElement("#shown").textContent =
      `${formatComparison(subset, reference)}, on all ${number(data.n, 0)} ${data.split} images. Means over seeds, with 95% intervals.`;
    findElement(".tiles").replaceChildren(
      createTile("accuracy", "Accuracy, %", 100, 2, getChanges(subset, BASELINE)),
      createTile("accuracy_change_pp", "Change, pp", 1, 2),
      createTile("ce_change", "CE change", 1, 4),
      createTile("harm_rate", "Newly wrong, %", 100, 2),
      createTile("repair_rate", "Newly correct, %", 100, 2),
    );
  }

  function showClasses(subset, reference) {
    const rows = data.classes[getControlValue("endpoint")][`${subset} ${reference}`].map(([label, accuracy, harm, repair, ...change]) => [
      `${label}`,
      ...[accuracy, harm, repair].map((rate) => formatScaled(rate, 100, 2)),
      formatScaled(change[0], 1, 2),
      formatInterval(change, 1, 2),
    ]);
    findElement("#classes-title").textContent = `By class: ${formatComparison(subset, reference)}`;
    sealbook.table(findElement("#classes"), ["class", "accuracy %", "newly wrong %", "newly correct %", "change pp", "95% interval"], rows);
  }

  function renderPrediction(subset, packed, label) {
    const [prediction, ...thousandths] = packed.match(/\.|../g).map((digits) => (digits === "." ? 0 : parseInt(digits, 36)));
    const shares = thousandths.map((p) => `${number(p / 10, 1)}%`);
    const bars = thousandths.map((p, digit) => {
      const cssClass = digit === label ? "true" : digit === prediction ? "mistaken" : "";
      return element("span", { class: cssClass, style: `--p: ${p / 10}%`, title: `${digit}: ${shares[digit]}` }, `${digit}`);
    });
    const ariaLabel = shares.map((share, digit) => `${digit}: ${share}`).join(", ");
    return element("div", { "data-subset": subset },
      `subset${subset}: `, element("strong", { class: prediction === label ? "" : "wrong" }, `${prediction}`),
      element("div", { class: "probabilities", role: "img", "aria-label": ariaLabel }, ...bars),
      element("span", { class: "muted" }, `p(${prediction}) = ${shares[prediction]}`));
  }

  // Returns, for each category, the indices of the images to display and the count in the whole split.
  function categorizeImages({ changes }, subset, reference) {
    const { harmed, repaired } = changes[`${subset} ${reference}`];
    const changed = { shown: [...harmed.shown, ...repaired.shown], total: harmed.total + repaired.total };
    const unchanged = { shown: data.panel.filter((index) => !changed.shown.includes(index)), total: data.n - changed.total };
    return { changed, harmed, repaired, unchanged };
  }

  function showGallery(subset, reference) {
    const category = getControlValue("category") || "changed";
    const seeds = data.galleries[getControlValue("endpoint")].map((gallery) => ({ ...gallery, byCategory: categorizeImages(gallery, subset, reference) }));
    const seedsWithExamples = seeds.filter(({ byCategory }) => byCategory[category].shown.length);
    sealbook.options(getControl("seed"), [["first", "the first with examples"], ...seeds.map(({ seed }) => [seed, `${seed}`])]);
    const { seed, answers, byCategory } = seeds.find((gallery) => `${gallery.seed}` === getControlValue("seed")) ?? seedsWithExamples[0] ?? seeds[0];
    sealbook.options(getControl("category"), Object.entries(CATEGORIES).map(([key, name]) =>
      [key, `${name} (${byCategory[key].shown.length} of ${number(byCategory[key].total, 0)})`]));
    findElement("#gallery-title").textContent = `The digits: ${formatComparison(subset, reference)}, seed ${seed}`;
    findElement("#picked").textContent =
      "Images outside the fixed panel were picked by outcome: the first few of each class that changed. " +
      (data.has_every_image ? "" : "The split cannot be read in this registry, so they were picked among the images that the stage gallery stored. ") +
      "They illustrate; every rate above counts all images. The green bar is the true class.";
    const cards = byCategory[category].shown.map((index) => {
      const { label, src } = data.images[index];
      const isInPanel = data.panel.includes(index);
      return element("li", { "data-index": index },
        element("p", {}, `Image ${index}, class ${label}`,
          element("span", { class: isInPanel ? "badge" : "badge exploratory" }, isInPanel ? "fixed panel" : "picked by outcome")),
        element("img", { src, alt: `Image ${index}` }),
        ...[reference, subset].map((mask) => renderPrediction(mask, answers[mask][index], label)));
    });
    findElement(".viewer").replaceChildren(...cards);
    if (cards.length) return;
    const reason = byCategory[category].total ? "is stored" : `is ${CATEGORIES[category]}`;
    const seedHint = seedsWithExamples.length ? ` Choose seed ${seedsWithExamples.map((gallery) => gallery.seed).join(" or ")}.` : "";
    findElement("#picked").append(element("strong", {}, ` With seed ${seed}, none ${reason}.${seedHint}`));
  }

  function renderExplorer() {
    const [order, path] = [getControlValue("order"), listPrefixMasks(getControlValue("order"))];
    sealbook.options(getControl("step"), [4, 3, 2, 1].map((k) => [k, `${k}: subset${path[k]}, branch${k > 1 ? "es" : ""} ${[...order.slice(0, k)].join(" ")}`]));
    const step = Number(getControlValue("step"));
    const getReferenceStep = (count) => (getControlValue("against") === "previous" ? count - 1 : 0);
    const compared = [path[step], path[getReferenceStep(step)]];
    showChart(path, step, getReferenceStep);
    showTiles(...compared);
    showClasses(...compared);
    if (hasGalleries) showGallery(...compared);
  }

  const hasGalleries = Object.keys(data.galleries).length > 0;
  findElement("#gallery").hidden = !hasGalleries;
  sealbook.options(getControl("endpoint"), [...new Set(data.views.map(([endpoint]) => endpoint))].map((name) => [name, name]));
  sealbook.options(getControl("order"), data.orders.map((order) => [order, [...order].join(" → ") + (order === data.frozen ? " (frozen)" : "")]));
  root.addEventListener("input", renderExplorer);
  renderExplorer();
});
