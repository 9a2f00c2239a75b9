// The shapes of the server's responses. Coordinates are level-0 pixels, as in the SQL tables.

/** @typedef {[x: number, y: number]} Point */
/** @typedef {[left: number, top: number, right: number, bottom: number]} Box */
/** @typedef {"classes" | "number" | "survival" | "none"} TargetKind */
/** @typedef {{cohort: string, slide_id: string}} SlideKey */

/**
 * @typedef {object} Run
 * @property {boolean} is_running
 * @property {boolean} started_here
 * @property {number | null} exit_status
 * @property {string[]} log
 */

/**
 * @typedef {object} Study
 * @property {string} name
 * @property {string} method
 * @property {string[]} cohorts
 * @property {string | null} report_url
 * @property {{name: string, kind: TargetKind, classes: string[], reason: string | null}[]} targets
 */

/**
 * @typedef {object} Project
 * @property {string} name
 * @property {boolean} simulated
 * @property {"ready" | "never_run"} state
 * @property {string} version
 * @property {string} reviews_version
 * @property {string | null} config_error
 * @property {Run} run
 * @property {{asset: string, status: string, message: string}[]} outdated
 * @property {string} reviewer
 * @property {{name: string, has_slides: boolean, slide_count: number}[]} cohorts
 * @property {Study[]} studies
 */

/**
 * One slide, with its patient's label and prediction.
 *
 * @typedef {object} Row
 * @property {string} cohort
 * @property {string} slide_id
 * @property {string | null} patient_id
 * @property {string | null} site
 * @property {"ok" | "set_aside"} status
 * @property {string | null} reason
 * @property {boolean} in_study
 * @property {string | null} left_out
 * @property {boolean} has_image
 * @property {string | null} image_version
 * @property {string | null} split
 * @property {string | null} label
 * @property {string | null} predicted
 * @property {number | null} confidence
 * @property {number[] | null} scores
 * @property {string[] | null} prediction_set
 * @property {number | null} value
 * @property {number | null} risk
 * @property {number | null} time
 * @property {boolean | null} event
 * @property {boolean} is_wrong
 * @property {boolean} is_unsure
 * @property {boolean} is_unfamiliar
 * @property {number} [slide_count] Only in a row that represents a patient.
 */

/** @typedef {{kind: TargetKind, classes: string[], rows: Row[]}} Worklist */

/**
 * @typedef {object} Prediction
 * @property {string} split
 * @property {number | null} fold
 * @property {string | null} predicted
 * @property {number | null} confidence
 * @property {number[] | null} scores
 * @property {string[] | null} prediction_set
 * @property {number | null} value
 * @property {number | null} risk
 * @property {boolean | null} unfamiliar
 */

/**
 * @typedef {object} SlideImage
 * @property {number} width_px
 * @property {number} height_px
 * @property {Box} bounds
 * @property {number | null} mpp
 * @property {number | null} objective_power
 * @property {number} tile_size
 * @property {number} max_level
 * @property {string} version
 */

/**
 * The stage of a multi-stage method that gave the call.
 *
 * @typedef {object} Decision
 * @property {string} stage
 * @property {string} reason
 * @property {boolean} uses_tile_scores If false, `regions` are the evidence.
 * @property {{x: number, y: number, extent_px: number, scores: number[] | null}[]} regions
 */

/**
 * @typedef {object} TileLayerNames
 * @property {string} aggregation
 * @property {string | null} scorer_name
 * @property {string} attention_name
 * @property {string} attention_description
 * @property {"weight" | "mask"} attention_kind
 */

/**
 * @typedef {object} Slide
 * @property {string} cohort
 * @property {string} slide_id
 * @property {string | null} patient_id
 * @property {string | null} site
 * @property {"ok" | "set_aside"} status
 * @property {string | null} reason
 * @property {string | null} left_out
 * @property {string | null} preparation
 * @property {string | null} format
 * @property {string | null} variant
 * @property {string | null} study
 * @property {string | null} target
 * @property {TargetKind} kind
 * @property {string[]} classes
 * @property {SlideImage | null} image
 * @property {{code: string, message: string} | null} image_error
 * @property {Prediction | null} patient
 * @property {Prediction | null} slide
 * @property {string | null} label
 * @property {number | null} time
 * @property {boolean | null} event
 * @property {Decision | null} decision
 * @property {TileLayerNames} tile_layers
 * @property {SlideKey[]} slides
 * @property {Record<string, number>} quality
 * @property {Record<string, boolean>} layers
 * @property {string | null} note
 */

/** @typedef {{count: number, extent_px: number, x: Int32Array | Float64Array, y: Int32Array | Float64Array}} TileGrid */

/**
 * @typedef {object} TileScores
 * @property {Box} bounds
 * @property {TargetKind} kind
 * @property {string[]} classes
 * @property {[number, number] | null} value_range
 * @property {[number, number]} attention_range
 * @property {boolean} has_positions
 * @property {number[]} supporting
 * @property {number[]} opposing
 * @property {string | null} evidence_class
 * @property {Int32Array} tile
 * @property {Float32Array} [scores] A row for each tile, and a column for each class.
 * @property {Uint8Array | Uint16Array} [call]
 * @property {Float32Array} [value]
 * @property {Float32Array} [relative_attention]
 */

/** @typedef {TileGrid & TileScores} TilePredictions */
/** @typedef {{code: string, description: string, count: number}} RejectionReason */
/** @typedef {TileGrid & {reasons: RejectionReason[], reason: Uint8Array}} RejectedTiles */
/** @typedef {{regions: {name: string, is_artefact: boolean, polygons: Point[][][]}[]}} Annotations */

/**
 * @typedef {object} Nuclei
 * @property {number} count
 * @property {number} box_count The nuclei in the requested box, of which these are a sample.
 * @property {number} total_count
 * @property {string[]} types
 * @property {Float32Array} x
 * @property {Float32Array} y
 * @property {Float32Array} major Semi-axis.
 * @property {Float32Array} minor Semi-axis.
 * @property {Float32Array} angle
 * @property {Uint8Array} [type]
 */

/**
 * @typedef {object} NucleusDensity
 * @property {number} left
 * @property {number} top
 * @property {number} cell_px
 * @property {string[]} types
 * @property {number | null} tile_count The tiles that were segmented, which may be a sample.
 * @property {number} max_per_mm2
 * @property {Float32Array} per_mm2
 * @property {Record<string, number[]>} shapes
 */

/**
 * @typedef {object} Neighbour
 * @property {string} cohort
 * @property {string} slide_id
 * @property {string} patient_id
 * @property {number | null} x
 * @property {number | null} y
 * @property {number | null} extent_px
 * @property {number} similarity
 * @property {string | null} label
 * @property {string | null} predicted
 * @property {boolean} has_image
 * @property {string | null} image_version
 */

/** @typedef {"exclude_slide" | "exclude_region" | "keep_region" | "flag_label"} ReviewAction */

/**
 * @typedef {object} Review
 * @property {string} id
 * @property {string} cohort
 * @property {string} slide_id
 * @property {ReviewAction} action
 * @property {string} reason
 * @property {string} reviewer
 * @property {string} reviewed_at
 * @property {Point[] | null} polygon
 * @property {boolean} is_undone
 * @property {boolean} is_applied
 * @property {string | null} status As in the table `reviews`.
 */

/**
 * One of the page's screens. It exists only while it is shown.
 *
 * @typedef {object} View
 * @property {HTMLElement} element
 * @property {() => void} update Called after every change of the store.
 * @property {(key: string) => boolean} [handleKey] Returns whether it used the key.
 * @property {() => void} [destroy]
 */

export {};
