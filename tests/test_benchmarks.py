import pytest

from benchmarks.hlo import kernels_of

PRODUCT = (
    'custom_call_target="__cublas$lt$matmul", backend_config={"gemm_backend_config":'
    '{"epilogue":"BIAS","dot_dimension_numbers":{"lhs_contracting_dimensions":["1"]}}}'
)
PROGRAM = f"""
%body (x: f32[1000,750]) -> f32[1000,750] {{
  %x = f32[1000,750]{{1,0}} parameter(0)
  ROOT %y = f32[1000,750]{{1,0}} fusion(%x), kind=kLoop, metadata={{op_name="jit(train)/tanh"}}
}}

ENTRY %main (a: bf16[7000,5000], b: bf16[5000,1000], c: f32[1000,750]) -> f32[1000,750] {{
  %a = bf16[7000,5000]{{1,0}} parameter(0)
  %b = bf16[5000,1000]{{1,0}} parameter(1)
  %c = f32[1000,750]{{1,0}} parameter(2)
  %ab = (bf16[7000,1000]{{1,0}}, s8[33554432]{{0}}) custom-call(%a, %b), {PRODUCT}
  ROOT %w = f32[1000,750]{{1,0}} while(%c), body=%body, backend_config={{"known_trip_count":{{"n":"3"}}}}
}}
"""


def test_a_kernel_takes_the_longer_of_its_arithmetic_and_its_bytes():
    kernels = kernels_of(PROGRAM)
    assert [kernel.source for kernel in kernels] == ["bias", "tanh", "tanh", "tanh"]
    # 70 GFLOP take 100 microseconds, 6 MB take 2, and each launch takes 2.
    assert [kernel.seconds for kernel in kernels] == pytest.approx([102e-6, 4e-6, 4e-6, 4e-6])
    assert kernels[0].bytes == 94e6
