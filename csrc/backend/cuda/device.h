#pragma once

#include <functional>
#include <initializer_list>
#include <map>
#include <optional>
#include <vector>

#include "backend/backend.h"
#include "backend/cuda/attention.h"
#include "backend/cuda/buffer.h"
#include "backend/cuda/gpu.h"
#include "backend/cuda/kv_pages.h"
#include "backend/cuda/packing.h"
#include "backend/cuda/products.h"
#include "backend/cuda/recurrence.h"
#include "backend/cuda/router.h"
#include "backend/cuda/sampler.h"
#include "backend/rope_table.h"
#include "base/warn.h"

namespace reasoning_core::cuda {

// The engine's options, once the defaults that do not depend on free memory have been resolved.
struct DeviceSettings {
  Gpu gpu;
  // These threads pack the weights while the model loads.
  int threads;
  // The memory for a step of this many rows is taken before the pool's.
  int step_rows;
  // A step of up to this many rows, all with outputs, is launched as a graph.
  int batch;
  std::size_t wave_bytes;
  std::optional<std::size_t> kv_cache_bytes;
  std::optional<std::size_t> host_cache_bytes;
  std::optional<int> host_numa_node;
  bool has_disk;
  bool has_remote;
  LoadPlan weights;
  Precision kv_dtype;
  OperandType operands;
  Warn warn;
};

std::size_t wave_bytes_for(const Gpu& gpu);
DeviceSettings settle_device(const Gpu& gpu, const ModelSpec& spec, const Weights& weights,
                             const EngineOptions& options);

// The Device of backend/device.h, which documents these operations. Here they are only
// queued, until submit(). The settings' GPU must be the current one while the model loads.
class CudaDevice {
 public:
  using Matrix = Products::Matrix;
  using MatrixSet = Products::MatrixSet;
  using Vector = const float*;
  using Buffer = BufferOf<float>;
  using Operand = OperandBuffer;
  static constexpr int kLogitRows = kSamplerBlocks;

  CudaDevice(const ModelSpec& spec, const DeviceSettings& settings);
  CudaDevice(const CudaDevice&) = delete;
  CudaDevice& operator=(const CudaDevice&) = delete;
  ~CudaDevice();

  BackendInfo info() const;
  std::byte* host_address(Slot slot) const { return pages_.host_address(slot); }
  std::unique_ptr<PageCopier> new_copier() const;
  const PageLayout& layout() const { return pages_.layout(); }
  KvFormat kv_format() const { return pages_.format(); }
  TaskLimits task_limits() const { return Attention::task_limits(); }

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
  void rms_norm(const Buffer& in, int first, int rows, Vector weight, float epsilon, Operand& out);
  void rms_norm_in_place(Buffer& values, int rows, int first, int columns, Vector weight,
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
  void sample(Buffer& logits, int first, int rows);

 private:
  void make_current() const;
  void start_loading();
  void allocate_pool();
  void allocate_host_pool();
  int graph_rows() const;
  void upload_step();
  void expect_experts();
  void upload_moves();
  // These are a StepPlan::SlotLists in the step's upload.
  struct UploadedWrites {
    ListHandle<DeviceRow> rows;
    ListHandle<Slot> slots;
  };
  UploadedWrites add_writes(const StepPlan::SlotLists& writes);
  void copy_pages(WordRange copies, WordRange part_copies);
  LayerPages pages_of(int layer) const { return pages_.layer(layer, io_.list(part_slots_)); }
  void map(MapValues::Kind kind, float number, Buffer& values, int rows);
  template <class Target>
  void move_inputs(Target to, float scale);
  Matrix pack_segments(std::span<const Segment> segments);
  Products::Table pack_table(std::span<const Segment> segments);
  RopeLatent rope_latent(int layer, int rows) const;
  void reserve_rows(int rows);

  ModelSpec spec_;
  DeviceSettings settings_;
  Stream stream_;
  WeightMemory weights_;
  // The packer exists only while the model loads.
  std::optional<Packer> packer_;
  RopeTable ropes_;
  std::vector<Vector> frequencies_;  // [distinct RoPE]
  std::vector<KeyBias> key_biases_;  // [layer]
  // Each table of rotations is for one distinct RoPE and one padded size of head.
  std::map<std::pair<int, int>, const Half*> rotations_;
  KvPages pages_;
  int host_pages_ = 0;
  StepIo io_;
  LaunchQueue queue_;
  Products products_;
  Router router_;
  Attention attention_;
  Recurrence recurrence_;
  Sampler sampler_;

  const StepPlan* plan_ = nullptr;
  std::vector<DeviceRow> rows_;
  UploadedWrites kv_writes_, recent_writes_;
  ListHandle<Slot> part_slots_;
  WordRange inputs_{};
  std::vector<Attention::Uploaded> for_all_, for_outputs_;  // [view]
  ListHandle<RowMove> input_moves_;
  std::map<int, ListHandle<RowMove>> tap_moves_;  // [layer]
  // The tapped hidden states start at this word of the download.
  int tap_answers_ = 0;
  // If the plan reports experts, each layer's choices start at one of these words of the download.
  std::vector<int> expert_answers_;  // [layer]
  StepResult result_;
};

}  // namespace reasoning_core::cuda
