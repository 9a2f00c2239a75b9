"""The declaration of the table of the genes that a screen selects."""

from molpath_platform.warehouse.schema import Table

SCREEN_TABLES: dict[str, Table] = {
    "screen_genes": Table(
        "The targets of each study with `top_mutated`.",
        """
    study VARCHAR The study.
    target VARCHAR The gene.
    rank INTEGER 1 for the gene that is mutated in the most patients.
    n_mutant INTEGER The training patients with a variant in it. Null for a pinned model.
    n_sequenced INTEGER The training patients with mutation data. Null for a pinned model.""",
    ),
}
