"""`transfer_cnn`: its cellularity filter, and studies from slides."""

import shutil

import numpy as np
import pytest
from PIL import Image

from molpath_platform.methods.transfer_cnn import TransferCnn
from molpath_platform.slides.cellularity import estimate_nuclei_per_mm2
from molpath_platform_tests.helpers.data import require_data_file
from molpath_platform_tests.helpers.project_builder import ProjectBuilder
from molpath_platform_tests.helpers.real_cohorts import add_mosaic_cohort
from molpath_platform_tests.methods.helpers import SMALL_CNN_OPTIONS


def test_cellularity_threshold_separates_real_tiles():
    def measure_density(path):
        return estimate_nuclei_per_mm2(
            np.asarray(Image.open(path).convert("RGB"))[:512, :512], 0.495
        )

    min_density = TransferCnn.tiles.min_nuclei_per_mm2
    for tile_class in ("tumor", "lympho"):
        densities = np.array(
            [measure_density(path) for path in require_data_file(f"tiles/{tile_class}").iterdir()]
        )
        assert (densities >= min_density).mean() > 0.97
    acellular_path = require_data_file("artefacts/histolab/very-low-nuclei-score-level0.jpg")
    assert measure_density(acellular_path) < min_density


def test_two_step_transfer(slide_project):
    project = slide_project
    project.config["survival"] = {}
    project.add_cohort("first", 8, "slides", first_seed=200)
    # The first step trains on patient 0003's slide under another id, and on patient 0004's id.
    shutil.copy(project.root / "train" / "0003.svs", project.root / "first" / "alias.svs")
    project.tables["first"]["alias"] = project.tables["train"]["0003"] | {"patient_id": "alias"}
    project.add_patient("first", "0004", 300)
    settings = {
        "method": "transfer_cnn",
        "tiles": {"size_px": 112, "mpp": 0.5},
        "options": SMALL_CNN_OPTIONS | {"epochs": 2, "learning_rate": 1e-3, "restarts": 2},
    }
    project.add_study("risk", train=["first"], folds=2, **settings)
    project.add_study("kind", init_from="risk", apply=["new"], **settings)
    project.run_successfully()

    assert project.query_rows(
        "SELECT patient_id FROM patient_predictions WHERE study = 'kind' AND split = 'seen'"
    ) == [("0003",), ("0004",)]
    assert project.query_rows(
        "SELECT DISTINCT n FROM metrics "
        "WHERE study = 'kind' AND split = 'cv' AND level = 'patient' AND fold IS NULL "
        "AND metric = 'accuracy'"
    ) == [(10,)]
    epoch_counts = project.query_rows(
        "SELECT count(*), sum(is_kept::INT) FROM learning_curves WHERE study = 'kind' GROUP BY fold"
    )
    assert epoch_counts == [(4, 1)] * 4
    # Each patient has one slide, and its score lies among those of its tiles.
    assert project.query_scalar("""
        SELECT bool_and(
            slides.predicted = patients.predicted
            AND abs(slides.confidence - patients.confidence) < 1e-6
            AND scores[1] BETWEEN min_score - 1e-6 AND max_score + 1e-6
        )
        FROM slide_predictions AS slides
        JOIN patient_predictions AS patients USING (study, cohort, patient_id)
        JOIN (
            SELECT study, cohort, slide_id, min(scores[1]) AS min_score, max(scores[1]) AS max_score
            FROM tile_predictions GROUP BY ALL
        ) USING (study, cohort, slide_id)
    """)
    assert project.query_rows("SELECT DISTINCT cohort FROM tile_stores WHERE file IS NULL") == [
        ("new",)
    ]
    assert "Grad-CAM" in (project.root / "reports" / "kind.html").read_text()

    # A changed label in the first step retrains both models.
    project.tables["first"]["0200"]["kind"] = "b"
    assert project.run_successfully().models_trained == 2

    # The first step trained on every site, so none can be held out.
    project.config["studies"]["kind"]["split"] = "site"
    assert "or their sites trained study risk" in project.run().errors["studies/kind/model"]


@pytest.mark.slow
def test_transfer_cnn_on_real_pixels(tmp_path):
    options = {
        "architecture": "resnet18",
        "input_px": 64,
        "learning_rate": 2e-4,
        "epochs": 4,
        "batch_size": 32,
    }
    project = ProjectBuilder(tmp_path).add_study(
        "kind",
        method="transfer_cnn",
        apply=["new"],
        tiles={"size_px": 150, "mpp": 0.495},
        options=options,
    )
    add_mosaic_cohort(project, "train", 40, 0)
    add_mosaic_cohort(project, "new", 20, 1)
    project.run_successfully()
    aucs = (project.get_metric("kind"), project.get_metric("kind", cohort="new"))
    print(f"\ntransfer_cnn on mosaics: {aucs}")
    assert min(aucs) >= 0.9
