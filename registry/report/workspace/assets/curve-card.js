// A card with the curves of one metric. It fetches missing and stale curves, and caches them.
sealbook._CurveCard = class extends sealbook._Card {
  // `fetchCurves(attempts, step range or null)` resolves to the curves by attempt ID.
  constructor(title, fetchCurves, handlers) {
    super(title, [title], handlers);
    Object.assign(this, { title, fetchCurves, fullCache: new Map(), zoomCache: new Map(), loading: Promise.resolve() });
    this.root.dataset.metric = title;
  }

  // `view` has `lines`, `log`, `smoothing`, `zoom` and an optional `note`. A line is a mark of `_Plot` without points,
  // with its `attempt` and a `version` that changes whenever the attempt may have logged more values.
  render(view) {
    this.view = view;
    this.plot.nextBox = view.zoom; // another key may be pressed before these curves have loaded
    this.loading = this.loading.catch(() => {}).then(async () => {
      if (view !== this.view) return;
      await this.loadCurves(this.fullCache, view.lines, null);
      // When zoomed in, fetch the downsampled curves again for the visible steps, to restore their detail.
      const downsampled = view.zoom ? view.lines.filter((line) => this.fullCache.get(line.attempt).curve?.means) : [];
      if (String(view.zoom?.slice(0, 2)) !== this.zoomCacheRange) this.zoomCache.clear();
      this.zoomCacheRange = String(view.zoom?.slice(0, 2));
      await this.loadCurves(this.zoomCache, downsampled, view.zoom?.slice(0, 2));
      await this.drawCurves(view);
    });
    return this.loading;
  }

  async loadCurves(cache, lines, steps) {
    const stale = lines.filter((line) => cache.get(line.attempt)?.version !== line.version);
    if (!stale.length) return;
    const curves = await this.fetchCurves(stale.map((line) => line.attempt), steps);
    for (const { attempt, version } of stale) cache.set(attempt, { version, curve: curves[attempt] });
  }

  drawCurves({ lines, log, smoothing, zoom, note }) {
    const toDrawable = (value) => (value === null || (log && value <= 0) ? NaN : value);
    const [marks, backgroundMarks, curves, undrawable] = [[], [], [], []];
    for (const line of lines) {
      const { curve } = this.zoomCache.get(line.attempt) ?? this.fullCache.get(line.attempt);
      if (!curve) continue;
      curves.push(curve);
      const raw = { ...line, x: curve.x, y: curve.y.map(toDrawable) };
      if (smoothing) backgroundMarks.push({ ...raw, alpha: 0.15 * line.alpha, width: 1 });
      const smooth = smoothing && { y: this.smoothValues(curve.means ?? curve.y, smoothing).map(toDrawable), logged: curve.y };
      marks.push({ ...raw, ...smooth });
      if (curve.x.length && !marks.at(-1).y.some(Number.isFinite)) {
        undrawable.push({ ...line, x: [curve.x[0]], y: [curve.y[0] === null ? Infinity : -Infinity] });
      }
    }
    const steps = sealbook._getPaddedRange(marks.flatMap((mark) => [mark.x[0], mark.x.at(-1)]), false, 0.01);
    const notes = [
      curves.some((curve) => curve.means) && "Long curves are thinned, and keep their extremes.",
      curves.some((curve) => curve.y.includes(null)) && "A line breaks where its value is not finite.",
      log && curves.some((curve) => curve.y.some((y) => y !== null && y <= 0)) && "A log axis leaves out values of 0 or less.",
      note,
    ];
    return this.draw({ marks, backgroundMarks, undrawable, smoothing, logY: log, xLabel: "step", yLabel: this.title }, steps, zoom, notes);
  }

  // Returns the exponential moving average of `values` with decay `weight`, with bias correction.
  smoothValues(values, weight) {
    let [sum, total] = [0, 0];
    return values.map((value) => {
      if (value === null) return null;
      [sum, total] = [weight * sum + value, weight * total + 1];
      return sum / total;
    });
  }
};
