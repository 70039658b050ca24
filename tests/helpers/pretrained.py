"""Pretrained models, exported and converted once for all the tests of a process."""

from functools import cache

import tracemark
from tests.helpers.models import MODELS
from tests.helpers.needs import swept_except, unavailable

SLOWEST = ("smollm2", "whisper-encoder")
EACH_MODEL = swept_except(MODELS, MODELS.keys() - SLOWEST)


@cache
def workload(name):
    try:
        return MODELS[name]()
    except OSError as error:
        unavailable(f"{name} cannot be downloaded from huggingface.co: {str(error)[:80]}")


@cache
def exported(name):
    return workload(name).export(tracemark.export)


@cache
def converted(name):
    return tracemark.Converter().add_exported_program(exported(name)).convert()
