// The boundary between host code and code that nvcc builds. Each struct is a kernel's arguments,
// and launch_of() picks the kernel and its grid. Pointers are to the GPU's memory.
//
// One graph serves a range of batch sizes, so a job's number of rows may be more than the step has.
// Most kernels then work on the spare rows too, which hold anything and which nobody reads. Those
// that reach beyond a row of their own take the true number from a List.
//
// Launches are compared as bytes, so these structs must have no padding. That is why flags are
// ints, and why some fields are wider than their values need.
#pragma once

#include <array>
#include <cstdint>
#include <limits>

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
  List<DeviceRow> rows;
  Rows<float> out;
  int row_count;
  float multiplier;
  // The table starts with this token. The rows of tokens that it lacks are left alone.
  std::int64_t first_token;
};
Launch launch_of(const Embed& arguments);

struct RmsNorm {
  Rows<const float> in;
  // The weights are padded with zeros, like a row.
  const float* weight;
  Operands out;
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
  Operands values;
  Rows<const float> gates;
  int rows;
  int size;
  // This is 0 if one gate serves a whole row, and otherwise 1.
  int gate_step;
  Gating gating;
};
Launch launch_of(const GateValues& arguments);

constexpr int kMostShards = 8;

// Copies some columns of each source, which may be on another GPU, side by side into `to`.
template <class Element>
struct JoinColumns {
  std::array<const Element*, kMostShards> from{};
  // Each source's columns end at this one of `to`.
  std::array<int, kMostShards> ends{};
  std::ptrdiff_t from_stride = 0;
  Rows<Element> to;
  int sources = 0;
  int rows;
  // If this is 1, a multiple of each float is added, as by Epilogue::kAdd.
  int adds = 0;
  float multiplier = 1;
};
Launch launch_of(const JoinColumns<float>& arguments);
Launch launch_of(const JoinColumns<Half>& arguments);

struct RowMove {
  int from, to;
};

// Row `from` of one matrix becomes row `to` of the other, times `scale`.
template <class Target>
struct MoveRows {
  Rows<const float> from;
  Target to;
  // If there is no such list, each row keeps its number.
  List<RowMove> moves;
  int count;
  int size;
  double scale;
};
Launch launch_of(const MoveRows<Rows<float>>& arguments);
Launch launch_of(const MoveRows<Operands>& arguments);

// Copies rows with their columns in a matrix's order, and pads them with zeros.
struct GatherColumns {
  Operands from, to;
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
  Operands in;
  // kStore and kAdd write to `out`, and the others to `hidden`.
  Rows<float> out;
  Operands hidden;
  Epilogue epilogue;
  int rows;
  // The true inputs are this many times the stored ones.
  float in_scale;
  // This is group_bytes() of the matrix's format, which a kernel would be slow to look up.
  int group_bytes;
  // kAdd multiplies the product by this first.
  float multiplier = 1;
  int unused = 0;
  Activation activation{};
};

// A block multiplies one tile of outputs and rows at a time. The choice changes no result.
struct ProductTile {
  int outputs, rows;
};
// Every GPU has these tiles, which single warps multiply.
constexpr auto kWarpTiles = std::to_array<ProductTile>({{32, 16}, {32, 64}, {64, 64}, {128, 128}});
// Hopper uses these instead, for warpgroups.
constexpr auto kWarpgroupTiles = std::to_array<ProductTile>(
    {{64, 8}, {64, 16}, {64, 32}, {64, 64}, {64, 128}, {128, 128}, {128, 256}});

// `tile` is an index into the first of those lists, or into the second.
Launch launch_of(const Matmul& arguments, int tile);
Launch warpgroup_launch_of(const Matmul& arguments, int tile, const TensorMap& inputs,
                           int multiprocessors);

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

// The expert is counted from the shard's first. It is negative in a place that no route has.
struct RouteEnds {
  int row, expert;
};

