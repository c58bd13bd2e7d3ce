// The boundary between ordinary code and the code in kernels/, which is compiled once for each
// instruction set. Only plain data crosses it. Each kernel runs on the calling thread.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/attention_plan.h"
#include "backend/recurrence_plan.h"
#include "backend/recurrent_layout.h"
#include "backend/weight_format.h"
#include "model/activation.h"

namespace reasoning_core::cpu {

// Rows of activations are padded to this many floats, so any instruction set writes whole blocks.
constexpr int kRowPadding = 64;

// A weight matrix, cut into panels of two vectors of outputs. In a gated matrix, a panel's first
// vector is the gate's and its second is the up projection's.
//
// A panel of floats, FP8 among them, is [input][2 * lanes]. In bf16, outputs j and lanes + j share
// a 32-bit word, so that a shift and a mask widen them.
//
// A panel of integers or FP4 is [group][vector][word][lanes], in 32-bit words. Each byte of a word
// belongs to one of four consecutive inputs, which make a "step" of a dot product. In 8 bits, word
// i is step i. In fewer, word i has the low four bits of steps 2i and 2i + 1 in its bytes' low and
// high nibbles. Any higher bits follow in further words, where they fill each byte step by step.
//
// In a quantised panel, each `scale_inputs` inputs are preceded by their [2 * lanes] scales, and
// by as many zeros if those have bytes of their own.
struct PackedMatrix {
  WeightFormat format;
  int inputs = 0;
  int scale_inputs = 0;
  // Threads share out blocks. Block b is panels b and blocks + b, so that a thread reads two long
  // streams, which memory serves faster than one.
  int blocks = 0;
  std::size_t panel_bytes = 0;
  const std::byte* data = nullptr;
  const float* bias = nullptr;     // [panel][2 * lanes], or null.
  const float* factors = nullptr;  // [panel][2 * lanes], in a quantised format.
  // If this is not null, the matrix's input i is column order[i] of the activations.
  const int* order = nullptr;
  // An integer product rounds each row of activations to this many rows of bytes, and adds up their
  // results. A second one holds what the first one's rounding left out.
  int passes = 1;
};

// One group of one row's activations, rounded for an integer product. An activation is `scale`
// times its code. The other fields spare the inner loop some work: `offset` is what one unit of a
// stored zero adds to the sum, and GroupSum in kernels/dot.h sets and reads the last two.
struct alignas(16) InputGroup {
  std::int8_t codes[kScaleGroup];
  float scale;
  float offset;
  std::int32_t start;
  float unbias;
};

// What a product does with its sums. kGated activates a gated matrix. kGate does the same for an up
// projection alone, whose gate's product is in the output already.
enum class Epilogue { kStore, kAdd, kGated, kGate, kSquaredRelu };

// This many of a block's inputs fit the second-level cache once they are widened to floats.
constexpr int kWidenedInputs = 640;

struct Matmul {
  PackedMatrix matrix;
  Epilogue epilogue;
  // kAdd multiplies the sums by this first.
  float multiplier;
  int rows;
  const float* in;
  std::ptrdiff_t in_stride;
  // An integer product reads these in place of `in`: [group][row][pass], with rounded_stride
  // entries for each group.
  InputGroup* rounded;
  std::ptrdiff_t rounded_stride;
  float* out;
  std::ptrdiff_t out_stride;
  Activation activation{};
};

// This describes one KV head's share of one layer of a page, which is laid out as follows:
//   keys    [head_dim][kPageTokens]
//   values  [padded_dim / kPageTokens][kPageTokens positions][kPageTokens dims]
//   scales  [2][kPageTokens] floats, of the keys and the values, in int8 only
// So scores and outputs are the same product, over a matrix that is kPageTokens wide.
//
// In latent attention, all the heads read one share, whose latents are both keys and values:
//   latents [padded_dim][kPageTokens]
//   rotary  [rotary_dim][kPageTokens] float16, in any format
//   scales  [kPageTokens] floats, of the latents, in int8 only
struct HeadShape {
  // These are the sizes of a query and of a result.
  int head_dim;
  int value_dim;
  // This is value_dim, rounded up to a multiple of kPageTokens.
  int padded_dim;
  // This is 0 except in latent attention.
  int rotary_dim;
  // This many query heads read each KV head. Latent attention counts as several KV heads that lie
  // in the same place, so that threads can share out one row's queries.
  int group;
  int kv_heads;
  KvFormat format;
  std::size_t bytes;
  // One KV head lies this many bytes after the one before.
  std::size_t step;
};

// A state is a query's softmax so far. It has padded_dim weighted values and then kStateExtra more
// floats: the sums of weights for up to 16 lanes, and the reference, a whole number that is
// subtracted from each score.
constexpr int kStateSums = 0;
constexpr int kStateReference = 16;
constexpr int kStateExtra = 32;

// This is the bias that a layer's int8 keys are stored without; see backend/key_smoothing.h.
struct KeyBias {
  // This is null if the keys are stored whole: [kv head][head_dim].
  const float* values = nullptr;
  // These are float16: [page][pair][cosine, sine][kPageTokens]. Only the dimensions that RoPE
  // rotates are added back, since adding the same to all of a query's scores changes no softmax.
  const std::uint16_t* rotations = nullptr;
  int pairs = 0;
};

// One task of an AttentionPlan, for `kv_heads` consecutive KV heads, which lie together in a page.
struct AttentionTask {
  HeadShape shape;
  const AttentionPlan::Task* task;
  // The task indexes these two arrays, which are those of the whole plan.
  const AttentionPlan::Visit* visits;
  const AttentionPlan::Query* queries;
  // This points into row 0, at the queries of the first KV head: [kv_heads][group][head_dim].
  const float* q;
  std::ptrdiff_t q_stride;
  // This points into slot 0, at the first KV head of the layer.
  const std::byte* kv;
  std::size_t page_bytes;
  // If this is not null, a visit's slot is an index into it.
  const Slot* slots;
  int window;
  // The kernel prefetches this at its end, since the thread is likely to read it next.
  const std::byte* kv_after;
  // The kernel writes its results here: [kv_heads][task's rows][group][padded_dim + kStateExtra].
  float* states;
  float* scratch;  // [kv_heads][task's rows][group][head_dim]
  // The kernel widens a page's keys here, or transposes its latents: [padded_dim][kPageTokens].
  float* widened;
  // Its values start at the first KV head.
  KeyBias key_bias;
  int kv_heads;
};

// The convolution of one head of the queries, the keys or the values, over one chunk.
struct Convolution {
  const RecurrencePlan::Chunk* chunk;
  // This is null unless the chunk before is part of the step.
  const RecurrencePlan::Chunk* previous;
  int dim, padded, taps;
  // If this is not 0, each result is scaled to this length.
  float length;
  bool is_key;
  // These three point at the head's first channel: of row 0, of the first tap, and of the biases.
  const float* inputs;
  std::ptrdiff_t input_stride;
  const float* weights;
  std::ptrdiff_t weight_stride;
  const float* biases;
  // These are the head's units of a RecurrentLayout, and are null where the step has no slots.
  std::uint16_t* records;
  const std::uint16_t* previous_records;
  const std::uint16_t* tail_before;
  std::uint16_t* tail_after;
  std::uint16_t* keys;
  float* out;
  std::ptrdiff_t out_stride;
};

// One value head of a recurrent layer. The pointers with strides are to the head in row 0.
struct RecurrentHead {
  const RecurrentSpec* spec;
  const RecurrentLayout* layout;
  // These three have been convolved.
  const float *queries, *keys, *values;
  std::ptrdiff_t stride;
  const float* strengths;
  std::ptrdiff_t strength_stride;
  const float* decays;
  std::ptrdiff_t decay_stride;
  const float* decay_biases;
  float rate, skip;
  float* out;
  std::ptrdiff_t out_stride;
  // The thread's own memory stands in for records that it may not write.
  std::uint16_t* own_keys;
  std::byte* own_updates;
  float* scratch;  // [2 * kPageTokens][padded_key + padded_value]
};

struct RecurrentChunk {
  const RecurrencePlan::Chunk* chunk;
  // If this is false, another chain writes the chunk's outputs and records.
  bool writes;
  // These two are null if the page has no recent part.
  const std::uint16_t* keys;
  std::byte* updates;
  // The first is null for a state of zeros, and the second if the chunk is not to be folded.
  const float* state;
  float* next_state;
};

// The outputs of the experts that one row chose.
struct ChosenOutputs {
  // Choice i has the weight weights[i], and its output is the row places[i] of `outputs`.
  const float* outputs;
  std::ptrdiff_t stride;
  const int* places;
  const float* weights;
  int count;
  int size;
};

// One output's weights, and where its rounded form goes. The codes are padded to a kScaleGroup.
struct RoundedOutput {
  const float* weights;
  std::uint8_t* codes;
  std::uint16_t* scales;
  float* factor;
};

// Up to `lanes` outputs to round, to kInt8Format or to a format with Scales::kPacked.
struct Rounding {
  const RoundedOutput* outputs;
  int count;
  int inputs;
  float top_code;
  // This is packed_zero_step(), or 0 for kInt8Format, which stores no zero.
  float zero_step;
};

// These are the kernels of one instruction set, whose vectors have `lanes` floats.
struct Kernels {
  const char* name;
  // Instruction sets that give the same bits have the same name here.
  const char* arithmetic;
  int lanes;

