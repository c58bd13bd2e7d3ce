// The boundary between ordinary code and code built for one instruction set. Only plain data
// crosses it. Each kernel runs on the calling thread.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/attention_plan.h"

namespace reasoning_core::cpu {

// Rows of activations are padded to this many floats, so any instruction set writes whole blocks.
constexpr int kRowPadding = 64;

enum class WeightFormat { kBf16, kF16, kF32, kInt8 };
constexpr int kScaleGroup = 32;  // Inputs that share a scale in int8.

// A weight matrix in panels of two vectors of outputs: [panel][input][2 * lanes]. In a gated matrix
// the first vector is the gate's and the second is the up projection's.
//
// In bf16, outputs j and lanes + j share a 32-bit word, so that a shift and a mask widen them.
// In int8, each group of inputs starts with its scales, laid out like one input in bf16.
struct PackedMatrix {
  WeightFormat format = WeightFormat::kF32;
  int inputs = 0;
  // Threads share out blocks. Block b is panels b and blocks + b, so that a thread reads two long
  // streams, which memory serves faster than one.
  int blocks = 0;
  std::size_t panel_bytes = 0;
  const std::byte* data = nullptr;
  const float* bias = nullptr;  // [panel][2 * lanes], or null.
};

enum class Epilogue { kStore, kAdd, kSwiglu };

constexpr int kWidenedInputs = 640;  // So many of a block stay in the second-level cache as floats.

struct Matmul {
  PackedMatrix matrix;
  Epilogue epilogue;
  int rows;
  const float* in;
  std::ptrdiff_t in_stride;
  float* out;
  std::ptrdiff_t out_stride;
};

// One layer's and KV head's share of a page, in f16 or int8:
//   keys    [head_dim][kPageTokens]
//   values  [padded_dim / kPageTokens][kPageTokens positions][kPageTokens dims]
//   scales  [2][kPageTokens] floats, of the keys and the values, in int8 only
// So scores and outputs are the same product, over a matrix that is kPageTokens wide.
struct HeadShape {
  int head_dim;
  int padded_dim;  // A multiple of kPageTokens.
  int group;       // Query heads to a KV head.
  bool int8;
  std::size_t bytes;
};

// A query's softmax so far: [padded_dim] weighted values, [16] sums of weights by lane, and then
// the power of two that scores are measured from.
constexpr int kStateSums = 0;
constexpr int kStateReference = 16;
constexpr int kStateExtra = 32;

struct AttentionTask {
  HeadShape shape;
  const AttentionPlan::Task* task;
  const AttentionPlan::Visit* visits;   // The whole plan's.
  const AttentionPlan::Query* queries;  // The whole plan's.
  const float* q;  // Row 0 of the first KV head's queries: [kv_heads][group][head_dim].
  std::ptrdiff_t q_stride;
  const std::byte* kv;  // This layer's and the first KV head's share of slot 0.
  std::size_t page_bytes;
  const std::byte* kv_after;  // What the thread is likely to read next.
  float* states;              // Out: [kv_heads][task's rows][group][padded_dim + kStateExtra].
  float* scratch;             // [kv_heads][task's rows][group][head_dim]
  int kv_heads;               // Consecutive ones, which lie together in each page.
};

struct Kernels {
  const char* name;
  int lanes;

  // `scratch` is [kWidenedInputs + rows][4 * lanes].
  void (*matmul_block)(const Matmul& product, int block, float* scratch);
  void (*rms_norm)(const float* in, const float* weight, int size, float epsilon, float* out);
  // `angles` is [size / 2] cosines and then as many sines.
  void (*rotate)(float* head, const float* angles, int size);

  void (*write_kv)(const HeadShape& shape, const float* key, const float* value, int offset,
                   std::byte* head);
  void (*attend)(const AttentionTask& task);
  void (*fold_state)(const HeadShape& shape, const float* span, float* total);
  void (*finish_state)(const HeadShape& shape, const float* total, float* out);

  // Here `size` is a multiple of kRowPadding.
  float (*max)(const float* values, int size);
  // Writes exp((logit - peak) * sharpness), and returns their sum.
  float (*softmax_weights)(const float* logits, int size, float peak, float sharpness, float* out);
  // The sum of weight * (peak - logit), for those weights at a sharpness of 1.
  float (*sum_of_gaps)(const float* logits, const float* weights, int size, float peak);
  float (*sum_from)(const float* weights, int size, float floor);
  // The first index from `start` on whose value is at least `floor`, or `size`.
  int (*find_from)(const float* values, int start, int size, float floor);
  // Draws among the weights of at least `floor`, which is above 0. -1 if there are none.
  int (*draw)(const float* weights, int size, float floor, std::uint64_t noise_key);
};

}  // namespace reasoning_core::cpu
