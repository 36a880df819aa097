_Launch = tuple[int, int, int, int]
_Rows = tuple[int, ...]
_Scale = tuple[float, int]
_Options = tuple[object, ...]

def device_type() -> str: ...
def problem_with(device: int, /) -> str: ...
def token_stats(
    on: _Launch,
    logits: _Rows,
    tokens: int,
    scale: _Scale,
    k: int,
    partials: int,
    out: int,
    saved: int,
    /,
) -> None: ...
def divergences(
    on: _Launch, p: _Rows, q: _Rows, options: _Options, partials: int, out: int, saved: int, /
) -> None: ...
def stats_backward(
    on: _Launch,
    logits: _Rows,
    saved: int,
    weights: int,
    tokens: int,
    count: int,
    scale: _Scale,
    out: _Rows,
    /,
) -> None: ...
def divergences_backward(
    on: _Launch,
    own: _Rows,
    other: _Rows,
    side: int,
    options: _Options,
    saved: int,
    weights: int,
    totals: int,
    out: _Rows,
    /,
) -> None: ...
def advance(on: _Launch, state: tuple[object, ...], batch: tuple[object, ...], /) -> None: ...
def log_normalise(on: _Launch, sums: _Rows, out: _Rows, /) -> None: ...
