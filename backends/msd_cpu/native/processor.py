"""The processor that kernels are compiled for: this one, unless Numba's own variables name another."""

import os

import llvmlite.binding as llvm

NAME = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
FEATURES = os.environ.get(
    "NUMBA_CPU_FEATURES", "" if "NUMBA_CPU_NAME" in os.environ else llvm.get_host_cpu_features().flatten()
)
HAS_AVX512 = "+avx512f" in FEATURES
HAS_COMPRESS = "+avx512vbmi2" in FEATURES
HAS_INTEGER_DOTS = HAS_AVX512 and "+avx512vnni" in FEATURES
# The instruction that sums pairs of products of bytes, and the bytes that it takes.
_BYTE_DOTS = {"+avx512bw": ("llvm.x86.avx512.pmaddubs.w.512", 64), "+avx2": ("llvm.x86.avx2.pmadd.ub.sw", 32)}
BYTE_DOT = next((dot for feature, dot in _BYTE_DOTS.items() if feature in FEATURES), None)
LANES = 16 if HAS_AVX512 else 8  # float32 values in a register; on Arm, in two


def target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(NAME, FEATURES, opt=3, codemodel="jitdefault", jit=True)
