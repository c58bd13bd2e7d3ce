#pragma once

#include <functional>
#include <initializer_list>
#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/cpu/attention.h"
#include "backend/cpu/buffer.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/kv_pages.h"
#include "backend/cpu/packing.h"
#include "backend/cpu/sampler.h"
#include "backend/step_plan.h"
#include "base/thread_pool.h"
#include "model/spec.h"
#include "model/weights.h"

namespace reasoning_core::cpu {

struct DeviceSettings {
  const Kernels* kernels;
  int threads;
  int pool_pages;
  int host_pages;  // Simply more pool, which is used last.
  std::optional<int> host_numa_node;
  Precision weights;
  Precision kv_dtype;
  std::function<void()> while_loading;
  // For models that take turns, since an idle pool's threads spin for a while. Null: its own.
  std::shared_ptr<ThreadPool> shared_threads{};
};

// The operations that Transformer is written over. Here each is done when it returns.
class CpuDevice {
 public:
  using Matrix = PackedMatrix;
  using Vector = std::span<const float>;
  using Buffer = cpu::Buffer;
  using Operand = cpu::Buffer;  // What a matrix is multiplied by.
  // Logits are large, so they exist for this many rows at a time.
  static constexpr int kLogitRows = 64;

  CpuDevice(const ModelSpec& spec, const DeviceSettings& settings);
  BackendInfo info() const;
  std::byte* host_address(Slot slot) const { return pages_.head(slot, 0, 0); }
  static std::unique_ptr<PageCopier> new_copier() { return nullptr; }
  TaskLimits task_limits() const { return {.rows = attention_.task_rows()}; }

  // What these return lives as long as the device.
  Matrix load(std::initializer_list<const Linear*> stacked_parts);
  Matrix load_gated(const Linear& gate, const Linear& up);
  Vector load_vector(const Tensor& tensor);
  // A device may call reserve_buffers(rows, outputs), to take now what its largest step needs.
  template <class ReserveBuffers>
  void finish_loading(const ReserveBuffers& /*reserve_buffers*/) {}

  static void reserve(Buffer& buffer, int rows, int columns) { buffer.reserve(rows, columns); }
  // Takes in the plan, which stands until finish(), and makes its page copies.
  void begin(const StepPlan& plan);
  // Follows a step's last operation.
  void submit() {}
  StepResult& finish() { return result_; }

  void embed(const Matrix& table, Buffer& out);
  // The step's inputs, into a Buffer or an Operand.
  void read_inputs(Buffer& out);
  // Rows [first, first + rows) of `in` go to the first rows of `out`.
  void rms_norm(const Buffer& in, int first, int rows, Vector weight, Buffer& out);
  void matmul(const Buffer& in, int rows, const Matrix& matrix, Buffer& out);
  void matmul_add(const Buffer& in, int rows, const Matrix& matrix, Buffer& out);
  void matmul_swiglu(const Buffer& in, int rows, const Matrix& gated, Buffer& out);
  // Normalises and rotates queries and keys in place, and stores keys and values in their pages.
  void rope_and_write_kv(int layer, Vector query_norm, Vector key_norm, Buffer& qkv);
  void attend(int layer, const AttentionPlan& plan, const Buffer& qkv, Buffer& out);
  void tap(int layer, const Buffer& residual);
  // Serves the samples on rows [first, first + rows), whose logits start at row 0 of `logits`.
  // A draft is sampled only once it has been reached.
  void sample(Buffer& logits, int first, int rows);

 private:
  void multiply(Epilogue epilogue, const Buffer& in, int rows, const Matrix& matrix, Buffer& out);
  void copy_pages(std::span<const PageCopy> copies);
  void compute_angles(int row);
  int accepted_draft(int sample) const;
  template <class Body>
  void for_rows(int rows, const Body& body);

  ModelSpec spec_;
  const Kernels* kernels_;
  std::shared_ptr<ThreadPool> pool_;
  Arena weights_;
  Packer packer_;
  KvPages pages_;
  Attention attention_;
  std::vector<Sampler> samplers_;  // [thread]

  const StepPlan* plan_ = nullptr;
  Buffer matmul_scratch_;     // [thread]
  Buffer angles_;             // [rows, head_dim]
  std::vector<int> reached_;  // Samples that are yet to be served.
  std::vector<int> due_samples_;
  StepResult result_;
};

}  // namespace reasoning_core::cpu
