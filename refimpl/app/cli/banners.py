"""What `generate` and `chat` say about a context, before and after an answer."""

from refimpl.cache.footprint import footprint
from refimpl.context import Context, Stats
from refimpl.support.memory import format_bytes

EXACT = "the answer is the full cache's: chunks beyond the pool are streamed from the host"
APPROXIMATE = "this trades answers for speed: chunks beyond the pool are out of sight, so an answer can be wrong"


def banner(context: Context, *notes: str) -> list[str]:
    model, settings = context.model, context.settings
    per_token = footprint(model.layout, settings).per_token
    size, full = format_bytes(context.stats.pool_bytes), format_bytes(per_token * settings.max_ctx)
    if settings.pool is None:
        pool, trade = f"pool full: {settings.max_ctx:,} slots, {size}", []
    else:
        pool = f"pool {settings.pool:,} slots, {size} (a full cache of {settings.max_ctx:,} is {full})"
        pool += ", exact" if settings.exact else f"; policy {context.policy_name}"
        trade = [EXACT if settings.exact else APPROXIMATE]
    return [
        f"{model.name} on {model.device.description}",
        f"  {pool}; kv {settings.kv}, {per_token:,} bytes per token",
        *(f"  {line}" for line in (*trade, *notes)),
    ]


def paging_summary(stats: Stats) -> str:
    moves = f"{stats.page_outs} chunks paged out and {stats.page_ins} in, {format_bytes(stats.host_bytes)} on the host"
    if not stats.rounds:
        return moves
    guessing = f"{stats.rounds} rounds of {stats.tokens_per_round:.2f} tokens"
    return f"{moves}; {guessing}, {stats.accepted} of {stats.guesses} guesses accepted"


def out_of_sight(context: Context) -> str:
    """The end of the closing line, for an answer that the full cache might not have given."""
    table = context.page_table
    if table.all_resident or context.settings.exact:
        return ""
    return f"; {table.chunks - len(table.block_of):,} of {table.chunks:,} chunks were out of sight (--exact reads all)"
