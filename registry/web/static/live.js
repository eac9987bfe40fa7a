// Polls the server, and calls each function in `live.updateCallbacks` whenever the registry may have changed.
const live = {
  MIN_INTERVAL_MS: 700, // between two polls
  COST_MULTIPLIER: 8, // wait at least this many times the last update's cost, since jobs may share the server's host
  MAX_INTERVAL_MS: 10000,
  updateCallbacks: [],
  serverCpuMs: 0, // the CPU time of the server process, from its latest response

  async fetchChecked(url) {
    const response = await fetch(url);
    live.serverCpuMs = Number(response.headers.get("Server-Timing")?.split("dur=")[1] ?? 0);
    if (response.ok) return response;
    const isJson = response.headers.get("Content-Type")?.includes("json");
    throw new Error(isJson ? (await response.json()).error : live.parseHtml(await response.text()).querySelector("main p, body:not(:has(main))").textContent);
  },

  fetchJson: async (url, query) => (await live.fetchChecked(`${url}?${new URLSearchParams(query)}`)).json(),

  parseHtml: (html) => new DOMParser().parseFromString(html, "text/html"),

  createCurveFetcher: (study) => (metric, attempts, steps) =>
    live.fetchJson(`/api${study}/curves`, { metric, attempts, ...(steps && { from: steps[0], to: steps[1] }) }),

  setStatus(text, className = "", title = "") {
    const indicator = document.getElementById("pulse");
    if (indicator.textContent !== text) indicator.textContent = text;
    Object.assign(indicator, { className, title });
  },

  async pollForUpdates() {
    let previous = null;
    for (;;) {
      let interval = live.MIN_INTERVAL_MS;
      try {
        if (!document.hidden) {
          const { head, running } = await live.fetchJson("/api/pulse");
          const [cpuBefore, startTime] = [live.serverCpuMs, performance.now()];
          // The first poll always updates, because the registry may have changed since the page was rendered.
          if (running || previous?.running || head !== previous?.head) for (const update of live.updateCallbacks) await update();
          // The first poll loads everything, so its cost does not set the interval.
          const renderInterval = Math.min(2 * live.MIN_INTERVAL_MS, live.COST_MULTIPLIER * (performance.now() - startTime)); // the browser may share that host
          if (previous) interval = Math.min(live.MAX_INTERVAL_MS, Math.max(interval, renderInterval, live.COST_MULTIPLIER * (live.serverCpuMs - cpuBefore)));
          previous = { head, running };
          live.setStatus(running ? `${running} running` : "", running ? "running" : "");
        }
      } catch (error) {
        live.setStatus("Not updating", "failed", `${error.message}. Is \`sealbook ui\` still running? This screen keeps trying.`);
        interval *= 4;
      }
      await new Promise((resolve) => setTimeout(resolve, interval));
    }
  },
};

// Regions marked `data-live` are replaced when the server's HTML for them changes. Expanded, scrolled and focused
// elements keep their state, and a region with selected text is skipped.
{
  const regions = [...document.querySelectorAll("[data-live]")];
  const servedHtml = new Map(regions.map((region) => [region, region.innerHTML]));
  const STATEFUL_SELECTOR = "details, pre, .scroll, a, button, summary";
  const indexStatefulNodes = (region) => {
    const counts = new Map();
    return new Map([...region.querySelectorAll(STATEFUL_SELECTOR)].map((node) => {
      const prefix = `${node.closest("[id]").id} ${node.localName}`;
      return [`${prefix} ${counts.set(prefix, (counts.get(prefix) ?? 0) + 1).get(prefix)}`, node];
    }));
  };
  const scrollToEnd = (output) => (output.scrollTop = output.scrollHeight);
  document.querySelectorAll(".output").forEach(scrollToEnd);

  function replaceRegion(region, newRegion) {
    const savedStates = new Map([...indexStatefulNodes(region)].map(([key, node]) => {
      const { open, scrollTop, scrollLeft } = node;
      return [key, { open, scrollTop, scrollLeft, isFocused: node === document.activeElement, isAtEnd: scrollTop + node.clientHeight >= node.scrollHeight - 4 }];
    }));
    servedHtml.set(region, newRegion.innerHTML);
    region.replaceChildren(...newRegion.childNodes);
    sealbook.mount(region);
    for (const [key, node] of indexStatefulNodes(region)) {
      const { open, scrollTop, scrollLeft, isFocused, isAtEnd = true } = savedStates.get(key) ?? {};
      if (open !== undefined) node.open = open;
      if (scrollTop || scrollLeft) node.scrollTo(scrollLeft, scrollTop);
      if (isAtEnd && node.matches(".output")) scrollToEnd(node);
      if (isFocused) node.focus({ preventScroll: true });
    }
  }

  live.refreshRegions = async () => {
    const page = live.parseHtml(await (await live.fetchChecked(location.href)).text());
    for (const region of regions) {
      const [newRegion, selection] = [page.getElementById(region.id), getSelection()];
      const hasSelectedText = !selection.isCollapsed && selection.containsNode(region, true);
      if (newRegion && newRegion.innerHTML !== servedHtml.get(region) && !hasSelectedText) replaceRegion(region, newRegion);
    }
  };
  if (document.querySelector("main [data-live]")) live.updateCallbacks.push(live.refreshRegions);
}

for (const container of document.querySelectorAll("[data-later]")) {
  live.fetchChecked(container.dataset.later)
    .then(async (response) => live.parseHtml(await response.text()).querySelector("main").childNodes)
    .catch((error) => [sealbook.element("p", { class: "notice damaged" }, error.message)])
    .then((nodes) => {
      container.replaceChildren(...nodes);
      container.setAttribute("aria-busy", false);
    });
}

document.querySelector("textarea")?.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.target.form.requestSubmit();
});

document.addEventListener("DOMContentLoaded", live.pollForUpdates);
