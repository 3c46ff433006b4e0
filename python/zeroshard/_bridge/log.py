"""The ``zeroshard`` logger. It prints by itself only while the user has not set up logging."""

import logging
import sys


class _Fallback(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if logging.getLogger().handlers or len(logger.handlers) > 1:
            return
        if record.levelno < logging.WARNING:
            print(record.getMessage(), flush=True)
        else:
            print(f"zeroshard: warning: {record.getMessage()}", file=sys.stderr, flush=True)


logger = logging.getLogger("zeroshard")
logger.addHandler(_Fallback())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
