#pragma once

#include <array>
#include <deque>
#include <functional>
#include <initializer_list>
#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/cuda/exchange.h"
#include "backend/cuda/settings.h"
#include "backend/cuda/shard.h"

namespace reasoning_core::cuda {

std::size_t wave_bytes_for(const Gpu& gpu);
DeviceSettings settle_device(std::vector<Gpu> gpus, const ModelSpec& spec, const Weights& weights,
                             const EngineOptions& options);

// The Device of backend/device.h, which documents these operations. It passes each on to its
// shards, where it is only queued until submit(). backend/cuda/share.h says what a shard has.
//
// Products, heads and experts leave their results in shares. Whatever works on whole rows, such as
// a norm, is done by every shard. The first shard alone samples.
class CudaDevice {
 public:
  template <class Own>
  using ForEachShard = std::array<Own, kMostShards>;

  struct Matrix {
    ForEachShard<Products::Matrix> own{};
    // These are the numbers of outputs of the stacked parts.
    Parts parts{};
    // If this is false, each shard has the whole matrix.
    bool is_split = false;
  };
  using MatrixSet = ForEachShard<Products::MatrixSet>;
  using Vector = ForEachShard<const float*>;
  using Buffer = Spread<Shard::Buffer>;
  using Operand = Spread<Shard::Operand>;
  static constexpr int kLogitRows = kSamplerBlocks;

  CudaDevice(ModelSpec spec, DeviceSettings settings);
  CudaDevice(const CudaDevice&) = delete;
  CudaDevice& operator=(const CudaDevice&) = delete;
  ~CudaDevice();

  std::size_t weight_bytes_of(int shard) const { return shards_[shard]->weights().bytes(); }

  BackendInfo info() const;
  std::byte* host_address(Slot slot) const { return first().pages().host_address(slot); }
  std::unique_ptr<PageCopier> new_copier() const;
  const PageLayout& layout() const { return first().pages().layout(); }
  KvFormat kv_format() const { return first().pages().format(); }
  int task_rows() const { return Attention::kTaskRows; }

  Matrix load(std::initializer_list<const Linear*> stacked_parts);
  Matrix load_gated(const Linear& gate, const Linear& up);
  MatrixSet load_set(std::span<const Linear* const> matrices);
  MatrixSet load_gated_set(std::span<const Linear* const> gates,
                           std::span<const Linear* const> ups);
  Vector load_vector(std::vector<float> values);
  void load_key_bias(int layer, const std::vector<float>& bias);
  void load_recurrent(int layer, const RecurrentVectors& vectors);
  void finish_loading(const std::function<void(int, int)>& reserve_buffers);
  void check_room(const Weights& weights, Precision precision) const;
  void drop_weights();
  void start_reloading(const Weights& weights, Precision precision);
  void sleep();
  void wake();

  void reserve(Buffer& buffer, int rows, int columns);
  void reserve(Operand& operand, int rows, int columns);
  void begin(const StepPlan& plan);
  void submit();
  StepResult& finish();

  void embed(const Matrix& table, float multiplier, Buffer& out);
  void read_inputs(Buffer& out);
  void read_inputs(Operand& out);
  void rms_norm(const Buffer& in, int from, int rows, Vector weight, float epsilon, Operand& out);
  void rms_norm_in_place(Buffer& values, int rows, int from, int columns, Vector weight,
                         float epsilon);
  void add_rms_norm(const Buffer& in, int rows, Vector weight, float epsilon, Buffer& out);
  void to_operand(const Buffer& in, int rows, Operand& out);
  void clear(Buffer& values, int rows) { map(MapValues::Kind::kClear, 0, values, rows); }
  void scale(Buffer& values, int rows, float multiplier) {
    map(MapValues::Kind::kScale, multiplier, values, rows);
  }
  void soft_cap(Buffer& values, int rows, float cap) {
    map(MapValues::Kind::kSoftCap, cap, values, rows);
  }
  void gate(Operand& values, int rows, const Buffer& gates, Gating gating);
  void matmul(const Operand& in, int rows, const Matrix& matrix, Buffer& out);
  void matmul_add(const Operand& in, int rows, const Matrix& matrix, float multiplier, Buffer& out);
  void matmul_activate(const Operand& in, int rows, const Matrix& matrix,
                       const Activation& activation, Operand& out);
  void rope_and_write_kv(int layer, Vector query_norm, Vector key_norm, Buffer& qkv);
  void attend(int layer, int rows, Vector sinks, const Buffer& qkv, Operand& out);
  void recur(int layer, const Buffer& inputs, const Buffer& decays, const Buffer& gates,
             Operand& out);
  void matmul_heads(const Buffer& in, int rows, const MatrixSet& set, Buffer& out);
  void matmul_heads(const Operand& in, int rows, const MatrixSet& set, Operand& out);
  void rope_and_write_latent(int layer, Buffer& latents);
  void finish_latent_queries(int layer, int rows, const Buffer& queries, Buffer& absorbed);
  void route(int layer, const Buffer& logits, int rows, const RoutingSpec& spec, Vector bias,
             Vector scales);
  std::span<const int> chosen_experts(int layer) const;
  void experts_activate(const Operand& in, const MatrixSet& set, const Activation& activation,
                        Operand& out);
  void experts_matmul(const Operand& in, const MatrixSet& set, Buffer& out);
  void combine(const Buffer& outputs, float multiplier, Buffer& out);
  void tap(int layer, const Buffer& residual);
  void sample(Buffer& logits, int from, int rows);

 private:
  Shard& first() const { return *shards_.front(); }
  int count() const { return count_of(shards_); }
  // These two call body(shard, index) for each shard. The second makes its GPU current meanwhile.
  template <class Body>
  void each(const Body& body) const {
    for (int index = 0; index < count(); ++index) body(*shards_[index], index);
  }
  template <class Body>
  void on_each_gpu(const Body& body) const {
    each([&](Shard& shard, int index) {
      const CurrentGpu current(settings_.gpus[index].ordinal);
      body(shard, index);
    });
  }

  std::vector<LaunchQueue*> add_shards();
  Matrix plan_matrix(Parts parts) const;
  Share share_of_heads(int layer, int shard) const;
  void allocate_pool();
  void allocate_host_pool();
  template <class Local>
  void reserve_spread(Spread<Local>& spread, int rows, int columns);
  // Both wait for every shard's stream, and only the first reports a failure.
  void wait() const;
  void drain() const;
  void map(MapValues::Kind kind, float number, Buffer& values, int rows);

  ModelSpec spec_;
  DeviceSettings settings_;
  std::vector<bool> splits_heads_;  // [layer]
  // The shards all use these slots on the host.
  MappedMemory host_pool_;
  int host_pages_ = 0;
  std::vector<std::unique_ptr<Shard>> shards_;
  Exchange exchange_;
  // These are the rows of the step, and those of its last route().
  int step_rows_ = 0;
  int routed_rows_ = 0;
};

}  // namespace reasoning_core::cuda
