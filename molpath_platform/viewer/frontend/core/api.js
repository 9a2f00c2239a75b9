// Requests to the viewer's server. URLs are relative, because an SSH forward can change the port.

import { decodePacked, decodeTable } from "./decoding.js";

/** @typedef {Record<string, string | number | null | undefined>} QueryParameters */

export class ApiError extends Error {
  /**
   * @param {string} code
   * @param {string} message
   */
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

/**
 * @param {string} route
 * @param {QueryParameters} [parameters] Null and undefined values are omitted.
 */
export function buildApiUrl(route, parameters = {}) {
  const query = new URLSearchParams();
  for (const [name, value] of Object.entries(parameters)) {
    if (value !== null && value !== undefined) query.set(name, String(value));
  }
  return query.size ? `api/${route}?${query}` : `api/${route}`;
}

/**
 * Return the decoded response, or throw an `ApiError` whose message can be shown.
 *
 * @param {string} url
 * @param {RequestInit} [options]
 * @returns {Promise<any>}
 */
export async function fetchData(url, options) {
  const response = await fetch(url, options).catch(() => {
    throw new ApiError("offline", "The viewer's server does not respond.");
  });
  const isJson = response.headers.get("Content-Type")?.includes("json");
  if (!response.ok) {
    const { error } = isJson ? await response.json() : {};
    throw new ApiError(
      error?.code ?? "internal",
      error?.message ?? `The server responded with status ${response.status}.`,
    );
  }
  if (!isJson) return decodePacked(await response.arrayBuffer());
  const data = await response.json();
  return data.columns ? decodeTable(data) : data;
}

/**
 * @param {string} route
 * @param {object} body
 */
export function postJson(route, body) {
  return fetchData(buildApiUrl(route), {
    method: "POST",
    // Another site cannot send this header without a preflight, which the server refuses.
    headers: { "Content-Type": "application/json", "X-MolPath-Request": "1" },
    body: JSON.stringify(body),
  });
}
