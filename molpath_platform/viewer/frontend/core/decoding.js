// Decode the server's two bulk formats: packed arrays and columnar JSON.

const ARRAY_TYPES = {
  uint8: Uint8Array,
  int16: Int16Array,
  uint16: Uint16Array,
  int32: Int32Array,
  uint32: Uint32Array,
  float32: Float32Array,
};

/** @typedef {{dtype: keyof typeof ARRAY_TYPES, shape: number[], offset: number}} ArrayLayout */

/**
 * Return the keys of a packed body's JSON header, a flat view of each array under its name, and
 * the arrays' `shapes`.
 *
 * @param {ArrayBuffer} buffer
 * @returns {any}
 */
export function decodePacked(buffer) {
  const headerLength = new DataView(buffer).getUint32(0, true);
  const text = new TextDecoder().decode(new Uint8Array(buffer, 4, headerLength));
  const { arrays, ...result } = JSON.parse(text);
  result.shapes = {};
  for (const [name, layout] of Object.entries(
    /** @type {Record<string, ArrayLayout>} */ (arrays),
  )) {
    const length = layout.shape.reduce((product, size) => product * size, 1);
    result[name] = new ARRAY_TYPES[layout.dtype](buffer, layout.offset, length);
    result.shapes[name] = layout.shape;
  }
  return result;
}

/**
 * Return a columnar response with `rows` in the place of `columns`.
 *
 * @param {{row_count: number, columns: Record<string, unknown[]>}} table
 * @returns {any}
 */
export function decodeTable({ row_count: rowCount, columns, ...metadata }) {
  const entries = Object.entries(columns);
  const rows = Array.from({ length: rowCount }, (_, index) =>
    Object.fromEntries(entries.map(([name, values]) => [name, values[index]])),
  );
  return { ...metadata, rows };
}
