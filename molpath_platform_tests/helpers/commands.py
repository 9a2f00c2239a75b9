"""Run `molpath` commands in the test's process."""

from molpath_platform.cli.app import molpath
from molpath_platform.cli.predict import resolve_model


def invoke_cli(*arguments):
    """Run a command and return its exit status. A MolPathError propagates."""
    return molpath.main(list(map(str, arguments)), standalone_mode=False) or 0


def predict_rows(root, model_name, paths, **options):
    """Return the objects of `molpath predict --json`. `options` are those of `Model.predict`."""
    return [row.to_dict() for row in resolve_model(root, model_name).predict(paths, **options)]