// Sorts the routes by expert, and cuts each expert's into tiles. A route's "place" is its index in
// that order. The order within an expert varies from run to run, which changes no result.
struct SortRoutes {
  // Only the routes from the step's rows to the shard's own experts get places.
  List<DeviceRow> rows;
  const int* experts;  // [route]
  // The kernel writes these three. Tiles that are left over get no rows.
  int* places;      // [route]
  RouteEnds* ends;  // [place]
  RowTile* tiles;
  int routes, chosen, expert_count;
  int first_expert;
  int tile_rows;
  int tile_count;
};
Launch launch_of(const SortRoutes& arguments);

// Copies the inputs of a set's products, so that each matrix has consecutive rows. Their columns
// come in that matrix's order, and are padded with zeros.
template <class Source>
struct GatherForSet {
  Source from;
  Operands to;
  const PackedMatrix* matrices;
  // For experts this has each place's ends, and for heads it is null. Then each head gets
  // `head_rows` rows, from its own slice of `head_step` columns.
  const RouteEnds* ends;
  int head_rows, head_step;
  // This is 1 if `from` has a row for each place already.
  int is_sorted;
  int rows;
};
Launch launch_of(const GatherForSet<Rows<const float>>& arguments);
Launch launch_of(const GatherForSet<Operands>& arguments);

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

// These are the results of one shard's experts.
struct RouteOutputs {
  const float* rows;  // [place]
  const int* places;  // [route]
};

// Finds the weighted sum of each row's routes, for `size` columns from `first_column` on.
struct CombineRoutes {
  std::array<RouteOutputs, kMostShards> shards;
  std::ptrdiff_t stride;
  List<DeviceRow> step_rows;
  // These two are as in ChooseExperts.
  const int* experts;
  const float* weights;
  Rows<float> out;
  int rows, chosen, experts_in_shard;
  int first_column;
  std::int64_t size;
  // If this is 1, a multiple of the sum is added to `out`. Otherwise the sum is stored.
  int adds;
  float multiplier;
};
Launch launch_of(const CombineRoutes& arguments);

// Normalises and rotates the queries and the keys, and stores the keys and values in their pages.
struct RopeAndKv {
  LayerPages pages;
  List<DeviceRow> rows;
  List<Slot> slots;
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
  List<DeviceRow> rows;
  List<Slot> slots;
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
  // These are the first layer's pages, and the layers' shares take `bytes` of each lane.
  LayerPages pages;
  std::size_t bytes;
  std::int64_t lanes;
  const PageCopy* copies;
  std::int64_t count;
};
Launch launch_of(const CopyPages& arguments);

// These three are an AttentionPlan's queries, tasks and visits, as attention_schedule.h deals them
// out to blocks.
struct ScheduledQuery {
  int row, position;
  // The query's result for span s is entry results + s of SpanResults.
  int results;
};
// A query has this for its `results` if one task has all its spans.
constexpr int kFoldedInBlock = std::numeric_limits<int>::min();

// A task takes the queries [begin, end) through the pages of one or more spans, for each KV head.
struct alignas(16) ScheduledTask {
  int begin, end;
  int first_visit, end_visit;
};

struct alignas(16) ScheduledVisit {
  Slot slot;
  // The page's positions are written up to this one, and no query sees more.
  int last_position;
  // This has a byte each for the first query that sees the page and for the end of those that do,
  // counted from the task's first. Smaller fields would make a kernel wait for them as it loads
  // them.
  int queries;
  // This is 1 in the task's last visit to a span.
  int ends_span;

  constexpr int first_position() const { return last_position & -kPageTokens; }
  constexpr int positions() const { return (last_position & (kPageTokens - 1)) + 1; }
  constexpr int begin() const { return queries & 0xff; }
  constexpr int end() const { return queries >> 8; }
};

// A block of attention takes this many queries, which are rows times heads.
constexpr int kFewQueries = 64;
constexpr int kManyQueries = 128;
constexpr int kWideQueries = 32;

// So many blocks of few queries share a multiprocessor.
constexpr int kFewQueryBlocks = 2;

enum class TaskKind : std::int32_t { kFew, kMany };
constexpr int kTaskKinds = 2;
constexpr int index_of(TaskKind kind) { return static_cast<int>(kind); }

