// The workspace of a saved report, whose runs and curves are embedded in the page.
sealbook.explorer((root, stages) => {
  const menu = root.querySelector("select");
  const workspaces = new Map();
  sealbook.options(menu, stages.map(({ stage }, i) => [i, stage]));
  menu.closest(".controls").hidden = stages.length < 2;

  function showStage() {
    const { runs, curves } = stages[menu.value];
    if (!workspaces.has(menu.value)) {
      const source = { fetchCurves: async (metric) => curves[metric], curveLimit: Infinity };
      workspaces.set(menu.value, new sealbook._Workspace(root.appendChild(sealbook.element("div")), source));
    }
    for (const [value, workspace] of workspaces) workspace.root.hidden = value !== menu.value;
    workspaces.get(menu.value).loadRuns(runs);
  }
  menu.addEventListener("input", showStage);
  showStage();
});
