// The CudaDevice's steps. device_loading.cpp has what comes before the first one.
#include "backend/cuda/device.h"

#include <algorithm>
#include <cmath>

#include "backend/cuda/tune.h"
#include "backend/device.h"
#include "base/fail.h"

namespace reasoning_core::cuda {
namespace {

// A gate and its up projection are one part, or two if their encodings differ.
Epilogue activating_epilogue(const Activation& activation, int part, int parts) {
  if (parts == 1 && activation.kind == Activation::Kind::kGated) return Epilogue::kGated;
  return part == 0 ? Epilogue::kActivate : Epilogue::kGate;
}

// A copier has a stream of its own, so that it works beside the steps and the other copier.
class StreamCopier final : public PageCopier {
 public:
  StreamCopier(const KvPages& pages, int ordinal) : pages_(&pages), ordinal_(ordinal) {}

  void copy(std::span<const PageCopy> copies) override {
    check(cudaSetDevice(ordinal_), "choosing a GPU");
    const std::size_t bytes = pages_->page_bytes();
    for (const PageCopy& copy : copies) {
      if (const std::byte* from = pages_->host_address(copy.from)) {
        stream_.upload(pages_->device_address(copy.to), from, bytes);
      } else {
        stream_.download(pages_->host_address(copy.to), pages_->device_address(copy.from), bytes);
      }
    }
    done_.record(stream_);
    done_.wait();
  }

