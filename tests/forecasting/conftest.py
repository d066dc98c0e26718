import pytest


@pytest.fixture(autouse=True)
def _keep_profiles_out_of_the_users_cache(tmp_path, monkeypatch):
    (folder := tmp_path / "profiles-made").mkdir()
    monkeypatch.setattr("workbench.forecasting.hardware.cache_dir", lambda _: folder)
