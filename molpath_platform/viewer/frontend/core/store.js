// The page's shared state. Every change schedules one update of the whole page.

import { ApiError, buildApiUrl, fetchData } from "./api.js";
import { formatUrl, parseState } from "./url-state.js";

/** @import { QueryParameters } from "./api.js" */
/** @import { Project, Review, Worklist } from "./types.js" */
/** @import { State } from "./url-state.js" */

const POLL_INTERVAL_MS = 2000;
const POLL_TIMEOUT_MS = 20_000;
const INDEXING_POLL_INTERVAL_MS = 500;
// Safari refuses more than 100 calls of replaceState in 10 seconds.
const URL_DELAY_MS = 150;

export const store = {
  state: parseState(location.search),
  /** @type {Project | null} */
  project: null,
  /** @type {ApiError | null} The failure of the last poll. */
  error: null,
  /** Incremented when the server responds again, so that failed requests are repeated. */
  reconnectCount: 0,
};

/** @type {() => void} */
let updatePage = () => {};
let isUpdateScheduled = false;
let urlTimer = 0;
let pollCount = 0;

export function scheduleUpdate() {
  if (isUpdateScheduled) return;
  isUpdateScheduled = true;
  queueMicrotask(() => {
    isUpdateScheduled = false;
    updatePage();
  });
}

function replaceUrl() {
  clearTimeout(urlTimer);
  history.replaceState(null, "", formatUrl(store.state));
}

/**
 * Change the state without adding an entry to the browser's history.
 *
 * @param {Partial<State>} changes
 */
export function changeState(changes) {
  store.state = { ...store.state, ...changes };
  clearTimeout(urlTimer);
  urlTimer = setTimeout(replaceUrl, URL_DELAY_MS);
  scheduleUpdate();
}

/**
 * Change the state, and add an entry to the browser's history.
 *
 * @param {Partial<State>} changes
 */
export function navigate(changes) {
  replaceUrl();
  store.state = { ...store.state, ...changes };
  history.pushState(null, "", formatUrl(store.state));
  scheduleUpdate();
}

/**
 * The response of one route to the parameters of the latest call of `get`.
 *
 * @template T
 */
export class Resource {
  /** @type {T | null} */
  value = null;
  /** @type {ApiError | null} */
  error = null;
  #url = "";
  #version = "";
  #controller = new AbortController();

  /** @param {string} route */
  constructor(route) {
    this.route = route;
  }

  /**
   * Return the response, or null while it loads. When only the project's version has changed, the
   * previous response stays until the new one arrives.
   *
   * @param {QueryParameters} parameters
   * @param {string} [extraVersion] Another value whose change repeats the request.
   */
  get(parameters, extraVersion = "") {
    const url = buildApiUrl(this.route, parameters);
    const version = `${store.project?.version} ${store.reconnectCount} ${extraVersion}`;
    if (url !== this.#url) {
      this.value = null;
      this.error = null;
    }
    if (url !== this.#url || version !== this.#version) {
      this.#url = url;
      this.#version = version;
      this.#controller.abort();
      this.#controller = new AbortController();
      this.#load(url, this.#controller.signal);
    }
    return this.value;
  }

  /**
   * @param {string} url
   * @param {AbortSignal} signal
   */
  async #load(url, signal) {
    const result = await fetchData(url, { signal }).catch((error) =>
      error instanceof ApiError ? error : new ApiError("internal", String(error)),
    );
    if (signal.aborted) return;
    this.error = result instanceof ApiError ? result : null;
    this.value = this.error ? null : result;
    if (result.state === "indexing") {
      setTimeout(() => this.#load(url, signal), INDEXING_POLL_INTERVAL_MS);
    } else if (this.error?.code === "offline") {
      setTimeout(() => this.#load(url, signal), POLL_INTERVAL_MS);
    }
    scheduleUpdate();
  }
}

/** @type {Resource<Worklist>} */
export const worklistResource = new Resource("worklist");
/** @type {Resource<{reviews: Review[]}>} */
export const reviewsResource = new Resource("reviews");
/** @type {Review[]} */
const NO_REVIEWS = [];

/** Return the selected study, or undefined if the project has none of that name. */
export function getStudy() {
  const { state, project } = store;
  return project?.studies.find((study) => !state.study || study.name === state.study);
}

/** Return the selected target of the selected study. */
export function getTarget() {
  return getStudy()?.targets.find(({ name }) => !store.state.target || name === store.state.target);
}

export function getStudyParameters() {
  return { study: store.state.study || null, target: store.state.target || null };
}

export function getWorklist() {
  return worklistResource.get(getStudyParameters());
}

export function getReviews() {
  if (store.project?.state !== "ready") return NO_REVIEWS;
  const { reviews_version: version, run } = store.project;
  return reviewsResource.get({}, `${version} ${run.is_running}`)?.reviews ?? NO_REVIEWS;
}

/** Fetch the project's status, whose versions decide which resources are requested again. */
export async function refreshProject() {
  const pollIndex = ++pollCount;
  // Without a timeout, one request that a dropped tunnel never answers would end the polling.
  const signal = AbortSignal.timeout(POLL_TIMEOUT_MS);
  const result = await fetchData(buildApiUrl("project"), { signal }).catch((error) => error);
  if (pollIndex !== pollCount) return;
  if (result instanceof Error) {
    store.error = /** @type {ApiError} */ (result);
  } else if (store.error || JSON.stringify(result) !== JSON.stringify(store.project)) {
    if (store.error) store.reconnectCount += 1;
    store.project = result;
    store.error = null;
  } else {
    return;
  }
  scheduleUpdate();
}

async function pollProject() {
  if (!document.hidden || !store.project) await refreshProject();
  setTimeout(pollProject, POLL_INTERVAL_MS);
}

/** @param {() => void} update Called after every change. */
export function startStore(update) {
  updatePage = update;
  addEventListener("popstate", () => {
    clearTimeout(urlTimer);
    store.state = parseState(location.search);
    scheduleUpdate();
  });
  document.addEventListener("visibilitychange", refreshProject);
  pollProject();
}
