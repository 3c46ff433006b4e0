"""This is not DeepSpeed. It gives zeroshard DeepSpeed's name, under ``zeroshard as-deepspeed``."""

from functools import partial as _partial

from zeroshard._bridge.libraries import check_versions as _check_versions
from zeroshard._deepspeed.modules import attribute as _attribute

__zeroshard__ = True
__version__ = "0.20.3+zeroshard"
__getattr__ = _partial(_attribute, __name__)

_check_versions()
