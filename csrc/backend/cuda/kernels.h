// The boundary between host code and code that nvcc builds. Each struct is a kernel's arguments,
// and launch_of() picks the kernel and its grid. Pointers are to the GPU's memory.
#pragma once

#include <cstdint>

#include "backend/attention_plan.h"
#include "backend/cuda/launch.h"
#include "backend/cuda/layout.h"

namespace reasoning_core::cuda {

// A Row of the step, with its page looked up.
struct DeviceRow {
  Token token;
  int position;
  int first_slot, end_slot;  // Where its KV goes, in RopeAndKv::slots.
};

struct Embed {
  PackedMatrix table;
  const DeviceRow* rows;
  Rows<float> out;
  int row_count;
  int size;
};
Launch launch_of(const Embed& arguments);

struct RmsNorm {
  Rows<const float> in;
  const float* weight;  // Padded like a row.
  Rows<Half> out;
  int rows;
  int size;
  double epsilon;
};
Launch launch_of(const RmsNorm& arguments);

struct RowMove {
  int from, to;
};

// Row `from` of one matrix becomes row `to` of the other, times `scale`.
template <class Element>
struct MoveRows {
  Rows<const float> from;
  Rows<Element> to;
  const RowMove* moves;
  int count;
  int size;
  double scale;
};
Launch launch_of(const MoveRows<float>& arguments);
Launch launch_of(const MoveRows<Half>& arguments);

enum class Epilogue : std::int32_t { kStore, kAdd, kSwiglu };
// SwiGLU's output is the one operand that no norm bounds, so it is stored this much smaller.
constexpr float kSwigluHeadroom = 16;

struct Matmul {
  PackedMatrix matrix;
  Rows<const Half> in;
  Rows<float> out;    // For kStore and kAdd.
  Rows<Half> hidden;  // For kSwiglu.
  Epilogue epilogue;
  int rows;
  float in_scale;       // What `in` has to be multiplied by.
  int multiprocessors;  // It chooses the shape of the tiles, which changes no result.
};
Launch launch_of(const Matmul& arguments);

struct RopeAndKv {
  LayerPages pages;
  const DeviceRow* rows;
  const Slot* slots;
  Rows<const float> qkv;
  Half* queries;             // Out: [row][head][padded_dim].
  const float* query_norm;   // Null if the family has none.
  const float* key_norm;     // The same.
  const float* frequencies;  // Null in a layer without RoPE.
  Heads heads;
  int row_count;
  float magnitude;
  float epsilon;
};
Launch launch_of(const RopeAndKv& arguments);

struct CopyPages {
  LayerPages pages;  // Layer 0's.
  const PageCopy* copies;
  std::int64_t count;
};
Launch launch_of(const CopyPages& arguments);

// A block of attention takes this many queries (rows times heads) through this many pages at most.
constexpr int kTileQueries = 64;
constexpr int kTaskVisits = 2 * kSpanPages;

// One query's softmax over one span, beside its values, which are divided by `weight` already.
struct alignas(8) SpanWeight {
  float peak;  // In base 2.
  float weight;
};

// What a run of consecutive spans gives: [plan's query][span - first_span][head].
struct Wave {
  Half* values;  // [...][padded_dim]
  SpanWeight* weights;
  int first_span;
  int spans;
};

struct Attend {
  LayerPages pages;
  const AttentionPlan::Task* tasks;  // The wave's.
  const AttentionPlan::Visit* visits;
  const AttentionPlan::Query* queries;
  const Half* q;  // [row][head][padded_dim]
  Wave wave;
  Heads heads;
  int task_count;
};
Launch launch_of(const Attend& arguments);

// The spans so far, for four dimensions of one query.
struct FoldState {
  float values[4];
  SpanWeight total;
};

struct FoldSpans {
  const AttentionPlan::Query* queries;
  Wave wave;
  FoldState* states;  // [plan's query][head][padded_dim / 4], between waves.
  Rows<Half> out;     // A query's row is written by the wave that holds its last span.
  Heads heads;
  int padded_dim;
  std::int64_t query_count;
};
Launch launch_of(const FoldSpans& arguments);

// Part of the step's upload, in words.
struct WordRange {
  int first;
  int count;
};

// A Sample. Its answer is a TokenLogprob, then `top_logprobs` more in any order, then perhaps the
// whole distribution, and then perhaps its entropy.
struct SampleRequest {
  std::uint64_t noise_key;
  int row;  // In the plan.
  Token forced;
  float temperature, top_p, min_p;
  int top_k;
  float repetition_penalty, presence_penalty, frequency_penalty;
  WordRange seen;     // Of TokenCount.
  WordRange bias;     // Of TokenLogprob.
  WordRange allowed;  // Of bits.
  int top_logprobs;
  int all_logprobs;
  int entropy;
  int answer;  // Its first word in the step's download.
};

// So many samples are drawn at once, and each needs scratch for the whole vocabulary.
constexpr int kSamplerBlocks = 128;

struct DrawSamples {
  const SampleRequest* requests;
  const Word* upload;
  Word* download;
  Rows<const float> logits;
  Rows<float> scores;    // [block]
  Rows<int> candidates;  // [block]
  int request_count;
  int first_row;  // The row of the plan that logits[0] belongs to.
  std::int64_t vocab_size;
};
Launch launch_of(const DrawSamples& arguments);

// A Sample's place in its draft tree.
struct DraftLink {
  int parent, first_child, next_sibling;
  Token guess;  // Its row's token.
  int answer;   // As in SampleRequest.
};

// Walks each tree from its root, for as long as a child guessed the token that was drawn.
struct AcceptDrafts {
  const DraftLink* links;  // [sample]
  const Word* download;
  int* next;  // Out: [sample], for those on an accepted path.
  std::int64_t sample_count;
};
Launch launch_of(const AcceptDrafts& arguments);

}  // namespace reasoning_core::cuda
