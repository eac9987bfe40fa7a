// The screen of a stage's runs. The view's settings are stored in the URL's query string.
{
  const root = document.getElementById("workspace");
  const { study, stage } = root.dataset;
  const source = {
    fetchCurves: live.createCurveFetcher(study),
    curveLimit: 100,
    getJobUrl: (job) => `${study}/jobs/${job}`,
    getCompareUrl: (jobs) => `${study}/compare?of=${jobs.join("+")}`,
  };
  // Debounce, because browsers limit the rate of history.replaceState, and dragging a slider would exceed it.
  let saveTimer;
  const saveQuery = (query) => {
    clearTimeout(saveTimer);
    saveTimer = setTimeout(() => history.replaceState(null, "", `?${new URLSearchParams([["stage", stage], ...query])}`), 100);
  };

  const fetchRuns = (params) => live.fetchJson(`/api${study}/runs`, { stage, ...params });
  // Returns null if `response` is a partial update that does not match the loaded columns.
  const applyResponse = (response) => {
    const drawing = response.isWhole ? workspace.loadRuns(response) : workspace.updateRuns(response);
    if (drawing) since = response.head;
    return drawing;
  };
  // Request the runs while the browser loads Bokeh. If this request fails, the first update repeats it.
  const prefetch = fetchRuns().catch(() => null);
  let workspace, since;
  live.updateCallbacks.push(async () => {
    if (!workspace) {
      const response = (await prefetch) ?? (await fetchRuns());
      workspace = new sealbook._Workspace(root, source, new URLSearchParams(location.search), saveQuery);
      await applyResponse(response);
    }
    const response = await fetchRuns({ since });
    await (applyResponse(response) ?? applyResponse(await fetchRuns()));
    if (response.isWhole) await live.refreshRegions(); // the study may have been frozen, opened or amended
  });
}
