"""The interpreter catches each fault that it is trusted to catch."""

import numpy as np
import ptx
import pytest

PROLOGUE = """.entry k(.param .u64 out) {
  .shared .align 16 .b8 s[256];
  ld.param.b64 %rd1, [out]; mov.u32 %r1, %tid.x; cvt.u64.u32 %rd2, %r1; shl.b64 %rd2, %rd2, 2;
  add.s64 %rd1, %rd1, %rd2; mov.b64 %rd3, s; add.s64 %rd4, %rd3, %rd2; setp.lt.s32 %p1, %r1, 9;
"""
EXCHANGE = "st.shared.b32 [%rd4], %r1; {} ld.shared.b32 %r2, [%rd3+20]; st.global.b32 [%rd1], %r2;"


def launch(body, blocks=1):
    memory = ptx.Space(1 << 40)
    ptx.Kernel(f"{PROLOGUE} {body} ret; }}", "k").launch(memory, (blocks, 1, 1), 64, 0, [memory.allocate(256)])
    return memory.allocations[1].data.view(np.int32).tolist()


def test_threads_diverge_and_meet_again():
    assert launch(EXCHANGE.format("bar.sync 0;")) == [5] * 64
    found = launch("@%p1 bra $join; neg.s32 %r1, %r1; $join: shr.s32 %r1, %r1, 1; st.global.b32 [%rd1], %r1;")
    assert found == [(i if i < 9 else -i) >> 1 for i in range(64)]


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("st.shared.b32 [%rd4+4], %r1;", "out-of-bounds"),
        ("st.global.b32 [%rd1+-4], %r1;", "out-of-bounds"),
        ("ld.shared.b32 %r2, [%rd3+2];", "misaligned"),
        ("ld.global.b32 %r2, [%rd1];", "unwritten"),
        (EXCHANGE.format(""), "race"),
        ("st.shared.b32 [%rd3], %r1;", "race"),
        ("@%p1 bra $skip; bar.sync 0; $skip:", "divergent"),
        ("@%p1 bra $skip; redux.sync.add.s32 %r2, %r1, -1; $skip:", "divergent"),
        ("st.shared.b32 [%rd4], %r1; atom.shared.add.u32 %r2, [%rd3], %r1;", "race"),
        ("ld.shared.v2.b32 {%r2, %r3}, [%rd3+4];", "misaligned"),
        ("mul.lo.s32 %r2, %r1, %r1;", "unknown opcode"),
        ("add.f32 %r2, %r1, %r1;", "unknown opcode"),
    ],
)
def test_faults_are_caught(body, fault):
    with pytest.raises(ptx.PtxError, match=fault):
        launch(body)


def test_two_blocks_may_not_write_one_word():
    with pytest.raises(ptx.PtxError, match="race between two blocks"):
        launch("st.global.b32 [%rd1], %r1;", blocks=2)


@pytest.mark.parametrize(
    ("stride", "size", "passes"), [(4, 4, 1), (0, 4, 1), (8, 4, 2), (128, 4, 32), (8, 8, 2), (16, 8, 4)]
)
def test_bank_conflicts_are_counted(stride, size, passes):
    assert ptx.bank_passes(np.arange(32) * stride, np.arange(32), size)[0] == passes
