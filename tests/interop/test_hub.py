"""Hub names, against a stand-in for the hub's client."""

import shutil
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import utils

import workbench as wb
from support import finished
from workbench.results.reproduce import python_source
from workbench.weights import hub

FIRST, SECOND = "a" * 40, "b" * 40
SHORT = {"max_steps": 2, "save_steps": 1, "pairs_per_step": 1}


@pytest.fixture
def revisions(monkeypatch):
    """Revision -> commit, of a repository with two commits. A test may move its branches."""
    for seed, commit in enumerate([FIRST, SECOND]):
        run = finished(**SHORT, model="tiny-dense", model_overrides={"num_hidden_layers": 1}, seed=seed)
        wb.export(run, commit)
    commits = {None: FIRST, "v2": SECOND, FIRST: FIRST, SECOND: SECOND}
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda _, revision, **__: Path(commits[revision]).resolve()
    )
    hub._download.cache_clear()
    yield commits
    hub._download.cache_clear()


@pytest.mark.slow
def test_a_revision_is_taken_and_its_commit_recorded(revisions):
    newest, pinned = (finished(**SHORT, model=name) for name in ("team/model", "team/model@v2"))
    assert (newest.commits, pinned.commits) == ({"team/model": FIRST}, {"team/model@v2": SECOND})
    assert pinned.steps["logps/chosen"][0] == finished(**SHORT, model=SECOND).steps["logps/chosen"][0]
    assert pinned.steps["logps/chosen"][0] != newest.steps["logps/chosen"][0]
    assert f"team/model@{FIRST}" in python_source(wb.Study([newest]))


def test_a_checkpoint_goes_on_with_its_commit_after_the_branch_has_moved(revisions):
    whole = finished(**SHORT, model="team/model", output_dir="study")
    revisions[None] = SECOND
    hub._download.cache_clear()
    shutil.rmtree(next(Path("study").glob("checkpoints/*/step-2")))
    resumed = finished(**SHORT, model="team/model", resume_from_checkpoint="study")
    assert (resumed.commits, resumed.steps["loss"][0]) == (whole.commits, whole.steps["loss"][1])
    assert wb.export("study", "out").is_dir()


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (utils.GatedRepoError, "is gated.*hf auth login.*HF_TOKEN"),
        (utils.RepositoryNotFoundError, "If it is private, log in"),
        (utils.RevisionNotFoundError, "no branch, tag or commit 'v9'"),
    ],
)
def test_a_refusal_of_the_hub_comes_with_its_fix(monkeypatch, error, advice):
    def refuse(*arguments, **options):
        raise error("refused")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(wb.ConfigError, match=advice):
        wb.run(wb.Config(model="team/closed@v9"))
