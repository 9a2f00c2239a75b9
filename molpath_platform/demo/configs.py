"""The demo's two configs: a minimal one, and one that runs all methods with small settings."""

from molpath_platform.config.schema import SMALL_ENCODER
from molpath_platform.stats.differential import has_edger

DEMO_HEADER = "# The MolPath demo. Every slide and patient here is simulated."
_CONFIG_TEMPLATE = """\
{header}
version: 1
simulated: true

cohorts:
  discovery:
    slides: discovery/slides
    clinical: discovery/patients.csv
    time_unit: months
{discovery}  clinic:
    slides: clinic/slides
    clinical: clinic/patients.csv
{clinic}
tiles: {{size_px: 224, mpp: 0.5, stain: macenko}}
encoder: {encoder}
{gates}
studies:
  subtype:
    method: linear_probe
    target: subtype
    train: [discovery]
    apply: [clinic]
    baseline: [age, stage]
{studies}
survival:
  by_subtype:
    cohort: discovery
    time: months
    event: died
    by: subtype
    adjust: [age]
    reference: {{subtype: luminal}}
{survival}"""
_ALL_METHODS_SECTIONS = {
    "discovery": """\
    mutations: discovery/mutations.maf
    expression: discovery/expression.tsv
    pam50: {centroids: centroids.csv}
""",
    "clinic": """\
    mutations: clinic/mutations.maf
    expression: clinic/expression.tsv
    pam50: {centroids: centroids.csv, scaling_from: discovery}
  outlined:
    slides: outlined/slides
    clinical: outlined/patients.csv
    annotations: outlined/regions
  mouse: {slides: mouse/slides, clinical: mouse/patients.csv, time_unit: months}
  human:
    slides: human/slides
    clinical: human/patients.csv
    time_unit: months
    mutations: human/mutations.maf
    counts: human/counts.tsv
  plain: {slides: plain/slides, clinical: plain/patients.csv}
  biopsies:
    slides: biopsies/slides
    clinical: biopsies/patients.csv
    annotations: biopsies/regions
""",
    "gates": """\
gene_sets: human/sets.gmt

gates:
  tumour:
    kind: tumour
    train: [outlined]
    size_px: 112
    folds: 2
    threshold: 0.7
    options: {architecture: small_cnn, pretrained: false, input_px: 56, learning_rate: 0.003}
""",
    "studies": """\
  attention:
    method: attention_mil
    target: subtype
    train: [discovery]
    apply: [clinic]
    covariates: [age, stage]
    subgroups: [site, {age: 60}]
  transformer:
    method: transformer_mil
    target: subtype
    train: [discovery]
    apply: [clinic]
  grade:  # Step one of two: another cohort, and another target.
    method: transfer_cnn
    target: grade
    train: [outlined]
    folds: 2
    tiles: &small_tiles {size_px: 192, mpp: 0.5, min_tissue: 0.8}
    options: &small_network
      {architecture: resnet18, input_px: 64, learning_rate: 0.0002, epochs: 4, batch_size: 32}
  two_step:
    method: transfer_cnn
    init_from: grade
    target: subtype
    train: [discovery]
    apply: [clinic]
    folds: 3
    tiles: *small_tiles
    options: *small_network
  multiscale:
    method: multiscale_svm
    target: pam50_call
    train: [discovery]
    apply: [clinic]
    encoder: timm/resnet18.a1_in1k
    tiles: {size_px: 256, min_tissue: 0.5}
    options: {components: 32, clusters: 6}
  mutations:
    method: gated_cnn
    target: [TP53, KRAS, CDH1]
    train: [discovery]
    apply: [clinic]
    gates: [tumour]
    folds: 3
    tiles: {size_px: 112}
    options: {architecture: small_cnn, input_px: 56, batch_size: 16, epochs: 12}
  cms:
    method: morphometric_subtypes
    train: [mouse]
    apply: [human]
  cms_control:  # Nothing is planted in this cohort.
    method: morphometric_subtypes
    train: [plain]
  response:
    method: response_cascade
    target: response
    train: [biopsies]
    folds: 3
    tiles: {size_px: 192, mpp: 0.5}
    options:
      {subtype: receptors, architecture: small_cnn, pretrained: false, input_px: 48,
       learning_rate: 0.03, batch_size: 32, epochs: 20, patience: 6,
       region_px: 384, region_mpp: 0.5, min_nuclei: 25, trees: 100,
       cnn_precision: 0.5}  # 13 validation patients cannot show the default of 0.95.
""",
    "survival": """\
  by_heterogeneity:
    cohort: discovery
    time: months
    event: died
    by: multiscale.heterogeneity
  mouse_cms: {cohort: mouse, time: months, event: died, by: cms}
  human_cms:
    cohort: human
    time: months
    event: died
    by: cms.refined_subtypes
    adjust: [age, stage]
    stepwise: true
    horizons_years: [5, 10, 20]
    within: triple_negative

associations:
  mouse_spread: {cohort: mouse, by: cms, outcomes: metastasis}
  human_biology:
    cohort: human
    by: cms.refined_subtypes
    columns: [purity, stage, age]
    within: triple_negative
    test: GENE_TEST
""",
}


def render_demo_config(*, all_methods: bool) -> str:
    """Return the text of the demo's molpath.yaml.

    Args:
        all_methods: Include the cohorts, studies and analyses of `molpath demo --all`.
    """
    sections = _ALL_METHODS_SECTIONS if all_methods else dict.fromkeys(_ALL_METHODS_SECTIONS, "")
    gene_test = "edger" if has_edger() else "wilcoxon  # `edger` needs the extra of that name."
    config_text = _CONFIG_TEMPLATE.format(header=DEMO_HEADER, encoder=SMALL_ENCODER, **sections)
    return config_text.replace("GENE_TEST", gene_test)
