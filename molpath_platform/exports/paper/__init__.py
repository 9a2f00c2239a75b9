"""The figures, tables and texts of one study, as files for a manuscript."""
