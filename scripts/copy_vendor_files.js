// Copy OpenSeadragon and its licence from ./node_modules into the viewer's page.

import { copyFileSync, mkdirSync } from "node:fs";
import { join } from "node:path";

const packageDirectory = "node_modules/openseadragon";
const outputDirectory = join(import.meta.dirname, "../molpath_platform/viewer/frontend/vendor");

mkdirSync(outputDirectory, { recursive: true });
copyFileSync(
  join(packageDirectory, "LICENSE.txt"),
  join(outputDirectory, "openseadragon.LICENSE.txt"),
);
copyFileSync(
  join(packageDirectory, "build/openseadragon/openseadragon.min.js"),
  join(outputDirectory, "openseadragon.min.js"),
);
