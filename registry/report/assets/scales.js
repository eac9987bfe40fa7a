// Returns an axis scale for `values`: `normalize` maps a value to the range 0 to 1, and `ticks` are about `count` round
// values with their labels. `range` overrides the axis's two bounds.
sealbook._createScale = (values, { log = false, zero = false, count = 5, integerTicks = false, range }) => {
  const transform = log ? Math.log10 : (value) => value;
  const finiteValues = values.filter((value) => value !== null).map(transform).filter(Number.isFinite);
  if (zero && !log) finiteValues.push(0);
  let low = finiteValues.reduce((a, b) => Math.min(a, b), finiteValues[0] ?? 0);
  let high = finiteValues.reduce((a, b) => Math.max(a, b), low);
  const isFlat = high - low <= 1e-12 * Math.abs(high);
  const margin = isFlat ? Math.abs(high) / 10 || 1 : (high - low) / 25;
  [low, high] = range?.map(transform) ?? [low - margin, high + margin];

  const ticks = log ? sealbook._computeLogTicks(10 ** low, 10 ** high, count) : sealbook._computeLinearTicks(low, high, count, integerTicks);
  return {
    normalize: (value) => (value === null ? NaN : (transform(value) - low) / (high - low)),
    ticks: ticks.map((value) => ({ value, text: sealbook._formatTick(value) })),
  };
};

// Returns where a series leaves the box [x0, x1, y0, y1]: for each edge, the first point beyond it, clamped to the
// edge. `dx` and `dy` point outwards. Points to the left or right count only if no point is within the x range.
sealbook._findOverflows = ({ x, y }, [x0, x1, y0, y1]) => {
  const clamp = (value, low, high) => Math.min(high, Math.max(low, value));
  const points = x.map((value, i) => [value, y[i]]).filter((point) => !Number.isNaN(point[1]));
  const visible = points.filter(([px]) => x0 <= px && px <= x1);
  const toOverflow = ([px, py], dx, dy) => ({ x: clamp(px, x0, x1), y: clamp(py, y0, y1), dx, dy });
  if (!visible.length) {
    const [before, after] = [points.findLast(([px]) => px < x0), points.find(([px]) => px > x1)];
    if (!before || !after) return before ? [toOverflow(before, -1, 0)] : after ? [toOverflow(after, 1, 0)] : [];
    visible.push(before, after);
  }
  const [above, below] = [visible.find(([, py]) => py > y1), visible.find(([, py]) => py < y0)];
  return [above && toOverflow(above, 0, 1), below && toOverflow(below, 0, -1)].filter(Boolean);
};

sealbook._formatTick = (value) => {
  const magnitude = Math.abs(value);
  const rounded = Number(value.toPrecision(14));
  return magnitude >= 1e7 || (magnitude > 0 && magnitude < 1e-4) ? rounded.toExponential() : String(rounded);
};

{
  const listMultiples = (from, to, step) => {
    const first = Math.ceil(from / step);
    return Array.from({ length: Math.floor(to / step) - first + 1 }, (_, i) => (first + i) * step);
  };

  sealbook._computeLinearTicks = (from, to, count, integerTicks) => {
    const targetStep = (to - from) / count;
    const power = 10 ** Math.floor(Math.log10(targetStep));
    const step = power * [1, 2, 5, 10].find((factor) => factor * power >= 0.75 * targetStep);
    return listMultiples(from, to, integerTicks ? Math.max(step, 1) : step);
  };

  // Returns ticks at powers of ten. A shorter axis also gets 2 and 5 times those, and a very short one gets linear
  // ticks.
  sealbook._computeLogTicks = (from, to, count = 5) => {
    const [low, high] = [from, to].map(Math.log10);
    const decades = listMultiples(low, high, Math.ceil((high - low) / count));
    if (decades.length > 2 || high - low > 3) return decades.map((power) => Number(`1e${power}`));
    const candidates = listMultiples(low - 1, high, 1).flatMap((power) => [1, 2, 5].map((digit) => Number(`${digit}e${power}`)));
    const ticksInRange = candidates.filter((value) => from <= value && value <= to);
    return ticksInRange.length > 2 ? ticksInRange : sealbook._computeLinearTicks(from, to, count);
  };
}
