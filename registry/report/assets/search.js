"use strict";
sealbook.explorer((root, { texts, rows, notices, claims }) => {
  const MAX_VISIBLE_ROWS = 200;
  const { element, number } = sealbook;
  const searchInput = root.querySelector("input");
  const renderCodeSpans = (text) => text.split("`").map((segment, i) => (i % 2 ? element("code", {}, segment) : segment));
  const footnotes = notices.map(([isReason, line, advice]) => element(
    "li", {},
    element("span", { class: isReason ? "reasons" : "remark" }, line),
    element("span", { class: "advice" }, ...renderCodeSpans(advice)),
  ));
  const includeIfNotices = (value) => (notices.length ? [value] : []);
  root.append(...includeIfNotices(element("ol", { class: "caveats" }, ...footnotes)));
  const results = rows.map(([id, estimate, interval, n, missing, ...textIndices]) => {
    const [name, labels, verdict, standing, marks] = textIndices.map((index) => texts[index]);
    const getCells = () => [
      name, labels, estimate, interval,
      missing ? `${n} of ${n + missing}` : `${n}`, `${id}`, verdict, standing, ...includeIfNotices(marks),
    ];
    return { getCells, id, name: name.toLowerCase(), searchText: ` ${name} ${labels} ${verdict} ${standing} `.toLowerCase() };
  });

  // Returns 3 if `word` is the result's name or #ID, 2 if it is a whole word of its text, 1 if a substring, else 0.
  function scoreMatch({ id, name, searchText }, word) {
    if (word === `#${id}` || word === name) return 3;
    if (word === `${id}` || searchText.includes(` ${word} `)) return 2;
    return Number(searchText.includes(word) || (word.startsWith("#") && `#${id}`.startsWith(word)));
  }

  function renderResults() {
    const queryWords = searchInput.value.toLowerCase().split(/\s+/).filter(Boolean);
    const matchingResults = results
      .map((result) => ({ getCells: result.getCells, matches: queryWords.map((word) => scoreMatch(result, word)) }))
      .filter(({ matches }) => !matches.includes(0))
      .map(({ getCells, matches }) => ({ getCells, exact: !matches.includes(1), score: matches.reduce((a, b) => a + b, 0) }))
      .sort((a, b) => b.exact - a.exact || b.score - a.score);
    const exact = matchingResults.filter((result) => result.exact).length;
    const columns = ["result", "labels", "estimate", "95% interval", "n", "#", "verdict", "standing", ...includeIfNotices("notes")];
    sealbook.table(root.querySelector("table"), columns, matchingResults.slice(0, MAX_VISIBLE_ROWS).map(({ getCells }) => getCells()), 2, 5);
    root.querySelector("[role=status]").textContent = [
      `${number(matchingResults.length, 0)} of ${number(results.length, 0)}`,
      exact && exact < matchingResults.length && `${number(exact, 0)} exact ${exact > 1 ? "matches come" : "match comes"} first`,
      matchingResults.length > MAX_VISIBLE_ROWS && `the first ${MAX_VISIBLE_ROWS} are shown`,
      ...claims.map(([id, name]) => queryWords.includes(`#${id}`) && `#${id} is the claim ${name}, under Claims`),
    ].filter(Boolean).join("; ");
  }
  searchInput.addEventListener("input", renderResults);
  renderResults();
});
