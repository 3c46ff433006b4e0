"""Autocast for a pass whose end may be seen late, after the script has entered or left its own."""

import torch


def _depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


class PassAutocast:
    def __init__(self, kind: str, dtype: torch.dtype) -> None:
        self._kind, self._dtype = kind, dtype
        self._open: list[tuple[torch.autocast, int, object]] = []

    def block(self) -> torch.autocast:
        return torch.autocast(self._kind, self._dtype)

    def enter(self) -> None:
        (block := self.block()).__enter__()
        self._open.append((block, _depth(), self._state()))

    def leave(self) -> None:
        """A block that the script began later would bring ours back, so then this is put off."""
        while self._open and _depth() <= self._open[-1][1]:
            block, depth, state = self._open.pop()
            if (depth, state) == (_depth(), self._state()):
                block.__exit__(None, None, None)
            elif torch.autocast_decrement_nesting() == 0:  # the script's own has restored the rest
                torch.clear_autocast_cache()

    def _state(self) -> object:
        return torch.is_autocast_enabled(self._kind), torch.get_autocast_dtype(self._kind)
