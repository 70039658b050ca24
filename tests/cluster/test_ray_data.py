import os

import numpy as np
import pytest
import ray

from tests.serving.models import WORDS, Lookup, converted
from tracemark.runtime import Model


def test_a_job_loads_the_model_once_in_each_worker(cluster, tmp_path):
    converted(Lookup(2)).save_asset(tmp_path / "m.tmk")
    model = Model.open(tmp_path / "m.tmk", threads=1)

    def score(batch):
        total = model.run(batch["id"][:, None] % WORDS)["total"]
        loaded = f"{os.getpid()} {id(model._pipeline('main'))}"
        return {"id": batch["id"], "total": total, "loaded": np.full(len(total), loaded)}

    rows = ray.data.range(400, override_num_blocks=20).map_batches(score, batch_size=10).take_all()
    assert sorted((row["id"], row["total"]) for row in rows) == [(n, 2 * (n % WORDS)) for n in range(400)]
    assert len({row["loaded"] for row in rows}) == len({row["loaded"].split()[0] for row in rows})

    converted(Lookup(3)).save_asset(tmp_path / "m.tmk")
    with pytest.raises(Exception, match="is not the model that was pickled"):
        ray.data.range(10).map_batches(score).take_all()
