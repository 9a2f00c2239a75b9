// Format numbers and names for display. A missing number is an en dash.

const MISSING = "–";
const integerFormat = new Intl.NumberFormat("en");
const numberFormat = new Intl.NumberFormat("en", {
  maximumSignificantDigits: 3,
  maximumFractionDigits: 0,
  roundingPriority: "morePrecision",
});
const timeFormat = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

/**
 * Format a probability. Only exactly 0 and 1 are shown as 0% and 100%.
 *
 * @param {number | null | undefined} fraction
 */
export function formatPercent(fraction) {
  if (typeof fraction !== "number" || Number.isNaN(fraction)) return MISSING;
  const percent = Math.round(fraction * 100);
  if (percent === 0 && fraction > 0) return "<1%";
  if (percent === 100 && fraction < 1) return ">99%";
  return `${percent}%`;
}

/** @param {number | null | undefined} value */
export function formatNumber(value) {
  return typeof value === "number" && !Number.isNaN(value) ? numberFormat.format(value) : MISSING;
}

/** @param {number} value */
export function formatInteger(value) {
  return integerFormat.format(value);
}

/**
 * @param {number} count
 * @param {string} singular
 * @param {string} [plural]
 */
export function formatCount(count, singular, plural = `${singular}s`) {
  return `${formatInteger(count)} ${count === 1 ? singular : plural}`;
}

/** @param {string} timestamp In ISO 8601. */
export function formatTime(timestamp) {
  const date = new Date(timestamp);
  return Number.isNaN(date.getTime()) ? MISSING : timeFormat.format(date);
}

/** @param {string} code Such as `outside_region`. */
export function formatCode(code) {
  return code.charAt(0).toUpperCase() + code.slice(1).replaceAll("_", " ");
}

/** @param {{time: number | null, event: boolean | null}} outcome */
export function formatOutcome({ time, event }) {
  return time === null ? MISSING : `${formatNumber(time)}, ${event ? "event" : "censored"}`;
}
