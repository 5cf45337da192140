"""A sweep's results with given scores, for the tests of tables and plots."""

import jhash
from jhash.experiment import ExperimentConfig
from jhash.experiment.plan import Run
from jhash.experiment.sweep import Result


def make_result(
    value, name="itq", bits=16, seed=0, varied=(), varied_config=(), score=None, **record
):
    """Returns one run with mAP `value`, or without scores if `value` is None."""
    method = record.pop("method", jhash.ITQ)(bits=bits)
    run = Run(name, method, ExperimentConfig(), seed, varied, varied_config)
    if value is None:
        return Result(run, record)
    score = (
        {"query": "image", "target": "image", "codes": "encoded", "map": value, "chance": 0.1}
        | {"radius_precision": value / 2, "empty_balls": 0.25}
        | {"query_count": 10, "database_count": 90}
        | vars(ExperimentConfig())
        | (score or {})
    )
    split = {"train": 90, "query": 10, "database": 90, "unseen": []}
    defaults = {"protocol": "standard", "split": split, "unseen_similarity": None}
    return Result(run, defaults | {"scores": [score]} | record)
