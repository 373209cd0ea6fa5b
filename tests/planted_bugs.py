"""A gallery of bugs that KV caches really get, each as one edit to our own code, and the test that catches it.

`pytest --plant NAME` runs any tests with one planted. The edit is made in memory: no file changes.
"""

import inspect
import pkgutil
import textwrap
from typing import NamedTuple


class Bug(NamedTuple):
    function: str
    right: str
    wrong: str
    caught_by: str  # a test
    symptom: str  # in that test's output, so that a planting which merely crashes does not count

    def plant(self):
        function = inspect.unwrap(pkgutil.resolve_name(f"refimpl.{self.function}"))
        function = getattr(function, "__func__", function)  # of a class method
        source, made = textwrap.dedent(inspect.getsource(function)), {}
        assert source.count(self.right) == 1, f"{self.function} no longer has `{self.right}`"
        exec(source.replace(self.right, self.wrong), function.__globals__, made)
        function.__code__ = inspect.unwrap(made[function.__name__]).__code__


ATTENTION = "conformance/test_kernel_checks.py::test_our_attention"
SET_ROWS = "conformance/test_kernel_checks.py::test_our_set_rows"
PAGER = "paging/test_page_table.py::test_the_table_passes_the_check_that_other_pagers_get"
MACHINE = "test_state_machine.py::test_a_tour_of_every_rule"
EXACT = "test_guarantees.py::test_exact_is_the_full_cache"
NOT_CLOSE, OTHER_BITS = "Not equal to tolerance", "Arrays are not equal"

