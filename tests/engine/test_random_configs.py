import pytest

import random_configs


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_a_random_config_trains_like_its_twin(seed, tmp_path):
    config = random_configs.draw(seed, clusters=seed >= 4)
    found = random_configs.verdict(config, tmp_path)
    assert found.verdict == "same", (found, config)