 private:
  const KvPages* pages_;
  int ordinal_;
  Stream stream_;
  Event done_;
};

}  // namespace

static_assert(Device<CudaDevice>);

void CudaDevice::reserve_rows(int rows) {
  products_.reserve(rows);
  router_.reserve(rows);
  attention_.reserve(rows);
  recurrence_.reserve(rows);
}

std::unique_ptr<PageCopier> CudaDevice::new_copier() const {
  const CurrentGpu current(settings_.gpu.ordinal);
  return std::make_unique<StreamCopier>(pages_, settings_.gpu.ordinal);
}

void CudaDevice::make_current() const {
  check(cudaSetDevice(settings_.gpu.ordinal), "choosing a GPU");
}

void CudaDevice::begin(const StepPlan& plan) {
  make_current();
  stream_.wait();  // Only a step that threw is still using the pinned memory.
  plan_ = &plan;
  reserve_rows(count_of(plan.rows));
  sampler_.reserve(count_of(plan.step->samples), stream_);
  upload_step();
}

void CudaDevice::reserve(Buffer& buffer, int rows, int columns) {
  make_current();
  buffer.reserve(rows, columns, stream_);
}

void CudaDevice::reserve(Operand& operand, int rows, int columns) {
  make_current();
  operand.reserve(rows, columns, stream_);
  operand.type = settings_.operands;
}

// With prefill in it, a step lasts far longer than its launches take.
int CudaDevice::graph_rows() const {
  const int rows = count_of(plan_->rows);
  return plan_->output_rows == rows && rows <= settings_.batch ? rows : 0;
}

// What the kernels' arguments point to comes first, so that it stays in its place.
void CudaDevice::upload_step() {
  const Step& step = *plan_->step;
  io_.clear();
  inputs_ = io_.add(step.inputs);
  expect_experts();
  tap_answers_ = io_.expect(count_of(step.taps) * spec_.hidden_size);
  part_slots_ = io_.add_list(step.part_slots);
  upload_moves();
  recurrence_.add_to_upload(plan_->recurrence, io_);
  kv_writes_ = add_writes(plan_->kv_writes);
  if (layout().parts().window_pages > 0) recent_writes_ = add_writes(plan_->recent_writes);
  for_all_.resize(plan_->views());
  for_outputs_.resize(plan_->views());
  for (int view = 0; view < plan_->views(); ++view) {
    attention_.add_to_upload(plan_->attention(view, count_of(rows_)), io_, for_all_[view]);
    if (plan_->output_rows < count_of(rows_))
      attention_.add_to_upload(plan_->attention(view, plan_->output_rows), io_, for_outputs_[view]);
  }
  sampler_.add_to_upload(*plan_, io_);
  const WordRange copies = io_.add(step.copies);
  const WordRange part_copies = io_.add(step.part_copies);
  io_.upload();
  if (copies.count + part_copies.count > 0) copy_pages(copies, part_copies);
  queue_.start(graph_rows());
}

void CudaDevice::expect_experts() {
  const int rows = std::max(count_of(plan_->rows), LaunchQueue::end_of_range(graph_rows()));
  expert_answers_.clear();
  for (int layer = 0; plan_->reports_experts && layer < spec_.layer_count(); ++layer) {
    const ExpertsSpec* experts = spec_.layers[layer].experts();
    expert_answers_.push_back(io_.expect(experts ? rows * experts->routing.chosen : 0));
  }
}

CudaDevice::UploadedWrites CudaDevice::add_writes(const StepPlan::SlotLists& writes) {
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
void CudaDevice::copy_pages(WordRange copies, WordRange part_copies) {
  const Step& step = *plan_->step;
  queue_.start();
  CopyPages job{.pages = {},
                .bytes = 0,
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
        launch_of(CopyPages{pages_.whole_slots(), pages_.page_bytes(),
                            io_.uploaded<PageCopy>(part_copies), count_of(step.part_copies)}));
  }
  queue_.submit();
}

void CudaDevice::upload_moves() {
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

void CudaDevice::submit() {
  sampler_.accept_drafts(io_, queue_);
  queue_.submit();
  io_.download();
}

StepResult& CudaDevice::finish() {
  stream_.wait();
  sampler_.read(io_, result_.samples);
  result_.taps.resize(plan_->step->taps.size());
  for (int i = 0; i < count_of(result_.taps); ++i) {
    const auto values =
        io_.downloaded<float>(tap_answers_ + i * spec_.hidden_size, spec_.hidden_size);
    result_.taps[i].assign(values.begin(), values.end());
  }
  return result_;
}

void CudaDevice::embed(const Matrix& table, float multiplier, Buffer& out) {
  if (rows_.empty()) return;
  queue_.add(launch_of(Embed{table.front().packed, io_.list(kv_writes_.rows), out.rows(),
                             queue_.cover(count_of(rows_)), multiplier}));
}

template <class Target>
void CudaDevice::move_inputs(Target to, float scale) {
  const int width = inputs_.count / count_of(rows_);
  queue_.add(launch_of(MoveRows<Target>{{io_.uploaded<float>(inputs_), width},
                                        to,
                                        io_.list(input_moves_),
                                        queue_.cover(count_of(rows_)),
                                        width,
                                        scale}));
}

void CudaDevice::read_inputs(Buffer& out) { move_inputs(out.rows(), 1); }

// No norm bounds the features, so they get the same headroom as an activation's output.
void CudaDevice::read_inputs(Operand& out) {
  out.scale = kHeadroom;
  move_inputs(out.operands(), 1 / out.scale);
}

void CudaDevice::rms_norm(const Buffer& in, int first, int rows, Vector weight, float epsilon,
                          Operand& out) {
  out.scale = 1;
  if (tune("skip_norm", 0)) return;
  queue_.add(launch_of(
      RmsNorm{in.read(first), weight, out.operands(), queue_.cover(rows), in.columns(), epsilon}));
}

void CudaDevice::rms_norm_in_place(Buffer& values, int rows, int first, int columns, Vector weight,
                                   float epsilon) {
  const Rows<float> own{values.rows().data + first, values.rows().stride};
  queue_.add(launch_of(
      RmsNormFloats{{own.data, own.stride}, own, weight, queue_.cover(rows), columns, epsilon, 0}));
}

void CudaDevice::add_rms_norm(const Buffer& in, int rows, Vector weight, float epsilon,
                              Buffer& out) {
  queue_.add(launch_of(
      RmsNormFloats{in.read(), out.rows(), weight, queue_.cover(rows), in.columns(), epsilon, 1}));
}

void CudaDevice::to_operand(const Buffer& in, int rows, Operand& out) {
  out.scale = kHeadroom;
  queue_.add(launch_of(MoveRows<Operands>{
      in.read(), out.operands(), {}, queue_.cover(rows), in.columns(), 1 / out.scale}));
}

void CudaDevice::map(MapValues::Kind kind, float number, Buffer& values, int rows) {
  queue_.add(
      launch_of(MapValues{values.rows(), queue_.cover(rows), values.columns(), kind, number}));
}

void CudaDevice::gate(Operand& values, int rows, const Buffer& gates, Gating gating) {
  queue_.add(launch_of(GateValues{values.operands(), gates.read(), queue_.cover(rows),
                                  values.columns(), gates.columns() > 1 ? 1 : 0, gating}));
}

void CudaDevice::matmul(const Operand& in, int rows, const Matrix& matrix, Buffer& out) {
  products_.run(in, rows, matrix, {Epilogue::kStore, out.rows()});
}

void CudaDevice::matmul_add(const Operand& in, int rows, const Matrix& matrix, float multiplier,
                            Buffer& out) {
  products_.run(in, rows, matrix, {Epilogue::kAdd, out.rows(), {}, multiplier});
}

void CudaDevice::matmul_activate(const Operand& in, int rows, const Matrix& matrix,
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

void CudaDevice::matmul_heads(const Buffer& in, int rows, const MatrixSet& set, Buffer& out) {
  products_.run_heads(in, rows, set.front(), {Epilogue::kStore, out.rows()}, out.columns());
}

void CudaDevice::matmul_heads(const Operand& in, int rows, const MatrixSet& set, Operand& out) {
  products_.run_heads(in, rows, set.front(), {Epilogue::kStoreHalf, {}, out.operands()},
                      out.columns());
}

void CudaDevice::route(int layer, const Buffer& logits, int rows, const RoutingSpec& spec,
                       Vector bias, Vector scales) {
  Word* reported = plan_->reports_experts ? io_.to_download() + expert_answers_[layer] : nullptr;
  router_.route(logits.read(), io_.list(kv_writes_.rows), rows, spec, bias, scales,
                reinterpret_cast<int*>(reported));
}

std::span<const int> CudaDevice::chosen_experts(int layer) const {
  return io_.downloaded<int>(expert_answers_[layer],
                             plan_->sampled_rows * spec_.layers[layer].experts()->routing.chosen);
}

void CudaDevice::experts_activate(const Operand& in, const MatrixSet& set,
                                  const Activation& activation, Operand& out) {
  out.scale = kHeadroom;
  for (int part = 0; part < count_of(set); ++part) {
    products_.run_experts(
        in, false, router_.routes(), set[part],
        {activating_epilogue(activation, part, count_of(set)), {}, out.operands(), 1, activation});
  }
}

void CudaDevice::experts_matmul(const Operand& in, const MatrixSet& set, Buffer& out) {
  products_.run_experts(in, true, router_.routes(), set.front(), {Epilogue::kStore, out.rows()});
}

void CudaDevice::combine(const Buffer& outputs, float multiplier, Buffer& out) {
  router_.combine(outputs.read(), out.columns(), multiplier, out.rows());
}

// Returns what the jobs for the keys and for the queries have in common.
RopeLatent CudaDevice::rope_latent(int layer, int rows) const {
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

void CudaDevice::rope_and_write_latent(int layer, Buffer& latents) {
  RopeLatent job = rope_latent(layer, count_of(rows_));
  job.latents = job.rotary = latents.read();
  job.rotary.data += job.latent_dim;
  queue_.add(launch_of(job));
}

void CudaDevice::finish_latent_queries(int layer, int rows, const Buffer& queries,
                                       Buffer& absorbed) {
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

void CudaDevice::rope_and_write_kv(int layer, Vector query_norm, Vector key_norm, Buffer& qkv) {
  const auto& spec = std::get<AttentionSpec>(spec_.layers[layer].mixer);
  if (tune("skip_rope", 0)) return;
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
                          .heads = {spec.heads, share.kv_heads, spec.head_dim},
                          .row_count = queue_.cover(count_of(rows_)),
                          .rotated_pairs = rope ? count_of(rope->frequencies) : spec.head_dim / 2,
                          .magnitude = rope ? rope->magnitude : 1,
                          .query_multiplier = spec.query_multiplier,
                          .epsilon = spec_.norm_epsilon,
                          .normalises_values = spec.value_norm ? 1 : 0}));
}

void CudaDevice::attend(int layer, int rows, Vector sinks, const Buffer& /*qkv*/, Operand& out) {
  attention_.run((rows == count_of(rows_) ? for_all_ : for_outputs_)[layout()[layer].view], io_,
                 heads_of(*spec_.layers[layer].attention()), pages_of(layer), key_biases_[layer],
                 sinks, out.operands(), queue_);
}

void CudaDevice::recur(int layer, const Buffer& inputs, const Buffer& decays, const Buffer& gates,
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

void CudaDevice::tap(int layer, const Buffer& residual) {
  const auto due = tap_moves_.find(layer);
  if (due == tap_moves_.end()) return;
  auto* answers = reinterpret_cast<float*>(io_.to_download() + tap_answers_);
  queue_.add(launch_of(MoveRows<Rows<float>>{residual.read(),
                                             {answers, spec_.hidden_size},
                                             io_.list(due->second),
                                             queue_.cover(due->second.size),
                                             spec_.hidden_size,
                                             1}));
}

void CudaDevice::sample(Buffer& logits, int first, int /*rows*/) {
  sampler_.run(logits.read(), first, io_, queue_);
}

}  // namespace reasoning_core::cuda
