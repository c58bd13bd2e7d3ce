// The boundary between host code and code that nvcc builds. Each struct is a kernel's arguments,
// and launch_of() picks the kernel and its grid. Pointers are to the GPU's memory.
#pragma once

#include <cstdint>

#include "backend/attention_plan.h"
#include "backend/cuda/launch.h"
#include "backend/cuda/layout.h"
#include "backend/recurrence_plan.h"
#include "backend/recurrent_layout.h"
#include "backend/sampling.h"
#include "model/activation.h"
#include "model/routing.h"

namespace reasoning_core::cuda {

// A Row of the step, as the kernels see it.
struct DeviceRow {
  Token token;
  int position;
  // The row's KV goes to the slots in this range of RopeAndKv::slots.
  int first_slot, end_slot;
};

struct Embed {
  PackedMatrix table;
  const DeviceRow* rows;
  Rows<float> out;
  std::int64_t row_count;
  double multiplier;
};
Launch launch_of(const Embed& arguments);

struct RmsNorm {
  Rows<const float> in;
  // The weights are padded with zeros, like a row.
  const float* weight;
  Rows<Half> out;
  int rows;
  int size;
  double epsilon;
};
Launch launch_of(const RmsNorm& arguments);

// This does the same in float32, for columns that may start anywhere in their rows. If `adds` is 1,
// the result is added to `out`, and otherwise `out` may be the same as `in`.
struct RmsNormFloats {
  Rows<const float> in;
  Rows<float> out;
  const float* weight;
  int rows;
  int size;
  float epsilon;
  int adds;
};
Launch launch_of(const RmsNormFloats& arguments);

// Changes each value where it is, as the device's operation of the same name does.
struct MapValues {
  enum class Kind : std::int32_t { kClear, kScale, kSoftCap };

