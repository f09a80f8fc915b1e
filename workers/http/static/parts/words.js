// Formatting numbers, times and values.

export function number(value) {
  if (value === null || value === undefined) return "–";
  return value.toLocaleString("en", { maximumFractionDigits: value < 1 ? 2 : value < 100 ? 1 : 0 });
}

/** Rounded as `projections show` rounds it. */
export const percent = (share) =>
  `${(100 * share).toLocaleString("en", { maximumFractionDigits: 0, roundingMode: "halfEven" })}%`;

export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

const UNITS = { d: 86400, h: 3600, min: 60 };

export function duration(seconds) {
  const [unit, size] = Object.entries(UNITS).find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return `${number(size > 1 || seconds >= 10 ? Math.round(seconds / size) : seconds)} ${unit}`;
}

export const time = (instant) => (instant ? `${new Date(instant).toISOString().slice(0, 19).replace("T", " ")}Z` : "–");

export const day = (date, parts = { dateStyle: "medium" }) =>
  new Date(date).toLocaleDateString("en-GB", { timeZone: "UTC", ...parts });

export const value = (one) => (one === null ? "null" : typeof one === "object" ? JSON.stringify(one) : String(one));

export const pairs = (values) =>
  Object.entries(values)
    .map(([name, one]) => `${name}: ${value(one)}`)
    .join(", ");
