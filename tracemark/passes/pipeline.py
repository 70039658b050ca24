"""Names the passes, and gives the order they run in. `tests/passes/cases/` shows what each does to a piece of IR."""

from tracemark.ir import Rules
from tracemark.passes import algebra, folding, layout
from tracemark.passes.cleanup import merge_common_subexpressions, remove_dead_code
from tracemark.passes.complex_numbers import remove_complex
from tracemark.passes.decomposition import decomposition_rules, legalization_rules
from tracemark.passes.early_picks import pick_early
from tracemark.passes.experts.routing import route_experts
from tracemark.passes.few_rows import round_in_kernels
from tracemark.passes.finiteness import prove_finite
from tracemark.passes.fusion import attention, gelu, norms, quantization, rotary
from tracemark.passes.fusion.caches import fuse_caches
from tracemark.passes.fusion.linear_layers import pack_projections
from tracemark.passes.fusion.norms import fuse_skip_norms
from tracemark.passes.last_positions import keep_positions
from tracemark.passes.manager import Pass
from tracemark.passes.narrowing import narrow_float64
from tracemark.passes.precision.assignment import Assignment
from tracemark.passes.precision.notes import note_as_lowered, note_as_written
from tracemark.passes.size_checks import check_conditions, check_shapes
from tracemark.passes.target import Target

REMOVE_COMPLEX = Pass("remove-complex", remove_complex)
SIMPLIFY = Pass.of_rules("simplify", Rules(folding.RULES, layout.RULES, algebra.RULES))
COMMON_SUBEXPRESSIONS = Pass("common-subexpressions", merge_common_subexpressions)
DEAD_CODE = Pass("dead-code", remove_dead_code)
FIND_CODES = Pass.of_rules("find-codes", quantization.RULES)
FUSE = Pass.of_rules(
    "fuse", Rules(norms.RMS_NORM_RULES, gelu.RULES, rotary.RULES, attention.RULES, norms.BATCH_NORM_RULES, layout.RULES)
)
PICK_EARLY = Pass("pick-early", pick_early)
ROUTE_EXPERTS = Pass("route-experts", route_experts)
PROVE_FINITE = Pass("prove-finite", prove_finite)
FUSE_CACHES = Pass("fuse-caches", fuse_caches)
PACK_PROJECTIONS = Pass("pack-projections", pack_projections)
FUSE_SKIP_NORMS = Pass("fuse-skip-norms", fuse_skip_norms)
KEEP_POSITIONS = Pass("keep-positions", keep_positions)
ROUND_IN_KERNELS = Pass("round-in-kernels", round_in_kernels)
DECODER_FUSIONS = (ROUND_IN_KERNELS, PROVE_FINITE, FUSE_CACHES, KEEP_POSITIONS, PACK_PROJECTIONS, FUSE_SKIP_NORMS)
CHECK_CONDITIONS = Pass("check-conditions", check_conditions)
CHECK_SHAPES = Pass("check-shapes", check_shapes)
FOLD_WEIGHTS = Pass("fold-weights", folding.fold_weights)
NARROW_FLOAT64 = Pass("narrow-float64", narrow_float64)
NOTE_PRECISION = Pass("note-precision", note_as_written)
NOTE_WIDENING = Pass("note-widening", note_as_lowered)


def optimization_passes(precision: Assignment | None = None) -> list[Pass]:
    """Return the passes that run once after import, whatever the target."""
    cleaning = [REMOVE_COMPLEX, DEAD_CODE, SIMPLIFY, FIND_CODES, COMMON_SUBEXPRESSIONS]
    if precision is None:
        return [*cleaning, FUSE, NOTE_PRECISION]
    return [*cleaning, precision.force, FUSE, FOLD_WEIGHTS, precision.assign, COMMON_SUBEXPRESSIONS, NOTE_PRECISION]


def lowering_passes(target: Target) -> list[Pass]:
    """Return the passes that leave only ops that the target runs."""
    return [
        PICK_EARLY,
        *target.passes,
        Pass.of_rules("decompose", Rules(target.rewrites, decomposition_rules(target))),
        SIMPLIFY,
        FOLD_WEIGHTS,
        Pass.of_rules("legalize", Rules(folding.RULES, target.substitutes, legalization_rules(target))),
        COMMON_SUBEXPRESSIONS,
        DEAD_CODE,
        NOTE_WIDENING,
        *([Pass.of_rules("check-limits", target.limits)] if target.limits else []),
    ]
