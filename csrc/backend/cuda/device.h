#pragma once

#include <initializer_list>
#include <optional>
#include <vector>

#include "backend/backend.h"
#include "backend/cuda/attention.h"
#include "backend/cuda/buffer.h"
#include "backend/cuda/gpu.h"
#include "backend/cuda/kv_pages.h"
#include "backend/cuda/packing.h"
#include "backend/cuda/sampler.h"

namespace reasoning_core::cuda {

struct DeviceSettings {
  Gpu gpu;
  int threads;    // For loading.
  int step_rows;  // Memory for steps of this many rows is taken before the pool's.
  int batch;      // Steps of up to this many rows, all with outputs, go as graphs.
  std::size_t wave_bytes;
  std::optional<std::size_t> kv_cache_bytes;
  std::optional<std::size_t> host_cache_bytes;
  std::optional<int> host_numa_node;
  bool has_disk;
  bool has_remote;
  Precision weights;
  Precision kv_dtype;
  std::function<void()> while_loading;
};

DeviceSettings settle_device(const Gpu& gpu, const EngineOptions& options);

// The operations that Transformer is written over, which CpuDevice documents. Here they are only
// queued, until submit(). The settings' GPU must be the current one while the model loads.
class CudaDevice {
 public:
  using Matrix = PackedMatrix;
  using Vector = const float*;
  using Buffer = BufferOf<float>;
  using Operand = BufferOf<Half>;
  static constexpr int kLogitRows = kSamplerBlocks;

  CudaDevice(const ModelSpec& spec, const DeviceSettings& settings);
  CudaDevice(const CudaDevice&) = delete;
  CudaDevice& operator=(const CudaDevice&) = delete;
  ~CudaDevice();

  BackendInfo info() const;
  std::byte* host_address(Slot slot) const { return pages_.host_address(slot); }
  std::unique_ptr<PageCopier> new_copier() const;
  TaskLimits task_limits() const { return attention_.task_limits(); }

  Matrix load(std::initializer_list<const Linear*> stacked_parts);
  Matrix load_gated(const Linear& gate, const Linear& up);
  Vector load_vector(const Tensor& tensor);
  template <class ReserveBuffers>
  void finish_loading(const ReserveBuffers& reserve_buffers) {
    reserve_buffers(settings_.step_rows, settings_.step_rows);
    allocate_pool();
  }

  template <class Element>
  void reserve(BufferOf<Element>& buffer, int rows, int columns) {
    make_current();
    buffer.reserve(rows, columns, stream_);
  }
  void begin(const StepPlan& plan);
  void submit();
  StepResult& finish();

  void embed(const Matrix& table, Buffer& out);
  void read_inputs(Buffer& out);
  void read_inputs(Operand& out);
  void rms_norm(const Buffer& in, int first, int rows, Vector weight, Operand& out);
  void matmul(const Operand& in, int rows, const Matrix& matrix, Buffer& out);
  void matmul_add(const Operand& in, int rows, const Matrix& matrix, Buffer& out);
  void matmul_swiglu(const Operand& in, int rows, const Matrix& gated, Operand& out);
  void rope_and_write_kv(int layer, Vector query_norm, Vector key_norm, Buffer& qkv);
  void attend(int layer, const AttentionPlan& plan, const Buffer& qkv, Operand& out);
  void tap(int layer, const Buffer& residual);
  void sample(Buffer& logits, int first, int rows);

 private:
  void make_current() const;
  void allocate_pool();
  void upload_step();
  void upload_moves();
  template <class Element>
  void move_inputs(BufferOf<Element>& out);
  void multiply(Epilogue epilogue, const Operand& in, int rows, const Matrix& matrix,
                Rows<float> out, Rows<Half> hidden);

  ModelSpec spec_;
  DeviceSettings settings_;
  Stream stream_;
  std::vector<DeviceMemory> weights_;
  std::optional<Packer> packer_;  // Only while loading.
  Vector frequencies_;
  KvPages pages_;
  int host_pages_ = 0;
  StepIo io_;
  LaunchQueue queue_;
  Attention attention_;
  Sampler sampler_;

  const StepPlan* plan_ = nullptr;
  std::vector<DeviceRow> rows_;
  WordRange uploaded_rows_{}, uploaded_slots_{}, uploaded_inputs_{}, uploaded_moves_{};
  Attention::Uploaded for_all_, for_outputs_;
  std::vector<RowMove> moves_;  // The taps, by layer, and then the inputs.
  int tap_answers_ = 0;         // The first word in the download.
  StepResult result_;
};

}  // namespace reasoning_core::cuda
