_Rows = tuple[int, ...]
_Scale = tuple[float, int]
_Options = tuple[object, ...]

def instruction_sets() -> list[str]: ...
def instruction_set() -> str: ...
def use_instruction_set(name: str, /) -> None: ...
def use_thread_pool(address: int, /) -> None: ...
def token_stats(
    logits: _Rows, tokens: int, scale: _Scale, k: int, out: int, saved: int, threads: int, /
) -> None: ...
def divergences(
    p: _Rows, q: _Rows, options: _Options, out: int, saved: int, threads: int, /
) -> None: ...
def stats_backward(
    logits: _Rows,
    saved: int,
    weights: int,
    tokens: int,
    count: int,
    scale: _Scale,
    out: _Rows,
    threads: int,
    /,
) -> None: ...
def divergences_backward(
    p: _Rows,
    q: _Rows,
    saved: int,
    weights: int,
    p_out: _Rows,
    q_out: _Rows,
    options: _Options,
    threads: int,
    /,
) -> None: ...
def advance(state: tuple[object, ...], batch: tuple[object, ...], threads: int, /) -> None: ...
def log_normalise(sums: _Rows, out: _Rows, threads: int, /) -> None: ...
