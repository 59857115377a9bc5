"""Every matmul that fusion can form has a schedule, on every GPU."""

from hypothesis import given, settings
from hypothesis import strategies as st

from torch_mlc.ir.instructions import BF16, F16, F32, TF32
from torch_mlc.passes.scheduling.matmul_problem import MatmulProblem
from torch_mlc.passes.scheduling.matmul_schedules import ranked_schedules, split_k
from torch_mlc.targets.description import TARGET_NAMES, find_target

GPUS = st.sampled_from([name for name in TARGET_NAMES if name != "cpu"]).map(find_target)
SIZES = st.one_of(st.integers(2, 300), st.integers(2, 300_000))
PAIRS = st.tuples(st.booleans(), st.booleans())
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=200)


@st.composite
def problems(draw):
    target, copies = draw(GPUS), draw(PAIRS)
    precision = draw(st.sampled_from([BF16, F16, TF32, F32]))
    is_split = precision == BF16 and target.has_wgmma and draw(st.booleans())
    return MatmulProblem(
        target,
        draw(st.sampled_from([1, 3, 500])),
        *(draw(SIZES) for _ in range(3)),
        precision,
        matmuls=draw(st.integers(1, 3)),
        parts=3 if is_split else 1,
        boxes=tuple(target.has_tma and side and draw(st.booleans()) for side in copies),
        copies=copies,
        transposed=draw(PAIRS),
        instructions=draw(st.sampled_from([3, 40, 3000])),
    )


@SEEDED
@given(problems())
def test_some_schedule_fits(problem):
    best = ranked_schedules(problem)[0]
    assert problem.shared_bytes(best) <= problem.target.shared_memory_bytes


@SEEDED
@given(GPUS, st.sampled_from([(2, 1, 1024), (2, 2, 1024), (2, 3, 768), (4, 1, 768), (4, 3, 384)]))
def test_the_largest_prologues_fit(target, case):
    item, matmuls, k = case
    ways = {"boxes": (False, target.has_tma), "copies": (False, True), "has_prologue": True}
    problem = MatmulProblem(target, 1, 32, 512, k, BF16 if item == 2 else F32, matmuls, **ways)
    assert ranked_schedules(problem)[0].tile[2] == k


def test_only_a_deep_product_with_few_results_is_split():
    hopper = find_target("sm_90")
    assert split_k(1, 128, 768, 3072, 2, hopper) == (4, 768)
    assert split_k(1, 128, 768, 768, 2, hopper) == (1, 768)
    assert split_k(1, 4096, 768, 3072, 2, hopper) == (1, 3072)
    assert split_k(1, 128, 768, 3073, 2, hopper) == (1, 3073)
    assert split_k(1, 64, 64, 200704, 2, hopper) == (112, 1792)
    assert split_k(1, 64, 64, 20001, 2, hopper) == (19, 1088)
