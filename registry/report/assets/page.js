"use strict";
// The API for explorers' scripts. Text enters the page only as text nodes and attribute values, never as HTML.
const sealbook = {
  element(tag, attributes = {}, ...children) {
    return sealbook._populateNode(document.createElement(tag), attributes, children);
  },

  // Formats `value` with four significant digits, or with `decimals` decimals if that is set.
  number(value, decimals) {
    if (value === null || value === undefined || Number.isNaN(value)) return "undefined";
    const decimalCount = decimals ?? (Math.abs(value) >= 9999.5 ? 0 : undefined);
    if (Math.abs(value) >= 1e15 || (decimalCount === undefined && value !== 0 && Math.abs(value) < 1e-4)) {
      return Number(value.toPrecision(4)).toExponential();
    }
    if (decimalCount === undefined) return String(Number(value.toPrecision(4)));
    const rounded = Number(value.toFixed(decimalCount)) + 0; // adding zero turns -0 into 0
    return rounded.toLocaleString("en-US", { minimumFractionDigits: decimalCount, maximumFractionDigits: decimalCount });
  },

  // Formats "value [low, high]", with enough digits to resolve the interval.
  estimate(value, low, high) {
    const format = sealbook._createFormatter(value, low, high);
    return format(value) + (Number.isFinite(low) && Number.isFinite(high) ? ` [${format(low)}, ${format(high)}]` : "");
  },

  // Fills the <table> `target` with `rows` of strings. Columns `firstNumber` to `lastNumber` are aligned as numbers.
  table(target, columns, rows, firstNumber = 1, lastNumber = Infinity) {
    const { element } = sealbook;
    const getCellClass = (i, cell) =>
      (i >= firstNumber && i <= lastNumber ? "number" : "") +
      (cell === "undefined" ? " muted" : "") +
      (cell.length > 30 && cell.includes(" ") ? " long" : "");
    const head = columns.map((name, i) => element("th", { scope: "col", class: getCellClass(i, "") }, name));
    const body = rows.map((row) => row.map((cell, i) => element("td", { class: getCellClass(i, cell) }, cell)));
    target.replaceChildren(
      element("thead", {}, element("tr", {}, ...head)),
      element("tbody", {}, ...body.map((cells) => element("tr", {}, ...cells))),
    );
  },

  // Fills `select` from [value, text] `pairs`, and keeps its selected value if that is still an option.
  options(select, pairs) {
    const selectedValue = select.value;
    select.replaceChildren(...pairs.map(([value, text]) => sealbook.element("option", { value }, text)));
    if (pairs.some(([value]) => String(value) === selectedValue)) select.value = selectedValue;
  },

  explorer(initialize) {
    const root = document.currentScript.parentElement;
    const { data, charts } = sealbook._readJsonData(root);
    initialize(root, data, charts);
  },

  // Draws the charts under `root` that are not drawn yet, and disables form restoration in its explorers.
  mount(root) {
    const findAll = (selector) => [...(root.matches?.(selector) ? [root] : []), ...root.querySelectorAll(selector)];
    findAll("[data-charts]:not(:has(> figure))").forEach(sealbook._mountCharts);
    findAll(".explorer").forEach(sealbook._disableAutocomplete);
  },

  _mountCharts(container) {
    const views = sealbook._readJsonData(container);
    const menu = sealbook.element("select", { "aria-label": `View of ${views[0].title}`, autocomplete: "off" });
    const figure = sealbook.element("figure");
    sealbook.options(menu, views.map((chart, i) => [i, chart.view || `View ${i + 1}`]));
    menu.addEventListener("input", () => sealbook.chart(figure, views[menu.value]));
    container.append(...(views.length > 1 || views[0].view ? [menu] : []), figure);
    sealbook.chart(figure, views[0]);
  },

  // After Back or a reload, a browser restores the values of controls without firing an event, so they would disagree
  // with the displayed data. It skips controls that have autocomplete="off".
  _disableAutocomplete(explorer) {
    const disableAll = () => {
      for (const control of explorer.querySelectorAll(":is(input, select, textarea):not([autocomplete=off])")) {
        control.setAttribute("autocomplete", "off");
      }
    };
    disableAll();
    new MutationObserver(disableAll).observe(explorer, { childList: true, subtree: true });
  },

  // Returns a function that formats an estimate and its interval's bounds with enough decimals to distinguish them. It
  // implements the same rule as registry/display.py.
  _createFormatter(value, low, high) {
    const formatDefault = (number) => sealbook.number(number);
    const getExponent = (magnitude) => Number(magnitude.toExponential(12).split("e")[1]);
    const [width, magnitude] = [high - low, Math.max(Math.abs(low), Math.abs(high))];
    if (![low, high, width].every(Number.isFinite) || width <= Math.max(1e-12 * magnitude, 1e-300)) return formatDefault;
    const isInside = value !== null && low < value && value < high;
    const halfWidth = isInside ? Math.max(Math.min(value - low, high - value), width / 100) : width / 2;
    const lastDigitExponent = getExponent(magnitude) - 3;
    if (Number(`1e${magnitude < 1e15 ? Math.min(lastDigitExponent, 0) : lastDigitExponent}`) <= halfWidth / 2) return formatDefault;
    const decimals = 1 - getExponent(halfWidth);
    return (number) => {
      if (!Number.isFinite(number)) return formatDefault(number);
      const absolute = Math.abs(number);
      if ((absolute > 0 && absolute < 1e-4) || absolute >= 1e15) return number.toExponential(Math.max(0, getExponent(absolute) + decimals));
      return sealbook.number(number, Math.min(Math.max(0, decimals), 20));
    };
  },

  _readJsonData: (container) => JSON.parse(container.querySelector(":scope > script[type='application/json']").textContent),

  _populateNode(node, attributes, children) {
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    node.append(...children);
    return node;
  },
};

document.addEventListener("DOMContentLoaded", () => sealbook.mount(document));
