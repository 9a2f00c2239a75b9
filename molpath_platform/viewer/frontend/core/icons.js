// Line icons on a grid of 20 by 20.

const PATHS = {
  alert: "M10 3 2.5 16.5h15zM10 8.5V12M10 14.2v.1",
  check: "m4 10.5 4 4 8-9",
  close: "m5 5 10 10M15 5 5 15",
  excludeRegion: "M4 6l7-3 6 5-2 8-10-1zM7.5 9.5h5.5",
  excludeSlide: "M10 3a7 7 0 1 0 0 14 7 7 0 0 0 0-14M5 5l10 10",
  features: "M3.5 3.5h5v5h-5zM11.5 3.5h5v5h-5zM3.5 11.5h5v5h-5zM11.5 11.5h5v5h-5z",
  flag: "M5 17V3.5h10l-2.5 3.5 2.5 3.5H5",
  help: "M7.3 7.5a2.7 2.7 0 1 1 4 2.4c-.9.5-1.3 1-1.3 2.1M10 15v.1",
  hide: "M2 10s3-5.5 8-5.5 8 5.5 8 5.5-3 5.5-8 5.5S2 10 2 10M10 8a2 2 0 1 0 0 4 2 2 0 0 0 0-4M4 17 16 3",
  keepRegion: "M4 6l7-3 6 5-2 8-10-1zM7.5 9.5 9.5 12l3.5-4.5",
  list: "M7 5h10M7 10h10M7 15h10M3.5 5v.1M3.5 10v.1M3.5 15v.1",
  map: "M3 3v14h14M7 12v.1M9 8v.1M11 12.5v.1M14 5.5v.1M15.5 9v.1M12 7.5v.1",
  minus: "M5 10h10",
  missing: "M3 4h14v12H3zM3 16 17 4",
  next: "m8 4.5 5.5 5.5L8 15.5",
  plus: "M5 10h10M10 5v10",
  previous: "M12 4.5 6.5 10l5.5 5.5",
  report: "M5 2.5h7l3.5 3.5v11.5H5zM8 10h4.5M8 13.5h4.5",
  run: "M6 4v12l10-6z",
  search: "M9 3.5a5.5 5.5 0 1 0 0 11 5.5 5.5 0 0 0 0-11M13 13l4 4",
  sidebar: "M3 4h14v12H3zM8 4v12",
  theme: "M16.5 12A7 7 0 0 1 8 3.5a7 7 0 1 0 8.5 8.5",
  tile: "M5 5h10v10H5zM10 2v5M10 13v5M2 10h5M13 10h5",
  undo: "M7.5 4 4 7.5 7.5 11M4 7.5h8a4.25 4.25 0 0 1 0 8.5H8",
};
const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

/** @typedef {keyof typeof PATHS} IconName */

/** @param {IconName} name */
export function createIcon(name) {
  const icon = document.createElementNS(SVG_NAMESPACE, "svg");
  icon.setAttribute("class", "icon");
  icon.setAttribute("viewBox", "0 0 20 20");
  icon.setAttribute("aria-hidden", "true");
  icon.appendChild(document.createElementNS(SVG_NAMESPACE, "path")).setAttribute("d", PATHS[name]);
  return icon;
}
