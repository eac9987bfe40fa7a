"use strict";
sealbook.explorer((root, data, charts) => {
  const { element, number } = sealbook;
  const LAYERS = ["stem", "branch 1", "branch 2", "branch 3", "branch 4", "head"];
  const MASKS = Array.from({ length: 2 ** LAYERS.length }, (_, mask) => mask);
  const FULL = MASKS.at(-1);
  const BRANCH_MASKS = MASKS.filter((mask) => mask % 2 && mask >= 32); // those with the stem and the head
  const findElement = (selector) => root.querySelector(selector);
  const getControl = (name) => findElement(`[name=${name}]`);
  const hasBit = (mask, bit) => Boolean((mask >> bit) & 1);
  const formatMask = (mask) => LAYERS.map((_, bit) => Number(hasBit(mask, bit))).join("");
  const formatPercent = (value) => (value === null ? "undefined" : `${number(100 * value, 2)}%`);
  const computeMean = (values) => (values.includes(null) ? null : values.reduce((a, b) => a + b) / values.length);
  const describeSeeds = (states) => (states.length > 1 ? `mean of ${states.length} seeds` : `seed ${states[0].seed}`);
  const describeView = (states) => `${states[0].arm}, ${states[0].endpoint}, ${describeSeeds(states)}`;
  let sampledMask = null;

  // Returns the probability of each mask when every layer in `eligibleMask` is dropped independently with probability
  // `p`.
  const computeMaskProbabilities = (eligibleMask, p) =>
    MASKS.map((mask) =>
      LAYERS.reduce((probability, _, bit) => {
        const drop = hasBit(eligibleMask, bit) ? p : 0;
        return probability * (hasBit(mask, bit) ? 1 - drop : drop);
      }, 1),
    );
  const buildOneHotWeights = (mask) => MASKS.map((other) => Number(other === mask));

  // Returns the exact expectation of `scores` under the mask probabilities `weights`. Accuracy and CE cover only the
  // answered images, so for them each mask is also weighted by its coverage.
  function computeExpectedScores(scores, weights) {
    const computeWeightedSum = (values, maskWeights) => {
      const possible = MASKS.filter((mask) => maskWeights[mask] > 0);
      if (possible.some((mask) => values[mask] === null)) return null;
      return possible.reduce((total, mask) => total + maskWeights[mask] * values[mask], 0);
    };
    const coverage = computeWeightedSum(scores.coverage, weights);
    const answers = MASKS.map((mask) => (weights[mask] * scores.coverage[mask]) / coverage);
    const [accuracy, ce] = [scores.accuracy, scores.ce].map((values) => (coverage ? computeWeightedSum(values, answers) : null));
    const [harmed, repaired, macs] = [scores.harmed, scores.repaired, scores.macs].map((v) => (v ? computeWeightedSum(v, weights) : null));
    return { coverage, accuracy, ce, correct: coverage * (accuracy ?? 0), harmed, repaired, macs };
  }

  const averageFields = (records) => Object.fromEntries(Object.keys(records[0]).map((name) => [name, computeMean(records.map((record) => record[name]))]));
  const averageOverSeeds = (seeds, weights) => averageFields(seeds.map((scores) => computeExpectedScores(scores, weights)));

  // Returns the expected scores with a `cost`, as a policy has: the MACs as a fraction of the full network's.
  function computeScoresWithCost(states, weights) {
    const scores = averageOverSeeds(states, weights);
    return { ...scores, cost: scores.macs / states[0].macs[FULL] };
  }

  const averagePolicies = (states) =>
    Object.fromEntries(Object.keys(states[0].policies).map((name) => [name, averageFields(states.map((state) => state.policies[name]))]));

  function createLayerCheckboxes(fieldset, initial) {
    const boxes = LAYERS.map((_, bit) => element("input", { type: "checkbox", ...(hasBit(initial, bit) && { checked: "" }) }));
    fieldset.append(...boxes.map((box, bit) => element("label", {}, box, ` ${LAYERS[bit]}`)));
    return () => boxes.reduce((mask, box, bit) => mask | (box.checked << bit), 0);
  }
  const getKeptMask = createLayerCheckboxes(findElement("#kept"), FULL);
  const getEligibleMask = createLayerCheckboxes(findElement("#eligible"), 0b011110);

  function showTiles(scores, full, formatCount) {
    const createTile = (name, title, value, detail) =>
      element("div", {}, element("dt", {}, title), element("dd", { "data-score": name }, value), element("dd", {}, detail));
    findElement(".tiles").replaceChildren(
      createTile("coverage", "Coverage", formatPercent(scores.coverage), "of images answered"),
      createTile("accuracy", "Accuracy", formatPercent(scores.accuracy), `full: ${formatPercent(full.accuracy)}`),
      createTile("ce", "Cross-entropy", number(scores.ce, 4), `full: ${number(full.ce, 4)}`),
      createTile("macs", "MACs an image", number(scores.macs, 0), `${number((100 * scores.macs) / full.macs, 1)}% of full`),
      createTile("harmed", "Harmed", formatCount(scores.harmed), "full was right"),
      createTile("repaired", "Repaired", formatCount(scores.repaired), "full was wrong"),
    );
  }

  function showClasses(states, weights, formatCount) {
    const rows = data.classes.map(({ label, n }, i) => {
      const scores = averageOverSeeds(states.map((state) => state.classes[i]), weights);
      return [`${label}`, number(n, 0), formatPercent(scores.accuracy), number(scores.ce, 4), formatCount(scores.harmed), formatCount(scores.repaired)];
    });
    sealbook.table(findElement("#classes"), ["class", "images", "accuracy", "CE", "harmed", "repaired"], rows);
  }

  // `settings` has a [name, mask weights] pair for each extra row that the controls select.
  function showPolicies(states, settings, formatCount) {
    const { router, static: staticPolicy, full, ...others } = averagePolicies(states);
    const policies = Object.entries({ router, static: staticPolicy, ...others, full }).filter(([, scores]) => scores);
    const rows = [...policies, ...settings.map(([name, weights]) => [name, computeScoresWithCost(states, weights)])].map(([name, scores]) => [
      name,
      formatPercent(scores.accuracy),
      number(staticPolicy && scores.accuracy !== null ? 100 * (scores.accuracy - staticPolicy.accuracy) : null, 2),
      formatPercent(scores.cost),
      formatCount(scores.harmed),
      formatCount(scores.repaired),
    ]);
    findElement("#policies-title").textContent = `Policies: ${describeView(states)}`;
    sealbook.table(findElement("#policies"), ["policy", "accuracy", "minus static, pp", "MACs, of full", "harmed", "repaired"], rows);
  }

  function showExamples(states, mask) {
    if (!data.examples.length) return;
    findElement("#examples-note").textContent =
      "The first images of each class, chosen from the labels alone. " +
      (mask === null
        ? "Draw a mask to see its answers."
        : `Under each is the answer of mask ${formatMask(mask)}${states.length > 1 ? " for each seed" : ""}; errors are underlined.`);
    const items = data.examples.map(({ index, label, src }, i) => {
      const answers = mask === null ? [] : states.map((state) => state.predictions[mask][i]);
      const marks = answers.every((answer) => answer < 0)
        ? answers.slice(0, 1).map(() => element("span", { class: "muted" }, "none"))
        : answers.map((answer) => element("span", { class: answer === label ? "" : "wrong" }, `${answer}`));
      const alt = `Image ${index}, class ${label}`;
      return element("li", { "data-index": index }, element("img", { src, alt, title: alt }), ...marks);
    });
    findElement(".digits").replaceChildren(...items);
  }

  function buildCostChart(states, mask) {
    const base = charts.find(({ view }) => view === `${states[0].arm}, ${states[0].endpoint}`);
    const buildPoints = (...scoreList) => ({ x: scoreList.map(({ cost }) => 100 * cost), y: scoreList.map(({ accuracy }) => 100 * accuracy) });
    const [masks, ...markers] = base.series;
    const [policies, maskScores] = [averagePolicies(states), computeScoresWithCost(states, buildOneHotWeights(mask))];
    const branchScores = BRANCH_MASKS.map((branchMask) => computeScoresWithCost(states, buildOneHotWeights(branchMask)));
    const series = [
      { ...masks, ...buildPoints(...branchScores), tips: BRANCH_MASKS.map((branchMask) => formatMask(branchMask).slice(1, -1)) },
      ...markers.map((marker) => ({ ...marker, ...buildPoints(policies[marker.label]) })),
    ];
    if (maskScores.accuracy !== null) series.push({ label: `mask ${formatMask(mask)}`, ...buildPoints(maskScores), ring: true });
    return { ...base, series, view: describeView(states), note: `For ${states.length > 1 ? "the " : ""}${describeSeeds(states)}. MACs are counted, not timed.` };
  }

  function buildRandomDropChart(states, p, currentScores) {
    const x = Array.from({ length: 101 }, (_, i) => i / 100);
    const curve = x.map((probability) => averageOverSeeds(states, computeMaskProbabilities(getEligibleMask(), probability)));
    const buildLine = (label, score) => ({ label, x, y: curve.map(score).map((v) => (v === null ? null : 100 * v)), style: "line" });
    const series = [buildLine("accuracy", (s) => s.accuracy), buildLine("MACs", (s) => s.macs / states[0].macs[FULL])];
    if (hasBit(getEligibleMask(), 5)) series.push(buildLine("coverage", (s) => s.coverage), buildLine("correct, of all images", (s) => s.correct));
    if (currentScores.accuracy !== null) series.push({ label: `p = ${number(p, 2)}`, x: [p], y: [100 * currentScores.accuracy], ring: true });
    const sample = sampledMask === null ? null : averageOverSeeds(states, buildOneHotWeights(sampledMask)).accuracy;
    if (sample !== null) series.push({ label: `drawn mask ${formatMask(sampledMask)}`, x: [p], y: [100 * sample] });
    return {
      title: "Expected scores under random dropping", view: describeView(states),
      x_label: "drop probability", y_label: `% on ${data.split}`, series,
      note: "The curves are exact: weighted sums over the 64 masks, with nothing sampled.",
    };
  }

  function renderExplorer() {
    const [arm, endpoint] = ["arm", "endpoint"].map((name) => getControl(name).value);
    const seeds = data.states.filter((state) => state.arm === arm && state.endpoint === endpoint);
    sealbook.options(getControl("seed"), [["mean", `mean of ${seeds.length}`], ...seeds.map(({ seed }) => [seed, `${seed}`])]);
    const states = seeds.filter(({ seed }) => ["mean", `${seed}`].includes(getControl("seed").value));
    const isRandom = getControl("mode").value === "random";
    const p = Number(getControl("probability").value);
    const weights = isRandom ? computeMaskProbabilities(getEligibleMask(), p) : buildOneHotWeights(getKeptMask());
    const scores = averageOverSeeds(states, weights);
    const formatCount = (value) => number(value, isRandom || states.length > 1 ? 1 : 0);

    [findElement("#kept").hidden, findElement("#random").hidden] = [isRandom, !isRandom];
    findElement("#probability").textContent = number(p, 2);
    const images = number(data.classes.reduce((total, { n }) => total + n, 0), 0);
    findElement("#shown").textContent =
      `${isRandom ? "Expected values" : `Mask ${formatMask(getKeptMask())} (number ${getKeptMask()})`}, on all ${images} ${data.split} images`;
    findElement("#drawn").textContent =
      sampledMask === null ? "" : `Drew ${formatMask(sampledMask)}: accuracy ${formatPercent(averageOverSeeds(states, buildOneHotWeights(sampledMask)).accuracy)}`;
    showTiles(scores, averageOverSeeds(states, buildOneHotWeights(FULL)), formatCount);
    const settings = [[isRandom ? `random, p = ${number(p, 2)}` : `mask ${formatMask(getKeptMask())}`, weights]];
    if (isRandom && sampledMask !== null) settings.push([`drawn mask ${formatMask(sampledMask)}`, buildOneHotWeights(sampledMask)]);
    showPolicies(states, settings, formatCount);
    showClasses(states, weights, formatCount);
    showExamples(states, isRandom ? sampledMask : getKeptMask());
    const chart = isRandom ? buildRandomDropChart(states, p, scores) : buildCostChart(states, getKeptMask());
    findElement("#chart-title").textContent = chart.title;
    sealbook.chart(findElement("#layer-chart"), chart);
  }

  const listDistinctValues = (name) => [...new Set(data.states.map((state) => state[name]))].sort();
  sealbook.options(getControl("arm"), listDistinctValues("arm").map((arm) => [arm, arm]));
  sealbook.options(getControl("endpoint"), listDistinctValues("endpoint").reverse().map((name) => [name, name]));
  if (listDistinctValues("arm").includes("residual")) getControl("arm").value = "residual";
  root.addEventListener("input", ({ target }) => {
    if (target.closest("#random")) sampledMask = null; // it was drawn with the previous settings
    renderExplorer();
  });
  getControl("draw").addEventListener("click", () => {
    const p = Number(getControl("probability").value);
    sampledMask = LAYERS.reduce((mask, _, bit) => mask ^ ((hasBit(getEligibleMask(), bit) && Math.random() < p) << bit), FULL);
    renderExplorer();
  });
  renderExplorer();
});