  Rows<float> values;
  int rows;
  int size;
  Kind kind;
  float number;
};
Launch launch_of(const MapValues& arguments);

struct GateValues {
  Rows<Half> values;
  Rows<const float> gates;
  int rows;
  int size;
  // This is 0 if one gate serves a whole row, and otherwise 1.
  int gate_step;
  Gating gating;
};
Launch launch_of(const GateValues& arguments);

struct RowMove {
  int from, to;
};

// Row `from` of one matrix becomes row `to` of the other, times `scale`.
template <class Element>
struct MoveRows {
  Rows<const float> from;
  Rows<Element> to;
  // If this is null, each row keeps its number.
  const RowMove* moves;
  int count;
  int size;
  double scale;
};
Launch launch_of(const MoveRows<float>& arguments);
Launch launch_of(const MoveRows<Half>& arguments);

// Copies rows with their columns in a matrix's order, and pads them with zeros.
struct GatherColumns {
  Rows<const Half> from;
  Rows<Half> to;
  const int* order;
  int rows;
  int size;
};
Launch launch_of(const GatherColumns& arguments);

// kGated activates a gated matrix. For a gate and an up projection that lie apart, kActivate and
// then kGate do the same, and kActivate alone serves an activation without a gate. kStoreHalf
// stores an operand for another product.
enum class Epilogue : std::int32_t { kStore, kAdd, kStoreHalf, kGated, kActivate, kGate };

// An operand that no norm bounds, such as an activation's output, is stored this much smaller.
constexpr float kHeadroom = 16;

struct Matmul {
  PackedMatrix matrix;
  Rows<const Half> in;
  // kStore and kAdd write to `out`, and the others to `hidden`.
  Rows<float> out;
  Rows<Half> hidden;
  Epilogue epilogue;
  int rows;
  // The true inputs are this many times the stored ones.
  float in_scale;
  // The number of multiprocessors chooses the shape of the tiles, which changes no result.
  int multiprocessors;
  // kAdd multiplies the product by this first.
  double multiplier = 1;
  Activation activation{};
};
Launch launch_of(const Matmul& arguments);

// Chooses each row's experts. A route is one such choice.
struct ChooseExperts {
  Rows<const float> logits;
  // These are null if there is no selection bias, or no scale for each expert.
  const float* bias;
  const float* scales;
  // The kernel writes these: [row][choice], from the best choice to the worst.
  int* experts;
  float* weights;
  int rows;
  int expert_count, chosen, groups, kept_groups;
  RoutingSpec::Scoring scoring;
  int normalise;
  float scale;
};
Launch launch_of(const ChooseExperts& arguments);

// Some consecutive rows that one matrix of a set multiplies.
struct RowTile {
  int matrix;
  int first_row;
  int rows;
};
// A tile has at most one of these numbers of rows.
constexpr int kSmallTileRows = 16;
constexpr int kLargeTileRows = 64;

struct RouteEnds {
  int row, expert;
};

// Sorts the routes by expert, and cuts each expert's into tiles. A route's "place" is its index in
// that order. The order within an expert varies from run to run, which changes no result.
struct SortRoutes {
  const int* experts;  // [route]
  // The kernel writes these three. Tiles that are left over get no rows.
  int* places;      // [route]
  RouteEnds* ends;  // [place]
  RowTile* tiles;
  int routes, chosen, expert_count;
  int tile_rows;
  std::int64_t tile_count;
};
Launch launch_of(const SortRoutes& arguments);

// Copies the inputs of a set's products, so that each matrix has consecutive rows. Their columns
// come in that matrix's order, and are padded with zeros.
template <class Element>
struct GatherForSet {
  Rows<const Element> from;
  Rows<Half> to;
  const PackedMatrix* matrices;
  // For experts this has each place's ends, and for heads it is null. Then each head gets
  // `head_rows` rows, from its own slice of `head_step` columns.
  const RouteEnds* ends;
  int head_rows, head_step;
  // This is 1 if `from` has a row for each place already.
  int is_sorted;
  int rows;
};
Launch launch_of(const GatherForSet<float>& arguments);
Launch launch_of(const GatherForSet<Half>& arguments);

// Multiplies by those matrices of a set that have the format of `product.matrix`, which also gives
// the shape that they all have.
struct SetMatmul {
  Matmul product;
  const PackedMatrix* matrices;
  // For experts this is SortRoutes::tiles, and for heads it is null. Then each head has
  // `product.rows` rows of inputs, and writes to its own slice of `head_step` columns.
  const RowTile* tiles;
  int tile_count;
  int tile_rows;
  std::int64_t head_step;
};
Launch launch_of(const SetMatmul& arguments);

// Adds a multiple of the weighted sum of each row's routes to the row.
struct CombineRoutes {
  Rows<const float> outputs;  // [place]
  const int* places;
  const float* weights;
  Rows<float> out;
  int rows, chosen, size;
  float multiplier;
};
Launch launch_of(const CombineRoutes& arguments);

// Normalises and rotates the queries and the keys, and stores the keys and values in their pages.
struct RopeAndKv {
  LayerPages pages;
  const DeviceRow* rows;
  const Slot* slots;
  Rows<const float> qkv;
  // The kernel writes the queries here: [row][head][padded_dim].
  Half* queries;
  // The norms are null in a layer that has none, and so are the frequencies.
  const float* query_norm;
  const float* key_norm;
  const float* frequencies;
  KeyBias key_bias;
  Heads heads;
  int row_count;
  // A layer without RoPE gives half of its head's dimensions here.
  int rotated_pairs;
  float magnitude;
  float query_multiplier = 1;
  float epsilon;
  // This is 1 if the values have a norm.
  std::int64_t normalises_values = 0;
};
Launch launch_of(const RopeAndKv& arguments);

// Rotates the rotary ends of latent attention's keys or queries, and stores them with their
// latents.
struct RopeLatent {
  LayerPages pages;
  const DeviceRow* rows;
  const Slot* slots;
  // These point at the first head's two parts, and the steps lead to the next head's.
  Rows<const float> latents, rotary;
  int latent_step, rotary_step;
  // Queries are written here: [row][head][padded_dim + kPaddedRotary]. If it is null, there is one
  // head, which is the key, and goes to the pages.
  Half* queries;
  const float* frequencies;
  int row_count, heads;
  int latent_dim, rotary_dim;
  int interleaved;
  float magnitude;
  // Queries are multiplied by this, which includes the whole scale of the scores.
  double query_multiplier;
};
Launch launch_of(const RopeLatent& arguments);

// Makes the step's page copies for some consecutive layers, whose heads have one layout.
struct CopyPages {
  // These are the first layer's pages, and the layers' shares take `bytes` together.
  LayerPages pages;
  std::size_t bytes;
  const PageCopy* copies;
  std::int64_t count;
};
Launch launch_of(const CopyPages& arguments);

// A block of attention takes this many queries (rows times heads) through this many pages at most.
constexpr int kTileQueries = 64;
constexpr int kTaskVisits = 2 * kSpanPages;

// This describes one query's softmax over one span. The span's values are stored apart, and are
// divided by `weight` already.
struct alignas(8) SpanWeight {
  // This is the largest score, as a power of 2.
  float peak;
  float weight;
};

// A wave has the results of some consecutive spans: [plan's query][span - first_span][head].
struct Wave {
  Half* values;  // [...][padded_dim]
  SpanWeight* weights;
  int first_span;
  int spans;
};

struct Attend {
  LayerPages pages;
  // These are the tasks of the wave.
  const AttentionPlan::Task* tasks;
  const AttentionPlan::Visit* visits;
  const AttentionPlan::Query* queries;
  const Half* q;  // [row][head][padded_dim]
  KeyBias key_bias;
  Wave wave;
  Heads heads;
  int task_count;
  std::int64_t window = kNoWindow;
};
Launch launch_of(const Attend& arguments);
// This is for heads beyond kLargestNarrowHead, and for latent attention, whose queries RopeLatent
// wrote.
Launch wide_launch_of(const Attend& arguments);

// This is the fold of the spans so far, for four dimensions of one query.
struct FoldState {
  float values[4];
  SpanWeight total;
};

// Folds a wave's spans, in order, into each query's total.
struct FoldSpans {
  const AttentionPlan::Query* queries;
  Wave wave;
  // The totals wait here between waves: [plan's query][head][padded_dim / 4].
  FoldState* states;
  // A query's row is written by the wave that holds its last span.
  Rows<Half> out;
  Heads heads;
  int padded_dim;
  int query_count;
  int window;
  // This has each head's sink, or is null.
  const float* sinks;
};
Launch launch_of(const FoldSpans& arguments);

// All that stays the same in a recurrent layer, which is too much for a kernel's arguments. The
// pointers are to the vectors of RecurrentVectors.
struct RecurrentLayer {
  RecurrentSpec spec;
  RecurrentLayout layout;
  const float *taps, *tap_biases, *rates, *decay_biases, *skips, *norm;
};

// A recurrent layer takes three kernels: the convolution, the recurrence, and the gated norm.
struct Recur {
  // This is a view of whole slots, through the step's part slots.
  LayerPages pool;
  const RecurrentLayer* layer;
  const RecurrencePlan::Chunk* chunks;
  const int* links;
  const RecurrencePlan::Chain* chains;
  Rows<const float> inputs, decays, gates;
  // The first two kernels write these two.
  Rows<float> convolved, mixed;
  Rows<Half> out;
  int rows, chunk_count, chain_count;
  float epsilon;
};
std::array<Launch, 3> launches_of(const Recur& arguments, const RecurrentSpec& spec);

// A range of the step's upload, which is counted in 32-bit words.
struct WordRange {
  int first;
  int count;
};

// A Sample, as the kernel sees it. Its answer is a TokenLogprob, then `top_logprobs` more in any
// order, then the whole distribution if that was asked for, and then the entropy if that was.
struct SampleRequest {
  std::uint64_t noise_key;
  // This is a row of the plan, and not of the step.
  int row;
  Token forced;
  SamplingNumbers options;
  // These ranges hold TokenCounts, TokenLogprobs and a bit for each token.
  WordRange seen;
  WordRange bias;
  WordRange allowed;
  int top_logprobs;
  int all_logprobs;
  int entropy;
  int processed;
  int top_processed;
  // The answer starts at this word of the step's download. It has the token, the likeliest tokens
  // when processed and when raw, all the log-probabilities, and the entropy.
  int answer;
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
  // The first row of `logits` belongs to this row of the plan.
  int first_row;
  std::int64_t vocab_size;
};
Launch launch_of(const DrawSamples& arguments);

// A Sample's place in its draft tree.
struct DraftLink {
  int parent, first_child, next_sibling;
  // The guess is the token of the sample's row, and `answer` is as in its SampleRequest.
  Token guess;
  int answer;
};

// Walks each tree from its root, for as long as a child guessed the token that was drawn.
struct AcceptDrafts {
  const DraftLink* links;  // [sample]
  const Word* download;
  // The kernel writes SampleResult::next here, for each sample on an accepted path.
  int* next;
  std::int64_t sample_count;
};
Launch launch_of(const AcceptDrafts& arguments);

}  // namespace reasoning_core::cuda