// This describes one query's softmax over one span. The span's values are stored apart, and are
// divided by `weight` already.
struct alignas(8) SpanWeight {
  // Each weight is 2^(score - peak).
  float peak;
  float weight;
};

struct SpanResults {
  Half* values;         // [entry][head][padded_dim], in the order of span_result_dim().
  SpanWeight* weights;  // [entry][head]
};

// Returns the dimension at a place in a span's values. Each lane of an mma then writes whole
// chunks.
constexpr int span_result_dim(int place) {
  return place / 32 * 32 + place % 8 / 2 * 8 + place % 32 / 8 * 2 + place % 2;
}

// Folds each query's spans, in order, and writes its row.
struct FoldSpans {
  List<ScheduledQuery> queries;
  SpanResults results;
  Operands out;
  // This has each head's sink, or is null.
  const float* sinks;
  Heads heads;
  int padded_dim;
  int window;
  int query_count = 0;
};
Launch launch_of(const FoldSpans& arguments);

struct Attend {
  LayerPages pages;
  List<ScheduledTask> tasks{};
  List<ScheduledVisit> visits;
  const Half* q;  // [row][head][padded_dim]
  KeyBias key_bias;
  // Here the queries are all those of the step.
  FoldSpans fold;
  // This turns the dot product of a query and a key into a score in base 2.
  float scale;
  TaskKind kind{};
  // For each KV head, a task is cut into so many parts. The blocks take those in turn.
  int parts = 0;
  int blocks = 0;
};
Launch launch_of(const Attend& arguments);
// This is for Hopper, for tasks of many queries on float16 KV.
Launch warpgroup_launch_of(const Attend& arguments);
// This is for heads beyond kLargestNarrowHead, and for latent attention, whose queries RopeLatent
// wrote. Its tasks are all of the kind kFew.
Launch wide_launch_of(const Attend& arguments);

// All that stays the same in a recurrent layer, which is too much for a kernel's arguments. The
// pointers are to the vectors of RecurrentVectors.
struct RecurrentLayer {
  RecurrentSpec spec;
  // A slot is cut into `lanes` equal shares of the heads, and this is the layout of one.
  RecurrentLayout layout;
  int lanes;
  const float *taps, *tap_biases, *rates, *decay_biases, *skips, *norm;
};

// A recurrent layer takes three kernels: the convolution, the recurrence, and the gated norm.
struct Recur {
  // This is a view of whole slots, through the step's part slots.
  LayerPages pool;
  const RecurrentLayer* layer;
  List<RecurrencePlan::Chunk> chunks;
  List<int> links;
  List<RecurrencePlan::Chain> chains;
  Rows<const float> inputs, decays, gates;
  // The first two kernels write these two.
  Rows<float> convolved, mixed;
  Operands out;
  int rows, chunk_count, chain_count;
  float epsilon;
};
std::array<Launch, 3> launches_of(const Recur& arguments, const RecurrentSpec& spec);

// A range of the step's upload, which is counted in 32-bit words.
struct WordRange {
  int first;
  int count;
};

// A Sample, as the kernel sees it. Its answer is the drawn TokenLogprob, then `top_processed` and
// `top_logprobs` more, each list in any order, and then all the log-probabilities and the entropy,
// if those were asked for.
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
  // The answer starts at this word of the step's download.
  int answer;
};

// So many samples are drawn at once, and each needs scratch for the whole vocabulary.
constexpr int kSamplerBlocks = 128;

struct DrawSamples {
  List<SampleRequest> requests;
  const Word* upload;
  Word* download;
  Rows<const float> logits;
  Rows<float> scores;    // [block]
  Rows<int> candidates;  // [block]
  int blocks;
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
  // If the sample is on an accepted path, SampleResult::next goes to this word of the download.
  int next;
};

// Walks each tree from its root, for as long as a child guessed the token that was drawn.
struct AcceptDrafts {
  List<DraftLink> links;  // [sample]
  Word* download;
  std::int64_t sample_count;
};
Launch launch_of(const AcceptDrafts& arguments);

}  // namespace reasoning_core::cuda
