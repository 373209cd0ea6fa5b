"""An oracle for other people's engines. docs/conformance.md is the guide, and these names are its interface."""

from refimpl.conformance import strategies
from refimpl.conformance.cases import Case
from refimpl.conformance.kernels.comparison import WrongOutput
from refimpl.conformance.kernels.kernel_checks import (
    check_attention,
    check_hadamard,
    check_qk_scores,
    check_quantisation,
    check_set_rows,
)
from refimpl.conformance.pagers.judge import check_trace
from refimpl.conformance.pagers.pager_machine import check_pager, pager_machine
from refimpl.conformance.pagers.rules import BrokenRule
from refimpl.conformance.pagers.trace_writer import tracing

__all__ = [
    "BrokenRule",
    "Case",
    "WrongOutput",
    "check_attention",
    "check_hadamard",
    "check_pager",
    "check_qk_scores",
    "check_quantisation",
    "check_set_rows",
    "check_trace",
    "pager_machine",
    "strategies",
    "tracing",
]
