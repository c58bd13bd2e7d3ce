// This file is compiled once for each instruction set, which RC_ISA_NAME and RC_ISA_TABLE name.
#include "backend/cpu/kernels.h"
#include "backend/cpu/kernels/attention.h"
#include "backend/cpu/kernels/kv_write.h"
#include "backend/cpu/kernels/matmul_integer.h"
#include "backend/cpu/kernels/matmul_widened.h"
#include "backend/cpu/kernels/recurrence.h"
#include "backend/cpu/kernels/rowwise.h"
#include "backend/cpu/kernels/sampling.h"
#include "backend/cpu/kernels/scale_search.h"

namespace reasoning_core::cpu {
namespace {

void matmul_block(const Matmul& product, int block, float* scratch) {
  switch (product.matrix.format.codes) {
    case Codes::kBf16:
      multiply_16_bit_block<Bf16Panel>(product, block, scratch);
      break;
    case Codes::kF16:
      multiply_16_bit_block<F16Panel>(product, block, scratch);
      break;
    case Codes::kF32:
      multiply_block<F32Panel>(product, block);
      break;
    case Codes::kFp8:
      multiply_block<Fp8Panel>(product, block);
      break;
    default:
      multiply_integer_block(product, block);
  }
}

}  // namespace

extern const Kernels RC_ISA_TABLE;
const Kernels RC_ISA_TABLE{
    .name = RC_ISA_NAME,
    .arithmetic = kArithmetic,
    .lanes = kLanes,
    .round_weights = round_weights,
    .round_inputs = round_inputs,
    .matmul_block = matmul_block,
    .rms_norm = rms_norm,
    .rotate = rotate,
    .gate = apply_gates,
    .soft_cap = soft_cap,
    .combine = combine,
    .write_kv = write_kv,
    .write_latent = write_latent,
    .attend = attend,
    .fold_state = fold_state,
    .finish_state = finish_state,
    .convolve = convolve,
    .recur = recur,
    .max = max_value,
    .softmax_weights = softmax_weights,
    .sum_of_gaps = sum_of_gaps,
    .sum_from = sum_from,
    .find_from = find_from,
    .draw = draw,
};

}  // namespace reasoning_core::cpu
