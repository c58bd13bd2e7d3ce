// The CudaDevice's steps. device_loading.cpp has what comes before the first one.
#include "backend/cuda/device.h"

#include "backend/device.h"

namespace reasoning_core::cuda {

static_assert(Device<CudaDevice>);

template <class Local>
void CudaDevice::reserve_spread(Spread<Local>& spread, int rows, int columns) {
  exchange_.reserve(spread, columns, [&](int shard, Local& own, int width, int spare) {
    shards_[shard]->reserve(own, rows, width, spare);
  });
}

void CudaDevice::reserve(Buffer& buffer, int rows, int columns) {
  reserve_spread(buffer, rows, columns);
}
void CudaDevice::reserve(Operand& operand, int rows, int columns) {
  reserve_spread(operand, rows, columns);
}

void CudaDevice::wait() const {
  each([](Shard& shard, int /*s*/) { shard.stream().wait(); });
}

void CudaDevice::drain() const {
  each([](Shard& shard, int /*s*/) { cudaStreamSynchronize(shard.stream().get()); });
}

void CudaDevice::begin(const StepPlan& plan) {
  choose_gpu(settings_.gpus.front().ordinal);
  wait();  // Only a step that threw is still using the pinned memory.
  step_rows_ = count_of(plan.rows);
  // With prefill in it, a step lasts far longer than its launches take.
  const bool is_graph = plan.output_rows == step_rows_ && step_rows_ <= settings_.batch;
  const int graph_rows = is_graph ? step_rows_ : 0;
  on_each_gpu([&](Shard& shard, int /*s*/) { shard.begin(plan, graph_rows, first()); });
  exchange_.submit();
  each([&](Shard& shard, int /*s*/) { shard.queue().start(graph_rows); });
  // When pages are not split, every shard copies the same host pages to its GPU. No shard may write
  // to such a page until all have read it.
  exchange_.meet();
}

void CudaDevice::submit() {
  first().accept_drafts();
  try {
    exchange_.submit();
    first().download();
  } catch (...) {
    // No kernel may still be reading another shard's buffers when those are freed.
    drain();
    throw;
  }
}

StepResult& CudaDevice::finish() {
  wait();
  return first().read_results();
}

// Every shard looks up each token in the shard that has it. Weights never change, so none need
// wait.
void CudaDevice::embed(const Matrix& table, float multiplier, Buffer& out) {
  const auto to = exchange_.write(out, step_rows_);
  each([&](Shard& shard, int s) {
    if (!table.is_split) {
      shard.embed(table.own[s], 0, multiplier, to[s]);
      return;
    }
    for (int owner = 0; owner < count(); ++owner) {
      const int first_token = Share{owner, count()}.first_of(table.parts[0]);
      shard.embed(table.own[owner], first_token, multiplier, to[s]);
    }
  });
}

void CudaDevice::read_inputs(Buffer& out) {
  const auto to = exchange_.write(out, step_rows_);
  each([&](Shard& shard, int s) { shard.read_inputs(to[s]); });
}

void CudaDevice::read_inputs(Operand& out) {
  const auto to = exchange_.write(out, step_rows_);
  each([&](Shard& shard, int s) { shard.read_inputs(to[s]); });
}

void CudaDevice::rms_norm(const Buffer& in, int from, int rows, Vector weight, float epsilon,
                          Operand& out) {
  const auto values = exchange_.read(in);
  const auto to = exchange_.write(out, rows);
  each([&](Shard& shard, int s) {
    shard.rms_norm(values[s], from, rows, weight[s], epsilon, to[s]);
  });
}

void CudaDevice::rms_norm_in_place(Buffer& values, int rows, int from, int columns, Vector weight,
                                   float epsilon) {
  const auto own = exchange_.change(values);
  each([&](Shard& shard, int s) {
    shard.rms_norm_in_place(own[s], rows, from, columns, weight[s], epsilon);
  });
}

void CudaDevice::add_rms_norm(const Buffer& in, int rows, Vector weight, float epsilon,
                              Buffer& out) {
  const auto from = exchange_.read(in);
  const auto to = exchange_.change(out);
  each([&](Shard& shard, int s) { shard.add_rms_norm(from[s], rows, weight[s], epsilon, to[s]); });
}

void CudaDevice::to_operand(const Buffer& in, int rows, Operand& out) {
  const auto from = exchange_.read(in);
  const auto to = exchange_.write(out, rows);
  each([&](Shard& shard, int s) { shard.to_operand(from[s], rows, to[s]); });
}

void CudaDevice::map(MapValues::Kind kind, float number, Buffer& values, int rows) {
  const auto own = kind == MapValues::Kind::kClear
                       ? exchange_.write(values, rows)
                       : exchange_.change(values, exchange_.is_evenly_shared(values));
  each([&](Shard& shard, int s) { shard.map(kind, number, own[s], rows); });
}

void CudaDevice::gate(Operand& values, int rows, const Buffer& gates, Gating gating) {
  const bool in_shares = exchange_.is_evenly_shared(values) && exchange_.is_evenly_shared(gates);
  const auto by = exchange_.read(gates, in_shares);
  const auto own = exchange_.change(values, in_shares);
  each([&](Shard& shard, int s) { shard.gate(own[s], rows, by[s], gating); });
}

void CudaDevice::matmul(const Operand& in, int rows, const Matrix& matrix, Buffer& out) {
  const auto from = exchange_.read(in);
  const auto to = exchange_.write(out, rows, matrix.is_split, matrix.parts);
  each([&](Shard& shard, int s) { shard.matmul(from[s], rows, matrix.own[s], to[s]); });
}

void CudaDevice::matmul_add(const Operand& in, int rows, const Matrix& matrix, float multiplier,
                            Buffer& out) {
  const auto from = exchange_.read(in);
  if (matrix.is_split) {
    exchange_.add_shares(out, rows, matrix.parts, multiplier, [&](std::span<Shard::Buffer> to) {
      each([&](Shard& shard, int s) { shard.matmul(from[s], rows, matrix.own[s], to[s]); });
    });
    return;
  }
  const auto to = exchange_.change(out);
  each([&](Shard& shard, int s) {
    shard.matmul_add(from[s], rows, matrix.own[s], multiplier, to[s]);
  });
}

void CudaDevice::matmul_activate(const Operand& in, int rows, const Matrix& matrix,
                                 const Activation& activation, Operand& out) {
  const auto from = exchange_.read(in);
  const auto to = exchange_.write(out, rows, matrix.is_split);
  each([&](Shard& shard, int s) {
    shard.matmul_activate(from[s], rows, matrix.own[s], activation, to[s]);
  });
}

void CudaDevice::rope_and_write_kv(int layer, Vector query_norm, Vector key_norm, Buffer& qkv) {
  const auto own = exchange_.read(qkv, splits_heads_[layer]);
  each([&](Shard& shard, int s) {
    shard.rope_and_write_kv(layer, query_norm[s], key_norm[s], own[s]);
  });
}

void CudaDevice::attend(int layer, int rows, Vector sinks, const Buffer& /*qkv*/, Operand& out) {
  const auto to = exchange_.write(out, rows, splits_heads_[layer]);
  const int heads = spec_.layers[layer].attention()->heads;
  each([&](Shard& shard, int s) {
    const float* own_sinks =
        sinks[s] ? sinks[s] + share_of_heads(layer, s).first_of(heads) : nullptr;
    shard.attend(layer, rows, own_sinks, to[s]);
  });
}

void CudaDevice::recur(int layer, const Buffer& inputs, const Buffer& decays, const Buffer& gates,
                       Operand& out) {
  const bool splits = splits_heads_[layer];
  const auto from = exchange_.read(inputs, splits);
  const auto own_decays = exchange_.read(decays, splits);
  const auto own_gates = exchange_.read(gates, splits);
  const auto to = exchange_.write(out, step_rows_, splits);
  each([&](Shard& shard, int s) {
    shard.recur(layer, from[s], own_decays[s], own_gates[s], to[s]);
  });
}

void CudaDevice::matmul_heads(const Buffer& in, int rows, const MatrixSet& set, Buffer& out) {
  const auto from = exchange_.read(in, true);
  const auto to = exchange_.write(out, rows, true);
  each([&](Shard& shard, int s) { shard.matmul_heads(from[s], rows, set[s], to[s]); });
}

void CudaDevice::matmul_heads(const Operand& in, int rows, const MatrixSet& set, Operand& out) {
  const auto from = exchange_.read(in, true);
  const auto to = exchange_.write(out, rows, true);
  each([&](Shard& shard, int s) { shard.matmul_heads(from[s], rows, set[s], to[s]); });
}

void CudaDevice::rope_and_write_latent(int layer, Buffer& latents) {
  const auto own = exchange_.read(latents);
  each([&](Shard& shard, int s) { shard.rope_and_write_latent(layer, own[s]); });
}

void CudaDevice::finish_latent_queries(int layer, int rows, const Buffer& queries,
                                       Buffer& absorbed) {
  const auto rotary = exchange_.read(queries, true);
  const auto latents = exchange_.read(absorbed, true);
  each([&](Shard& shard, int s) {
    shard.finish_latent_queries(layer, rows, rotary[s], latents[s]);
  });
}

// Every shard makes the same choices, and then sorts only the routes to its own experts.
void CudaDevice::route(int layer, const Buffer& logits, int rows, const RoutingSpec& spec,
                       Vector bias, Vector scales) {
  const auto from = exchange_.read(logits);
  routed_rows_ = rows;
  each([&](Shard& shard, int s) { shard.route(layer, from[s], rows, spec, bias[s], scales[s]); });
}

std::span<const int> CudaDevice::chosen_experts(int layer) const {
  return first().chosen_experts(layer);
}

// Here and in experts_matmul(), each shard's rows are those of its own routes.
void CudaDevice::experts_activate(const Operand& in, const MatrixSet& set,
                                  const Activation& activation, Operand& out) {
  const auto from = exchange_.read(in);
  const auto to = exchange_.write(out, 0);
  each([&](Shard& shard, int s) { shard.experts_activate(from[s], set[s], activation, to[s]); });
}

void CudaDevice::experts_matmul(const Operand& in, const MatrixSet& set, Buffer& out) {
  const auto from = exchange_.read(in);
  const auto to = exchange_.write(out, 0);
  each([&](Shard& shard, int s) { shard.experts_matmul(from[s], set[s], to[s]); });
}

// Each shard sums its share of the columns, reading each route from the shard that has its expert.
void CudaDevice::combine(const Buffer& outputs, float multiplier, Buffer& out) {
  const auto from = exchange_.read(outputs);
  ForEachShard<RouteOutputs> owners{};
  each([&](Shard& shard, int s) {
    owners[s] = {from[s].rows().data, shard.router().routes().places};
  });
  const auto sum_into = [&](std::span<Shard::Buffer> to, std::optional<float> adding) {
    each([&](Shard& shard, int s) {
      shard.router().combine(owners, from[s].rows().stride, out.columns(), adding, to[s].rows());
    });
  };
  if (count() == 1) {
    sum_into(exchange_.change(out), multiplier);
    return;
  }
  exchange_.add_shares(out, routed_rows_, {}, multiplier, [&](std::span<Shard::Buffer> to) {
    exchange_.meet();
    sum_into(to, {});
  });
}

void CudaDevice::tap(int layer, const Buffer& residual) {
  first().tap(layer, exchange_.read(residual).front());
}

void CudaDevice::sample(Buffer& logits, int from, int /*rows*/) {
  first().sample(exchange_.read_on_first(logits), from);
}

}  // namespace reasoning_core::cuda