  // This serves every device, and gives the same bits in every instruction set.
  void (*round_weights)(const Rounding& job);

  // Fills the groups [first, end) of Matmul::rounded, for all the rows.
  void (*round_inputs)(const Matmul& product, int first, int end);
  // `scratch` is [kWidenedInputs + rows][4 * lanes].
  void (*matmul_block)(const Matmul& product, int block, float* scratch);
  void (*rms_norm)(const float* in, const float* weight, int size, float epsilon, float* out);
  // `angles` is [size / 2] cosines and then as many sines.
  void (*rotate)(float* head, const float* angles, int size);
  // Multiplies a padded row by a function of the gates, which are `gate_step` apart: 1 or 0.
  void (*gate)(const float* gates, int gate_step, Gating gating, int size, float* values);
  // Replaces each x of a padded row by cap * tanh(x / cap).
  void (*soft_cap)(float cap, int size, float* values);
  // Adds a multiple of the weighted sum to `out`, which is a padded row.
  void (*combine)(const ChosenOutputs& chosen, float multiplier, float* out);

  // Stores one position's key and value, at `offset` within a head's share of a page.
  void (*write_kv)(const HeadShape& shape, const float* key, const float* value, int offset,
                   std::byte* head);
  // `latent` ends with the rotary key.
  void (*write_latent)(const HeadShape& shape, const float* latent, int offset, std::byte* head);
  void (*attend)(const AttentionTask& task);
  // Merges the state of a query's next span into its total.
  void (*fold_state)(const HeadShape& shape, const float* span, float* total);
  // Turns a query's total state into its output. For a head without a sink, `sink` is minus
  // infinity.
  void (*finish_state)(const HeadShape& shape, const float* total, float sink, float* out);

  void (*convolve)(const Convolution& job);
  void (*recur)(const RecurrentHead& head, const RecurrentChunk& job);

  // The rest serve the sampler. For them, `size` is a multiple of kRowPadding.
  float (*max)(const float* values, int size);
  // Writes exp((logit - peak) * sharpness), and returns their sum.
  float (*softmax_weights)(const float* logits, int size, float peak, float sharpness, float* out);
  // Returns the sum of weight * (peak - logit), for those weights at a sharpness of 1.
  float (*sum_of_gaps)(const float* logits, const float* weights, int size, float peak);
  // Returns the sum of the weights that are at least `floor`.
  float (*sum_from)(const float* weights, int size, float floor);
  // Returns the first index from `start` on whose value is at least `floor`, or `size`.
  int (*find_from)(const float* values, int start, int size, float floor);
  // Draws among the weights of at least `floor`, which is above 0. Returns -1 if there are none.
  int (*draw)(const float* weights, int size, float floor, std::uint64_t noise_key);
};

}  // namespace reasoning_core::cpu
