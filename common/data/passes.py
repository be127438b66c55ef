"""--max_batch_tokens: deals a step's rows into forward passes by their lengths."""


def fill_passes(lengths: dict[int, int], limit: int, processes: int, padded: bool) -> list[list[int]]:
    """The rows of each pass, from the tokens of each row. There are as many passes for each process; some may be empty.

    A pass holds at most `limit` tokens, or one longer row. If `padded`, each row counts as long as the pass's longest.
    """
    longest_first = sorted(lengths, key=lambda row: -lengths[row])
    passes: list[_Pass] = []
    for row in longest_first:
        fitting = next((one for one in passes if one.tokens_with(lengths[row]) <= limit), None)
        if fitting is None:
            passes.append(fitting := _Pass(padded))
        fitting.add(row, lengths[row])
    passes += [_Pass(padded) for _ in range(-len(passes) % processes)]

    # Processes wait for each other, so spread the rows evenly over that many passes, if they then still fit.
    even = [_Pass(padded) for _ in passes]
    for row in longest_first:
        emptiest = min(even, key=lambda one: one.tokens_with(lengths[row]))
        if emptiest.rows and emptiest.tokens_with(lengths[row]) > limit:
            return [one.rows for one in passes]
        emptiest.add(row, lengths[row])
    return [one.rows for one in even]


class _Pass:
    """Takes its rows longest first."""

    def __init__(self, padded: bool) -> None:
        self.rows: list[int] = []
        self._padded, self._tokens, self._width = padded, 0, 0

    def tokens_with(self, length: int) -> int:
        return self._tokens + max(length, self._width)

    def add(self, row: int, length: int) -> None:
        self.rows.append(row)
        self._tokens = self.tokens_with(length)
        if self._padded:
            self._width = max(length, self._width)
