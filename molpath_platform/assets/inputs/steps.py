"""Build the step that computes each kind of input."""

from molpath_platform.assets.input_specs import EmbeddingSpec, InputSpec, NucleusSpec, PixelSpec
from molpath_platform.assets.inputs.embeddings import build_embeddings_step
from molpath_platform.assets.inputs.nuclei import build_nuclei_step
from molpath_platform.assets.inputs.tile_store import build_tile_store_step
from molpath_platform.assets.plan import AssetPlan
from molpath_platform.engine.project import Project
from molpath_platform.engine.steps import Step


def build_input_step(
    project: Project, asset_plan: AssetPlan, input_spec: InputSpec, cohort: str
) -> Step:
    """Build the step that computes an input for one cohort.

    This is not a method of the specs, because the steps import the plan, which imports the specs.

    Args:
        project: The project.
        asset_plan: The project's asset plan.
        input_spec: A value of `asset_plan.input_specs`.
        cohort: The cohort's name.
    """
    tiles = asset_plan.tilings[input_spec.tiling]
    match input_spec:
        case EmbeddingSpec():
            return build_embeddings_step(asset_plan, input_spec, tiles, cohort)
        case PixelSpec():
            return build_tile_store_step(project, input_spec, tiles, cohort)
        case NucleusSpec():
            return build_nuclei_step(project, input_spec, tiles, cohort)
    raise TypeError(f"{type(input_spec).__name__} has no step.")