BUGS = {
    "slot-order-sums": Bug(
        "ops.attention:lined_up",
        "return k, v, mask[:, seen]",
        "order = np.argsort(table.blocks[used].repeat(chunk)[seen], kind='stable');"
        "return k[order], v[order], mask[:, seen][:, order]",
        "test_guarantees.py::test_relocation",
        OTHER_BITS,
    ),
    "zeroing-for-masking": Bug(
        "ops.attention:lined_up",
        "return k, v, mask[:, seen]",
        "k, v = (np.pad(x, [(0, len(key_positions) - last - 1), (0, 0), (0, 0)]) for x in (k, v));"
        "mask[:, last + 1 :] = True; return k, v, mask[:, first:]",
        ATTENTION,
        "attention-part-filled",
    ),
    "weight-of-zero": Bug(
        "ops.attention:lined_up", "slice(first, last + 1)", "slice(None)", ATTENTION, "attention-nan"
    ),
    "maximum-from-zero": Bug(
        "ops.attention:masked_attention",
        "scores.max(axis=-1, keepdims=True)",
        "scores.max(axis=-1, keepdims=True, initial=0)",
        ATTENTION,
        "attention-negative",
    ),
    "window-off-by-one": Bug("ops.attention:visible", "window + 1", "window", ATTENTION, "attention-window"),
    "transposed-slot-table": Bug(
        "ops.rows:set_rows",
        "block, row = np.divmod(slots, rows.codes.shape[2])",
        "row, block = np.divmod(slots, len(rows.codes))",
        SET_ROWS,
        "set_rows-one",
    ),
    "slot-minus-one": Bug("ops.rows:check_slots", "slots.min() < 0 or ", "", SET_ROWS, "-1 reached a write"),
    "round-to-even": Bug(
        "ops.formats.kv:quantise_q8_0",
        "whole + np.trunc(2 * (steps - whole))",
        "np.rint(steps)",
        "ops/test_ops.py::test_quantised_values_have_the_bits_of_the_gguf_package",
        "At index",
    ),
    "queries-not-transformed": Bug(
        "cache.model_cache:ModelCache.attend",
        "self.ops.rotate(q, rows.format.key_rotation)",
        "q",
        "test_guarantees.py::test_narrow_formats_stay_near_the_masked_float64_answer",
        "< 0.01",
    ),
    "values-left-rotated": Bug(
        "cache.model_cache:ModelCache.attend",
        "self.ops.rotate(mixed, rows.format.value_rotation, inverse=True)",
        "mixed",
        "test_guarantees.py::test_narrow_formats_stay_near_the_masked_float64_answer",
        "< 0.05",
    ),
    "placement-ignored": Bug(
        "paging.pager:Pager.empty_table", "s.placement_seed", "None", "test_guarantees.py::test_relocation", "no seed"
    ),
    "unprotected-tail": Bug("paging.page_table:PageTable.is_protected", " - self.tail", "", PAGER, "rule `protected`"),
    "missing-score-of-0": Bug("paging.page_table:PageTable._worth", "return 0,", "return 1,", PAGER, "(score nan)"),
    "pin-recalls-nothing": Bug("paging.page_table:PageTable.pin", "self._recall_pinned()", "[]", PAGER, "rule `pin`"),
    "older-wins-a-tie": Bug(
        "paging.page_table:PageTable._worth",
        "self.scores[chunk], chunk",
        "self.scores[chunk], -chunk",
        "policies/test_policy_arithmetic.py::test_when_all_scores_tie_the_newest_chunks_stay",
        "At index",
    ),
    "keys-alone-paged-in": Bug(
        "paging.pager:Pager.carry_out",
        "self.pool.memory[block], self.host[chunk]",
        "self.pool.memory[block, : self.pool.key_bytes], self.host[chunk][: self.pool.key_bytes]",
        "test_guarantees.py::test_round_trip",
        "changed",
    ),
    "copy-not-awaited": Bug("paging.pager:Pager.adopt", "self.device.await_copies()", "pass", MACHINE, NOT_CLOSE),
    "failed-batch-kept": Bug(
        "sequence:Sequence.atomic_batch",
        "self.pager.rewind(length, before.resident(), before.scores)",
        "self.table.length = length",
        "test_context.py::test_a_failure_in_mid_batch_leaves_the_last_completed_batch",
        "'resident'",
    ),
    "stale-host-copy": Bug("paging.pager:Pager.reset", "self.host.held.clear()", "pass", MACHINE, NOT_CLOSE),
    "stale-summary": Bug("context:Context.reset", "self._policy.reset()", "pass", MACHINE, "policy's memory is wrong"),
    "index-from-resident-chunks": Bug(
        "context:Context.load",
        'context._policy.restore(unnest("policy", tensors))',
        'absent = ~np.isin(tensors.get("policy.chunks", []), tensors["resident"]);'
        'tensors.get("policy.means", np.empty(0))[absent] = 0; context._policy.restore(unnest("policy", tensors))',
        MACHINE,
        "policy's memory is wrong",
    ),
    "no-state-rewind": Bug(
        "sequence:Sequence.rewind",
        "self._write_buffers(mark.buffers)",
        "pass",
        "test_guarantees.py::test_pooled_is_full_with_the_absent_chunks_masked",
        NOT_CLOSE,
    ),
    "rejected-guesses-in-the-state": Bug(
        "decoding.speculation.verifier:Verifier.settle",
        "if guesses.calls and len(nodes) < size:",
        "if not self._tree.is_chain:",
        MACHINE,
        NOT_CLOSE,
    ),
    "guesses-not-counted": Bug(
        "context:Context._counting_down",
        "countdown - 1",
        "countdown - (getattr(self._stepper, '_round_tokens', 0) < 2)",
        MACHINE,
        "stopped early",
    ),
    "ring-too-short": Bug(
        "cache.ring:ring_blocks",
        " + settings.chunks_in(settings.recent)",
        "",
        "test_guarantees.py::test_a_probe_overwrites_no_row_of_a_sliding_window",
        NOT_CLOSE,
    ),
    "pieces-weighed-alike": Bug(
        "ops.partial_attention:join",
        "so_far.log_mass[:] = log_mass",
        "so_far.log_mass[:] = part.log_mass",
        EXACT,
        "median",
    ),
    "stale-absent-chunks": Bug(
        "paging.streaming:Streamer._stream",
        "self._cut_for is not self._pager.table",
        "self._cut_for is None or self._cut_for.chunks != self._pager.table.chunks",
        EXACT,
        NOT_CLOSE,
    ),
    "leaving-chunk-hidden": Bug(
        "paging.wide_batch:WideBatch.begin", "if pager.settings.exact:", "if False:", EXACT, NOT_CLOSE
    ),
    "draft-stays-in-the-pool": Bug(
        "cache.model_cache:ModelCache.resident_only", "self._paused = False", "pass", EXACT, NOT_CLOSE
    ),
    "piece-not-awaited": Bug(
        "paging.streaming:Streamer._stream",
        "self._device.await_copies()",
        "pass",
        "test_exact.py::test_exact_waits_for_late_copies_and_forgets_an_earlier_text",
        NOT_CLOSE,
    ),
    "countdown-not-saved": Bug("context:Context.save", "self._countdown", "None", MACHINE, NOT_CLOSE),
}
