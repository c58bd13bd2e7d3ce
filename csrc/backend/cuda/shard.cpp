// A Shard's steps. shard_loading.cpp has what comes before the first one.
#include "backend/cuda/shard.h"

#include <algorithm>
#include <cmath>

#include "base/fail.h"

namespace reasoning_core::cuda {
namespace {

// A gate and its up projection are one part, or two if their encodings differ.
Epilogue activating_epilogue(const Activation& activation, int part, int parts) {
  if (parts == 1 && activation.kind == Activation::Kind::kGated) return Epilogue::kGated;
  return part == 0 ? Epilogue::kActivate : Epilogue::kGate;
}

}  // namespace

void Shard::reserve_rows(int rows) {
  products_.reserve(rows);
  router_.reserve(rows);
  attention_.reserve(rows);
  recurrence_.reserve(rows);
}

// Each step reserves every buffer, so the usual call must be quick.
void Shard::reserve(Buffer& buffer, int rows, int columns, int spare_columns) {
  if (buffer.has_room(rows)) return;
  const CurrentGpu current(settings_->gpus[share_.index].ordinal);
  buffer.reserve(rows, columns, stream_, spare_columns);
}

void Shard::reserve(Operand& operand, int rows, int columns, int spare_columns) {
  if (operand.has_room(rows)) return;
  const CurrentGpu current(settings_->gpus[share_.index].ordinal);
  operand.reserve(rows, columns, stream_, spare_columns);
  operand.type = settings_->operands;
}

// What the kernels' arguments point to comes first, so that it stays in its place.
void Shard::begin(const StepPlan& plan, int graph_rows, const Shard& first) {
  plan_ = &plan;
  const Step& step = *plan.step;
  reserve_rows(count_of(plan.rows));
  queue_.start();
  io_.clear();
  inputs_ = io_.add(step.inputs);
  part_slots_ = io_.add_list(step.part_slots);
  upload_moves();
  recurrence_.add_to_upload(plan_->recurrence, io_);
  kv_writes_ = add_writes(plan_->kv_writes);
  if (layout().parts().window_pages > 0) recent_writes_ = add_writes(plan_->recent_writes);
  for_all_.resize(plan_->views());
  for_outputs_.resize(plan_->views());
  for (int view = 0; view < plan_->views(); ++view) {
    const auto add = [&](int rows, Attention::Uploaded& own, const Attention::Uploaded& firsts) {
      const auto* like = this == &first ? nullptr : &firsts;
      attention_.add_to_upload(plan_->attention(view, rows), io_, own, like);
    };
    add(count_of(rows_), for_all_[view], first.for_all_[view]);
    if (plan_->output_rows < count_of(rows_))
      add(plan_->output_rows, for_outputs_[view], first.for_outputs_[view]);
  }
  if (has_results()) expect_results(graph_rows);
  const WordRange copies = io_.add(step.copies);
  const WordRange part_copies = io_.add(step.part_copies);
  io_.upload();
  if (copies.count + part_copies.count > 0) copy_pages(copies, part_copies);
}

void Shard::expect_results(int graph_rows) {
  const int rows = std::max(count_of(plan_->rows), LaunchQueue::end_of_range(graph_rows));
  expert_answers_.clear();
  for (int layer = 0; plan_->reports_experts && layer < spec_.layer_count(); ++layer) {
    const ExpertsSpec* experts = spec_.layers[layer].experts();
    expert_answers_.push_back(io_.expect(experts ? rows * experts->routing.chosen : 0));
  }
  tap_answers_ = io_.expect(count_of(plan_->step->taps) * spec_.hidden_size);
  sampler_.reserve(count_of(plan_->step->samples), stream_);
  sampler_.add_to_upload(*plan_, io_);
}

Shard::UploadedWrites Shard::add_writes(const StepPlan::SlotLists& writes) {
  rows_.clear();
  for (int index = 0; index < count_of(plan_->rows); ++index) {
    const Row& row = plan_->rows[index];
    if (!rotations_.empty() && row.position >= (pages_for(spec_.context_length) + 1) * kPageTokens)
      fail(ErrorCode::kInternal, "a row lies beyond the model's context");
    rows_.push_back({row.token, row.position, writes.first[index], writes.first[index + 1]});
  }
  return {io_.add_list(rows_), io_.add_list(writes.slots)};
}

// The kernel needs to know a head's size, so it is launched for each stretch of layers that agree.
void Shard::copy_pages(WordRange copies, WordRange part_copies) {
  const Step& step = *plan_->step;
  CopyPages job{.pages = {},
                .bytes = 0,
                .lanes = pages_.own_lanes(),
                .copies = io_.uploaded<PageCopy>(copies),
                .count = count_of(step.copies)};
  for (int layer = 0; job.count > 0 && layer < spec_.layer_count(); ++layer) {
    if (layout()[layer].kv_bytes() == 0) continue;
    const LayerPages pages = pages_.layer(layer);
    if (pages.padded_dim != job.pages.padded_dim || pages.is_latent != job.pages.is_latent) {
      if (job.bytes > 0) queue_.add(launch_of(job));
      job.pages = pages;
      job.bytes = 0;
    }
    job.bytes += layout()[layer].kv_bytes();
  }
  if (job.bytes > 0) queue_.add(launch_of(job));
  if (!step.part_copies.empty()) {
    queue_.add(
        launch_of(CopyPages{pages_.whole_slots(), pages_.own_bytes(), 1,
                            io_.uploaded<PageCopy>(part_copies), count_of(step.part_copies)}));
  }
}

void Shard::upload_moves() {
  const Step& step = *plan_->step;
  std::map<int, std::vector<RowMove>> by_layer;
  for (int tap = 0; tap < count_of(step.taps); ++tap)
    by_layer[step.taps[tap].layer].push_back({plan_->place[step.taps[tap].row], tap});
  tap_moves_.clear();
  for (const auto& [layer, moves] : by_layer) tap_moves_[layer] = io_.add_list(moves);
  std::vector<RowMove> moves;
  for (int row = 0; !step.inputs.empty() && row < count_of(step.rows); ++row)
    moves.push_back({row, plan_->place[row]});
  input_moves_ = io_.add_list(moves);
}

StepResult& Shard::read_results() {
  sampler_.read(io_, result_.samples);
  result_.taps.resize(plan_->step->taps.size());
  for (int i = 0; i < count_of(result_.taps); ++i) {
    const auto values =
        io_.downloaded<float>(tap_answers_ + i * spec_.hidden_size, spec_.hidden_size);
    result_.taps[i].assign(values.begin(), values.end());
  }
  return result_;
}

void Shard::embed(const Matrix& table, Token first_token, float multiplier, Buffer& out) {
  if (rows_.empty()) return;
  queue_.add(launch_of(Embed{table.front().packed, io_.list(kv_writes_.rows), out.rows(),
                             queue_.cover(count_of(rows_)), multiplier, first_token}));
}

template <class Target>
void Shard::move_inputs(Target to, float scale) {
  const int width = inputs_.count / count_of(rows_);
  queue_.add(launch_of(MoveRows<Target>{{io_.uploaded<float>(inputs_), width},
                                        to,
                                        io_.list(input_moves_),
                                        queue_.cover(count_of(rows_)),
                                        width,
                                        scale}));
}

void Shard::read_inputs(Buffer& out) { move_inputs(out.rows(), 1); }

// No norm bounds the features, so they get the same headroom as an activation's output.
void Shard::read_inputs(Operand& out) {
  out.scale = kHeadroom;
  move_inputs(out.operands(), 1 / out.scale);
}

void Shard::rms_norm(const Buffer& in, int first, int rows, Vector weight, float epsilon,
                     Operand& out) {
  out.scale = 1;
  queue_.add(launch_of(
      RmsNorm{in.read(first), weight, out.operands(), queue_.cover(rows), in.columns(), epsilon}));
}

void Shard::rms_norm_in_place(Buffer& values, int rows, int first, int columns, Vector weight,
                              float epsilon) {
  const Rows<float> own{values.rows().data + first, values.rows().stride};
  queue_.add(launch_of(
      RmsNormFloats{{own.data, own.stride}, own, weight, queue_.cover(rows), columns, epsilon, 0}));
}

void Shard::add_rms_norm(const Buffer& in, int rows, Vector weight, float epsilon, Buffer& out) {
  queue_.add(launch_of(
      RmsNormFloats{in.read(), out.rows(), weight, queue_.cover(rows), in.columns(), epsilon, 1}));
}

void Shard::to_operand(const Buffer& in, int rows, Operand& out) {
  out.scale = kHeadroom;
  queue_.add(launch_of(MoveRows<Operands>{
      in.read(), out.operands(), {}, queue_.cover(rows), in.columns(), 1 / out.scale}));
}

void Shard::map(MapValues::Kind kind, float number, Buffer& values, int rows) {
  queue_.add(
      launch_of(MapValues{values.rows(), queue_.cover(rows), values.columns(), kind, number}));
}

void Shard::gate(Operand& values, int rows, const Buffer& gates, Gating gating) {
  queue_.add(launch_of(GateValues{values.operands(), gates.read(), queue_.cover(rows),
                                  values.columns(), gates.columns() > 1 ? 1 : 0, gating}));
}

void Shard::matmul(const Operand& in, int rows, const Matrix& matrix, Buffer& out) {
  products_.run(in, rows, matrix, {Epilogue::kStore, out.rows()});
}

void Shard::matmul_add(const Operand& in, int rows, const Matrix& matrix, float multiplier,
                       Buffer& out) {
  products_.run(in, rows, matrix, {Epilogue::kAdd, out.rows(), {}, multiplier});
}

void Shard::matmul_activate(const Operand& in, int rows, const Matrix& matrix,
                            const Activation& activation, Operand& out) {
  out.scale = kHeadroom;
  for (int part = 0; part < count_of(matrix); ++part) {
    products_.run(in, rows, matrix.subspan(part, 1),
                  {activating_epilogue(activation, part, count_of(matrix)),
                   {},
                   out.operands(),
                   1,
                   activation});
  }
}

void Shard::matmul_heads(const Buffer& in, int rows, const MatrixSet& set, Buffer& out) {
  products_.run_heads(in, rows, set.front(), {Epilogue::kStore, out.rows()}, out.columns());
}

void Shard::matmul_heads(const Operand& in, int rows, const MatrixSet& set, Operand& out) {
  products_.run_heads(in, rows, set.front(), {Epilogue::kStoreHalf, {}, out.operands()},
                      out.columns());
}

void Shard::route(int layer, const Buffer& logits, int rows, const RoutingSpec& spec, Vector bias,
                  Vector scales) {
  Word* reported = has_results() && plan_->reports_experts
                       ? io_.to_download() + expert_answers_[layer]
                       : nullptr;
  router_.route(logits.read(), io_.list(kv_writes_.rows), rows, spec, bias, scales,
                reinterpret_cast<int*>(reported));
}

std::span<const int> Shard::chosen_experts(int layer) const {
  return io_.downloaded<int>(expert_answers_[layer],
                             plan_->sampled_rows * spec_.layers[layer].experts()->routing.chosen);
}

void Shard::experts_activate(const Operand& in, const MatrixSet& set, const Activation& activation,
                             Operand& out) {
  out.scale = kHeadroom;
  for (int part = 0; part < count_of(set); ++part) {
    products_.run_experts(
        in, false, router_.routes(), set[part],
        {activating_epilogue(activation, part, count_of(set)), {}, out.operands(), 1, activation});
  }
}

void Shard::experts_matmul(const Operand& in, const MatrixSet& set, Buffer& out) {
  products_.run_experts(in, true, router_.routes(), set.front(), {Epilogue::kStore, out.rows()});
}

// Returns what the jobs for the keys and for the queries have in common.
RopeLatent Shard::rope_latent(int layer, int rows) const {
  const auto& spec = std::get<LatentAttentionSpec>(spec_.layers[layer].mixer);
  const int rope = ropes_.of_layer[layer];
  RopeLatent job{};
  job.pages = pages_.layer(layer);
  job.rows = io_.list(kv_writes_.rows);
  job.slots = io_.list(kv_writes_.slots);
  job.frequencies = frequencies_[rope];
  job.row_count = queue_.cover(rows);
  job.heads = 1;
  job.latent_dim = spec.absorbed.latent_dim;
  job.rotary_dim = spec.rotary_dim();
  job.interleaved = spec.interleaved_rope ? 1 : 0;
  job.magnitude = ropes_.distinct[rope].magnitude;
  return job;
}

void Shard::rope_and_write_latent(int layer, const Buffer& latents) {
  RopeLatent job = rope_latent(layer, count_of(rows_));
  job.latents = job.rotary = latents.read();
  job.rotary.data += job.latent_dim;
  queue_.add(launch_of(job));
}

void Shard::finish_latent_queries(int layer, int rows, const Buffer& queries,
                                  const Buffer& absorbed) {
  const auto& spec = std::get<LatentAttentionSpec>(spec_.layers[layer].mixer);
  RopeLatent job = rope_latent(layer, rows);
  job.latents = absorbed.read();
  job.latent_step = spec.absorbed.head_dim;
  job.rotary = queries.read();
  job.rotary.data += spec.plain_dim;
  job.rotary_step = spec.plain_dim + spec.rotary_dim();
  job.queries = attention_.queries();
  job.heads = spec.absorbed.heads;
  job.query_multiplier = spec.absorbed.query_multiplier / std::sqrt(spec.absorbed.head_dim);
  queue_.add(launch_of(job));
}

void Shard::rope_and_write_kv(int layer, Vector query_norm, Vector key_norm, const Buffer& qkv) {
  const auto& spec = std::get<AttentionSpec>(spec_.layers[layer].mixer);
  const std::optional<Rope>& rope = spec.rope;
  const PageLayout::Share& share = layout()[layer];
  const UploadedWrites& writes =
      share.recent_slot == PageLayout::kInKv ? kv_writes_ : recent_writes_;
  queue_.add(
      launch_of(RopeAndKv{.pages = pages_of(layer),
                          .rows = io_.list(writes.rows),
                          .slots = io_.list(writes.slots),
                          .qkv = qkv.read(),
                          .queries = attention_.queries(),
                          .query_norm = query_norm,
                          .key_norm = key_norm,
                          .frequencies = rope ? frequencies_[ropes_.of_layer[layer]] : nullptr,
                          .key_bias = key_biases_[layer],
                          .heads = {spec.heads, share.kv_heads * pages_.own_lanes(), spec.head_dim},
                          .row_count = queue_.cover(count_of(rows_)),
                          .rotated_pairs = rotated_pairs_of(spec),
                          .magnitude = rope ? rope->magnitude : 1,
                          .query_multiplier = spec.query_multiplier,
                          .epsilon = spec_.norm_epsilon,
                          .normalises_values = spec.value_norm ? 1 : 0}));
}

void Shard::attend(int layer, int rows, Vector sinks, Operand& out) {
  attention_.run((rows == count_of(rows_) ? for_all_ : for_outputs_)[layout()[layer].view], io_,
                 heads_of(*spec_.layers[layer].attention()), pages_of(layer), key_biases_[layer],
                 sinks, out.operands(), queue_);
}

void Shard::recur(int layer, const Buffer& inputs, const Buffer& decays, const Buffer& gates,
                  Operand& out) {
  Recur job{};
  job.pool = pages_.whole_slots(io_.list(part_slots_));
  job.inputs = inputs.read();
  job.decays = decays.read();
  job.gates = gates.read();
  job.out = out.operands();
  job.rows = queue_.cover(count_of(rows_));
  job.epsilon = spec_.norm_epsilon;
  recurrence_.run(layer, job, io_, queue_);
}

void Shard::tap(int layer, const Buffer& residual) {
  const auto due = tap_moves_.find(layer);
  if (due == tap_moves_.end()) return;
  auto* answers = reinterpret_cast<float*>(io_.to_download() + tap_answers_);
  queue_.add(
      launch_of(MoveRows<Rows<float>>{residual.read(),
                                      {answers, spec_.hidden_size},
                                      io_.list(due->second),
                                      queue_.cover(std::max(due->second.size, count_of(rows_))),
                                      spec_.hidden_size,
                                      1}));
}

void Shard::sample(const Buffer& logits, int first) {
  sampler_.run(logits.read(), first, io_, queue_);
}

}  // namespace reasoning_core::cuda
